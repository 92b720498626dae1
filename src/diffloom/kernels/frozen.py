"""Layers whose weights do not learn, in a backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffloom.kernels import winograd
from diffloom.kernels.cpu import products as cpp
from diffloom.kernels.dispatch import apply, run
from diffloom.kernels.products import by_position, is_emulated, is_plain, is_pointwise, suits_winograd
from diffloom.runtime.stock import Network

Unpack = Callable[[Tensor, torch.dtype], Tensor]


def apply_frozen(layer: Network, states: Tensor, stored: Tensor, unpack: Unpack = Tensor.to) -> Tensor:
    """Run `apply` for weights that do not learn. The backward pass keeps only `stored`, and not the input."""
    states = in_autocast_dtype(states)
    with torch.autocast(states.device.type, enabled=False):
        return _Frozen.apply(states, stored, unpack, layer)


def in_autocast_dtype(states: Tensor) -> Tensor:
    """Cast a layer's input as autocast would for one of torch's own layers."""
    kind = states.device.type
    return states.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else states


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, stored: Tensor, unpack: Unpack, layer: Network) -> Tensor:
        ctx.save_for_backward(stored)
        ctx.unpack, ctx.layer, ctx.shape = unpack, layer, states.shape
        bias = None if layer.bias is None else layer.bias.to(states.dtype)
        # Autograd forbids changing a view that a custom function returns, and some blocks do so.
        return apply(layer, states, unpack(stored, states.dtype), bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.unpack(*ctx.saved_tensors, gradient.dtype)
        return _input_gradient(ctx.layer, gradient, weight, ctx.shape), None, None, None


def _input_gradient(layer: Network, gradient: Tensor, weight: Tensor, shape: torch.Size) -> Tensor:
    if is_pointwise(layer):
        return by_position(layer, gradient, lambda rows: run("linear", rows, weight.flatten(1).T, None))
    if is_plain(layer) and cpp.takes(gradient, weight.transpose(0, 1), None):
        return cpp.convolve_backward(gradient, weight)
    if suits_winograd(layer, gradient, weight):
        return winograd.convolve(gradient, weight.transpose(0, 1).flip(2, 3), None)
    wide = torch.float32 if is_emulated(gradient) else gradient.dtype
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    # Only its shape and layout are read, and it is never filled.
    like = gradient.new_empty(shape[0], *shape[2:], shape[1], dtype=wide).movedim(-1, 1)
    return torch.ops.aten.convolution_backward(
        gradient.to(wide), like, weight.to(wide), None, *geometry[:3], False, (0, 0), geometry[3], (True, False, False)
    )[0].to(gradient.dtype)
