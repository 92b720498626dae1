"""Turning diffloom's sampling settings into the arguments of a model's stock pipeline."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from diffloom.errors import InputError
from diffloom.interop.a1111.samplers import parse_scheduler
from diffloom.runtime.pipelines import call_defaults, is_modular

if TYPE_CHECKING:  # The launcher checks options too, and imports no model code.
    from diffloom.assembly.model import Model
    from diffloom.runtime.stock import Pipeline, Scheduler
    from diffloom.spec import FewStepSettings, ModelSpec, Sampling


def with_defaults(model: "Model", sampling: "Sampling") -> "Sampling":
    """Fill in the missing settings from the preset, or else from the pipeline's defaults. Raise on unsupported ones."""
    spec = model.family.pipelines
    cls = model.pipeline_class(sampling.task)
    parameters = model.call_defaults(sampling.task)
    names = {**spec.call_names, "negative": "negative_prompt", "strength": "strength"}
    defaults = {
        ours: parameters[theirs] for ours, theirs in names.items() if theirs in parameters and hasattr(sampling, ours)
    }
    if sampling.task == "text" and is_modular(cls):  # It has the inputs of all its tasks.
        defaults.pop("strength", None)
    if sampling.true_cfg is not None and "true_cfg" not in spec.call_names:
        raise InputError.about(
            "{title} always runs both guidance branches; leave out $true_cfg, and use $guidance",
            title=model.family.title,
        )
    if sampling.true_cfg is not None and "true_cfg" not in defaults:
        raise InputError.about(
            "{name} has no separate setting for classifier-free guidance; leave out $true_cfg", name=cls.__name__
        )
    defaults |= spec.defaults(model.source)
    preset = sampling.preset or model.preset
    needed = {"steps": preset_steps(preset, sampling.strength or defaults.get("strength")), "guidance": preset.guidance}
    defaults |= {name: value for name, value in needed.items() if value is not None}
    missing = {name: value for name, value in defaults.items() if getattr(sampling, name) is None}
    return spec.adjust(model.source, replace(sampling, preset=preset, **missing))


def preset_steps(preset: "FewStepSettings", strength: float | None) -> int | None:
    """Return a few-step preset's number of steps, increased if img2img at this strength would run none of them."""
    if preset.steps and strength and preset.steps * strength < 1:
        return math.floor(1 / strength) + 1
    return preset.steps


def preset_arguments(preset: "FewStepSettings", scheduler: "Scheduler") -> dict[str, object]:
    """Return the preset's `eta` as a pipeline argument, but only for the scheduler that the preset names."""
    is_presets_scheduler = parse_scheduler(type(scheduler).__name__)[0] == preset.scheduler
    return {"eta": preset.eta} if is_presets_scheduler and preset.eta is not None else {}


def call_arguments(family: "ModelSpec", pipeline: "Pipeline", sampling: "Sampling", count: int) -> dict[str, object]:
    """Return the pipeline's arguments for a batch of `count` images, apart from the prompts and any input images."""
    spec = family.pipelines
    more = spec.more_arguments(pipeline, sampling, count)
    arguments = {
        **{theirs: getattr(sampling, ours) for ours, theirs in spec.call_names.items() if hasattr(sampling, ours)},
        "width": sampling.width,
        "height": sampling.height,
        "strength": sampling.strength,
        "negative_prompt": None if sampling.negative is None else [sampling.negative] * count,
        **spec.fixed_arguments,
        **more,
        **(preset_arguments(sampling.preset, pipeline.scheduler) if sampling.preset else {}),
        **{spec.call_names[name]: value for name, value in sampling.extra},
    }
    parameters = call_defaults(pipeline)
    if is_modular(pipeline) or family.is_derived:  # It may take None as a value, or only one negative prompt.
        arguments |= {"negative_prompt": sampling.negative}
        arguments = {name: value for name, value in arguments.items() if value is not None or name in more}
    return {name: value for name, value in arguments.items() if name in parameters}


def runs_both_branches(model: "Model", sampling: "Sampling") -> bool:
    """Return whether these settings use classifier-free guidance, and so also run the unconditional branch."""
    spec = model.family.pipelines
    if "true_cfg" in spec.call_names:
        return (sampling.true_cfg or 1) > 1
    is_on = sampling.guidance is None or sampling.guidance > spec.guidance_is_off_at
    return is_on and not spec.ignores_guidance(model.source)


def a1111_guidance(model: "Model", sampling: "Sampling") -> dict[str, float]:
    """Return the guidance in A1111's terms, where `cfg_scale` is classifier-free guidance and 1 turns it off."""
    spec = model.family.pipelines
    if "true_cfg" in spec.call_names:
        return {"cfg_scale": max(1.0, sampling.true_cfg or 1), "distilled_cfg_scale": sampling.guidance}
    if sampling.guidance is None:  # The pipeline takes none, or has a schedule.
        return {}
    is_guided = runs_both_branches(model, sampling)
    return {"cfg_scale": round(sampling.guidance + 1 - spec.guidance_is_off_at, 6) if is_guided else 1.0}
