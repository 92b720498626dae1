"""Calling a stock pipeline with every setting resolved and each picture's own noise."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from diffloom.assembly.model import Model
from diffloom.core import calls
from diffloom.core.errors import DiffloomError
from diffloom.core.logs import log
from diffloom.core.options import Prompt, parse_size
from diffloom.core.wrapping import is_wrapped, wrap
from diffloom.families.base import Family, Sampling
from diffloom.generation.request import Request

Kind = tuple[str | None, str | None, int | None, float | None]
"""The size, negative prompt, steps and guidance, which the pictures of one batch share."""


def kind_of(picture: Prompt) -> Kind:
    return picture.size, picture.negative, picture.steps, picture.guidance


def samplings_of(model: Model, request: Request) -> dict[Kind, Sampling]:
    """The settings for each kind of picture, with the pipeline's defaults where the request is silent."""
    family, found = model.family, {}
    for kind in dict.fromkeys(kind_of(request.complete(prompt)) for prompt in request.prompts):
        size, negative, steps, guidance = kind
        sides = model.picture_size(parse_size(size) if size else None)
        found[kind] = family.complete(
            Sampling(*sides, steps, guidance, request.true_cfg, negative, request.guidance_rescale)
        )
    if any(each.negative and not family.runs_both_branches(model.source, each) for each in found.values()):
        log.warning("the negative prompt has no effect without guidance; use --guidance above 1")
    if (made_for := family.few_step_settings(model.source)) and (
        unset := [each for kind, each in found.items() if not kind[2]]
    ):
        log.warning(
            "this model seems to be made for %s, but the pipeline's default is %d steps", made_for, unset[0].steps
        )
    return found


def _step_with_calls_noise(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Some pipelines leave the noise of each step to torch's global generator."""
    call = calls.current()
    return step(*args, **{"generator": (call and call.generators) or None, **kwargs})


def draw(
    pipeline: Any,
    family: Family,
    sampling: Sampling,
    seeds: Sequence[int],
    on_step: Callable[[float], object] | None = None,
    adapters: Mapping[str, Sequence[float]] | None = None,
    **text: Any,
) -> list[Image.Image]:
    """`text` is the pipeline's `prompt`, or its embeddings. `on_step` is told each step's share of the call."""
    pipeline.set_progress_bar_config(disable=True)
    if (
        not is_wrapped(pipeline.scheduler, "step")
        and "generator" in inspect.signature(pipeline.scheduler.step).parameters
    ):
        wrap(pipeline.scheduler, "step", _step_with_calls_noise)
    generators = [torch.Generator("cpu").manual_seed(seed) for seed in seeds]
    with calls.running(calls.Call(generators, adapters, on_step)):
        output = pipeline(generator=generators, output_type="np", **family.call_arguments(sampling, len(seeds)), **text)
    if not np.isfinite(output.images).all():
        raise DiffloomError("the model produced values that are not finite; try --dtype fp32 or a lower scale")
    for seed, is_flagged in zip(seeds, family.flagged(output), strict=False):
        if is_flagged:
            log.warning("the model's safety checker blacked out the picture with seed %d", seed)
    return pipeline.numpy_to_pil(output.images)
