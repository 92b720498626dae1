"""The noise levels of Qwen-Image 2.1, of its Turbo variant and of its few-step LoRAs."""

from collections.abc import Mapping

import numpy as np
import torch

from diffloom.families.shared import joint
from diffloom.spec import Config, FewStepSettings, Flow, Pipeline, Preset, Source

_OWN_SIGMAS = "sample_sigmas"
"""The key in `model_index.json` for the noise levels that a checkpoint was distilled for."""
TURBO_SIGMAS = 1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568


def _shift(scheduler: Config, latents: torch.Size) -> float:
    """Return the shift for an image's number of tokens. Each position of the latents is a token."""
    return joint.FLOW.shift(scheduler, torch.Size(side * joint.PATCH for side in latents[-2:]))


FLOW = Flow(shift=_shift, shifts_by_size=True)


def defaults(source: Source) -> Mapping[str, float]:
    """Return the number of steps of a checkpoint that has its own noise levels."""
    sigmas = source.index.get(_OWN_SIGMAS)
    return {"steps": len(sigmas)} if sigmas else {}


def sigmas_for(pipeline: Pipeline, steps: int) -> list[float] | None:
    """Return a checkpoint's own noise levels, resampled to this many steps. The pipeline would ignore the number."""
    if not (own := pipeline.config.get(_OWN_SIGMAS)):
        return None
    return np.interp(np.arange(steps) * len(own) / steps, np.arange(len(own) + 1), [*own, 0]).tolist()


def _euler(sigmas: tuple[float, ...], shift: float = 1.0) -> FewStepSettings:
    return FewStepSettings(steps=len(sigmas), guidance=1.0, scheduler="euler", shift=shift, sigmas=sigmas)


PRESETS = (
    # Its authors shift by the image's size. At 1024x1024 that is 2.
    Preset(
        name="viggle",
        checkpoints=("viggle",),
        loras=("viggle turbo + Nstep",),
        settings=_euler((1.0, 0.9375, 0.875, 0.75, 0.5, 0.25), shift=2.0),
    ),
    Preset(name="pruna-5", loras=("p qwen image + 5step",), settings=_euler((1.0, 0.94, 6 / 7, 2 / 3, 0.4))),
    Preset(name="pruna", loras=("p qwen image + Nstep",), settings=FewStepSettings(steps=8, guidance=1.0, shift=2.0)),
    Preset(
        name="turbo",
        checkpoints=("turbo",),
        loras=("qwen ... turbo",),
        shows_in_configs=lambda source: source.index.get(_OWN_SIGMAS) == list(TURBO_SIGMAS),
        settings=_euler(TURBO_SIGMAS),
    ),
)
