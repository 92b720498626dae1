"""Redrawing and inpainting, for which diffusers has no Sana pipelines.

The stock loop runs. It starts part-way, from the noised image (Meng et al. 2022), and a callback puts
back what lies outside a mask (Avrahami et al. 2023).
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


def _taking(**defaults: object) -> Callable[..., Any]:
    """A `__call__` with the stock one's arguments and these. Sizes are the image's, so none is binned."""
    own = {"width": None, "height": None, "use_resolution_binning": False}
    stock = inspect.signature(SanaPipeline.__call__).parameters.values()
    signature = inspect.Signature(
        [
            *(each.replace(default=own.get(each.name, each.default)) for each in stock),
            *(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=each) for name, each in defaults.items()),
        ]
    )

    def call(*args: object, **kwargs: object) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return _redraw(**bound.arguments)

    call.__signature__ = signature  # type: ignore[attr-defined]
    return call


@torch.no_grad()
def _redraw(self: Any, image: Any, strength: float, mask_image: Any = None, **call: Any) -> Any:
    steps, device, callback = call["num_inference_steps"], self._execution_device, call["callback_on_step_end"]
    if not 0 < (kept := math.floor(steps * strength + 1e-9)) <= steps:
        raise InputError(
            f"a strength of {strength} does not work with {steps} steps; "
            "give a strength of at most 1 that leaves at least one step"
        )
    if call["timesteps"] or call["sigmas"] or call["latents"] is not None or call["use_resolution_binning"]:
        raise InputError("redrawing with Sana takes no timesteps, sigmas, latents or use_resolution_binning")
    pixels = self.image_processor.preprocess(image, call["height"], call["width"])
    prompts = call["prompt_embeds"] if call["prompt"] is None else call["prompt"]
    rows = (1 if isinstance(prompts, str) else len(prompts)) * call["num_images_per_prompt"]
    clean = self.vae.encode(pixels.to(device)).latent.float() * self.vae.config.scaling_factor
    clean = clean.repeat_interleave(rows // len(clean), 0)
    noise = self.prepare_latents(*clean.shape[:2], *pixels.shape[2:], torch.float32, device, call["generator"])
    self.scheduler.set_timesteps(steps)
    levels = self.scheduler.sigmas[steps - kept :].tolist()

    if mask_image is not None:
        reader = VaeImageProcessor(vae_scale_factor=1, do_normalize=False, do_binarize=True, do_convert_grayscale=True)
        marked = torch.max_pool2d(reader.preprocess(mask_image, *pixels.shape[2:]), self.vae_scale_factor)
        marked = marked.repeat_interleave(rows // len(marked), 0).to(device)

        def restore(pipeline: Pipeline, step: int, time: object, tensors: dict[str, Any]) -> dict[str, Any]:
            tensors["latents"] = clean.lerp(noise, levels[step + 1]).lerp(tensors["latents"], marked)
            return callback(pipeline, step, time, tensors) if callback else tensors

        call["callback_on_step_end"] = restore
    call |= {"num_inference_steps": kept, "latents": clean.lerp(noise, levels[0])}
    call["height"], call["width"] = pixels.shape[2:]
    with wrapped(self.scheduler, "set_timesteps", functools.partial(_keep_last, self.scheduler, steps)):
        return SanaPipeline.__call__(self, **call)


def _keep_last(
    scheduler: Scheduler, steps: int, set_timesteps: Callable[..., None], kept: int, **options: object
) -> None:
    set_timesteps(steps, **options)
    scheduler.timesteps, scheduler.sigmas = scheduler.timesteps[-kept:], scheduler.sigmas[-kept - 1 :]


class SanaImg2ImgPipeline(SanaPipeline):
    __call__ = _taking(image=inspect.Parameter.empty, strength=0.6)

    def save_pretrained(self, *args: object, **kwargs: object) -> None:
        """Save under the stock class's name, which diffusers can load."""
        SanaPipeline(**self.components).save_pretrained(*args, **kwargs)


class SanaInpaintPipeline(SanaImg2ImgPipeline):
    __call__ = _taking(image=inspect.Parameter.empty, mask_image=inspect.Parameter.empty, strength=1.0)
