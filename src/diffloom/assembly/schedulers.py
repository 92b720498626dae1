"""Choosing a scheduler by name, and keeping the model's noise schedule in it."""

import copy
import inspect
import math
from typing import Any

import diffusers
import torch

from diffloom.assembly.model import Model
from diffloom.core.errors import InputError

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


def make_scheduler(model: Model, name: str) -> Any:
    """A scheduler from a short name, or from the name of a diffusers class."""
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
    level: dict[str, float] = {}
    if is_flow and cls is not own:
        # The two kinds of flow scheduler store the same shift under different names.
        shift = config.get("flow_shift", config.get("shift", 1.0))
        carried = {"shift": shift, "flow_shift": shift, "use_flow_sigmas": True, "prediction_type": "flow_prediction"}
        if model.family.shifts_by_size and not config.get("use_dynamic_shifting"):
            # The others insist on using the pipeline's shift, so make that the same at every size.
            carried["use_dynamic_shifting"] = True
            level = {"base_shift": math.log(shift), "max_shift": math.log(shift)}
        accepted = inspect.signature(cls.__init__).parameters
        changes = {key: value for key, value in carried.items() if key in accepted} | changes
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
