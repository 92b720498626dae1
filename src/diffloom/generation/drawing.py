"""Calling a stock pipeline with every setting resolved and each picture's own noise."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from diffloom.errors import DiffloomError
from diffloom.families.base import Family, Sampling
from diffloom.generation.inputs import InputPictures
from diffloom.io.logs import log
from diffloom.runtime import calls
from diffloom.runtime.wrapping import wrap


def _step_with_calls_noise(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Some pipelines leave the noise of each step to torch's global generator."""
    call = calls.current()
    return step(*args, **{"generator": (call and call.generators) or None, **kwargs})


def _set_timesteps_on_host(scheduler: Any, set_timesteps: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Most schedulers look a timestep up in tables on the host, and would wait for the device at each step."""
    set_timesteps(*args, **kwargs)
    if scheduler.timesteps.is_cuda and not getattr(getattr(scheduler, "sigmas", None), "is_cuda", False):
        scheduler.timesteps = scheduler.timesteps.cpu()


def draw(
    pipeline: Any,
    family: Family,
    sampling: Sampling,
    seeds: Sequence[int],
    on_step: Callable[[float], object] | None = None,
    adapters: Mapping[str, Sequence[float]] | None = None,
    inputs: InputPictures | None = None,
    **text: Any,
) -> list[Image.Image]:
    """`text` is the pipeline's `prompt`, or its embeddings. `on_step` is told each step's share of the call."""
    pipeline.set_progress_bar_config(disable=True)
    step = pipeline.scheduler.step
    if (
        _step_with_calls_noise not in getattr(step, "wrappers", ())
        and "generator" in inspect.signature(step).parameters
    ):
        wrap(pipeline.scheduler, "step", _step_with_calls_noise)
    wrappers = getattr(pipeline.scheduler.set_timesteps, "wrappers", ())
    is_on_host = any(getattr(each, "func", None) is _set_timesteps_on_host for each in wrappers)
    if not is_on_host and getattr(pipeline, family.denoiser).device.type == "cuda":
        wrap(pipeline.scheduler, "set_timesteps", functools.partial(_set_timesteps_on_host, pipeline.scheduler))
    generators = [torch.Generator("cpu").manual_seed(seed) for seed in seeds]
    pictures = inputs.arguments(pipeline, family, sampling, len(seeds)) if inputs else {}
    text = {name: list(each) if isinstance(each, list) else each for name, each in text.items()}  # Some change theirs.
    with calls.running(calls.Call(generators, adapters, on_step)), torch.no_grad():
        arguments = family.call_arguments(pipeline, sampling, len(seeds)) | pictures | text
        output = pipeline(generator=generators, output_type="np", **arguments)
    if not np.isfinite(output.images).all():
        raise DiffloomError("the model produced values that are not finite; try --dtype fp32 or a lower scale")
    for seed, is_flagged in zip(seeds, family.flagged(output), strict=False):
        if is_flagged:
            log.warning("the model's safety checker blacked out the picture with seed %d", seed)
    return pipeline.numpy_to_pil(output.images)
