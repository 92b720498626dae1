"""The one place that decides what combines, for every command and the Python API."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from diffloom.assembly.arguments import runs_both_branches
from diffloom.errors import InputError, nearest
from diffloom.options import OPTION_NAMES, LoadOptions, Split
from diffloom.split.stages import balanced_cuts, check_cuts

if TYPE_CHECKING:  # The launcher checks options too, and imports no model code.
    from diffloom.assembly.model import Model
    from diffloom.spec import Sampling


def check_options(options: LoadOptions) -> None:
    is_onnx = options.engine == "onnx"
    for is_wrong, message in (
        (not is_onnx and (options.provider or options.graphs), "--provider and --graphs need --engine onnx"),
        (
            is_onnx
            and (options.quantize or options.quantize_text or options.step_cache or options.fast or options.offload),
            "--engine onnx runs finished graphs, which --quantize, --step-cache, --fast and --offload cannot change; "
            "leave out those options, or use --engine eager",
        ),
        (is_onnx and options.attention_backend, "an ONNX graph has its own attention; leave out --attention-backend"),
        (
            is_onnx and options.dtype == "bf16",
            "ONNX graphs are written in fp32 or fp16, not bf16; use --dtype fp32 or fp16",
        ),
        (
            is_onnx and options.device not in ("auto", "cpu"),
            f"with --engine onnx, torch runs on the CPU, not on {options.device}; "
            "leave out --device, and choose the device with --provider",
        ),
        (is_onnx and options.max_memory, "the planner does not know an ONNX runtime's memory; leave out --max-memory"),
    ):
        if is_wrong:
            raise InputError(message)
    if options.split and is_onnx and (within := options.split.tensor * options.split.sequence) > 1:
        reason = f"the devices would have to exchange data within a graph of --engine {options.engine}"
        raise refuse_split(options.split, reason, tensor=1, sequence=1, stages=options.split.stages * within)


def check_clip_skip(model: "Model", number: int | None) -> None:
    if number and not any(encoder.skip_layers for encoder in model.family.text_encoders):
        raise InputError(f"--clip-skip has no effect on {model.family.title}'s text encoders; leave out --clip-skip")


def check_components(model: "Model", options: LoadOptions, given: Mapping[str, object]) -> None:
    """Check the ready components and other keywords that a program gives to `load`."""
    family, classes = model.family, map(model.pipeline_class, model.tasks)
    taken = {name for cls in classes for names in cls._get_signature_keys(cls) for name in names}
    taken |= {*model.source.controlnets}
    for name in given.keys() - taken:
        guess = nearest(name, [*taken, *OPTION_NAMES, "revision", "variant", "base", "task", "controlnet"])
        raise InputError(f"{name} is neither an option nor a component of {family.title}; try {guess}")
    check_clip_skip(model, options.clip_skip)
    if "scheduler" in given and options.spacing:
        raise InputError(
            "spacing cannot change a scheduler that is passed in already loaded; set its timestep_spacing instead"
        )
    if not (ready := next((name for name in model.denoisers if name in given), None)):
        return
    if options.split and options.split.ranks > 1:
        raise InputError(
            f"a {ready} that is passed in already loaded cannot be split; save it into the model's folder instead"
        )
    for name in ("attention_slice", "attention_backend", "offload", "quantize", "step_cache", "engine"):
        if getattr(options, name) and getattr(options, name) not in ("auto", "eager"):
            raise InputError(
                f"{name} cannot change a {ready} that is passed in already loaded; leave out {name} or {ready}"
            )


def refuse_split(split: Split, reason: str, **changes: int) -> InputError:
    return InputError(
        f"the split {split} cannot work: {reason}; the nearest that can is {dataclasses.replace(split, **changes)}"
    )


def check_sampling(model: "Model", split: Split, sampling: "Sampling") -> None:
    """Refuse a split that these settings give nothing to divide."""
    if split.cfg == 2 and not runs_both_branches(model, sampling):
        raise refuse_split(
            split, "without guidance there is one branch, so cfg has nothing to divide", cfg=1, data=split.data * 2
        )
    parallelism = model.family.denoiser.parallelism
    units = parallelism.sequence_units(model.latent_space.grid(sampling.width, sampling.height, sampling.frames))
    if parallelism.sequence_by and split.sequence > units:
        raise refuse_split(split, f"an image of this size can be divided into only {units} piece(s)", sequence=units)


def check_split(model: "Model", denoiser: Any, split: Split, cuts: tuple[str, ...]) -> tuple[str, ...]:
    """Refuse a split that cannot work, and return where the stages start."""
    family, parallelism = model.family, model.family.denoiser.parallelism
    layers = family.denoiser.blocks(denoiser) if split.stages > 1 or cuts else []
    heads, starts = parallelism.most_heads(denoiser), sum(layer.may_start_stage for layer in layers)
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
        axis: (1, f"{family.title} cannot be split along the {axis} axis")
        for axis in split.degrees
        if axis not in parallelism.axes
    }
    broken = {axis: (most, why) for axis, (most, why) in limits.items() if most and split.degrees[axis] > most}
    if broken:
        degrees = {axis: most for axis, (most, _) in broken.items()}
        # Spare ranks go to the tensor axis if the heads allow, since that also saves memory.
        spare = split.ranks // dataclasses.replace(split, **degrees).ranks
        if "tensor" not in broken and split.tensor * spare * degrees.get("sequence", split.sequence) <= heads:
            degrees["tensor"] = split.tensor * spare
        else:
            degrees["data"] = split.data * spare
        raise refuse_split(split, ", and ".join(why for _, why in broken.values()), **degrees)
    if model.source.shards:
        return model.source.shards.cuts
    if cuts:
        check_cuts(layers, cuts, split.stages)
        return cuts
    return balanced_cuts(denoiser, layers, split.stages) if layers else ()
