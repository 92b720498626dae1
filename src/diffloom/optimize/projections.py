"""A block's matrix products as a compiled graph sees them.

Layers that read the same input become one product. All switchable adapters on a layer become one pair of
matrices of any rank, so that the graph does not depend on their names, number or scales.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffloom.kernels.products import by_position
from diffloom.layers.adapters.base import scaled
from diffloom.layers.adapters.scales import as_tensor
from diffloom.layers.adapters.switchable import PlainLoras
from diffloom.layers.joining import in_one_piece
from diffloom.layers.layer import Layer, Product, as_layer
from diffloom.runtime.stock import Network

_RANK_MULTIPLE = 8


def project_together(module: Network, names: Sequence[str], states: Tensor) -> Sequence[Tensor]:
    """Return the results of several layers of a module for one input."""
    if names[0] in getattr(module, "fused", ()):
        projection = module.fused[names[0]]
        return projection(states).split(projection.widths, -1)
    return [getattr(module, name)(states) for name in names]


class Stack(NamedTuple):
    down: Tensor
    up: Tensor
    scales: Tensor
    """[rows, rank]"""


def may_fuse(layers: Sequence[Layer]) -> bool:
    return all(each.reduce is None and (each.stored is None or each.stored.may_join(each)) for each in layers)


class Projection(nn.Module):
    """Stands in for one pointwise layer, or for several linear ones that read the same input."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.layers, self.widths = tuple(layers), [layer.weight_shape[0] for layer in layers]
        self.stack: Stack | None = None
        self.joined = as_layer(nn.Linear(1, 1, bias=False, device="meta")) if len(layers) > 1 else None

    def forward(self, states: Tensor) -> Tensor:
        layer = self.layers[0] if self.joined is None else self.joined
        return layer(states, switched=() if self.stack is None else (self._add_stack,))

    def _add_stack(self, layer: Layer, product: Product, states: Tensor) -> Tensor:
        return product(states) + by_position(layer, states, self._change)

    def _change(self, states: Tensor) -> Tensor:
        assert self.stack is not None
        down, up, scales = self.stack
        narrow = scaled(F.linear(states, down), scales.view(len(scales), *[1] * (states.ndim - 2), -1))
        return F.linear(narrow.to(up.dtype), up)

    @property
    def is_resident(self) -> bool:
        """Return whether the projection's layers hold their weights between steps."""
        held = (layer.weight if layer.stored is None else layer.stored.data for layer in self.layers)
        return all(each is not None and each.numel() for each in held)

    def join(self) -> None:
        """Make the one layer that stands for all. Call it while those hold their weights."""
        if (joined := self.joined) is None:
            return
        first = self.layers[0]
        if first.bias is not None:
            joined.bias = in_one_piece(self.layers, "bias")
        if first.stored is None:
            joined.weight = in_one_piece(self.layers, "weight")
        else:
            joined.stored = first.stored.join([layer.stored for layer in self.layers if layer.stored is not None])

    def release(self) -> None:
        self.stack = None
        if self.joined is not None:
            self.joined.weight = self.joined.bias = self.joined.stored = None

    def stack_of(self, chosen: Sequence[PlainLoras], rows: int) -> Stack:
        """Stack each layer's adapters. Without any the stack is zeros, since the graph has a place for it."""
        like, inputs = self.layers[0].weight, self.layers[0].weight_shape[1]
        rank = sum(len(down.weight) for own in chosen for down, _, _ in own)
        rank = max(_RANK_MULTIPLE, rank + -rank % _RANK_MULTIPLE)
        scales = like.new_zeros(rows, rank, dtype=torch.float32)
        stack, start = Stack(like.new_zeros(rank, inputs), like.new_zeros(sum(self.widths), rank), scales), 0
        for outputs, own in zip(stack.up.split(self.widths), chosen, strict=True):
            for down, up, by_row in own:
                span = slice(start, start := start + len(down.weight))
                stack.down[span], outputs[:, span] = down.weight.flatten(1), up.weight.flatten(1)
                stack.scales[:, span] = as_tensor(by_row, like.device, torch.float32)[:, None]
        for tensor, dim in zip(stack, (0, 1, 1), strict=True):
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return stack
