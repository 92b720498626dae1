"""Running frozen layers during training, with a backward pass that computes only the input's gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffloom.kernels import dispatch
from diffloom.kernels.cpu import matmul as cpp
from diffloom.kernels.matmul import by_position, is_emulated, is_pointwise, is_unstrided_3x3
from diffloom.runtime.stock import Network

Dequantize = Callable[[Tensor, torch.dtype], Tensor]


def apply_frozen(layer: Network, states: Tensor, stored: Tensor, dequantize: Dequantize = Tensor.to) -> Tensor:
    """Compute a frozen layer's output with the weight `dequantize(stored, dtype)`.

    Only `stored` is kept for the backward pass, and neither the input nor the dequantized weight.
    """
    states = in_autocast_dtype(states)
    with torch.autocast(states.device.type, enabled=False):
        return _FrozenFunction.apply(states, stored, dequantize, layer)


def in_autocast_dtype(states: Tensor) -> Tensor:
    """Cast a layer's input as autocast would for one of torch's own layers."""
    kind = states.device.type
    return states.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else states


class _FrozenFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, stored: Tensor, dequantize: Dequantize, layer: Network) -> Tensor:
        ctx.save_for_backward(stored)
        ctx.dequantize = dequantize
        ctx.layer = layer
        ctx.input_shape = states.shape
        bias = None if layer.bias is None else layer.bias.to(states.dtype)
        # Detach, since some blocks change the output in place, which autograd forbids for a custom function's view.
        return dispatch.apply(layer, states, dequantize(stored, states.dtype), bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.dequantize(*ctx.saved_tensors, gradient.dtype)
        return _input_gradient(ctx.layer, gradient, weight, ctx.input_shape), None, None, None


def _input_gradient(layer: Network, gradient: Tensor, weight: Tensor, shape: torch.Size) -> Tensor:
    if is_pointwise(layer):
        return by_position(layer, gradient, lambda tokens: dispatch.run("linear", tokens, weight.flatten(1).T, None))
    if is_unstrided_3x3(layer) and cpp.supports(gradient, weight.transpose(0, 1), None):
        return cpp.convolve_backward(gradient, weight)
    dtype = torch.float32 if is_emulated(gradient) else gradient.dtype
    # torch reads only the input's shape and memory layout, so an empty channels-last tensor will do.
    empty_input = gradient.new_empty(shape[0], *shape[2:], shape[1], dtype=dtype).movedim(-1, 1)
    gradients = torch.ops.aten.convolution_backward(
        gradient.to(dtype),
        empty_input,
        weight.to(dtype),
        bias_sizes=None,
        stride=layer.stride,
        padding=layer.padding,
        dilation=layer.dilation,
        transposed=False,
        output_padding=(0, 0),
        groups=layer.groups,
        output_mask=(True, False, False),
    )
    return gradients[0].to(gradient.dtype)
