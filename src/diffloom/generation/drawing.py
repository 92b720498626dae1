"""Calling a stock pipeline with every setting resolved and each picture's own noise."""

import inspect
from collections.abc import Callable, Sequence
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

Kind = tuple[str | None, str | None]
"""The size and negative prompt, which the pictures of one batch share."""


def kind_of(picture: Prompt) -> Kind:
    return picture.size, picture.negative


def samplings_of(model: Model, request: Request) -> dict[Kind, Sampling]:
    """The settings for each kind of picture, with the pipeline's defaults where the request is silent."""
    found = {}
    for size, negative in dict.fromkeys(
        (each.size or request.size, each.negative or request.negative) for each in request.prompts
    ):
        sides = model.picture_size(parse_size(size) if size else None)
        sampling = model.family.complete(Sampling(*sides, request.steps, request.guidance, request.true_cfg, negative))
        if negative and not model.family.runs_both_branches(model.source, sampling):
            log.warning("the negative prompt has no effect without guidance; use --guidance above 1")
        found[size, negative] = sampling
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
    with calls.running(calls.Call(generators, on_step=on_step)):
        output = pipeline(generator=generators, output_type="np", **family.call_arguments(sampling, len(seeds)), **text)
    if not np.isfinite(output.images).all():
        raise DiffloomError("the model produced values that are not finite; try --dtype fp32 or a lower scale")
    for seed, is_flagged in zip(seeds, family.flagged(output), strict=False):
        if is_flagged:
            log.warning("the model's safety checker blacked out the picture with seed %d", seed)
    return pipeline.numpy_to_pil(output.images)
