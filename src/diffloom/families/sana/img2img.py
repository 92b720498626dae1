"""Img2img and inpainting pipelines for Sana, which diffusers lacks.

They run the stock denoising loop. It starts part-way, from the noised image (Meng et al. 2022), and a callback
restores what lies outside the mask after each step (Avrahami et al. 2023).
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from diffusers import SanaPipeline
from diffusers.image_processor import VaeImageProcessor

from diffloom.errors import InputError
from diffloom.runtime.stock import Pipeline, Scheduler
from diffloom.runtime.wrapping import wrapped


def _call_with_arguments(**added: object) -> Callable[..., Any]:
    """Build a pipeline's `__call__` that takes `SanaPipeline`'s arguments and the `added` ones, and runs img2img.

    The width and the height default to those of the input image.
    """
    overrides = {"width": None, "height": None, "use_resolution_binning": False}
    stock = inspect.signature(SanaPipeline.__call__).parameters
    signature = inspect.Signature(
        [
            *(parameter.replace(default=overrides.get(name, parameter.default)) for name, parameter in stock.items()),
            *(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in added.items()),
        ]
    )

    def call(*args: object, **kwargs: object) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return _img2img(**bound.arguments)

    call.__signature__ = signature  # type: ignore[attr-defined]
    return call


@torch.no_grad()
def _img2img(self: Any, image: Any, strength: float, mask_image: Any = None, **call: Any) -> Any:
    """Noise the image to this strength, and run the rest of the stock loop from there. A mask limits what changes."""
    steps = call["num_inference_steps"]
    device = self._execution_device
    kept = math.floor(steps * strength + 1e-9)
    if not 0 < kept <= steps:
        raise InputError(
            f"a strength of {strength} does not work with {steps} steps; "
            "give a strength of at most 1 that leaves at least one step"
        )
    if call["timesteps"] or call["sigmas"] or call["latents"] is not None or call["use_resolution_binning"]:
        raise InputError(
            "img2img with Sana takes no timesteps, sigmas, latents or use_resolution_binning; leave them out"
        )
    pixels = self.image_processor.preprocess(image, call["height"], call["width"])
    prompts = call["prompt_embeds"] if call["prompt"] is None else call["prompt"]
    batch_size = (1 if isinstance(prompts, str) else len(prompts)) * call["num_images_per_prompt"]
    clean = self.vae.encode(pixels.to(device)).latent.float() * self.vae.config.scaling_factor
    clean = clean.repeat_interleave(batch_size // len(clean), 0)
    noise = self.prepare_latents(*clean.shape[:2], *pixels.shape[2:], torch.float32, device, call["generator"])
    self.scheduler.set_timesteps(steps)
    noise_levels = self.scheduler.sigmas[steps - kept :].tolist()

    if mask_image is not None:
        reader = VaeImageProcessor(vae_scale_factor=1, do_normalize=False, do_binarize=True, do_convert_grayscale=True)
        mask = torch.max_pool2d(reader.preprocess(mask_image, *pixels.shape[2:]), self.vae_scale_factor)
        mask = mask.repeat_interleave(batch_size // len(mask), 0).to(device)
        callback = call["callback_on_step_end"]

        def restore(pipeline: Pipeline, step: int, time: object, tensors: dict[str, Any]) -> dict[str, Any]:
            tensors["latents"] = clean.lerp(noise, noise_levels[step + 1]).lerp(tensors["latents"], mask)
            return callback(pipeline, step, time, tensors) if callback else tensors

        call["callback_on_step_end"] = restore
    call |= {"num_inference_steps": kept, "latents": clean.lerp(noise, noise_levels[0])}
    call["height"], call["width"] = pixels.shape[2:]
    with wrapped(self.scheduler, "set_timesteps", functools.partial(_set_last_timesteps, self.scheduler, steps)):
        return SanaPipeline.__call__(self, **call)


def _set_last_timesteps(
    scheduler: Scheduler, steps: int, set_timesteps: Callable[..., None], kept: int, **options: object
) -> None:
    """Set a scheduler to only the last `kept` steps of a schedule of `steps` steps."""
    set_timesteps(steps, **options)
    scheduler.timesteps = scheduler.timesteps[-kept:]
    scheduler.sigmas = scheduler.sigmas[-kept - 1 :]


class SanaImg2ImgPipeline(SanaPipeline):
    """Sana's pipeline for image-to-image generation."""

    __call__ = _call_with_arguments(image=inspect.Parameter.empty, strength=0.6)

    def save_pretrained(self, *args: object, **kwargs: object) -> None:
        """Save the pipeline as a plain `SanaPipeline`, which diffusers can load."""
        SanaPipeline(**self.components).save_pretrained(*args, **kwargs)


class SanaInpaintPipeline(SanaImg2ImgPipeline):
    """Sana's pipeline for inpainting."""

    __call__ = _call_with_arguments(image=inspect.Parameter.empty, mask_image=inspect.Parameter.empty, strength=1.0)
