"""From diffloom's sampling settings to the arguments of a model's stock pipeline."""

import inspect
import math
from dataclasses import replace
from typing import TYPE_CHECKING

from diffloom.errors import InputError
from diffloom.interop.a1111.samplers import parse_scheduler

if TYPE_CHECKING:  # The launcher checks options too, and imports no model code.
    from diffloom.assembly.model import Model
    from diffloom.runtime.stock import Pipeline, Scheduler
    from diffloom.spec import FewStepSettings, ModelSpec, Sampling


def with_defaults(model: "Model", sampling: "Sampling") -> "Sampling":
    """Fill in the preset's settings and then the pipeline's defaults, and refuse the settings that it does not take."""
    title, spec, cls = model.family.title, model.family.pipelines, model.pipeline_class(sampling.task)
    defaults = inspect.signature(cls.__call__).parameters
    names = {ours: theirs for ours, theirs in spec.call_names.items() if theirs in defaults}
    if sampling.true_cfg is not None and "true_cfg" not in spec.call_names:
        raise InputError(f"{title} always runs both guidance branches; use --guidance, not --true-cfg")
    if sampling.true_cfg is not None and "true_cfg" not in names:
        raise InputError(f"{cls.__name__} has one guidance branch; leave out --true-cfg")
    if sampling.guidance_rescale is not None and "guidance_rescale" not in names:
        raise InputError(f"{title}'s pipeline does not rescale guidance; leave out --guidance-rescale")
    names |= {"negative": "negative_prompt", "strength": "strength"}
    usual = {ours: defaults[theirs].default for ours, theirs in names.items() if theirs in defaults}
    usual |= spec.defaults(model.source)
    preset = sampling.preset or model.preset
    needed = {"steps": preset_steps(preset, sampling.strength or usual.get("strength")), "guidance": preset.guidance}
    usual |= {name: each for name, each in needed.items() if each is not None}
    missing = {name: each for name, each in usual.items() if getattr(sampling, name) is None}
    return spec.adjust(model.source, replace(sampling, preset=preset, **missing))


def preset_steps(preset: "FewStepSettings", strength: float | None) -> int | None:
    """Return a preset's steps, raised if image-to-image at this strength would run none of them."""
    if preset.steps and strength and preset.steps * strength < 1:
        return math.floor(1 / strength) + 1
    return preset.steps


def preset_arguments(preset: "FewStepSettings", scheduler: "Scheduler") -> dict[str, object]:
    """Return the call's arguments for a preset's own scheduler. Another would read them otherwise."""
    is_own = parse_scheduler(type(scheduler).__name__)[0] == preset.scheduler
    return {"eta": preset.eta} if is_own and preset.eta is not None else {}


def call_arguments(family: "ModelSpec", pipeline: "Pipeline", sampling: "Sampling", rows: int) -> dict[str, object]:
    """Return the pipeline's arguments, apart from the prompts and any input images."""
    spec, taken = family.pipelines, inspect.signature(pipeline.__call__).parameters
    arguments = {theirs: getattr(sampling, ours) for ours, theirs in spec.call_names.items()}
    arguments |= {"width": sampling.width, "height": sampling.height, "strength": sampling.strength}
    arguments |= {"negative_prompt": None if sampling.negative is None else [sampling.negative] * rows}
    arguments |= {**spec.fixed_arguments, **spec.more_arguments(pipeline, sampling, rows)}
    arguments |= preset_arguments(sampling.preset, pipeline.scheduler) if sampling.preset else {}
    return {name: value for name, value in arguments.items() if name in taken}


def runs_both_branches(model: "Model", sampling: "Sampling") -> bool:
    spec = model.family.pipelines
    if "true_cfg" in spec.call_names:
        return (sampling.true_cfg or 1) > 1
    return sampling.guidance > spec.guidance_is_off_at and not spec.ignores_guidance(model.source)


def a1111_guidance(model: "Model", sampling: "Sampling") -> dict[str, float]:
    """Return the guidance as A1111 counts it: `cfg_scale` is the second branch's, and 1 turns that off."""
    spec = model.family.pipelines
    if "true_cfg" in spec.call_names:
        return {"cfg_scale": max(1.0, sampling.true_cfg or 1), "distilled_cfg_scale": sampling.guidance}
    is_on = runs_both_branches(model, sampling)
    return {"cfg_scale": round(sampling.guidance + 1 - spec.guidance_is_off_at, 6) if is_on else 1.0}
