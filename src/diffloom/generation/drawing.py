"""Calling a stock pipeline with every setting resolved and each picture's own noise."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image

from diffloom.assembly.model import Model
from diffloom.core.errors import DiffloomError
from diffloom.core.logs import log
from diffloom.core.options import parse_size
from diffloom.core.wrapping import wrap
from diffloom.families.base import Guidance
from diffloom.generation.request import Request


def resolve_arguments(model: Model, request: Request, size: str | None, negative: str | None) -> dict[str, Any]:
    """The pipeline's arguments, with its own defaults where the request is silent."""
    family, (width, height) = model.family, model.picture_size(parse_size(size) if size else None)
    asked = family.guidance_arguments(Guidance(request.guidance, negative, request.true_cfg))
    asked["num_inference_steps"] = request.steps
    defaults = inspect.signature(getattr(diffusers, family.pipeline).__call__).parameters
    arguments = {name: defaults[name].default if value is None else value for name, value in asked.items()}
    if negative and not family.runs_both_branches(model.source, arguments):
        log.warning("the negative prompt has no effect without guidance; use --guidance above 1")
    return {**arguments, "width": width, "height": height, **family.fixed_arguments}


class Drawer:
    def __init__(self, pipeline: Any, on_step: Callable[[float], object] = lambda fraction: None) -> None:
        self._pipeline, self._on_step = pipeline, on_step
        self._generators: list[torch.Generator] = []
        pipeline.set_progress_bar_config(disable=True)
        if "generator" in inspect.signature(pipeline.scheduler.step).parameters:
            wrap(pipeline.scheduler, "step", self._seeded_step)

    def _seeded_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Some pipelines leave the noise of each step to torch's global generator."""
        return step(*args, **{"generator": self._generators, **kwargs})

    def _after_step(self, pipeline: Any, index: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        self._on_step(len(self._generators) / pipeline.num_timesteps)
        return tensors

    def draw(self, prompts: list[str] | None, seeds: Sequence[int], arguments: dict[str, Any]) -> list[Image.Image]:
        """Without prompts, `arguments` must hold their embeddings."""
        self._generators = [torch.Generator("cpu").manual_seed(seed) for seed in seeds]
        if arguments["negative_prompt"] is not None:
            arguments = arguments | {"negative_prompt": [arguments["negative_prompt"]] * len(seeds)}
        output = self._pipeline(
            prompts, generator=self._generators, callback_on_step_end=self._after_step, output_type="np", **arguments
        )
        if not np.isfinite(output.images).all():
            raise DiffloomError("the model produced values that are not finite; try --dtype fp32 or a lower scale")
        for seed, is_flagged in zip(seeds, getattr(output, "nsfw_content_detected", None) or (), strict=False):
            if is_flagged:
                log.warning("the model's safety checker blacked out the picture with seed %d", seed)
        return self._pipeline.numpy_to_pil(output.images)
