"""Pipeline parallelism, the stages axis: consecutive layers on consecutive ranks (Huang et al. 2019, GPipe).

Every rank runs the stock forward pass. A layer of another stage is a stand-in that returns a tensor
of the right shape, filled from its owner if a layer here reads it. Skip connections therefore need
no special path.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from diffloom.errors import DiffloomError, InputError, nearest
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs, Prediction
from diffloom.runtime.wrapping import wrap
from diffloom.split.group import Group


@dataclass(frozen=True)
class Block:
    """One module in the sequence of a denoiser's blocks, at which a pipeline stage may start.

    The next block reads its output.
    """

    name: str
    cost: float
    """The block's number of multiplications for one image of the model's native size."""
    stand_in: Callable[..., Any]
    """Returns a placeholder shaped like the module's output, given the module and its arguments."""
    skips_to: str | tuple[str, ...] | None = None
    """The later block or blocks that also read the output, through skip connections."""
    may_start_stage: bool = True
    may_be_skipped: bool = True
    """Whether the step cache may skip this block. The blocks that it may skip must be consecutive."""


def count_weights(module: nn.Module) -> int:
    """Return the number of values in a module's parameters."""
    return sum(parameter.numel() for parameter in module.parameters())


def balanced_cuts(denoiser: nn.Module, layers: Sequence[Block], stages: int) -> tuple[str, ...]:
    """Choose where to cut the denoiser into pipeline stages, so that the largest has the least work or weights.

    Return the name of the first block of each stage but the first.
    """
    costs = [0.0, *itertools.accumulate(layer.cost for layer in layers)]
    sizes = [0, *itertools.accumulate(count_weights(denoiser.get_submodule(layer.name)) for layer in layers)]
    starts = [index for index, layer in enumerate(layers) if layer.may_start_stage]

    def load(start: int, stop: int) -> float:
        return max((costs[stop] - costs[start]) / costs[-1], (sizes[stop] - sizes[start]) / sizes[-1])

    @functools.cache
    def best(start: int, remaining: int) -> tuple[float, tuple[int, ...]]:
        if remaining == 1:
            return load(start, len(layers)), ()
        rests = {cut: best(cut, remaining - 1) for cut in starts[: len(starts) - remaining + 2] if cut > start}
        return min((max(load(start, cut), worst), (cut, *later)) for cut, (worst, later) in rests.items())

    return tuple(layers[cut].name for cut in best(0, stages)[1])


def check_cuts(layers: Sequence[Block], cuts: Sequence[str], stages: int) -> None:
    """Raise `InputError` unless the cuts, the layers at which pipeline stages start, are valid in number and order.

    Each must also be a layer at which a stage can start.
    """
    if len(cuts) != stages - 1:
        raise InputError(
            f"stages={stages} takes {stages - 1} cut(s), but {len(cuts)} were named; "
            f"use stages={len(cuts) + 1}, or name the first layer of each stage after the first"
        )
    legal = [layer.name for layer in layers[1:] if layer.may_start_stage]
    for cut in cuts:
        if cut not in legal:
            raise InputError(f"no stage can start at {cut!r}; the nearest layer that can is {nearest(cut, legal)}")
    ordered = sorted(set(cuts), key=legal.index)
    if list(cuts) != ordered:
        raise InputError(f"cuts must be distinct and in the model's order: {','.join(ordered)}")


def stage_of_layers(layers: Sequence[Block], cuts: Collection[str]) -> dict[str, int]:
    """Return the number of the pipeline stage that holds each layer."""
    stages = itertools.accumulate(int(layer.name in cuts) for layer in layers)
    return {layer.name: stage for layer, stage in zip(layers, stages, strict=True)}


def reading_stages(layers: Sequence[Block], cuts: Collection[str]) -> dict[str, list[int]]:
    """Return, for each layer, the other stages that read its output."""
    stage_of = stage_of_layers(layers, cuts)
    readers = {}
    for layer, following in itertools.zip_longest(layers, layers[1:]):
        later = [layer.skips_to] if isinstance(layer.skips_to, str) else layer.skips_to or ()
        stages = {stage_of[name] for name in (following and following.name, *later) if name}
        readers[layer.name] = sorted(stages - {stage_of[layer.name]})
    return readers


class Stages:
    """A denoiser wrapper that sends activations between pipeline stages, with each batch entry as a micro-batch."""

    def __init__(
        self,
        denoiser: nn.Module,
        interface: DenoiserInterface,
        layers: Sequence[Block],
        cuts: Sequence[str],
        group: Group,
    ) -> None:
        self._interface = interface
        self._group = group
        self._in_flight: list[Any] = []
        stage_of = stage_of_layers(layers, cuts)
        readers = reading_stages(layers, cuts)
        for layer in layers:
            module = denoiser.get_submodule(layer.name)
            if stage_of[layer.name] == group.index:
                wrap(module, "forward", functools.partial(self._send, layer, module, readers[layer.name]))
            else:
                source = stage_of[layer.name] if group.index in readers[layer.name] else None
                wrap(module, "forward", functools.partial(self._stand_in, layer, module, source))

    def _send(
        self,
        layer: Block,
        module: nn.Module,
        to: list[int],
        forward: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        output = forward(*args, **kwargs)
        if not to:
            return output
        # The receivers expect the shapes and the dtypes of the stand-in.
        expected = filter(torch.is_tensor, tree_leaves(layer.stand_in(module, *args, **kwargs)))
        for tensor, like in zip(filter(torch.is_tensor, tree_leaves(output)), expected, strict=True):
            if tensor.shape != like.shape:
                raise DiffloomError(
                    f"the output of {layer.name} has an unforeseen shape; run this model without stages"
                )
            self._in_flight += [self._group.start_sending(tensor.to(like.dtype), stage) for stage in to]
        return output

    def _stand_in(
        self, layer: Block, module: nn.Module, source: int | None, _: object, /, *args: object, **kwargs: object
    ) -> object:
        output = layer.stand_in(module, *args, **kwargs)
        if source is None:
            return output
        return tree_map_only(
            Tensor, lambda like: torch.empty_like(like).copy_(self._group.receive(like, source)), output
        )

    def __call__(self, forward: Forward, inputs: Inputs) -> Prediction:
        # Sends do not block, so a stage starts on the next batch entry while later ones work on this one.
        prediction = self._interface.predict_row_by_row(forward, inputs)
        while self._in_flight:
            self._in_flight.pop().wait()
        return tree_map_only(Tensor, functools.partial(self._group.broadcast, source=self._group.size - 1), prediction)
