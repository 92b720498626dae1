"""Tiny pipelines to which the derivation was not tuned."""

import diffusers
import transformers

from diffloom.families.shared import seeded
from diffloom.weights.processors import build_processor
from support.zoo import parts
from support.zoo.parts import HEADS, LATENTS, T5_WIDTH, TEXT_WIDTH, WIDTH

_TWO_STREAMS = {"num_layers": 2, "num_single_layers": 2, **HEADS}


def longcat_image():
    tokenizer = parts.chat_tokenizer()
    images = transformers.Qwen2VLImageProcessorPil()
    return diffusers.LongCatImagePipeline(
        transformer=diffusers.LongCatImageTransformer2DModel(
            joint_attention_dim=TEXT_WIDTH, axes_dims_rope=[2, 2, 4], **_TWO_STREAMS
        ),
        vae=seeded.vae(latent_channels=16, scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=parts.family("qwen")().text_encoder,
        tokenizer=tokenizer,
        text_processor=build_processor(
            transformers.Qwen2VLProcessor, images, tokenizer, chat_template=tokenizer.chat_template
        ),
        scheduler=parts.flow(use_dynamic_shifting=True),
    )


def bria():
    return diffusers.BriaPipeline(
        transformer=diffusers.BriaTransformer2DModel(
            in_channels=16, joint_attention_dim=T5_WIDTH, axes_dims_rope=[0, 4, 4], **_TWO_STREAMS
        ),
        vae=parts.vae_by_8(shift_factor=0.0),
        scheduler=parts.flow(use_dynamic_shifting=True),
        **parts.t5_parts(),
    )


def hunyuan_image():
    return diffusers.HunyuanImagePipeline(
        transformer=diffusers.HunyuanImageTransformer2DModel(
            num_refiner_layers=1,
            text_embed_dim=TEXT_WIDTH,
            text_embed_2_dim=T5_WIDTH,
            rope_axes_dim=(4, 4),
            **_TWO_STREAMS,
            **LATENTS,
        ),
        vae=diffusers.AutoencoderKLHunyuanImage(
            in_channels=3,
            out_channels=3,
            latent_channels=4,
            block_out_channels=(32,) * 3,
            layers_per_block=1,
            spatial_compression_ratio=4,
            sample_size=32,
            scaling_factor=0.75,
        ),
        text_encoder=parts.family("qwen")().text_encoder,
        tokenizer=seeded.qwen_tokenizer(),
        text_encoder_2=seeded.t5(),
        tokenizer_2=seeded.t5_tokenizer(),
        scheduler=parts.flow(shift=5.0),
        guider=diffusers.AdaptiveProjectedMixGuidance(),
        ocr_guider=diffusers.AdaptiveProjectedMixGuidance(),
    )


def sana_sprint():
    base = parts.family("sana")()
    changes = {"guidance_embeds": True, "qk_norm": "rms_norm_across_heads"}
    return parts.recast(
        base,
        diffusers.SanaSprintPipeline,
        transformer=parts.shaped_like(base.transformer, diffusers.SanaTransformer2DModel, **changes),
        scheduler=diffusers.SCMScheduler(),
    )


def skyreels_v2():
    base = parts.family("wan")()
    transformer = parts.shaped_like(base.transformer, diffusers.SkyReelsV2Transformer3DModel)
    return parts.recast(base, diffusers.SkyReelsV2Pipeline, transformer=transformer)


def latte():
    return diffusers.LattePipeline(
        transformer=diffusers.LatteTransformer3DModel(
            in_channels=4,
            out_channels=8,
            num_layers=3,
            cross_attention_dim=WIDTH,
            attention_bias=True,
            sample_size=8,
            patch_size=2,
            activation_fn="gelu-approximate",
            num_embeds_ada_norm=1000,
            norm_type="ada_norm_single",
            norm_elementwise_affine=False,
            caption_channels=T5_WIDTH,
            video_length=4,
            **HEADS,
        ),
        vae=seeded.vae(),
        scheduler=diffusers.DDIMScheduler(clip_sample=False),
        **parts.t5_parts(),
    )


def animatediff():
    base = parts.family("sd")()
    adapter = diffusers.MotionAdapter(
        block_out_channels=base.unet.config.block_out_channels,
        motion_layers_per_block=1,
        motion_num_attention_heads=5,
        motion_norm_num_groups=5,
    )
    return parts.recast(base, diffusers.AnimateDiffPipeline, motion_adapter=adapter)
