"""Tiny pipelines that take a control image, through a ControlNet or through further input channels."""

import diffusers

from support.zoo import parts, transformers_2d

_EMBEDDER = {"conditioning_embedding_out_channels": (4, 4, 8)}


def _with_controlnet(base, cls, controlnet_class, **changes):
    denoiser = base.components.get("transformer") or base.unet
    return parts.recast(base, cls, controlnet=parts.shaped_like(denoiser, controlnet_class, **changes))


def _with_more_channels(base, cls):
    channels = base.transformer.config.in_channels
    wider = parts.shaped_like(base.transformer, type(base.transformer), in_channels=2 * channels, out_channels=channels)
    return parts.recast(base, cls, transformer=wider)


def sd():
    cls = diffusers.StableDiffusionControlNetPipeline
    return _with_controlnet(parts.family("sd")(), cls, diffusers.ControlNetModel, **_EMBEDDER)


def sdxl():
    cls = diffusers.StableDiffusionXLControlNetPipeline
    return _with_controlnet(parts.family("sdxl")(), cls, diffusers.ControlNetModel, **_EMBEDDER)


def sdxl_union():
    base = parts.family("sdxl")()
    width = base.unet.config.block_out_channels[0]
    sizes = {"num_trans_channel": width, "num_proj_channel": width, "num_trans_head": 1}
    cls = diffusers.StableDiffusionXLControlNetUnionPipeline
    return _with_controlnet(base, cls, diffusers.ControlNetUnionModel, **sizes, **_EMBEDDER)


def sd3():
    cls = diffusers.StableDiffusion3ControlNetPipeline
    return _with_controlnet(transformers_2d.sd3(), cls, diffusers.SD3ControlNetModel, num_layers=2)


def flux():
    return _with_controlnet(parts.family("flux")(), diffusers.FluxControlNetPipeline, diffusers.FluxControlNetModel)


def qwen_image():
    cls = diffusers.QwenImageControlNetPipeline
    base = parts.recast(parts.family("qwen")(), diffusers.QwenImagePipeline, vae=parts.qwen_image_vae())
    return _with_controlnet(base, cls, diffusers.QwenImageControlNetModel, num_layers=2)


def z_image(cls=diffusers.ZImageControlNetPipeline, channels=4):
    changes = {"control_layers_places": [0, 2], "control_in_dim": channels}
    pipeline = _with_controlnet(parts.family("zimage")(), cls, diffusers.ZImageControlNetModel, **changes)
    # The pipeline has put some of the transformer's layers into the ControlNet. They must not be saved with it.
    pipeline.controlnet = parts.shaped_like(pipeline.controlnet, diffusers.ZImageControlNetModel)
    return pipeline


def z_image_inpaint():
    return z_image(diffusers.ZImageControlNetInpaintPipeline, channels=4 + 1 + 4)


def flux_control():
    return _with_more_channels(parts.family("flux")(), diffusers.FluxControlPipeline)


def cogview4_control():
    return _with_more_channels(transformers_2d.cogview4(), diffusers.CogView4ControlPipeline)
