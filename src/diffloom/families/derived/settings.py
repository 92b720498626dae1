"""Passing a request's settings to a pipeline that has no family, and refusing those that it cannot take."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from diffloom.errors import InputError, Message
from diffloom.families.derived.facts import Facts
from diffloom.families.derived.outputs import FPS_ARGUMENTS
from diffloom.families.derived.trial import FOR_TWO_STEPS, HollowModel
from diffloom.spec import Sampling, Source

_MOST_REMEMBERED = 256


class StockSettings:
    """The mapping from diffloom's settings to the arguments that a stock pipeline declares."""

    def __init__(self, title: str, facts: Facts, hollow: Callable[[], HollowModel]) -> None:
        self._title = title
        self._facts = facts
        self._hollow = hollow
        self._resolve = functools.lru_cache(_MOST_REMEMBERED)(self._resolve_by_trial)

    @property
    def call_names(self) -> dict[str, str]:
        """The pipeline's argument for each setting that it takes."""
        taken = self._facts.defaults
        has_only_true_cfg = "true_cfg_scale" in taken and "guidance_scale" not in taken
        names = {
            "steps": "num_inference_steps",
            "guidance": "true_cfg_scale" if has_only_true_cfg else "guidance_scale",
        }
        optional = {
            "true_cfg": "true_cfg_scale",
            "guidance_2": "guidance_scale_2",
            "guidance_rescale": "guidance_rescale",
        }
        names |= {ours: theirs for ours, theirs in optional.items() if theirs in taken and theirs not in names.values()}
        if self._facts.output.frames:
            names["frames"] = "num_frames"
            if fps := next((theirs for theirs in FPS_ARGUMENTS if theirs in taken), None):
                names["fps"] = fps
        return names

    @property
    def takes_guidance(self) -> bool:
        return self.call_names["guidance"] in self._facts.defaults or bool(self._facts.per_step_arguments)

    def defaults(self, source: Source) -> dict[str, Any]:
        """Return the defaults that the pipeline works out only during a call."""
        frames = {"frames": self._facts.output.frames} if self._facts.output.frames else {}
        return {"steps": self._facts.steps, **frames}

    def more_arguments(self, pipeline: object, sampling: Sampling, count: int) -> dict[str, list[float] | None]:
        """Replace the pipeline's default schedules where they do not fit the request's steps or guidance."""
        arguments: dict[str, list[float] | None] = {}
        if sampling.steps != 2 and FOR_TWO_STEPS in self._facts.defaults:
            arguments[FOR_TWO_STEPS] = None
        if sampling.guidance is not None:
            takes_scale = self.call_names["guidance"] in self._facts.defaults
            schedule = None if takes_scale else [sampling.guidance] * sampling.steps
            arguments |= dict.fromkeys(self._facts.per_step_arguments, schedule)
        return arguments

    def adjust(self, source: Source, sampling: Sampling) -> Sampling:
        """Refuse the settings that the pipeline would ignore or reject, and take over its rounding of the frames."""
        self._refuse_unsupported(sampling)
        if (sampling.true_cfg or 1) > 1 and sampling.true_cfg != self._facts.defaults.get("true_cfg_scale"):
            sampling = replace(sampling, negative=sampling.negative or "")  # Without one, guidance would stay off.
        size = sampling.width, sampling.height
        steps = None if sampling.steps == self._facts.steps else sampling.steps
        if size == self._facts.output.size and self._facts.output.is_size_free and not (steps or sampling.frames):
            return sampling
        resolved = self._resolve(size, sampling.frames, steps)
        nearest = resolved.get("width", size[0]), resolved.get("height", size[1])
        if nearest != size and not self._facts.output.is_size_free:
            raise InputError.about(
                "{title} generates only some sizes; for this shape, use $size {size[0]}x{size[1]}",
                title=self._title,
                size=nearest,
            )
        return replace(sampling, frames=sampling.frames and resolved.get("num_frames", sampling.frames))

    def _refuse_unsupported(self, sampling: Sampling) -> None:
        facts = self._facts
        fps = facts.output.fps
        has_fixed_fps = facts.output.sample_rate and "fps" not in self.call_names
        has_other_steps = sampling.steps != facts.steps
        refusals = {
            "takes no number of steps; leave out $steps": has_other_steps
            and "num_inference_steps" not in facts.defaults,
            "takes no number of frames; leave out $frames": (
                sampling.frames != facts.output.frames and "num_frames" not in facts.defaults
            ),
            "takes no guidance; leave out $guidance": sampling.guidance is not None and not self.takes_guidance,
            "takes no negative prompt; leave out $negative": sampling.negative
            and "negative_prompt" not in facts.defaults,
            "has no family, so it cannot take $variation; leave it out": sampling.variation,
            "has a guidance schedule for its default steps only; give $guidance too, or leave out $steps": (
                facts.per_step_arguments and has_other_steps and sampling.guidance is None
            ),
            "makes its sound for {fps} frames a second; leave out $fps": has_fixed_fps and sampling.fps != fps,
            "does not say at which rate its videos play; give $fps": (
                sampling.frames and not sampling.fps and sampling.has_last_frame is not None
            ),
        }
        if reason := next(filter(refusals.get, refusals), None):
            raise InputError.about("{title} " + reason, title=self._title, fps=fps)

    def _resolve_by_trial(self, size: tuple[int, int], frames: int | None, steps: int | None) -> dict[str, int]:
        """Return the size and frames that the pipeline settles on, or pass on its reason for refusing them."""
        model = self._hollow()
        arguments = model.arguments(self._facts.conventions, size, frames, steps)
        try:
            return model.resolve(arguments, self._facts.denoiser.names[0], runs_it=size != self._facts.output.size)
        except (ValueError, RuntimeError) as error:
            raise InputError.about(
                "{title} refuses these settings ({error}); change {remedy}",
                title=self._title,
                error=str(error),
                remedy=Message("$frames, $size or $steps" if frames else "$size or $steps"),
            ) from None
