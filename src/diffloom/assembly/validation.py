"""The one place that decides which splits can work, for every command and the Python API."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from diffloom.assembly.model import Model
from diffloom.core.errors import InputError
from diffloom.core.options import Split
from diffloom.split.stages import balanced_cuts, check_cuts


def refuse_split(split: Split, reason: str, **changes: int) -> InputError:
    nearest = dataclasses.replace(split, **changes)
    return InputError(f"the split {split} cannot work: {reason}; the nearest that can is {nearest}")


def check_call(model: Model, split: Split, arguments: Mapping[str, Any]) -> None:
    """Refuse to draw from a prompt with these pipeline arguments, if the model or the split cannot."""
    family, stride = model.family, model.geometry.stride
    if split.cfg == 2 and "cfg" in family.axes and not family.runs_both_branches(model.source, arguments):
        raise refuse_split(split, "without guidance there is one branch", cfg=1, data=split.data * 2)
    units = family.sequence_units(arguments["height"] // stride, arguments["width"] // stride)
    if "sequence" in family.axes and split.sequence > units:
        raise refuse_split(split, f"a picture of this size has only {units} part(s) to divide", sequence=units)


def check_engine(engine: str, split: Split) -> None:
    if engine in ("compile", "onnx") and split.tensor * split.sequence > 1:
        reason = f"ranks would have to talk within a graph of --engine {engine}"
        raise refuse_split(split, reason, tensor=1, sequence=1, stages=split.stages * split.tensor * split.sequence)


def check_split(model: Model, denoiser: Any, split: Split, cuts: tuple[str, ...]) -> tuple[str, ...]:
    """Refuse a split that cannot work, and return where the stages start."""
    family = model.family
    layers = family.layers(denoiser) if split.stages > 1 or cuts else []
    heads = family.most_heads(denoiser)
    limits: dict[str, tuple[int | None, str]] = {
        "cfg": (2, "there are only two guidance branches"),
        "tensor": (heads, f"the denoiser has at most {heads} attention heads"),
        "stages": (len(layers) or 1, f"the denoiser has {len(layers)} layers"),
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
