"""Finding by trial calls what a pipeline generates: which sizes it takes, and its frames, frame rate and sound."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import diffusers
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves

from diffloom.errors import InputError
from diffloom.families.derived.facts import OutputFacts
from diffloom.families.derived.recording import NetworkRun, Recording
from diffloom.families.derived.trial import RESOLVED, Conventions, HollowModel
from diffloom.runtime.pipelines import output_named, pixels_of

STEPS = 2
FPS_ARGUMENTS = "frame_rate", "fps"
_SIZES = (128, 256), None, (32, 64)
"""The sizes to try, in order. None is the pipeline's default, and the last suits very small models."""
_USUAL_SIDE = 1024
"""The default width and height for a pipeline that has none."""
_FEW_FRAMES = 17
_RATE_KEYS = "output_sampling_rate", "sampling_rate", "sample_rate"


@dataclass(frozen=True)
class Trial:
    """A trial call that has given an image or a video of the size that was asked for."""

    conventions: Conventions
    size: tuple[int, int]
    asked_frames: int | None
    frames: int | None
    recording: Recording
    output: Any


def size_and_frames(output: Any) -> tuple[tuple[int, int], int | None]:
    """Return the width and height of a pipeline's first result, and its number of frames if it is a video."""
    pixels = pixels_of(output)
    first = pixels[0] if isinstance(pixels, list) and pixels else None
    frames = first if isinstance(first, list) else None
    image = frames[0] if frames else first
    if not isinstance(image, Image.Image):
        raise TypeError("it gave neither images nor the frames of a video")
    return image.size, len(frames) if frames else None


def _conventions(model: HollowModel) -> Iterator[Conventions]:
    """Yield the ways to call a pipeline, with its own defaults first."""
    control = "control_image" if "control_image" in model.defaults else "image"
    controls: list[str | None] = [control] if "controlnet" in model.networks else [None]
    if control == "control_image" and control not in controls:
        controls.append(control)
    for argument in controls:
        yield Conventions(argument)
        if model.defaults.get("use_resolution_binning"):  # Some pipelines then return another size than was asked for.
            yield Conventions(argument, (("use_resolution_binning", False),))


def first_trial(model: HollowModel) -> Trial:
    """Record a small call that works. If none does, raise the error of the one that came furthest."""
    errors: dict[int, Exception] = {}
    frame_counts = [_FEW_FRAMES, None] if "num_frames" in model.defaults else [None]
    for size in _SIZES:
        for conventions in _conventions(model):
            for frames in frame_counts:
                recording = Recording(model.networks)
                try:
                    with recording.watching():
                        output = model.call(model.arguments(conventions, size, frames, STEPS), recording.watch)
                    result_size, result_frames = size_and_frames(output)
                except Exception as error:
                    errors.setdefault(len(recording.operations), error)
                    continue
                if size in (None, result_size):
                    return Trial(conventions, result_size, frames, result_frames, recording, output)
    raise errors[max(errors)]


def decoding_of(trial: Trial) -> NetworkRun | None:
    """Return the run of the autoencoder that decoded the image or video, or None if the model works on pixels."""
    decodings = [run for run in trial.recording.network_runs if run.method == "decode" and _pixels_in(run) is not None]
    return max(decodings, key=lambda run: _pixels_in(run).numel(), default=None)


def _pixels_in(run: NetworkRun) -> Any:
    tensors = (leaf for leaf in tree_leaves(run.output) if isinstance(leaf, Tensor))
    return next((tensor for tensor in tensors if tensor.ndim >= 4 and tensor.shape[1] in (3, 4)), None)


def output_facts(model: HollowModel, trial: Trial, denoiser: str) -> tuple[OutputFacts, int]:
    """Return the facts about a pipeline's results, and its default number of steps."""
    defaults = _defaults(model, trial, denoiser)
    frames = defaults.get("num_frames", trial.frames) if (trial.frames or 1) > 1 else None
    factor, temporal_factor = _factors(trial)
    facts = OutputFacts(
        size=(defaults["width"], defaults["height"]),
        multiple=_multiple(model, trial, factor),
        is_size_free=trial.size in _SIZES,
        factor=factor,
        frames=frames,
        temporal_factor=temporal_factor,
        fps=_fps(model) if frames else None,
        sample_rate=_sample_rate(model, trial),
    )
    return facts, defaults["num_inference_steps"]


def _defaults(model: HollowModel, trial: Trial, denoiser: str) -> dict[str, int]:
    """Return the pipeline's default size, frames and steps, which some pipelines work out only during a call."""
    try:
        resolved = model.resolve(model.arguments(trial.conventions, None, None, None), denoiser)
    except Exception:  # It has no default size.
        resolved = model.resolve(model.arguments(trial.conventions, trial.size, None, None), denoiser)
        resolved |= {"width": _USUAL_SIDE, "height": _USUAL_SIDE}
    declared = {name: value for name in RESOLVED if (value := model.defaults.get(name))}
    defaults = {"width": _USUAL_SIDE, "height": _USUAL_SIDE} | resolved | declared
    if "num_inference_steps" not in defaults:
        raise InputError("it has no default number of steps")
    return defaults


def _factors(trial: Trial) -> tuple[int, int | None]:
    """Return how much the autoencoder enlarges a side, and the frames for each latent frame after the first."""
    decoding = decoding_of(trial)
    latents = decoding and next(iter(decoding.args), None)
    if decoding is None or not isinstance(latents, Tensor) or latents.ndim < 4:
        return 1, None
    pixels = _pixels_in(decoding)
    factor = max(1, pixels.shape[-1] // latents.shape[-1])
    if latents.ndim < 5 or latents.shape[2] < 2 or pixels.shape[2] != trial.frames:
        return factor, None
    temporal_factor, rest = divmod(pixels.shape[2] - 1, latents.shape[2] - 1)
    return factor, None if rest else temporal_factor


def _just_run(name: str, method: str, run: Callable[[], Any], *_: object) -> Any:
    return run()


def _multiple(model: HollowModel, trial: Trial, factor: int) -> int:
    """Return the smallest step in width and height that the pipeline follows without rounding or refusing."""
    known = math.gcd(*trial.size)
    multiple = factor
    while multiple < known:
        size = trial.size[0] + multiple, trial.size[1] - multiple
        with suppress(Exception):
            output = model.call(model.arguments(trial.conventions, size, trial.asked_frames, STEPS), _just_run)
            if size_and_frames(output)[0] == size:
                return multiple
        multiple *= 2
    return known


def _fps(model: HollowModel) -> int | None:
    """Return the frame rate that a pipeline declares, or at which the examples in diffusers' docstrings play it."""
    pipeline = model.pipeline()
    declared = [*map(model.defaults.get, FPS_ARGUMENTS), getattr(pipeline, "fps", None)]
    if rate := next((value for value in declared if isinstance(value, int | float)), None):
        return round(rate)
    # A modular pipeline has no example, but the classic ones of the same model are in a package of the same name.
    package = getattr(diffusers.pipelines, type(pipeline).__module__.split(".")[2], None)
    siblings = (getattr(package, name) for name in getattr(package, "__all__", ()) if name.endswith("Pipeline"))
    for cls in itertools.chain([type(pipeline)], siblings):
        if match := re.search(r"export_to_video\(.*fps=(\d+)", cls.__call__.__doc__ or ""):
            return int(match[1])
    return None


def _sample_rate(model: HollowModel, trial: Trial) -> int | None:
    """Return the sample rate in a pipeline's output, or else in the config of the network that made the sound."""
    audio = output_named(trial.output, "audio")
    if audio is None:
        return None
    if rate := output_named(trial.output, *_RATE_KEYS):
        return int(rate)
    for run in reversed(trial.recording.network_runs):
        config = getattr(model.networks[run.name], "config", None)
        is_maker = any(
            isinstance(leaf, Tensor) and leaf.shape[-1] == audio.shape[-1] for leaf in tree_leaves(run.output)
        )
        if is_maker and (rate := output_named(config, *_RATE_KEYS)):
            return int(rate)
    raise InputError("it generates sound, but does not say at which sample rate")
