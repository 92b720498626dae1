"""The one place that decides what combines, for every command and the Python API."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from diffloom.errors import InputError, nearest
from diffloom.io.logs import log
from diffloom.options import FAST_STEP_CACHE, OPTION_NAMES, LoadOptions, Split
from diffloom.split.stages import balanced_cuts, check_cuts

if TYPE_CHECKING:  # The launcher checks options too, and imports no model code.
    from diffloom.assembly.model import Model
    from diffloom.families.base import Family, Sampling
    from diffloom.optimize.quantize import Method


def check_options(options: LoadOptions) -> None:
    is_onnx = options.engine == "onnx"
    for is_wrong, message in (
        (not is_onnx and (options.provider or options.graphs), "--provider and --graphs need --engine onnx"),
        (
            is_onnx
            and (options.quantize or options.quantize_text or options.step_cache or options.fast or options.offload),
            "--engine onnx runs finished graphs, which --quantize, --step-cache, --fast and --offload "
            "cannot change; leave those out, or use --engine eager",
        ),
        (is_onnx and options.attention_backend, "an ONNX graph has its own attention; leave out --attention-backend"),
        (is_onnx and options.dtype == "bf16", "ONNX graphs are written in fp32 or fp16, not bf16; use one of those"),
        (
            is_onnx and options.device not in ("auto", "cpu"),
            f"with --engine onnx, torch stays on the host, not on {options.device}; choose with --provider instead",
        ),
        (
            options.loras and options.prompt_syntax != "a1111",
            "--loras is for <lora:name>, which needs --prompt-syntax a1111",
        ),
        (is_onnx and options.max_memory, "the planner does not know an ONNX runtime's memory; leave out --max-memory"),
    ):
        if is_wrong:
            raise InputError(message)
    if options.split and is_onnx and (within := options.split.tensor * options.split.sequence) > 1:
        reason = f"ranks would have to talk within a graph of --engine {options.engine}"
        raise refuse_split(options.split, reason, tensor=1, sequence=1, stages=options.split.stages * within)


def for_device(options: LoadOptions, kind: str, products: Collection[str]) -> LoadOptions:
    """Spell out what `fast` selects, unless the planner is to. `products` are the device's 8-bit ones."""
    if options.quantize == "fp8" and "fp8" not in products:
        raise InputError(
            f"this {kind} has no fp8 products, which NVIDIA's RTX 40 and AMD's RX 9000 were the first to bring "
            "to desktops; use --quantize int8"
        )
    if options.quantize == "int8" and "int8" not in products:
        log.warning("torch has no int8 products on this %s, so --quantize saves memory, but no time", kind)
    if not options.fast:
        return options
    return dataclasses.replace(
        options,
        quantize=options.quantize or ("int8" if kind == "cpu" and products and not options.offload else None),
        step_cache=FAST_STEP_CACHE if options.step_cache is None else options.step_cache,
    )


def quantizing_method(
    options: LoadOptions, family: "Family", name: str, products: Collection[str], kind: str
) -> "Method | None":
    if name != family.denoiser:  # Their activations have outliers, which 8 bits would not hold.
        return "stored" if options.quantize_text and family.text_encoder(name) else None
    if options.quantize is None:
        return None
    if options.quantize not in products:
        return "stored"
    return "fp8" if options.quantize == "fp8" else "traceable int8" if options.compiles_whole_blocks(kind) else "int8"


def check_clip_skip(model: "Model", number: int | None) -> None:
    if number and not any(encoder.skip_layers for encoder in model.family.text_encoders):
        raise InputError(f"{model.family.title} reads no layer's states that --clip-skip could change; leave it out")


def check_components(model: "Model", options: LoadOptions, given: Mapping[str, Any]) -> None:
    """Of the ready components and other keywords that a program gives to `load`."""
    family, classes = model.family, map(model.pipeline_class, model.tasks)
    taken = {name for cls in classes for names in cls._get_signature_keys(cls) for name in names}
    taken |= {*model.source.controlnets}
    for name in given.keys() - taken:
        guess = nearest(name, [*taken, *OPTION_NAMES, "revision", "variant", "base", "task", "controlnet"])
        raise InputError(f"{name} is no option, nor a component of {family.title}; try {guess}")
    check_clip_skip(model, options.clip_skip)
    if "scheduler" in given and options.spacing:
        raise InputError("spacing cannot change a ready scheduler; set its timestep_spacing instead")
    if family.denoiser not in given:
        return
    if options.split and options.split.ranks > 1:
        raise InputError(f"a ready {family.denoiser} cannot be split; save it into the model's folder instead")
    for name in ("attention_slice", "attention_backend", "offload", "quantize", "step_cache", "engine"):
        if getattr(options, name) and getattr(options, name) not in ("auto", "eager"):
            raise InputError(f"{name} cannot change a ready {family.denoiser}; leave one of the two out")


def refuse_split(split: Split, reason: str, **changes: int) -> InputError:
    return InputError(
        f"the split {split} cannot work: {reason}; the nearest that can is {dataclasses.replace(split, **changes)}"
    )


def check_sampling(model: "Model", split: Split, sampling: "Sampling") -> None:
    """Refuse a split that these settings give nothing to divide."""
    family, stride = model.family, model.latent_space.stride
    if split.cfg == 2 and "cfg" in family.axes and not family.runs_both_branches(model.source, sampling):
        raise refuse_split(split, "without guidance there is one branch", cfg=1, data=split.data * 2)
    units = family.sequence_units(sampling.height // stride, sampling.width // stride)
    if "sequence" in family.axes and split.sequence > units:
        raise refuse_split(split, f"a picture of this size has only {units} part(s) to divide", sequence=units)


def check_split(model: "Model", denoiser: Any, split: Split, cuts: tuple[str, ...]) -> tuple[str, ...]:
    """Refuse a split that cannot work, and return where the stages start."""
    family = model.family
    layers = family.layers(denoiser) if split.stages > 1 or cuts else []
    heads, starts = family.most_heads(denoiser), sum(layer.may_start_stage for layer in layers)
    limits: dict[str, tuple[int | None, str]] = {
        "cfg": (2, "there are only two guidance branches"),
        "tensor": (heads, f"the denoiser has at most {heads} attention heads"),
        "stages": (starts or 1, f"the denoiser has {starts} layers"),
        "sequence": (
            family.sequence_limit(denoiser, min(split.tensor, heads)),
            f"tensor × sequence cannot exceed the {heads} attention heads",
        ),
    }
    limits |= {axis: (1, f"{family.title} has no {axis} axis") for axis in split.degrees if axis not in family.axes}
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
