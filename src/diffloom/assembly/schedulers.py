"""Making a diffusers scheduler from a sampler's name, while keeping the model's own noise schedule."""

import copy
import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import diffusers
import torch

from diffloom.assembly.model import Model
from diffloom.assembly.noise_levels import borrow_noise_levels, complete_flow_scheduler, fix_noise_levels
from diffloom.errors import InputError, Message
from diffloom.interop.a1111.samplers import OWN_STEPS, SCHEDULES, parse_scheduler
from diffloom.io.logs import log
from diffloom.optimize.scheduler_waits import avoid_waits
from diffloom.runtime.stock import Scheduler
from diffloom.spec import FewStepSettings

_FEW_STEPS = 8
_DPM = "DPMSolverMultistepScheduler"
_SDE = {"algorithm_type": "sde-dpmsolver++"}
_FLOW_EULER = "FlowMatchEulerDiscreteScheduler"

Samplers = dict[str, tuple[str, dict[str, Any]]]
"""The scheduler class and the config changes for each sampler, by its short name."""

_SHARED: Samplers = {
    "dpmpp-2m": (_DPM, {"algorithm_type": "dpmsolver++"}),
    "dpmpp-2m-sde": (_DPM, _SDE),
    "unipc": ("UniPCMultistepScheduler", {}),
}
_FOR_DIFFUSION: Samplers = _SHARED | {
    "ddim": ("DDIMScheduler", {}),
    "ddpm": ("DDPMScheduler", {}),
    "deis": ("DEISMultistepScheduler", {}),
    "dpm2": ("KDPM2DiscreteScheduler", {}),
    "dpm2-a": ("KDPM2AncestralDiscreteScheduler", {}),
    "dpmpp-2m-sde-heun": (_DPM, _SDE | {"solver_type": "heun"}),
    "dpmpp-3m-sde": (_DPM, _SDE | {"solver_order": 3}),
    "dpmpp-sde": ("DPMSolverSinglestepScheduler", _SDE | {"lower_order_final": True}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "lcm": ("LCMScheduler", {}),
    "lms": ("LMSDiscreteScheduler", {}),
    "pndm": ("PNDMScheduler", {}),
    "tcd": ("TCDScheduler", {}),
}
_FOR_FLOW: Samplers = _SHARED | {
    "ddim": (_DPM, {"algorithm_type": "dpmsolver++", "solver_order": 1}),
    "euler": (_FLOW_EULER, {}),
    "euler-a": (_FLOW_EULER, {"stochastic_sampling": True}),
}
_SCHEDULE_KEYS = "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"


def make_scheduler(
    model: Model,
    name: str | None = None,
    spacing: str | None = None,
    shift: float | None = None,
    *,
    stored_changes: Mapping[str, object] | None = None,
    preset: FewStepSettings | None = None,
) -> Scheduler:
    """Return a new scheduler: the model's own, or the one with a short name or the name of a diffusers class.

    The `preset` fills in whichever of the name, the spacing and the shift are not given. `stored_changes` override
    the model's scheduler config, as when training has changed the prediction type.
    """
    if model.family.is_derived:
        if name or spacing or shift:
            raise InputError.about(
                "{title} has no family in diffloom, so it runs only its own scheduler; leave out $scheduler and $shift",
                title=model.family.title,
            )
        return model.load_helper("scheduler")
    preset = preset or FewStepSettings()
    name, spacing, shift = scheduler_choice(preset, name, spacing, shift)
    changes = {"prediction_type": preset.prediction_type} if preset.prediction_type else {}
    scheduler = _configured(model, name, spacing, shift, {**changes, **(stored_changes or {})})
    if preset.scheduler and parse_scheduler(str(name)) == (preset.scheduler, None) and shift == preset.shift:
        fix_noise_levels(scheduler, preset.timesteps, preset.sigmas)
    avoid_waits(scheduler)
    return scheduler


def scheduler_choice(
    preset: FewStepSettings, name: str | None, spacing: str | None, shift: float | None
) -> tuple[str | None, str | None, float | None]:
    """Return the scheduler's name, spacing and shift: the user's, or else the preset's."""
    name = name or preset.scheduler
    has_own_steps = name is not None and parse_scheduler(name)[0] in OWN_STEPS
    return name, spacing or (None if has_own_steps else preset.spacing), shift or preset.shift


def _configured(
    model: Model,
    name: str | None,
    spacing: str | None,
    shift: float | None,
    changes: dict[str, Any],
) -> Scheduler:
    """Create the named scheduler with this timestep spacing and shift. `changes` overrides more of its config."""
    schedule = parse_scheduler(name)[1] if name else None
    shift = shift or (model.family.flow.authors_shift(model.source) if model.family.flow else None)
    if shift is not None and not model.family.flow:
        raise InputError.about(
            "{title} is not a flow model, so its schedule has no shift; leave out $shift", title=model.family.title
        )
    stored = {**model.source.config_of("scheduler"), **changes}
    has_zero_snr = stored.get("rescale_betas_zero_snr", False)
    if has_zero_snr and not name and not _takes(model.source.class_of("scheduler"), "rescale_betas_zero_snr"):
        log.info("using the scheduler euler, since the base model's cannot keep this model's zero terminal SNR")
        name = "euler"
    scheduler = _by_name(model, name) if name else model.source.load_helper("scheduler")
    if has_zero_snr:
        if not _takes(type(scheduler), "rescale_betas_zero_snr"):
            raise InputError(
                f"{name} cannot keep this model's zero terminal SNR; use euler, euler-a, ddim, dpmpp-2m or unipc"
            )
        # Such a model must start from pure noise (Lin et al. 2024), and leading spacing does not.
        if name or "leading" in (scheduler.config.get("timestep_spacing"), stored.get("timestep_spacing")):
            changes["timestep_spacing"] = "trailing"
        changes["rescale_betas_zero_snr"] = True
    if spacing:
        if model.family.flow or not _takes_spacing(scheduler):
            raise InputError.about(
                "{name} spaces this model's steps in its own way; leave out $spacing", name=type(scheduler).__name__
            )
        changes["timestep_spacing"] = spacing
    if model.family.flow:
        return _for_flow(model, scheduler, str(name), schedule, shift)
    if schedule and not _supports_schedule(scheduler, schedule):
        raise InputError(
            f"{type(scheduler).__name__} cannot follow the {schedule} schedule; "
            f"remove the schedule from the name {name!r}"
        )
    if schedule == "sgm-uniform":
        changes["timestep_spacing"] = spacing or "trailing"
        changes |= {key: False for key, is_on in scheduler.config.items() if is_on and key in _SCHEDULE_KEYS}
    elif schedule and _takes(type(scheduler), f"use_{schedule}_sigmas"):
        changes |= {key: key == f"use_{schedule}_sigmas" for key in _SCHEDULE_KEYS}
    elif schedule:
        scheduler = _changed(scheduler, **changes)
        lender = _from_config(diffusers.EulerDiscreteScheduler, scheduler.config, **{f"use_{schedule}_sigmas": True})
        return borrow_noise_levels(scheduler, lender)
    return _changed(scheduler, **changes)


def _for_flow(model: Model, scheduler: Scheduler, name: str, schedule: str | None, shift: float | None) -> Scheduler:
    """Return the scheduler with a flow model's shift and schedule applied."""
    if schedule not in (None, "beta", "sgm-uniform"):  # A flow model's own steps are uniform already.
        raise InputError(
            f"the {schedule} schedule does not suit {model.family.title}, which is a flow model; "
            f"remove the schedule from the name {name!r}"
        )
    if shift is not None:
        fixed = {"shift": shift, "flow_shift": shift, "use_dynamic_shifting": False, "shift_terminal": None}
        scheduler = _changed(scheduler, **_taken_by(type(scheduler), fixed))
    if not hasattr(scheduler, "scale_noise"):
        complete_flow_scheduler(scheduler, make_scheduler(model, "euler", shift=shift))
    if schedule == "beta":
        return borrow_noise_levels(scheduler, make_scheduler(model, "euler", shift=shift), is_beta=True)
    return scheduler


def _changed(scheduler: Scheduler, **changes: object) -> Scheduler:
    """Return a scheduler of the same class, with these changes to its config."""
    if not changes:
        return scheduler
    # A config keeps the keys of the class that it came from, and diffusers would now warn of each.
    cls = type(scheduler)
    foreign = {key: value for key, value in scheduler.config.items() if not (key.startswith("_") or _takes(cls, key))}
    changed = _from_config(
        cls, {key: value for key, value in scheduler.config.items() if key not in foreign}, **changes
    )
    changed.register_to_config(**foreign)
    return changed


def _from_config(cls: Any, config: Any, **changes: object) -> Scheduler:
    try:
        return cls.from_config(config, **changes)
    except ImportError as error:
        raise InputError(
            f"{cls.__name__} needs a package that is not installed; install it, or choose another scheduler: "
            f"{' '.join(str(error).split())}"
        ) from None


def _takes_spacing(scheduler: Scheduler) -> bool:
    return parse_scheduler(type(scheduler).__name__)[0] not in OWN_STEPS and _takes(type(scheduler), "timestep_spacing")


def scheduler_names(model: Model) -> list[str]:
    """List the scheduler names that this model accepts: each sampler alone, and with each schedule that it supports."""
    found = []
    is_flow = model.family.flow is not None
    for name in sorted(_FOR_FLOW if is_flow else _FOR_DIFFUSION):
        with suppress(InputError):
            scheduler = make_scheduler(model, name)
            schedules = ["beta"] if is_flow else [kind for kind in SCHEDULES if _supports_schedule(scheduler, kind)]
            found += [name, *(f"{name}-{schedule}" for schedule in schedules)]
    return found


def _supports_schedule(scheduler: Scheduler, schedule: str) -> bool:
    if schedule == "sgm-uniform":
        return _takes_spacing(scheduler)
    is_ancestral = isinstance(scheduler, diffusers.EulerAncestralDiscreteScheduler)
    return is_ancestral or _takes(type(scheduler), f"use_{schedule}_sigmas")


def _takes(cls: Any, setting: str) -> bool:
    return setting in inspect.signature(cls.__init__).parameters


def _taken_by(cls: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Filter config settings down to those that a scheduler class accepts."""
    return {key: value for key, value in settings.items() if _takes(cls, key)}


def _by_name(model: Model, name: str) -> Scheduler:
    """Return the scheduler with this short name or class name, configured like the model's own."""
    is_flow = model.family.flow is not None
    own = model.source.class_of("scheduler")
    choices = _FOR_FLOW if is_flow else _FOR_DIFFUSION
    classes = {class_name for class_name, _ in choices.values()} | {own.__name__}
    classes |= set() if is_flow else set(own._compatibles) - {"EDMEulerScheduler"}
    short = name if name.endswith("Scheduler") else parse_scheduler(name)[0]
    if short not in choices and name not in classes:
        raise InputError(
            f"{model.family.title} has no scheduler {name!r}; choose from {', '.join(sorted(choices))}, "
            f"which may end in {'-beta' if is_flow else ', '.join(f'-{schedule}' for schedule in SCHEDULES)}, "
            "or give the name of a diffusers class that suits the model"
        )
    class_name, changes = choices.get(short, (name, {}))
    cls = getattr(diffusers, class_name)
    config = dict(model.source.load_helper("scheduler").config)
    constant_shift: dict[str, float] = {}
    if is_flow and cls is not own:
        # The two kinds of flow scheduler store the same shift under different names.
        shift = config.get("flow_shift", config.get("shift", 1.0))
        carried = {"shift": shift, "flow_shift": shift, "use_flow_sigmas": True, "prediction_type": "flow_prediction"}
        if model.family.flow and model.family.flow.shifts_by_size and not config.get("use_dynamic_shifting"):
            # Multistep solvers always use the shift that the pipeline passes, so make that the same at every size.
            carried["use_dynamic_shifting"] = True
            constant_shift = {"base_shift": math.log(shift), "max_shift": math.log(shift)}
        changes = _taken_by(cls, carried) | changes
    scheduler = _from_config(cls, config, **changes)
    scheduler.register_to_config(**constant_shift)
    return scheduler


def check_steps(model: Model, scheduler: Scheduler, steps: int) -> None:
    """Raise if the scheduler cannot run this many steps, and warn if so few steps would not start from pure noise.

    Some limits of diffusion schedulers show only within a step, so this runs every step on one number.
    """
    if steps == 1 and scheduler.config.get("shift_terminal"):
        raise InputError.about(
            "{title} cannot run a single step, since its schedule fixes both its first and its last step; "
            "use $steps 2 or more{remedy}",
            title=model.family.title,
            remedy="" if model.family.is_derived else Message(", or set $shift"),
        )
    if model.family.flow or model.family.is_derived:
        return
    trial = copy.deepcopy(scheduler)
    sample = torch.ones(1, 1, 1, 1)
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
            "%d step(s) start at timestep %d, short of pure noise; "
            "a few-step model needs its --preset, or --spacing trailing",
            steps,
            first,
        )
