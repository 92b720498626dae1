"""Passing a request's settings to a pipeline that has no family, and refusing those that it cannot take."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from diffloom.errors import InputError
from diffloom.families.derived.facts import Facts
from diffloom.families.derived.outputs import FPS_ARGUMENTS
from diffloom.families.derived.trial import HollowModel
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
        return self.call_names["guidance"] in self._facts.defaults

    def defaults(self, source: Source) -> dict[str, Any]:
        """Return the defaults that the pipeline works out only during a call."""
        frames = {"frames": self._facts.output.frames} if self._facts.output.frames else {}
        return {"steps": int(self._facts.defaults["num_inference_steps"] or 0), **frames}

    def more_arguments(self, pipeline: object, sampling: Sampling, count: int) -> dict[str, None]:
        """Switch off a guidance schedule if the request has a guidance of its own."""
        return {} if sampling.guidance is None else dict.fromkeys(self._facts.per_step_arguments)

    def adjust(self, source: Source, sampling: Sampling) -> Sampling:
        """Refuse the settings that the pipeline would ignore or reject, and take over its rounding of the frames."""
        self._refuse_unsupported(sampling)
        if (sampling.true_cfg or 1) > 1 and sampling.true_cfg != self._facts.defaults.get("true_cfg_scale"):
            sampling = replace(sampling, negative=sampling.negative or "")  # Without one, guidance would stay off.
        if sampling.has_last_frame is None and sampling.frames:  # The request is not complete yet.
            return sampling
        frames = self._resolve((sampling.width, sampling.height), sampling.frames)
        return replace(sampling, frames=frames) if sampling.frames else sampling

    def _refuse_unsupported(self, sampling: Sampling) -> None:
        facts = self._facts
        fps = facts.output.fps
        has_fixed_fps = facts.output.sample_rate and "fps" not in self.call_names
        has_other_steps = sampling.steps != facts.defaults["num_inference_steps"]
        refusals = {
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

    def _resolve_by_trial(self, size: tuple[int, int], frames: int | None) -> int | None:
        """Return the number of frames that the pipeline would make, or pass on its reason for refusing the call."""
        if not frames:  # Any size that is a multiple has been seen to work.
            return None
        model = self._hollow()
        try:
            arguments = model.arguments(self._facts.conventions, size, frames, None)
            return model.resolve(arguments, self._facts.denoiser.names[0]).get("num_frames", frames)
        except ValueError as error:
            raise InputError.about(
                "{title} refuses this video ({error}); change $frames or $size", title=self._title, error=str(error)
            ) from None
