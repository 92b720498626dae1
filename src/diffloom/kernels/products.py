"""What linear layers and convolutions compute, by the fastest way that the device has."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffloom.core.device import has_fast_products, prefers_onednn
from diffloom.kernels import winograd
from diffloom.kernels.cpu import products as cpp

# With fewer rows, converting the weights costs more than emulating the product.
_FEWEST_ROWS = 16
# Converted weights are used at once and in pieces, so they never add much to memory.
_PIECE_ELEMENTS = 1 << 22
# oneDNN generates a kernel for each shape, which a small product does not repay.
_FEWEST_FOR_ONEDNN = 1 << 24

Layer = nn.Linear | nn.Conv2d


def is_pointwise(layer: Any) -> bool:
    """Whether a layer treats each position by itself, and so is a matrix product."""
    if isinstance(layer, nn.Linear):
        return True
    return layer.kernel_size == layer.stride == (1, 1) and layer.padding == (0, 0) and layer.groups == 1


def by_position(layer: Layer, states: Tensor, product: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a pointwise layer's product to the channels."""
    if isinstance(layer, nn.Linear):
        return product(states)
    return product(states.movedim(1, -1).contiguous()).movedim(-1, 1)


def is_emulated(states: Tensor) -> bool:
    """CPUs emulate a half type at under a third of the speed of fp32."""
    return states.is_cpu and not has_fast_products(states.dtype, states.device)


def apply(layer: Layer, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The layer's output with these weights. It records no gradient."""
    if is_pointwise(layer):
        return by_position(layer, states, lambda rows: _linear(rows, weight.flatten(1), bias))
    assert isinstance(layer, nn.Conv2d)
    if is_3x3(layer) and cpp.takes(states, weight, bias):
        return cpp.convolve(states, weight, bias, layer.stride[0])
    if _suits_winograd(layer, states, weight):
        return winograd.convolve(states, weight, bias)
    if _is_plain(layer) and states.is_cpu and len(states) * states.shape[2:].numel() < len(weight):
        return _convolve_small(states, weight, bias)
    if not is_emulated(states):
        return layer._conv_forward(states, weight, bias)
    return layer._conv_forward(states.float(), weight.float(), None if bias is None else bias.float()).to(states.dtype)


def _convolve_small(picture: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As a product with the picture's patches. oneDNN would lay out the much larger weights anew at each call."""
    patches = F.pad(picture.movedim(1, -1), (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, -1)
    return _linear(patches.flatten(3), weight.movedim(1, -1).flatten(1), bias).movedim(-1, 1)


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if cpp.takes(states, weight, bias):
        return cpp.linear(states, weight, bias)
    if not is_emulated(states) or states.numel() < _FEWEST_ROWS * states.shape[-1]:
        return _multiply(states, weight, bias)
    wide, output = states.float(), states.new_empty(*states.shape[:-1], len(weight))
    step = max(256, _PIECE_ELEMENTS // weight.shape[1] // 64 * 64)
    for start in range(0, len(weight), step):
        piece = slice(start, start + step)
        output[..., piece] = _multiply(wide, weight[piece].float(), None if bias is None else bias[piece].float())
    return output


def _multiply(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_large = states.numel() * len(weight) >= _FEWEST_FOR_ONEDNN
    if is_large and states.is_cpu and states.dtype == weight.dtype == torch.float32 and prefers_onednn():
        return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
    return F.linear(states, weight, bias)


def is_3x3(layer: nn.Conv2d) -> bool:
    is_square = layer.kernel_size == (3, 3) and layer.padding == layer.dilation == (1, 1)
    return is_square and layer.stride[0] == layer.stride[1] and layer.groups == 1 and layer.padding_mode == "zeros"


def _is_plain(layer: nn.Conv2d) -> bool:
    return is_3x3(layer) and layer.stride == (1, 1)


def _suits_winograd(layer: nn.Conv2d, states: Tensor, weight: Tensor) -> bool:
    in_fp32 = states.is_cpu and (states.dtype == torch.float32 or is_emulated(states))
    return _is_plain(layer) and in_fp32 and winograd.pays(states, weight)


def apply_frozen(
    layer: Layer, states: Tensor, stored: Tensor, unpack: Callable[[Tensor], Tensor] = lambda stored: stored
) -> Tensor:
    """As `apply`, for weights that do not learn. The backward pass keeps only `stored`, and not the input."""
    kind = states.device.type
    if torch.is_autocast_enabled(kind):
        states = states.to(torch.get_autocast_dtype(kind))
    with torch.autocast(kind, enabled=False):
        return _Frozen.apply(states, stored, unpack, layer)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, stored: Tensor, unpack: Callable[[Tensor], Tensor], layer: Layer) -> Tensor:
        ctx.save_for_backward(stored)
        ctx.unpack, ctx.layer, ctx.shape = unpack, layer, states.shape
        bias = None if layer.bias is None else layer.bias.to(states.dtype)
        # Autograd forbids changing a view that a custom function returns, and some blocks do so.
        return apply(layer, states, unpack(stored).to(states.dtype), bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.unpack(*ctx.saved_tensors).to(gradient.dtype)
        return _input_gradient(ctx.layer, gradient, weight, ctx.shape), None, None, None


def _input_gradient(layer: Any, gradient: Tensor, weight: Tensor, shape: torch.Size) -> Tensor:
    if is_pointwise(layer):
        return by_position(layer, gradient, lambda rows: _linear(rows, weight.flatten(1).T, None))
    if _is_plain(layer) and cpp.takes(gradient, weight.transpose(0, 1), None):
        return cpp.convolve_backward(gradient, weight)
    if _suits_winograd(layer, gradient, weight):
        return winograd.convolve(gradient, weight.transpose(0, 1).flip(2, 3), None)
    wide = torch.float32 if is_emulated(gradient) else gradient.dtype
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    # Only its shape and layout are read, and it is never filled.
    like = gradient.new_empty(shape[0], *shape[2:], shape[1], dtype=wide).movedim(-1, 1)
    return torch.ops.aten.convolution_backward(
        gradient.to(wide), like, weight.to(wide), None, *geometry[:3], False, (0, 0), geometry[3], (True, False, False)
    )[0].to(gradient.dtype)
