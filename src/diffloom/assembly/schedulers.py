"""Choosing a scheduler by name, and keeping the model's noise schedule in it."""

import copy
import inspect
import math
from contextlib import suppress
from typing import Any

import diffusers
import torch

from diffloom.assembly.model import Model
from diffloom.core.errors import InputError
from diffloom.core.logs import log

_FEW_STEPS = 8
_DPM = "DPMSolverMultistepScheduler"
_FLOW_EULER = "FlowMatchEulerDiscreteScheduler"

Choices = dict[str, tuple[str, dict[str, Any]]]

_SHARED: Choices = {
    "dpmpp-2m": (_DPM, {"algorithm_type": "dpmsolver++"}),
    "dpmpp-2m-sde": (_DPM, {"algorithm_type": "sde-dpmsolver++"}),
    "unipc": ("UniPCMultistepScheduler", {}),
}
_FOR_DIFFUSION: Choices = _SHARED | {
    "ddim": ("DDIMScheduler", {}),
    "ddpm": ("DDPMScheduler", {}),
    "dpmpp-2m-karras": (_DPM, {"algorithm_type": "dpmsolver++", "use_karras_sigmas": True}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "lcm": ("LCMScheduler", {}),
    "lms": ("LMSDiscreteScheduler", {}),
    "pndm": ("PNDMScheduler", {}),
}
_FOR_FLOW: Choices = _SHARED | {"euler": (_FLOW_EULER, {}), "euler-a": (_FLOW_EULER, {"stochastic_sampling": True})}
_OTHER_SPELLINGS = {"euler-ancestral": "euler-a", "dpm++": "dpmpp-2m", "dpmpp": "dpmpp-2m", "dpm++2m": "dpmpp-2m"}


def make_scheduler(model: Model, name: str | None = None, spacing: str | None = None) -> Any:
    """The model's own scheduler, or one from a short name or the name of a diffusers class."""
    stored = model.source.config_of("scheduler")
    has_zero_snr = stored.get("rescale_betas_zero_snr", False)
    if has_zero_snr and not name and not _takes(model.source.class_of("scheduler"), "rescale_betas_zero_snr"):
        log.info("using the scheduler euler, since the base model's cannot keep this model's zero terminal SNR")
        name = "euler"
    scheduler = _by_name(model, name) if name else model.source.load_helper("scheduler")
    changes: dict[str, Any] = {}
    if has_zero_snr:
        if not _takes(type(scheduler), "rescale_betas_zero_snr"):
            raise InputError(
                f"{name} cannot keep this model's zero terminal SNR; use euler, euler-a, ddim, dpmpp-2m or unipc"
            )
        # Such a model must start from pure noise (Lin et al. 2024), and leading steps do not.
        is_leading = (
            scheduler.config.get("timestep_spacing") == "leading" or stored.get("timestep_spacing") == "leading"
        )
        changes = {"rescale_betas_zero_snr": True, **({"timestep_spacing": "trailing"} if is_leading or name else {})}
    if spacing:
        if (
            model.family.is_flow
            or type(scheduler).__name__ == "LCMScheduler"
            or not _takes(type(scheduler), "timestep_spacing")
        ):
            raise InputError(
                f"{type(scheduler).__name__} spaces this model's steps in its own way; leave out --spacing"
            )
        changes["timestep_spacing"] = spacing
    return type(scheduler).from_config(scheduler.config, **changes) if changes else scheduler


def scheduler_names(model: Model) -> list[str]:
    """The short ones that this model takes."""
    found = []
    for name in sorted(_FOR_FLOW if model.family.is_flow else _FOR_DIFFUSION):
        with suppress(InputError):
            make_scheduler(model, name)
            found.append(name)
    return found


def _takes(cls: Any, setting: str) -> bool:
    return setting in inspect.signature(cls.__init__).parameters


def _by_name(model: Model, name: str) -> Any:
    is_flow, own = model.family.is_flow, model.source.class_of("scheduler")
    choices = _FOR_FLOW if is_flow else _FOR_DIFFUSION
    classes = {class_name for class_name, _ in choices.values()} | {own.__name__}
    classes |= set() if is_flow else set(own._compatibles) - {"EDMEulerScheduler"}
    short = name.lower().replace("_", "-")
    short = _OTHER_SPELLINGS.get(short, short)
    if short not in choices and name not in classes:
        raise InputError(
            f"{model.family.title} has no scheduler {name!r}; choose from {', '.join(sorted(choices))}, "
            "or give the name of a diffusers class that suits the model"
        )
    class_name, changes = choices.get(short, (name, {}))
    cls, config = getattr(diffusers, class_name), dict(model.source.load_helper("scheduler").config)
    if model.family.gives_sigmas and "sigmas" not in inspect.signature(cls.set_timesteps).parameters:
        raise InputError(
            f"{model.family.title}'s pipeline chooses the noise levels, which {name} cannot take; use euler"
        )
    level: dict[str, float] = {}
    if is_flow and cls is not own:
        # The two kinds of flow scheduler store the same shift under different names.
        shift = config.get("flow_shift", config.get("shift", 1.0))
        carried = {"shift": shift, "flow_shift": shift, "use_flow_sigmas": True, "prediction_type": "flow_prediction"}
        if model.family.shifts_by_size and not config.get("use_dynamic_shifting"):
            # The others insist on using the pipeline's shift, so make that the same at every size.
            carried["use_dynamic_shifting"] = True
            level = {"base_shift": math.log(shift), "max_shift": math.log(shift)}
        changes = {key: value for key, value in carried.items() if _takes(cls, key)} | changes
    try:
        scheduler = cls.from_config(config, **changes)
    except ImportError as error:
        raise InputError(f"the scheduler {name} is not installed: {' '.join(str(error).split())}") from None
    scheduler.register_to_config(**level)
    return scheduler


def check_steps(model: Model, scheduler: Any, steps: int) -> None:
    """Diffusion schedulers have limits of their own, some of which show only in a step. So try them all."""
    if model.family.is_flow:
        return
    trial, sample = copy.deepcopy(scheduler), torch.ones(1, 1, 1, 1)
    try:
        with torch.random.fork_rng(devices=[]):
            trial.set_timesteps(steps)
            for timestep in trial.timesteps:
                trial.step(trial.scale_model_input(sample, timestep), timestep, sample)
    except (ValueError, IndexError) as error:
        raise InputError(
            f"{type(scheduler).__name__} cannot run {steps} steps ({error}); use another number, or another scheduler"
        ) from None
    first = float(trial.timesteps[0])
    if (
        steps <= _FEW_STEPS
        and trial.config.get("timestep_spacing") == "leading"
        and first < 0.95 * trial.config.num_train_timesteps
    ):
        log.warning(
            "%d step(s) start at timestep %d, short of pure noise; Turbo and Lightning models need --spacing trailing",
            steps,
            first,
        )
