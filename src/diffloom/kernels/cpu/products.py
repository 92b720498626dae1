"""Linear layers and 3×3 convolutions with a padding of 1. Results have their channels last."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.kernels.cpu import library
from diffloom.kernels.cpu.arguments import Product, Weights, Winograd

# With fewer rows, laying the weights out costs more than torch's product.
_FEWEST_ROWS = 32
_PANEL, _BYTES_IN_A_WORD = 64, 4
_HALVES = {torch.bfloat16: 1, torch.float16: 2}
"""The types that are widened within an fp32 product, as the kernels number them."""
# Winograd's method must repay transforming the weights. In bf16 those then take 32 bytes for each pair of channels.
_FEWEST_PIXELS, _FEWEST_CHANNELS, _MOST_CHANNEL_PAIRS = {torch.bfloat16: 1024, torch.float32: 64}, 64, 5 << 18
# Strassen's must repay adding up inputs and weights, and leave a panel of outputs for each of many threads.
_STRASSEN_TOKENS, _STRASSEN_CHANNELS, _STRASSEN_OUTPUTS = 256, 1152, 2304


def takes(states: Tensor, weight: Tensor, bias: Tensor | None, *, fewest_rows: int = _FEWEST_ROWS) -> bool:
    """`weight` is [outputs, channels] or [outputs, channels, 3, 3], with one of the first two dense."""
    is_widened = states.dtype == torch.float32 and weight.dtype in _HALVES
    if not (library.takes(states, *(() if bias is None else (bias,))) and library.can_read(weight)):
        return False
    channels = weight.shape[1]
    is_laid_out = 1 in weight.stride()[:2] and (weight.ndim == 2 or weight.stride(2) == 3 * weight.stride(3))
    fits = states.shape[-1] == channels if weight.ndim == 2 else states.ndim == 4 and states.shape[1] == channels
    is_readable = is_laid_out and fits and channels * states.itemsize % _BYTES_IN_A_WORD == 0
    is_faster = states.numel() >= fewest_rows * channels and (
        weight.ndim == 4 or states.dtype != torch.float32 or library.replaces_mkl()
    )
    return is_readable and (is_widened or (weight.dtype == states.dtype and is_faster))


def _described(weight: Tensor, states: Tensor, output_step: int, tap_step: int, channel_step: int) -> Weights:
    return Weights(
        weight, _HALVES[weight.dtype] if weight.dtype != states.dtype else 0, output_step, tap_step, channel_step
    )


def linear(states: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor | None = None) -> Tensor:
    """Multiply by a weight. With a dense `total`, the product is added to that in place of a bias."""
    return _linear(states, len(weight), bias, _described(weight, states, weight.stride(0), 0, weight.stride(1)), total)


def convolve(image: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, *, doubles: bool = False) -> Tensor:
    """Convolve. With `doubles`, each pixel is first repeated 2×2, without that image being made."""
    weights = _described(weight, image, weight.stride(0), weight.stride(3), weight.stride(1))
    by_winograd = stride == 1 and _suits_winograd(image, weight, doubles)
    return _convolve(image, len(weight), bias, weights, stride, doubles=doubles, by_winograd=by_winograd)


def convolve_padded(image: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Winograd's method in bf16 needs whole panels of outputs. It repays filling the last one with zeros."""
    if image.dtype == torch.float32 or len(weight) < _PANEL or not (more := -len(weight) % _PANEL):
        return convolve(image, weight, bias)
    padded = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, more)).contiguous(memory_format=torch.channels_last)
    return convolve(image, padded, F.pad(bias, (0, more)))[:, : len(weight)]


def _suits_winograd(image: Tensor, weight: Tensor, doubles: bool) -> bool:
    """The batch has no say, since an image must not depend on it."""
    if image.shape[2:].numel() < _FEWEST_PIXELS[image.dtype] or min(weight.shape[:2]) < _FEWEST_CHANNELS:
        return False
    is_even = len(weight) % _PANEL == weight.shape[1] % 32 == 0
    is_usual = is_even and not doubles and weight.is_contiguous(memory_format=torch.channels_last)
    return image.dtype == torch.float32 or (is_usual and weight.shape[:2].numel() <= _MOST_CHANNEL_PAIRS)


def convolve_backward(gradient: Tensor, weight: Tensor) -> Tensor:
    """The input's gradient at stride 1: a convolution with the channels swapped and the taps reversed."""
    weights = _described(weight[:, :, -1, -1], gradient, weight.stride(1), -weight.stride(3), weight.stride(0))
    return _convolve(
        gradient,
        weight.shape[1],
        None,
        weights,
        1,
        by_winograd=_suits_winograd(gradient, weight.transpose(0, 1), False),
    )


def pack_integers(codes: Tensor) -> Tensor:
    """Pack int8 weights into the panels that the kernel reads."""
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
        return _linear(given, shape[0], bias, Weights(panels), None, scales, sums).to(states.dtype)
    return _convolve(given, shape[0], bias, Weights(panels), stride, scales, sums).to(states.dtype)


def _linear(
    states: Tensor,
    outputs: int,
    bias: Tensor | None,
    weights: Weights,
    total: Tensor | None,
    scales: Tensor | None = None,
    sums: Tensor | None = None,
) -> Tensor:
    output = states.new_empty(*states.shape[:-1], outputs) if total is None else total
    sizes, operands = (
        (1, 1, states.shape[:-1].numel(), states.shape[-1], outputs),
        (states.contiguous(), _dense(bias), output, weights),
    )
    if output.numel():
        library.run(
            "multiply_by_strassen" if total is None and _suits_strassen(states, outputs) else "multiply",
            states.dtype,
            Product(*sizes, *operands, adds=total is not None, scales=scales, weight_sums=sums),
        )
    return output


def _suits_strassen(states: Tensor, outputs: int) -> bool:
    """Strassen's method mixes neighbouring tokens, which must be of one image. The batch has no say."""
    if outputs < _STRASSEN_OUTPUTS or states.dtype != torch.float32:
        return False
    tokens, channels = states.shape[1:-1].numel(), states.shape[-1]
    return tokens >= _STRASSEN_TOKENS and channels >= _STRASSEN_CHANNELS and tokens % 2 == channels % 32 == 0


def _convolve(
    image: Tensor,
    outputs: int,
    bias: Tensor | None,
    weights: Weights,
    stride: int,
    scales: Tensor | None = None,
    sums: Tensor | None = None,
    *,
    doubles: bool = False,
    by_winograd: bool = False,
) -> Tensor:
    batch, channels, height, width = image.shape
    rows, columns = (((side - 1) // stride + 1) * (1 + doubles) for side in (height, width))
    output = image.new_empty(batch, rows, columns, outputs)
    operands = channels, outputs, image.movedim(1, -1).contiguous(), _dense(bias), output, weights
    if by_winograd:
        library.run("convolve_by_winograd", image.dtype, Winograd(batch, rows, columns, *operands, doubles))
    elif output.numel():
        arguments = Product(batch, height, width, *operands, 3, stride, doubles, scales=scales, weight_sums=sums)
        library.run("multiply", image.dtype, arguments)
    return output.movedim(-1, 1)


def _dense(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()
