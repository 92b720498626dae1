"""The C++ kernels for linear layers and for 3×3 convolutions with a padding of 1, whose results are channels-last."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.kernels.cpu import library
from diffloom.kernels.cpu.arguments import MatmulArguments, Weights, WinogradArguments

# With fewer input rows, packing the weight costs more than torch's whole matmul.
_MIN_ROWS = 32
# The kernels multiply by panels of this many output channels, and read the input channels in 32-bit words.
_PANEL = 64
_WORD_BYTES = 4
# The dtypes that the fp32 kernels convert as they read a weight, with their codes in the C++ struct `Weights`.
_UPCAST_DTYPES = {torch.bfloat16: 1, torch.float16: 2}
# Winograd's method must repay transforming the weight, which in bf16 then takes 32 bytes for each pair of channels.
_WINOGRAD_MIN_PIXELS = {torch.bfloat16: 1024, torch.float32: 64}
_WINOGRAD_MIN_CHANNELS = 64
_WINOGRAD_MAX_CHANNEL_PAIRS = 5 << 18
# Strassen's method must repay adding up inputs and weights, and leave a panel of outputs for each of many threads.
_STRASSEN_MIN_TOKENS = 256
_STRASSEN_MIN_CHANNELS = 1152
_STRASSEN_MIN_OUTPUTS = 2304


def supports(states: Tensor, weight: Tensor, bias: Tensor | None, *, min_rows: int = _MIN_ROWS) -> bool:
    """Return whether the C++ kernels can run this linear layer or convolution, and are faster than torch's.

    `weight` must be [outputs, channels] or [outputs, channels, 3, 3], with a stride of 1 in one of the first two.
    """
    has_library = library.supports(states) if bias is None else library.supports(states, bias)
    if not (has_library and library.can_read(weight)):
        return False
    channels = weight.shape[1]
    strides_fit = 1 in weight.stride()[:2] and (weight.ndim == 2 or weight.stride(2) == 3 * weight.stride(3))
    shapes_fit = states.shape[-1] == channels if weight.ndim == 2 else states.ndim == 4 and states.shape[1] == channels
    if not (strides_fit and shapes_fit and channels * states.itemsize % _WORD_BYTES == 0):
        return False
    if weight.dtype != states.dtype:
        return states.dtype == torch.float32 and weight.dtype in _UPCAST_DTYPES
    beats_torch = weight.ndim == 4 or states.dtype != torch.float32 or library.replaces_mkl()
    return beats_torch and states.numel() >= min_rows * channels


def _weights(weight: Tensor, states: Tensor, output_step: int, tap_step: int, channel_step: int) -> Weights:
    stored = 0 if weight.dtype == states.dtype else _UPCAST_DTYPES[weight.dtype]
    return Weights(weight, stored, output_step, tap_step, channel_step)


def linear(states: Tensor, weight: Tensor, bias: Tensor | None, add_to: Tensor | None = None) -> Tensor:
    """Compute a linear layer. Given a contiguous `add_to`, add the result to that in place, instead of to the bias."""
    return _linear(states, len(weight), bias, _weights(weight, states, weight.stride(0), 0, weight.stride(1)), add_to)


def convolve(image: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, *, doubles: bool = False) -> Tensor:
    """Compute a 3×3 convolution. With `doubles`, first upsample the image 2× by nearest neighbour, without a copy."""
    weights = _weights(weight, image, weight.stride(0), weight.stride(3), weight.stride(1))
    by_winograd = stride == 1 and _suits_winograd(image, weight, doubles=doubles)
    return _convolve(image, len(weight), bias, weights, stride, doubles=doubles, by_winograd=by_winograd)


def convolve_padded(image: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute a 3×3 convolution, padding a bf16 weight to a multiple of 64 outputs so that Winograd's method runs."""
    padding = -len(weight) % _PANEL
    if image.dtype == torch.float32 or len(weight) < _PANEL or not padding:
        return convolve(image, weight, bias)
    padded = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, padding)).contiguous(memory_format=torch.channels_last)
    return convolve(image, padded, F.pad(bias, (0, padding)))[:, : len(weight)]


def convolve_backward(gradient: Tensor, weight: Tensor) -> Tensor:
    """Return the input's gradient for a 3×3 convolution of stride 1, by convolving with the flipped weight."""
    weights = _weights(weight[:, :, -1, -1], gradient, weight.stride(1), -weight.stride(3), weight.stride(0))
    by_winograd = _suits_winograd(gradient, weight.transpose(0, 1), doubles=False)
    return _convolve(gradient, weight.shape[1], None, weights, stride=1, by_winograd=by_winograd)


def pack_int8(codes: Tensor) -> Tensor:
    """Rearrange an int8 weight into the C++ kernel's packed layout: panels of `_PANEL` output channels each."""
    padded = F.pad(codes.movedim(1, -1), (0, -codes.shape[1] % _WORD_BYTES)).flatten(1)
    return F.pad(padded, (0, 0, 0, -len(codes) % _PANEL)).view(torch.int32).unflatten(0, (-1, _PANEL)).mT.contiguous()


def unpack_int8(panels: Tensor, shape: torch.Size) -> Tensor:
    """Undo `pack_int8`, and return an ordinary int8 weight of this shape."""
    padded = panels.mT.flatten(0, 1).contiguous().view(torch.int8)[: shape[0]]
    return padded.view(shape[0], *shape[2:], -1)[..., : shape[1]].movedim(-1, 1).contiguous()


def multiply_int8(
    states: Tensor, shape: torch.Size, bias: Tensor | None, stride: int, panels: Tensor, scales: Tensor, sums: Tensor
) -> Tensor:
    """Compute a linear layer or 3×3 convolution with an int8 weight of this `shape`, packed by `pack_int8`.

    `scales` holds each output channel's fp32 scale, and `sums` the int32 sum of its codes.
    """
    is_linear = len(shape) == 2
    if states.shape[-1 if is_linear else 1] != shape[1] or not states.is_cpu:
        raise RuntimeError(f"a CPU layer with {shape[1]} input channels got a {states.shape} tensor on {states.device}")
    bias = None if bias is None else bias.bfloat16()
    if is_linear:
        return _linear(states.bfloat16(), shape[0], bias, Weights(panels), None, scales, sums).to(states.dtype)
    return _convolve(states.bfloat16(), shape[0], bias, Weights(panels), stride, scales, sums).to(states.dtype)


def _suits_winograd(image: Tensor, weight: Tensor, *, doubles: bool) -> bool:
    """Return whether a convolution should use Winograd's method.

    The choice ignores the batch size, so that an image's result does not depend on the size of its batch.
    """
    if image.shape[2:].numel() < _WINOGRAD_MIN_PIXELS[image.dtype] or min(weight.shape[:2]) < _WINOGRAD_MIN_CHANNELS:
        return False
    if image.dtype == torch.float32:
        return True
    is_aligned = len(weight) % _PANEL == weight.shape[1] % 32 == 0
    is_supported = is_aligned and not doubles and weight.is_contiguous(memory_format=torch.channels_last)
    return is_supported and weight.shape[:2].numel() <= _WINOGRAD_MAX_CHANNEL_PAIRS


def _suits_strassen(states: Tensor, outputs: int) -> bool:
    """Return whether a matmul should use Strassen's method.

    The choice ignores the batch size, so that an image's result does not depend on the size of its batch.
    The method mixes pairs of neighbouring tokens, so each image needs an even number of them.
    """
    if outputs < _STRASSEN_MIN_OUTPUTS or states.dtype != torch.float32:
        return False
    tokens = states.shape[1:-1].numel()
    channels = states.shape[-1]
    return tokens >= _STRASSEN_MIN_TOKENS and channels >= _STRASSEN_MIN_CHANNELS and tokens % 2 == channels % 32 == 0


def _linear(
    states: Tensor,
    outputs: int,
    bias: Tensor | None,
    weights: Weights,
    add_to: Tensor | None,
    scales: Tensor | None = None,
    sums: Tensor | None = None,
) -> Tensor:
    output = states.new_empty(*states.shape[:-1], outputs) if add_to is None else add_to
    arguments = MatmulArguments(
        batch=1,
        height=1,
        width=states.shape[:-1].numel(),
        channels=states.shape[-1],
        outputs=outputs,
        input=states.contiguous(),
        bias=None if bias is None else bias.contiguous(),
        output=output,
        weights=weights,
        adds=add_to is not None,
        scales=scales,
        weight_sums=sums,
    )
    if output.numel():
        by_strassen = add_to is None and _suits_strassen(states, outputs)
        library.run("multiply_by_strassen" if by_strassen else "multiply", states.dtype, arguments)
    return output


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
    rows, columns = (((side - 1) // stride + 1) * (2 if doubles else 1) for side in (height, width))
    output = image.new_empty(batch, rows, columns, outputs)
    bias = None if bias is None else bias.contiguous()
    operands = channels, outputs, image.movedim(1, -1).contiguous(), bias, output, weights
    if by_winograd:
        library.run("convolve_by_winograd", image.dtype, WinogradArguments(batch, rows, columns, *operands, doubles))
    elif output.numel():
        arguments = MatmulArguments(
            batch, height, width, *operands, side=3, stride=stride, doubles=doubles, scales=scales, weight_sums=sums
        )
        library.run("multiply", image.dtype, arguments)
    return output.movedim(-1, 1)
