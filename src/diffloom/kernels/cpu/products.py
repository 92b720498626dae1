"""Linear layers and 3×3 convolutions with a padding of 1. Results have their channels last."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.kernels.cpu import library

# With fewer rows, laying the weights out costs more than torch's product.
_FEWEST_ROWS = 32
_PANEL, _BYTES_IN_A_WORD = 64, 4
# Winograd's method must repay transforming the weights, which then take 32 bytes for each pair of channels.
_FEWEST_PIXELS, _MOST_CHANNEL_PAIRS = 1024, 5 << 18


def takes(states: Tensor, weight: Tensor, bias: Tensor | None, *, fewest_rows: int = _FEWEST_ROWS) -> bool:
    """`weight` is [outputs, channels] or [outputs, channels, 3, 3], with one of the first two dense."""
    if not library.takes(states, weight, *(() if bias is None else (bias,))):
        return False
    channels = weight.shape[1]
    is_laid_out = 1 in weight.stride()[:2] and (weight.ndim == 2 or weight.stride(2) == 3 * weight.stride(3))
    fits = states.shape[-1] == channels if weight.ndim == 2 else states.ndim == 4 and states.shape[1] == channels
    return is_laid_out and fits and channels % 2 == 0 and states.numel() >= fewest_rows * channels


def linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _linear(states, len(weight), bias, weight, weight.stride(0), 0, weight.stride(1), None, None)


def add_linear(total: Tensor, states: Tensor, weight: Tensor) -> Tensor:
    """In place, on a dense `total`."""
    return _linear(states, len(weight), None, weight, weight.stride(0), 0, weight.stride(1), None, None, total=total)


def convolve(picture: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, *, doubles: bool = False) -> Tensor:
    """If it `doubles`, each pixel is first repeated 2×2, which takes 4 products for each 9."""
    if stride == 1 and not doubles and _suits_winograd(picture, weight):
        pixels, output = (
            picture.movedim(1, -1).contiguous(),
            picture.new_empty(len(picture), *picture.shape[2:], len(weight)),
        )
        library.run("convolve_by_winograd", *pixels.shape, len(weight), pixels, _dense(bias), weight, output)
        return output.movedim(-1, 1)
    steps = weight.stride(0), weight.stride(3), weight.stride(1)
    return _convolve(picture, len(weight), bias, stride, doubles, weight, *steps, None, None)


def _suits_winograd(picture: Tensor, weight: Tensor) -> bool:
    """The batch has no say, since a picture must not depend on it."""
    pays = picture.shape[2:].numel() >= _FEWEST_PIXELS and weight.shape[:2].numel() <= _MOST_CHANNEL_PAIRS
    is_even = len(weight) % _PANEL == weight.shape[1] % 32 == 0
    return pays and is_even and weight.is_contiguous(memory_format=torch.channels_last)


def convolve_backward(gradient: Tensor, weight: Tensor) -> Tensor:
    """The input's gradient at stride 1: a convolution with the channels swapped and the taps reversed."""
    steps = weight.stride(1), -weight.stride(3), weight.stride(0)
    return _convolve(gradient, weight.shape[1], None, 1, False, weight[:, :, -1, -1], *steps, None, None)


def pack_integers(codes: Tensor) -> Tensor:
    """int8 weights in the panels that the kernel reads."""
    padded = F.pad(codes.movedim(1, -1), (0, -codes.shape[1] % _BYTES_IN_A_WORD)).flatten(1)
    return F.pad(padded, (0, 0, 0, -len(codes) % _PANEL)).view(torch.int32).unflatten(0, (-1, _PANEL)).mT.contiguous()


def unpack_integers(panels: Tensor, shape: torch.Size) -> Tensor:
    padded = panels.mT.flatten(0, 1).contiguous().view(torch.int8)[: shape[0]]
    return padded.view(shape[0], *shape[2:], -1)[..., : shape[1]].movedim(-1, 1).contiguous()


def integer_product(states: Tensor, shape: torch.Size, bias: Tensor | None, stride: int, *weights: Tensor) -> Tensor:
    """`weights` are the panels, the fp32 scales and the int32 sum of each output's codes."""
    is_linear, (panels, scales, sums) = len(shape) == 2, weights
    if states.shape[-1 if is_linear else 1] != shape[1] or not states.is_cpu:
        raise RuntimeError(f"a layer with {shape[1]} input channels was given {states.shape} on {states.device}")
    given, bias = states.bfloat16(), None if bias is None else bias.bfloat16()
    if is_linear:
        return _linear(given, shape[0], bias, panels, 0, 0, 0, scales, sums).to(states.dtype)
    return _convolve(given, shape[0], bias, stride, False, panels, 0, 0, 0, scales, sums).to(states.dtype)


def _linear(states: Tensor, outputs: int, bias: Tensor | None, *weights: Any, total: Tensor | None = None) -> Tensor:
    output = states.new_empty(*states.shape[:-1], outputs) if total is None else total
    sizes = 1, 1, states.shape[:-1].numel(), states.shape[-1], outputs, 1, 1
    if output.numel():
        library.run("multiply", *sizes, False, total is not None, states.contiguous(), _dense(bias), output, *weights)
    return output


def _convolve(picture: Tensor, outputs: int, bias: Tensor | None, stride: int, doubles: bool, *weights: Any) -> Tensor:
    pixels = picture.movedim(1, -1).contiguous()
    sides = (((side - 1) // stride + 1) * (1 + doubles) for side in picture.shape[2:])
    output = picture.new_empty(len(picture), *sides, outputs)
    if output.numel():
        library.run(
            "multiply", *pixels.shape, outputs, 3, stride, doubles, False, pixels, _dense(bias), output, *weights
        )
    return output.movedim(-1, 1)


def _dense(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()
