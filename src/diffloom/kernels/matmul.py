"""Linear layers and convolutions through torch's own kernels, called in the way that is fastest on each device."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffloom.device.capabilities import has_fast_matmul, prefers_onednn
from diffloom.runtime.stock import Network

# With fewer input rows, converting the weight to fp32 costs more than emulating a 16-bit matmul.
_MIN_ROWS_TO_UPCAST = 16
# The weight is converted to fp32 in pieces of this size, so that it never adds much to memory.
_PIECE_ELEMENTS = 1 << 22
# oneDNN generates a kernel for each shape, which a matmul with fewer multiplications does not repay.
_MIN_WORK_FOR_ONEDNN = 1 << 24


def is_pointwise(layer: Network) -> bool:
    """Return whether a layer is a plain matmul at each position: a linear layer, or a simple 1×1 convolution."""
    if isinstance(layer, nn.Linear):
        return True
    return layer.kernel_size == layer.stride == (1, 1) and layer.padding == (0, 0) and layer.groups == 1


def is_3x3(layer: Network) -> bool:
    """Return whether a convolution is an ordinary 3×3 one: padded with one zero, ungrouped, and of a single stride."""
    is_square = layer.kernel_size == (3, 3) and layer.padding == layer.dilation == (1, 1)
    return is_square and layer.stride[0] == layer.stride[1] and layer.groups == 1 and layer.padding_mode == "zeros"


def is_unstrided_3x3(layer: Network) -> bool:
    return is_3x3(layer) and layer.stride == (1, 1)


def by_position(layer: Network, states: Tensor, matmul: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `matmul` to the channels of a pointwise layer's input, moving them last for a 1×1 convolution."""
    if isinstance(layer, nn.Linear):
        return matmul(states)
    return matmul(states.movedim(1, -1).contiguous()).movedim(-1, 1)


def is_emulated(states: Tensor) -> bool:
    """Return whether a tensor is on a CPU that emulates matmuls in its dtype, at under a third of fp32's speed."""
    return states.is_cpu and not has_fast_matmul(states.dtype, states.device)


def is_small_image(layer: Network, image: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Return whether a 3×3 convolution on a CPU has fewer pixels in its batch than output channels."""
    return is_unstrided_3x3(layer) and image.is_cpu and len(image) * image.shape[2:].numel() < len(weight)


def convolve_small_image(layer: Network, image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a 3×3 convolution as a matmul over the image's patches.

    For a small image that beats oneDNN, which would rearrange the much larger weight at each call.
    """
    patches = F.pad(image.movedim(1, -1), (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, -1)
    return linear(patches.flatten(3), weight.movedim(1, -1).flatten(1), bias).movedim(-1, 1)


def convolve(layer: Network, image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a convolution with torch's kernel, in fp32 if the CPU would emulate the image's dtype."""
    if not is_emulated(image):
        return layer._conv_forward(image, weight, bias)
    return layer._conv_forward(image.float(), weight.float(), None if bias is None else bias.float()).to(image.dtype)


def linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a linear layer with torch's kernels, in fp32 if the CPU would emulate the input's dtype."""
    if not is_emulated(states) or states.numel() < _MIN_ROWS_TO_UPCAST * states.shape[-1]:
        return _multiply(states, weight, bias)
    upcast = states.float()
    output = states.new_empty(*states.shape[:-1], len(weight))
    step = max(256, _PIECE_ELEMENTS // weight.shape[1] // 64 * 64)
    for start in range(0, len(weight), step):
        piece = slice(start, start + step)
        output[..., piece] = _multiply(upcast, weight[piece].float(), None if bias is None else bias[piece].float())
    return output


def _multiply(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_large = states.numel() * len(weight) >= _MIN_WORK_FOR_ONEDNN
    if is_large and states.is_cpu and states.dtype == weight.dtype == torch.float32 and prefers_onednn():
        return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
    return F.linear(states, weight, bias)


def hadamard(size: int) -> Tensor:
    """Return the regular Hadamard matrix of a size that is a power of 4. It is symmetric, and its own inverse."""
    smallest = 0.5 - torch.eye(4).flip(1)
    return functools.reduce(torch.kron, [smallest] * round(math.log(size, 4)), torch.ones(1, 1))
