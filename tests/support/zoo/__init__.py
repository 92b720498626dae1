"""Tiny stock pipelines with seeded weights, for testing models that have no family. Nothing is downloaded."""

import diffusers
from PIL import Image

from support.zoo import controls, held_out, transformers_2d, unets, videos
from support.zoo.case import Case, generate_stock, load_stock, save, stock_output
from support.zoo.parts import as_class, as_modular, family, picture

__all__ = ["AUTO", "HELD_OUT", "OTHERS", "UNRUNNABLE", "Case", "generate_stock", "load_stock", "save", "stock_output"]

_UNBINNED = {"use_resolution_binning": False}
_IMAGE = {"image": picture()}
_CONTROL = {"control_image": picture()}
_MASK = {"mask_image": Image.linear_gradient("L").resize((48, 32))}
_WIDE = 64, 32

AUTO = {
    "stable-diffusion": Case(family("sd")),
    "stable-diffusion-xl": Case(family("sdxl")),
    "stable-diffusion-3": Case(transformers_2d.sd3),
    "stable-diffusion-3-pag": Case(as_class(transformers_2d.sd3, diffusers.StableDiffusion3PAGPipeline)),
    "if": Case(unets.deepfloyd_if, (24, 16)),
    "hunyuan": Case(transformers_2d.hunyuan_dit, arguments=_UNBINNED),
    "hunyuan-pag": Case(as_class(transformers_2d.hunyuan_dit, diffusers.HunyuanDiTPAGPipeline), arguments=_UNBINNED),
    "kandinsky": Case(unets.kandinsky, (128, 64)),
    "kandinsky22": Case(unets.kandinsky22, (128, 64)),
    "kandinsky3": Case(unets.kandinsky3, (128, 64)),
    "stable-diffusion-controlnet": Case(controls.sd, arguments=_IMAGE),
    "stable-diffusion-xl-controlnet": Case(controls.sdxl, arguments=_IMAGE),
    "stable-diffusion-xl-controlnet-union": Case(
        controls.sdxl_union, arguments={"control_image": [picture()], "control_mode": [0]}
    ),
    "stable-diffusion-3-controlnet": Case(controls.sd3, arguments=_CONTROL),
    "lcm": Case(unets.lcm, gain=2),
    "pixart-alpha": Case(transformers_2d.pixart, arguments=_UNBINNED),
    "pixart-sigma": Case(as_class(transformers_2d.pixart, diffusers.PixArtSigmaPipeline), arguments=_UNBINNED),
    "sana": Case(family("sana"), _WIDE, arguments=_UNBINNED),
    "sana-pag": Case(as_class(family("sana"), diffusers.SanaPAGPipeline), _WIDE, arguments=_UNBINNED),
    "stable-diffusion-pag": Case(as_class(family("sd"), diffusers.StableDiffusionPAGPipeline)),
    "stable-diffusion-controlnet-pag": Case(
        as_class(controls.sd, diffusers.StableDiffusionControlNetPAGPipeline), arguments=_IMAGE
    ),
    "stable-diffusion-xl-pag": Case(as_class(family("sdxl"), diffusers.StableDiffusionXLPAGPipeline)),
    "stable-diffusion-xl-controlnet-pag": Case(
        as_class(controls.sdxl, diffusers.StableDiffusionXLControlNetPAGPipeline), arguments=_IMAGE
    ),
    "pixart-sigma-pag": Case(as_class(transformers_2d.pixart, diffusers.PixArtSigmaPAGPipeline), arguments=_UNBINNED),
    "auraflow": Case(transformers_2d.auraflow, gain=2),
    "flux": Case(family("flux"), gain=2),
    "flux-control": Case(controls.flux_control, arguments=_CONTROL, gain=2),
    "flux-controlnet": Case(controls.flux, arguments=_CONTROL, gain=2),
    "flux-kontext": Case(
        as_class(family("flux"), diffusers.FluxKontextPipeline), arguments={"max_area": 48 * 32}, gain=2
    ),
    "flux2-klein": Case(family("klein")),
    "flux2": Case(family("flux2"), gain=2),
    # Ideogram's default guidance is a schedule for exactly 48 steps.
    "ideogram4": Case(transformers_2d.ideogram4, arguments={"guidance_scale": 7.0, "guidance_schedule": None}),
    "krea2": Case(family("krea"), gain=2),
    "lumina": Case(transformers_2d.lumina),
    "lumina2": Case(transformers_2d.lumina2),
    "chroma": Case(family("chroma")),
    "cogview3": Case(transformers_2d.cogview3),
    "cogview4": Case(transformers_2d.cogview4),
    "glm_image": Case(transformers_2d.glm_image, _WIDE),
    "helios": Case(videos.helios, (128, 64), 33, gain=2),
    "helios-pyramid": Case(videos.helios_pyramid, (128, 64), 33, gain=2),
    "cogview4-control": Case(controls.cogview4_control, arguments=_CONTROL),
    "nucleusmoe-image": Case(transformers_2d.nucleus, gain=2),
    "qwenimage": Case(family("qwen"), gain=3),
    "qwenimage21": Case(family("qwen21"), _WIDE, gain=3),
    "qwenimage-controlnet": Case(controls.qwen_image, arguments=_CONTROL, gain=3),
    "z-image": Case(family("zimage")),
    "z-image-controlnet": Case(controls.z_image, arguments=_CONTROL),
    "z-image-controlnet-inpaint": Case(controls.z_image_inpaint, arguments=_CONTROL | _IMAGE | _MASK),
    "z-image-omni": Case(transformers_2d.z_image_omni),
    "ovis": Case(transformers_2d.ovis, gain=2),
    "prx": Case(transformers_2d.prx),
    "kolors": Case(unets.kolors),
    "kolors-pag": Case(as_class(unets.kolors, diffusers.KolorsPAGPipeline)),
}
"""The pipelines of `AutoPipelineForText2Image` that are not deprecated, by their keys in its mapping."""
if hasattr(diffusers, "Ideogram46Pipeline"):  # It is new in diffusers 0.44.
    AUTO["ideogram4_6"] = Case(transformers_2d.ideogram46, gain=2)

OTHERS = {
    "minimax-h3": Case(videos.minimax_h3, _WIDE, 124, gain=2.5),
    "modular-ideogram4": Case(
        as_modular(transformers_2d.ideogram4, diffusers.Ideogram4ModularPipeline),
        arguments={"guidance_schedule": (7.0, 7.0)},
    ),
    "ernie-image": Case(transformers_2d.ernie_image),
    "modular-ernie-image": Case(as_modular(transformers_2d.ernie_image, diffusers.ErnieImageModularPipeline)),
    "modular-sdxl": Case(as_modular(family("sdxl"), diffusers.StableDiffusionXLModularPipeline)),
    "modular-flux": Case(as_modular(family("flux"), diffusers.FluxModularPipeline), gain=2),
    "modular-wan": Case(as_modular(family("wan"), diffusers.WanModularPipeline), frames=9),
    "modular-z-image": Case(as_modular(family("zimage"), diffusers.ZImageModularPipeline)),
    "ltx-video": Case(videos.ltx_video, _WIDE, 9, gain=2),
    "cogvideox": Case(videos.cogvideox, _WIDE, 9),
    "hunyuan-video": Case(videos.hunyuan_video, frames=9),
    "mochi": Case(videos.mochi, frames=7),
    "hidream": Case(transformers_2d.hidream, (256, 64), gain=2),
}
"""Video models, modular pipelines, and image models that the mapping lacks."""

HELD_OUT = {
    # A random language model rewrites every prompt into the same text.
    "longcat-image": Case(held_out.longcat_image),
    "bria": Case(held_out.bria, _WIDE),
    "hunyuan-image": Case(held_out.hunyuan_image, gain=2),
    "sana-sprint": Case(held_out.sana_sprint, _WIDE, arguments=_UNBINNED),
    "modular-sd3": Case(as_modular(transformers_2d.sd3, diffusers.StableDiffusion3ModularPipeline), gain=2),
    "skyreels-v2": Case(held_out.skyreels_v2, frames=9, gain=2),
    "latte": Case(held_out.latte, frames=4),
    "animatediff": Case(held_out.animatediff, frames=4),
}
"""Pipelines to measure the derivation on. Do not tune it to them."""

UNRUNNABLE = {"omnigen": "OmniGenPipeline's constructor needs torchvision"}
"""The reason why stock diffusers cannot run a pipeline here, by its name."""
