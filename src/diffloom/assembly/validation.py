"""Checking which options, components and splits can be combined, for every command and for the Python API."""

import dataclasses
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from diffloom.assembly.arguments import runs_both_branches
from diffloom.errors import InputError, field_named, nearest
from diffloom.io.logs import log
from diffloom.options import OPTION_NAMES, LoadOptions, Split
from diffloom.runtime.pipelines import constructor_names
from diffloom.split.stages import balanced_cuts, check_cuts

if TYPE_CHECKING:  # The launcher checks options too, and imports no model code.
    from diffloom.assembly.model import Model
    from diffloom.spec import Sampling


def check_options(options: LoadOptions) -> None:
    """Raise if the options do not suit their engine. This needs no model."""
    if options.engine != "onnx":
        if options.provider or options.graphs:
            raise InputError.about("$provider and $graphs need $engine onnx; use that engine, or leave them out")
        return
    conflicts = {
        "$engine onnx runs finished graphs, which $quantize, $step_cache, $fast and $offload cannot change; "
        "leave out those options, or use $engine eager": (
            options.quantize or options.quantize_text or options.step_cache or options.fast or options.offload
        ),
        "an ONNX graph has its own attention; leave out $attention_backend": options.attention_backend,
        "ONNX graphs are written in fp32 or fp16, not bf16; use $dtype fp32 or fp16": options.dtype == "bf16",
        "with $engine onnx, torch runs on the CPU, not on {device}; "
        "leave out $device, and choose the device with $provider": options.device not in ("auto", "cpu"),
        "the planner does not know an ONNX runtime's memory; leave out $max_memory": options.max_memory,
    }
    if template := next(filter(conflicts.get, conflicts), None):
        raise InputError.about(template, device=options.device)
    if options.split and (within_graph := options.split.tensor * options.split.sequence) > 1:
        reason = "the devices would have to exchange data within an ONNX graph"
        raise split_error(options.split, reason, tensor=1, sequence=1, stages=options.split.stages * within_graph)


def needs_a_family(title: str, option: str) -> InputError:
    """Build the error for an option that a model without a family cannot take."""
    return InputError.about(
        "{title} has no family in diffloom, so it cannot take {field}; leave it out",
        title=title,
        field=field_named(option),
    )


def check_clip_skip(model: "Model", number: int | None) -> None:
    """Raise if `clip_skip` is given for a model that has no text encoder whose last layers can be skipped."""
    if number and model.family.is_derived:
        raise needs_a_family(model.family.title, "clip_skip")
    if number and not any(encoder.skip_layers for encoder in model.family.text_encoders):
        raise InputError.about(
            "$clip_skip has no effect on {title}'s text encoders; leave out $clip_skip", title=model.family.title
        )


def check_derived(model: "Model", options: LoadOptions) -> None:
    """Refuse the options that need a family, for a model that has none, and say what else it lacks."""
    family: Any = model.family
    if not family.is_derived:
        return
    for name in ("scheduler", "spacing", "shift", "step_cache", "attention_slice", "attention_backend", "raw_prompts"):
        if getattr(options, name):
            raise needs_a_family(family.title, name)
    if options.vae_tiling:
        model.require_tiling()
    log.info("%s", family.lacks)


def check_components(model: "Model", options: LoadOptions, given: Mapping[str, object]) -> None:
    """Raise if a keyword of `load` is unknown, or if a loaded component conflicts with an option."""
    classes = map(model.pipeline_class, model.tasks)
    known = {name for cls in classes for name in constructor_names(cls, model.source.index)}
    known |= {*model.source.controlnets}
    if unknown := min(given.keys() - known, default=None):
        guess = nearest(unknown, [*known, *OPTION_NAMES, "revision", "variant", "base", "task", "controlnet"])
        raise InputError(f"{unknown} is neither an option nor a component of {model.family.title}; try {guess}")
    if name := next(
        (
            name
            for name, value in given.items()
            if isinstance(value, str | os.PathLike) and name in model.source.networks
        ),
        None,
    ):
        raise InputError(f"{name} must be a loaded network; give a file or a folder as part=['{name}=PATH']")
    check_clip_skip(model, options.clip_skip)
    if "scheduler" in given and options.spacing:
        raise InputError(
            "spacing cannot change a scheduler that is passed in already loaded; set its timestep_spacing instead"
        )
    denoiser = next((name for name in model.denoisers if name in given), None)
    if denoiser and options.split and options.split.ranks > 1:
        raise InputError(
            f"a {denoiser} that is passed in already loaded cannot be split; save it into the model's folder instead"
        )
    for name in ("attention_slice", "attention_backend", "offload", "quantize", "step_cache", "engine"):
        if denoiser and getattr(options, name) and getattr(options, name) not in ("auto", "eager"):
            raise InputError(
                f"{name} cannot change a {denoiser} that is passed in already loaded; leave out {name} or {denoiser}"
            )


def split_error(split: Split, reason: str, **changes: int) -> InputError:
    """Build the error for a multi-device split that cannot work, which suggests a similar one that can.

    `changes` gives the degrees of parallelism that differ in the suggestion.
    """
    return InputError(
        f"the split {split} cannot work: {reason}; the nearest that can is {dataclasses.replace(split, **changes)}"
    )


def check_sampling(model: "Model", split: Split, sampling: "Sampling") -> None:
    """Raise if the sampling settings do not allow the requested CFG parallelism or sequence parallelism."""
    if split.cfg == 2 and not model.family.is_derived and not runs_both_branches(model, sampling):
        raise split_error(
            split, "without guidance there is one branch, so cfg has nothing to divide", cfg=1, data=split.data * 2
        )
    parallelism = model.family.denoiser.parallelism
    units = parallelism.sequence_units(model.latent_space.grid(sampling.width, sampling.height, sampling.frames))
    if parallelism.sequence_by and split.sequence > units:
        raise split_error(split, f"an image of this size can be divided into only {units} piece(s)", sequence=units)


def check_split(model: "Model", denoiser: Any, split: Split, cuts: tuple[str, ...]) -> tuple[str, ...]:
    """Raise if the denoiser does not support the requested parallelism.

    Return the name of the first block of each pipeline-parallel stage after the first.
    """
    parallelism = model.family.denoiser.parallelism
    blocks = model.family.denoiser.blocks(denoiser) if split.stages > 1 or cuts else []
    heads = parallelism.most_heads(denoiser)
    starts = sum(block.may_start_stage for block in blocks)
    limits: dict[str, tuple[int | None, str]] = {
        "cfg": (2, "there are only two guidance branches"),
        "tensor": (heads, f"the denoiser has at most {heads} attention heads"),
        "stages": (starts or 1, f"the denoiser has {starts} layers"),
        "sequence": (
            heads // min(split.tensor, heads) if parallelism.sequence_by == "tokens" else None,
            f"tensor × sequence cannot exceed the {heads} attention heads",
        ),
    }
    limits |= {
        axis: (1, f"{model.family.title} cannot be split along the {axis} axis")
        for axis in split.degrees
        if axis not in parallelism.axes
    }
    if exceeded := {axis: most for axis, (most, _) in limits.items() if most and split.degrees[axis] > most}:
        lowered = dataclasses.replace(split, **exceeded)
        spare = split.ranks // lowered.ranks
        # The spare ranks go to the tensor axis if the heads allow it, since that also saves memory.
        axis = "tensor" if "tensor" not in exceeded and split.tensor * spare * lowered.sequence <= heads else "data"
        reason = ", and ".join(limits[name][1] for name in exceeded)
        raise split_error(split, reason, **exceeded | {axis: split.degrees[axis] * spare})
    if model.source.shards:
        return model.source.shards.cuts
    if cuts:
        check_cuts(blocks, cuts, split.stages)
        return cuts
    return balanced_cuts(denoiser, blocks, split.stages) if blocks else ()
