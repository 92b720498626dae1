"""A block's matrix products as a compiled graph sees them.

Layers that read the same input become one product. All switchable adapters on a layer become one pair of
matrices of any rank, so that the graph does not depend on their names, number or scales.
"""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffloom.kernels.int8 import MULTIPLE
from diffloom.kernels.products import by_position
from diffloom.optimize.switchable import as_tensor, scaled

_RANK_MULTIPLE = 8


def project_together(module: Any, names: Sequence[str], states: Tensor) -> Sequence[Tensor]:
    """The results of several layers of a module for one input."""
    if names[0] in getattr(module, "fused", ()):
        projection = module.fused[names[0]]
        return projection(states).split(projection.widths, -1)
    return [getattr(module, name)(states) for name in names]


class Stack(NamedTuple):
    down: Tensor
    up: Tensor
    scales: Tensor
    """[rows, rank]"""


Chosen = Sequence[tuple[Any, Any, tuple[float, ...] | Tensor]]
"""For each adapter on one layer: its two layers, and each row's scale."""


def may_fuse(layers: Sequence[Any]) -> bool:
    is_padded = any(hasattr(layer, "quantized") and layer.out_features % MULTIPLE for layer in layers)
    return not is_padded and not any(hasattr(layer, "packed") or layer._forward_hooks for layer in layers)


class Projection(nn.Module):
    """Stands in for one pointwise layer, or for several linear ones that read the same input."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self.layers = tuple(layers)
        self.widths = [getattr(layer, "out_features", None) or layer.out_channels for layer in layers]
        self.stack: Stack | None = None
        self.joined: Any = nn.Linear(1, 1, bias=False, device="meta") if len(layers) > 1 else None
        if len(layers) == 1:  # A split sums in hooks, which must enclose the adapters too.
            self._forward_hooks, self._forward_pre_hooks = layers[0]._forward_hooks, layers[0]._forward_pre_hooks

    def forward(self, states: Tensor) -> Tensor:
        if self.joined is None:
            output = self.layers[0].forward(states)
        else:
            output = self.joined.form(self.joined, states) if self.joined.form else self.joined(states)
        return output if self.stack is None else output + by_position(self.layers[0], states, self._change)

    def _change(self, states: Tensor) -> Tensor:
        assert self.stack is not None
        down, up, scales = self.stack
        narrow = scaled(F.linear(states, down), scales.view(len(scales), *[1] * (states.ndim - 2), -1))
        return F.linear(narrow.to(up.dtype), up)

    @property
    def is_resident(self) -> bool:
        """Whether its layers hold their weights between steps."""
        held = (layer.quantized.packed if hasattr(layer, "quantized") else layer.weight for layer in self.layers)
        return all(each is not None and each.numel() for each in held)

    def join(self) -> None:
        """Call it while the layers hold their weights."""
        if (joined := self.joined) is None:
            return
        joined.form, first = None, self.layers[0]
        if first.bias is not None:
            joined.bias = _in_one_piece(self.layers, "bias")
        if not hasattr(first, "quantized"):
            joined.weight = _in_one_piece(self.layers, "weight")
            return
        forms = [layer.quantized.form for layer in self.layers]
        joined.form = form = copy.copy(forms[0])
        form.packed, form.scales = _in_one_piece(forms, "packed"), _in_one_piece(forms, "scales")
        form.shape = torch.Size((sum(self.widths), form.shape[1]))

    def release(self) -> None:
        self.stack = None
        if self.joined is not None:
            self.joined.weight = self.joined.bias = self.joined.form = None

    def stack_of(self, chosen: Sequence[Chosen], rows: int) -> Stack:
        """From each layer's adapters. Without any it is zeros, since the graph has a place for every layer's."""
        first = self.layers[0]
        like, inputs = first.weight, getattr(first, "in_features", None) or first.in_channels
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


def _in_one_piece(owners: Sequence[Any], name: str) -> Tensor:
    """Their tensors' rows as one. Those become views of it, so it is made again only if something has moved them."""
    tensors = [getattr(owner, name) for owner in owners]
    first, rows = tensors[0], [len(each) for each in tensors]
    like: Any = (
        functools.partial(nn.Parameter, requires_grad=False) if isinstance(first, nn.Parameter) else Tensor.detach
    )
    if all(
        later.untyped_storage() is earlier.untyped_storage()
        and later.storage_offset() == earlier.storage_offset() + earlier.numel()
        for earlier, later in itertools.pairwise(tensors)
    ):
        return like(first.as_strided((sum(rows), *first.shape[1:]), first.stride()))
    with torch.inference_mode(False):
        whole = torch.cat(tensors)
        for owner, part in zip(owners, whole.split(rows), strict=True):
            setattr(owner, name, like(part))
        return like(whole)
