"""Linear layers whose matmuls run in 8 or 4 bits. Their inputs are quantized on the fly, token by token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.kernels import low_precision
from diffloom.kernels.dispatch import run_fused
from diffloom.kernels.frozen import in_autocast_dtype


def linear(states: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, rotation: Tensor | None) -> Tensor:
    """Compute a linear layer with a frozen int8 or fp8 weight. Its backward pass also runs in 8 bits.

    `scales` has one entry for each output channel. `weight` is padded with zeros to multiples of `MULTIPLE`.
    `rotation` is the symmetric matrix by which the weight has been rotated, if any. The inputs are rotated likewise.
    """
    rows = in_autocast_dtype(states).reshape(-1, states.shape[-1])
    if torch.is_grad_enabled() and rows.requires_grad:
        output = _QuantizedLinearFunction.apply(rows, weight, scales, bias, rotation)
    else:
        output = _forward(rows, weight, scales, bias, rotation)
    return output.reshape(*states.shape[:-1], len(scales))


def _forward(rows: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, rotation: Tensor | None) -> Tensor:
    outputs = len(scales)
    if padding := len(weight) - outputs:
        scales = F.pad(scales, (0, padding))
        bias = None if bias is None else F.pad(bias, (0, padding))
    output = _multiply(rows, None, rotation, weight, scales, bias)
    return output[:, :outputs].contiguous() if padding else output


def _multiply(
    rows: Tensor, factors: Tensor | None, rotation: Tensor | None, weight: Tensor, scales: Tensor, bias: Tensor | None
) -> Tensor:
    """Quantize `rows`, after applying any `rotation` and `factors`, and multiply them by an 8-bit weight."""
    kind = "int8" if weight.dtype == torch.int8 else "fp8"
    codes, row_scales = run_fused(f"{kind}_quantize", rows, factors, rotation)
    if padding := weight.shape[1] - codes.shape[1]:
        codes = F.pad(codes.view(torch.int8), (0, padding)).view(codes.dtype)
    return run_fused(f"{kind}_matmul", codes, row_scales, weight, scales, bias, rows.dtype)


class _QuantizedLinearFunction(torch.autograd.Function):
    """An 8-bit linear layer with a backward pass.

    That pass sums over the output channels, so the weight's scales are applied to the gradient before it is quantized.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, rotation: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(weight, scales, rotation)
        ctx.width = rows.shape[1]
        return _forward(rows, weight, scales, bias, rotation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, scales, rotation = ctx.saved_tensors
        transposed = run_fused("transpose", weight, gradient.dtype)
        result = _multiply(gradient, scales, None, transposed, scales.new_ones(len(transposed)), None)[:, : ctx.width]
        return result if rotation is None else low_precision.rotated(result, rotation), None, None, None, None


def block_linear(
    kind: str, states: Tensor, weight: Tensor, block_scales: Tensor, scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Compute a linear layer with an MXFP8 or NVFP4 weight, without gradients. `scale` is NVFP4's per-weight scale."""
    rows = states.reshape(-1, states.shape[-1])
    codes, input_scales, *row_scales = run_fused(f"{kind}_quantize", rows)
    output = run_fused(f"{kind}_matmul", codes, input_scales, weight, block_scales, rows.dtype)
    if scale is not None:
        output = low_precision.scale_rows(output, row_scales[0] * scale, bias)
    elif bias is not None:
        output += bias
    return output.to(states.dtype).view(*states.shape[:-1], len(weight))
