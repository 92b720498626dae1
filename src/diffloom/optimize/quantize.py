"""Layers with 8-bit weights, scaled by output channel. Inputs are scaled by token as they arrive.

A quantized layer keeps its class, hooks and bias, and an empty `weight`.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffloom.core.device import has_fast_products, int8_weight_limit
from diffloom.kernels.cpu import library
from diffloom.kernels.cpu.products import integer_product
from diffloom.kernels.products import Layer, apply_frozen, by_position, is_3x3, is_pointwise

_TINY = 1e-12
_NO_ACTIVATION: tuple[Any, ...] = "none", [], ""
# torch's integer product on accelerators takes more than 16 rows, and sides that 8 divides.
_FEWEST_ROWS, _MULTIPLE = 24, 8


def quantizable(network: nn.Module, blocks: Iterable[str]) -> dict[str, Layer]:
    """The layers within blocks, by name. Embeddings and the output are small and sensitive, and stay."""
    return {
        name: module
        for block in blocks
        for name, module in network.get_submodule(block).named_modules(prefix=block)
        if isinstance(module, Layer) and getattr(module, "groups", 1) == 1
    }


def quantize(layer: Any, weight: Tensor, device: torch.device) -> None:
    """Give a layer integer products."""
    codes, scales = _encode(weight, int8_weight_limit(device))
    is_native_kernel = device.type == "cpu" and library.takes(weight)
    if is_native_kernel and is_pointwise(layer):
        linear = integer_product(codes.flatten(1), scales)
        layer.forward = lambda states: by_position(layer, states, lambda rows: linear(rows, layer.bias))
    elif is_native_kernel and is_3x3(layer):
        convolve = integer_product(codes, scales, layer.stride[0])
        layer.forward = lambda states: convolve(states, layer.bias)
    elif is_pointwise(layer):
        multiply = (_packed_product if device.type == "cpu" else _plain_product)(codes.flatten(1), scales, device)
        product = functools.partial(_by_token, layer, multiply)
        layer.forward = lambda states: by_position(layer, states, product)
    elif device.type == "cpu":
        layer.forward = _packed_convolution(layer, codes, scales)
    else:  # torch has no integer convolution there.
        quantize_storage(layer, weight, device)


def quantize_storage(layer: Any, weight: Tensor, device: torch.device) -> None:
    """Keep a layer's weights in 8 bits, and restore them for each product. Gradients pass through."""
    codes, scales = (each.to(device) for each in _encode(weight, 127))
    scales = scales.view(-1, *[1] * (codes.ndim - 1))
    layer.forward = lambda states: apply_frozen(layer, states, codes, lambda stored: stored * scales)


def _encode(weight: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    scales = _largest(weight.flatten(1)) / limit
    return weight.flatten(1).div(scales).round_().to(torch.int8).view(weight.shape), scales.flatten()


def _largest(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).float().clamp_(min=_TINY)


def _by_token(layer: Layer, multiply: Callable[[Tensor, Tensor], Tensor], states: Tensor) -> Tensor:
    rows = states.reshape(-1, states.shape[-1])
    scales = _largest(rows) / 127
    output = multiply(rows, scales.reciprocal())
    output = output.mul_(scales) if layer.bias is None else torch.addcmul(layer.bias, output, scales, out=output)
    return output.to(states.dtype).view(*states.shape[:-1], -1)


def _output_dtype(states: Tensor) -> torch.dtype:
    return (
        states.dtype
        if states.dtype == torch.bfloat16 and has_fast_products(states.dtype, states.device)
        else torch.float32
    )


def _row_sums(codes: Tensor, scales: Tensor) -> Tensor:
    """What a shift of all inputs by one adds. Undoing it in the bias is faster than oneDNN's own zero point."""
    return codes.flatten(1).sum(1, dtype=torch.int32) * scales


def _packed_product(codes: Tensor, scales: Tensor, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    weights = torch.ops.onednn.qlinear_prepack(codes, None), scales, torch.zeros(len(scales), dtype=torch.int64)
    middle = torch.tensor(128.5)  # oneDNN takes unsigned inputs, and the cast rounds down.
    offsets = -128 * _row_sums(codes, scales)

    def multiply(rows: Tensor, factors: Tensor) -> Tensor:
        unsigned = torch.addcmul(middle, rows, factors).to(torch.uint8)
        output = 1.0, 0, _output_dtype(rows)
        return torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, 0, *weights, offsets, *output, *_NO_ACTIVATION)

    return multiply


def _plain_product(codes: Tensor, scales: Tensor, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    outputs, spare = len(codes), -codes.shape[1] % _MULTIPLE
    padded, scales = F.pad(codes, (0, spare, 0, -outputs % _MULTIPLE)).to(device), scales.to(device)

    def multiply(rows: Tensor, factors: Tensor) -> Tensor:
        signed = (rows * factors).round_().to(torch.int8)
        signed = F.pad(signed, (0, spare, 0, max(_FEWEST_ROWS - len(rows), -len(rows) % _MULTIPLE)))
        return torch._int_mm(signed, padded.T)[: len(rows), :outputs] * scales

    return multiply


def _packed_convolution(layer: Any, codes: Tensor, scales: Tensor) -> Callable[[Tensor], Tensor]:
    """Each picture gets its own range. After a SiLU it is lopsided, so zero is not put in the middle."""
    geometry = list(layer.stride), [0, 0], list(layer.dilation), 1
    packed = torch.ops.onednn.qconv_prepack(codes, scales, 1.0, 0, *geometry, None)
    sums, (rows, columns) = _row_sums(codes, scales), layer.padding
    weights = packed, scales, torch.zeros(len(scales), dtype=torch.int64)

    def convolve_one(picture: Tensor) -> Tensor:
        low, high = min(float(picture.amin()), 0.0), max(float(picture.amax()), _TINY)
        step = (high - low) / 253
        if not step < float("inf"):
            raise FloatingPointError("a quantized convolution was given values that are not finite")
        zero = round(-low / step) + 1
        unsigned = torch.add(torch.tensor(zero + 0.5), picture.float(), alpha=1 / step)
        unsigned = unsigned.to(torch.uint8, memory_format=torch.channels_last)
        unsigned = F.pad(unsigned, (columns, columns, rows, rows), value=zero)
        bias = (0 if layer.bias is None else layer.bias.float()) - step * zero * sums
        output = 1.0, 0, _output_dtype(picture)
        return torch.ops.onednn.qconv_pointwise(unsigned, step, 0, *weights, bias, *geometry, *output, *_NO_ACTIVATION)

    return lambda pictures: torch.cat([convolve_one(picture) for picture in pictures.split(1)]).to(pictures.dtype)
