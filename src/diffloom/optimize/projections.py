"""Joining a block's linear layers into fewer matmuls, for GPUs and compiled graphs.

Layers that read the same input become one matmul. In a compiled graph, all switchable adapters on a layer become one
pair of matrices of any rank, so that the graph does not depend on their names, number or scales.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffloom.device.memory import release_memory
from diffloom.kernels.matmul import by_position
from diffloom.layers.adapters.base import scaled
from diffloom.layers.adapters.scales import as_tensor
from diffloom.layers.adapters.switchable import PlainLoras
from diffloom.layers.joining import as_one, joined, may_join, weight_data
from diffloom.layers.layer import Layer, Product, as_layer, may_bypass
from diffloom.runtime.stock import Network

_RANK_MULTIPLE = 8

ReadTogether = Callable[[Network], Sequence[Sequence[str]]]


def project_together(module: Network, names: Sequence[str], states: Tensor) -> Sequence[Tensor]:
    """Apply several linear layers of a module, such as Q, K and V, to one input, as a single matmul if possible."""
    if names[0] in getattr(module, "fused", ()):
        projection = module.fused[names[0]]
        return projection(states).split(projection.widths, -1)
    layers = [getattr(module, name) for name in names]
    if states.is_cuda and not torch.compiler.is_compiling() and _lie_together(layers):
        return joined(layers).multiply(states).split([layer.out_features for layer in layers], -1)
    return [layer(states) for layer in layers]


def _lie_together(layers: Sequence[Layer]) -> bool:
    """Return whether these layers can run as one matmul: they are plain, and their weights are adjacent in memory."""
    if not all(may_bypass(each, Layer) and each.adapters is None and each.headroom == 1 for each in layers):
        return False
    weights = [data for each in layers if (data := weight_data(each)) is not None]
    return len(weights) == len(layers) and may_join(layers) and as_one(weights) is not None


def lay_together(network: Network, read_together: ReadTogether) -> None:
    """Put the resident weights of layers that read the same input side by side. Do so before recording any graph."""
    for module in list(network.modules()):
        for names in read_together(module):
            layers = [as_layer(getattr(module, name)) for name in names]
            if may_join(layers) and all(weight_data(each) is not None for each in layers):
                joined(layers)
                release_memory(layers[0].weight.device)


class Stack(NamedTuple):
    """Several LoRAs, concatenated along their ranks."""

    down: Tensor
    up: Tensor
    scales: Tensor
    """The scale for each batch entry and each index of the rank."""


class Projection(nn.Module):
    """A module that replaces one linear or 1x1 layer, or several linear layers that read the same input."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.layers = tuple(layers)
        self.widths = [layer.weight_shape[0] for layer in layers]
        self.stack: Stack | None = None
        self.joined: Layer | None = None

    @property
    def weight(self) -> Tensor:
        """The first layer's weight. Some blocks read its dtype."""
        return self.layers[0].weight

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

    def join(self) -> None:
        """Combine this module's linear layers into one matmul. Call this while their weights are on the device."""
        if len(self.layers) > 1:
            self.joined = joined(self.layers)

    def release(self) -> None:
        self.stack = None
        self.joined = None

    def stack_of(self, chosen: Sequence[PlainLoras], rows: int) -> Stack:
        """Concatenate the layers' active LoRAs along their ranks.

        Without any, the result is zeros, since the compiled graph always expects LoRA weights.
        """
        like = self.layers[0].weight
        inputs = self.layers[0].weight_shape[1]
        rank = sum(len(down.weight) for own in chosen for down, _, _ in own)
        rank = max(_RANK_MULTIPLE, rank + -rank % _RANK_MULTIPLE)
        scales = like.new_zeros(rows, rank, dtype=torch.float32)
        stack = Stack(like.new_zeros(rank, inputs), like.new_zeros(sum(self.widths), rank), scales)
        start = 0
        for outputs, own in zip(stack.up.split(self.widths), chosen, strict=True):
            for down, up, by_row in own:
                span = slice(start, start + len(down.weight))
                start = span.stop
                stack.down[span] = down.weight.flatten(1)
                outputs[:, span] = up.weight.flatten(1)
                stack.scales[:, span] = as_tensor(by_row, like.device, torch.float32)[:, None]
        for tensor, dim in zip(stack, (0, 1, 1), strict=True):
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return stack
