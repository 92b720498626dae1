"""Calling a stock pipeline with every setting resolved and each image's own noise."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np
import torch
from diffusers.utils import numpy_to_pil
from PIL import Image

from diffloom.assembly.arguments import call_arguments, runs_both_branches
from diffloom.assembly.model import Model
from diffloom.assembly.switching import load_by_prompt
from diffloom.errors import DiffloomError
from diffloom.generation.inputs import InputImages, resized
from diffloom.generation.variation import Variation
from diffloom.io.logs import log
from diffloom.media.videos import Sound, Video
from diffloom.runtime import calls
from diffloom.runtime.loops import declared
from diffloom.runtime.pipelines import NOT_FINITE, hide_progress, noise_methods, pixels_of
from diffloom.runtime.stock import Pipeline
from diffloom.runtime.wrapping import wrap, wrapped
from diffloom.spec import CheckerSpec, ModelSpec, Sampling


def _step_with_calls_noise(step: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Run a scheduler step with the current pipeline call's random generators, rather than torch's global one.

    Some pipelines do not pass their generators to the scheduler.
    """
    call = calls.current()
    return step(*args, **{"generator": (call and call.generators) or None, **kwargs})


def call_pipeline(
    pipeline: Pipeline,
    model: Model,
    sampling: Sampling,
    seeds: Sequence[int],
    on_step: Callable[[float], object] | None = None,
    adapters: Mapping[str, Sequence[float]] | None = None,
    inputs: InputImages | None = None,
    **text: object,
) -> list[Any]:
    """Call a stock pipeline once, and return an image or a `Video` for each seed.

    `text` is the pipeline's `prompt`, or its embeddings. `on_step` is told each step's share of the call. `adapters`
    has each unmerged LoRA's scale for each image.
    """
    output = _call(pipeline, model, sampling, _generators(seeds), on_step, adapters, inputs, text)
    return _results_of(model.family, pipeline, sampling, seeds, output)


def _generators(seeds: Sequence[int]) -> list[torch.Generator]:
    return [torch.Generator("cpu").manual_seed(seed) for seed in seeds]


def _call(
    pipeline: Pipeline,
    model: Model,
    sampling: Sampling,
    generators: list[torch.Generator],
    on_step: Callable[[float], object] | None,
    adapters: Mapping[str, Sequence[float]] | None,
    inputs: InputImages | None,
    text: Mapping[str, object],
) -> Any:
    """Call a stock pipeline with a generator for each batch entry, and return its output."""
    family = model.family
    hide_progress(pipeline)
    step = pipeline.scheduler.step
    if (
        _step_with_calls_noise not in getattr(step, "wrappers", ())
        and "generator" in inspect.signature(step).parameters
    ):
        wrap(pipeline.scheduler, "step", _step_with_calls_noise)
    images = inputs.arguments(pipeline, family, sampling, len(generators)) if inputs else {}
    # Some pipelines change a list of prompts in place.
    text = {name: list(value) if isinstance(value, list) else value for name, value in text.items()}
    call = calls.Call(generators, adapters, on_step, is_guided=runs_both_branches(model, sampling))
    variation: Any = sampling.variation and Variation(generators, *sampling.variation)
    with declared(pipeline, call), torch.no_grad(), ExitStack() as stack:
        for owner, method in noise_methods(pipeline) if variation else ():
            stack.enter_context(wrapped(owner, method, variation))
        arguments = call_arguments(family, pipeline, sampling, len(generators)) | images | text
        if family.is_derived:
            return _call_as_documented(pipeline, generators, arguments)
        return pipeline(generator=generators, **{"output_type": "np"} | arguments)


def _results_of(
    family: ModelSpec, pipeline: Pipeline, sampling: Sampling, seeds: Sequence[int], output: Any
) -> list[Any]:
    """Return the image or the `Video` for each seed in a pipeline's output."""
    results = pixels_of(output) if family.is_derived else _as_images(np.asarray(pixels_of(output)))
    sounds: Sequence[Sound | None] = _sounds_of(family, pipeline, output) or [None] * len(seeds)
    if not all(np.isfinite(sound.samples).all() for sound in sounds if sound):
        raise DiffloomError.about(NOT_FINITE)
    for checker in family.with_role(CheckerSpec):
        for seed in itertools.compress(seeds, getattr(output, checker.verdicts, None) or ()):
            log.warning("the model's safety checker blacked out the image with seed %d", seed)
    if sampling.fps:
        return [Video(frames, sampling.fps, sound) for frames, sound in zip(results, sounds, strict=True)]
    return [result[0] if isinstance(result, list) else result for result in results]


def _call_as_documented(pipeline: Pipeline, generators: Sequence[torch.Generator], arguments: dict[str, Any]) -> Any:
    """Call a pipeline that has no family in the way that all of them support: with one prompt and one generator.

    torch's global generators get the image's seed too, since some pipelines sample from them.
    """
    (generator,) = generators
    (prompt,) = arguments["prompt"]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(generator.initial_seed())
        return pipeline(**arguments | {"prompt": prompt}, generator=generator, output_type="pil")


def _as_images(pixels: np.ndarray) -> list[Any]:
    """Convert a pipeline's array to an image, or a list of frames, for each batch entry."""
    if not np.isfinite(pixels).all():
        raise DiffloomError.about(NOT_FINITE)
    return list(map(numpy_to_pil, pixels)) if pixels.ndim == 5 else numpy_to_pil(pixels)


def _sounds_of(family: ModelSpec, pipeline: Pipeline, output: Any) -> list[Sound]:
    """Return the sound of each video in a pipeline's output, or nothing for a silent model."""
    if family.pipelines.sample_rate is None:
        return []
    rate = family.pipelines.sample_rate(pipeline, output)
    return [Sound(torch.atleast_2d(torch.as_tensor(samples)).float().cpu().numpy(), rate) for samples in output.audio]


def generate_images(
    pipeline_for: Callable[[Sampling], AbstractContextManager[Pipeline]],
    model: Model,
    sampling: Sampling,
    seeds: Sequence[int],
    prompts: list[str],
    on_step: Callable[[float], object] | None = None,
    adapters: Mapping[str, Sequence[float]] | None = None,
    inputs: InputImages | None = None,
) -> list[Any]:
    """Generate an image for each seed, and for the high-resolution fix, enlarge it and run img2img with that seed.

    A model with its own second stage passes on latents instead, and its noise continues from that of the first.
    """
    stage = model.family.pipelines.second_stage
    generators = _generators(seeds)
    images: list[Image.Image] = []
    output = None
    for call in sampling.passes:
        share = call.work / sum(other.work for other in sampling.passes)
        advance = on_step and functools.partial(_advance, on_step, share)
        arguments: dict[str, object] = {"prompt": prompts}
        if images:
            arguments["image"] = [resized(image, (call.width, call.height)) for image in images]
            generators = _generators(seeds)
        with pipeline_for(call) as pipeline:
            scales = adapters
            if call.loras:
                scales = {**(adapters or {}), **load_by_prompt(pipeline, [call.loras] * len(seeds))}
            if stage and call.hires:
                arguments["output_type"] = "latent"
            elif stage and output is not None:
                arguments |= stage.arguments(pipeline, call, output)
            output = _call(pipeline, model, call, generators, advance, scales, inputs, arguments)
            if "output_type" not in arguments:
                images = _results_of(model.family, pipeline, call, seeds, output)
    return images


def _advance(on_step: Callable[[float], object], pass_share: float, step_share: float) -> None:
    """Report one denoising step's progress as a fraction of the whole image, which may take two passes."""
    on_step(pass_share * step_share)
