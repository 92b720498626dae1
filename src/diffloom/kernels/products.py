"""Linear layers and convolutions by torch's own kernels, used as each device is fastest."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffloom.device.capabilities import has_fast_matmul, prefers_onednn
from diffloom.kernels import winograd
from diffloom.runtime.stock import Network

# With fewer rows, converting the weights costs more than emulating the product.
_FEWEST_ROWS = 16
# Converted weights are used at once and in pieces, so they never add much to memory.
_PIECE_ELEMENTS = 1 << 22
# oneDNN generates a kernel for each shape, which a small product does not repay.
_FEWEST_FOR_ONEDNN = 1 << 24


def is_pointwise(layer: Network) -> bool:
    """Return whether a layer treats each position by itself, and so is a matrix product."""
    if isinstance(layer, nn.Linear):
        return True
    return layer.kernel_size == layer.stride == (1, 1) and layer.padding == (0, 0) and layer.groups == 1


def by_position(layer: Network, states: Tensor, product: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a pointwise layer's product to the channels."""
    if isinstance(layer, nn.Linear):
        return product(states)
    return product(states.movedim(1, -1).contiguous()).movedim(-1, 1)


def is_emulated(states: Tensor) -> bool:
    """CPUs emulate a half type at under a third of the speed of fp32."""
    return states.is_cpu and not has_fast_matmul(states.dtype, states.device)


def is_small(layer: Network, image: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return is_plain(layer) and image.is_cpu and len(image) * image.shape[2:].numel() < len(weight)


def convolve_small(layer: Network, image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve as a product with the image's patches. oneDNN would lay out the larger weights anew at each call."""
    patches = F.pad(image.movedim(1, -1), (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, -1)
    return linear(patches.flatten(3), weight.movedim(1, -1).flatten(1), bias).movedim(-1, 1)


def convolve(layer: Network, image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not is_emulated(image):
        return layer._conv_forward(image, weight, bias)
    return layer._conv_forward(image.float(), weight.float(), None if bias is None else bias.float()).to(image.dtype)


def linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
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


def is_3x3(layer: Network) -> bool:
    is_square = layer.kernel_size == (3, 3) and layer.padding == layer.dilation == (1, 1)
    return is_square and layer.stride[0] == layer.stride[1] and layer.groups == 1 and layer.padding_mode == "zeros"


def is_plain(layer: Network) -> bool:
    return is_3x3(layer) and layer.stride == (1, 1)


def suits_winograd(layer: Network, states: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    in_fp32 = states.is_cpu and (states.dtype == torch.float32 or is_emulated(states))
    return is_plain(layer) and in_fp32 and winograd.pays(states, weight)


def hadamard(size: int) -> Tensor:
    """Return the regular Hadamard matrix whose side is this power of 4. It is symmetric, and its own inverse."""
    smallest = 0.5 - torch.eye(4).flip(1)
    return functools.reduce(torch.kron, [smallest] * round(math.log(size, 4)), torch.ones(1, 1))
