"""Plain torch references for quantizing tokens to 8 or 4 bits and multiplying them, which the GPU kernels match.

int8 and fp8 have a scale for each row. MXFP8 and NVFP4 have one for each short block, in the layout that cuBLAS reads.
A code is a quantized value. A token's codes depend on that token alone, so a result does not depend on its batch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

TINY = 1e-20
"""A small number that is added to each scale, so that a row of zeros is not divided by zero."""
FP8 = torch.float8_e4m3fn
CODES = {"int8": (torch.int8, 127), "fp8": (FP8, 448)}
"""The dtype and the largest code of each quantization format that has a scale for each row."""
BLOCKS = {"mxfp8": 32, "nvfp4": 16}
"""The number of channels that share a scale, in each quantization format that has a scale for each block."""
E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6
"""The values of the 16 codes of NVFP4's 4-bit float, whose highest bit is the sign."""
ROTATION_SIZE = 64
"""The number of channels that int8's Hadamard rotation mixes. It must equal the constant in `cpu/integers.h`."""
MULTIPLE = 16
"""The number of which both sides of a weight must be multiples for torch's 8-bit matmuls."""
TILE_ROWS = 128
TILE_COLUMNS = 4
_MIN_INT8_ROWS = 32


def rotated(rows: Tensor, rotation: Tensor) -> Tensor:
    """Multiply each block of a matrix's channels by the square matrix `rotation`."""
    return (rows.reshape(-1, len(rotation)) @ rotation.to(rows.dtype)).view(rows.shape)


def multiply_into(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `(left * right).to(dtype)`. Writing straight into `dtype` saves an accelerator one pass over memory."""
    if torch.compiler.is_compiling():
        return (left * right).to(dtype)
    return torch.mul(left, right, out=torch.empty_like(left, dtype=dtype, memory_format=torch.contiguous_format))


def padded(tensor: Tensor, padding: tuple[int, ...]) -> Tensor:
    """Pad a tensor with zeros. Unlike `F.pad`, this does not copy a tensor that needs no padding."""
    return F.pad(tensor, padding) if torch.compiler.is_compiling() or any(padding) else tensor


def _row_scales(rows: Tensor, largest_code: int) -> Tensor:
    largest = torch.linalg.vector_norm(rows, torch.inf, -1, keepdim=True, dtype=torch.float32)
    return torch.add(torch.tensor(TINY), largest, alpha=1 / largest_code)


def quantize_rows(kind: str, rows: Tensor, factors: Tensor | None, rotation: Tensor | None) -> tuple[Tensor, Tensor]:
    """Quantize a matrix to int8 or fp8, and return its codes and each row's scale.

    If they are given, the `rotation` and then the `factors` for each channel are applied first.
    """
    dtype, largest_code = CODES[kind]
    if rotation is not None:
        rows = rotated(rows, rotation)
    if factors is not None:
        rows = rows * factors
    scales = _row_scales(rows, largest_code)
    if kind == "int8":
        return (rows / scales).round_().to(dtype), scales
    if torch.compiler.is_compiling():
        return (rows / scales).to(dtype), scales
    return torch.div(rows, scales, out=rows.new_empty(rows.shape, dtype=dtype)), scales


def scaled_matmul(
    codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return `(codes * scales) @ (weight * weight_scales).T + bias`. The scales are applied after the matmul."""
    if codes.dtype == torch.int8:
        padding = max(_MIN_INT8_ROWS - len(codes), -len(codes) % 8)
        sums = torch._int_mm(padded(codes, (0, 0, 0, padding)), weight.T)[: len(codes)]
    else:  # The unscaled sums need the range of bf16.
        one = scales.new_ones(())
        sums = torch._scaled_mm(codes, weight.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    output = multiply_into(sums, weight_scales, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)
    return scale_rows(output, scales, bias).to(dtype)


def scale_rows(output: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply each row of a matmul's output by its scale and add the bias, in place."""
    if bias is None:
        return output.mul_(scales)
    return torch.addcmul(bias, output, scales, out=None if torch.compiler.is_compiling() else output)


def rowwise_matmul(
    codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Compute `scaled_matmul` for fp8 with torch's kernel that applies row scales itself, which only some GPUs have."""
    column_scales = weight_scales.contiguous()[None]
    bias = None if bias is None else bias.to(dtype)
    return torch._scaled_mm(codes, weight.T, scales, column_scales, bias, out_dtype=dtype, use_fast_accum=True)


def transpose(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a transposed copy of an 8-bit matrix. `dtype` is the job's dtype, which only selects the kernel."""
    return codes.T.clone(memory_format=torch.contiguous_format)


def tiled(scales: Tensor) -> Tensor:
    """Rearrange block scales into cuBLAS's layout: tiles of 128 rows by 4 columns, with rows 32 apart interleaved."""
    scales = F.pad(scales, (0, 0, 0, -len(scales) % TILE_ROWS))
    return scales.view(-1, 4, 32, scales.shape[1] // TILE_COLUMNS, TILE_COLUMNS).permute(0, 3, 2, 1, 4).flatten()


def untiled(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Convert block scales from cuBLAS's tiled layout back to a matrix of this size."""
    across = -(-columns // TILE_COLUMNS)
    tiles = scales.reshape(-1, across, 32, 4, TILE_COLUMNS)
    return tiles.permute(0, 3, 2, 1, 4).reshape(-1, across * TILE_COLUMNS)[:rows, :columns]


def quantize_blocks(kind: str, rows: Tensor) -> list[Tensor]:
    """Quantize a matrix to MXFP8 or NVFP4, and return the bytes of its codes and of its blocks' scales.

    For NVFP4, a third tensor holds an fp32 scale for each row.
    """
    blocks = rows.float().unflatten(1, (-1, BLOCKS[kind]))
    largest = blocks.abs().amax(2, keepdim=True)
    if kind == "mxfp8":
        exponents = torch.log2(largest / 448 + TINY).ceil()
        codes = (blocks * torch.exp2(-exponents)).to(FP8).view(torch.uint8)
        return [codes.flatten(1), tiled((exponents[..., 0] + 127).to(torch.uint8))]
    row_scales = _row_scales(rows, 6 * 448)
    scales = (largest / (6 * row_scales[..., None])).to(FP8)
    values = (blocks / (scales.float() * row_scales[..., None] + TINY)).flatten(1)
    size = values.abs()
    steps = size.clamp(max=2) * 2 + (size - 2).clamp(0, 2) + (size - 4).clamp(0, 2) / 2
    nibbles = (steps.round() + 8 * (values < 0)).to(torch.uint8)
    # The high half of a byte comes first, as in ComfyUI's files. Both operands agree, so the order does not matter.
    return [nibbles[:, ::2] * 16 + nibbles[:, 1::2], tiled(scales[..., 0].view(torch.uint8)), row_scales]


def dequantize_blocks(kind: str, codes: Tensor, scales: Tensor) -> Tensor:
    """Dequantize MXFP8 or NVFP4 codes and block scales to an fp32 matrix, without NVFP4's extra fp32 scale."""
    if kind == "mxfp8":
        values = codes.view(FP8).float()
    else:
        nibbles = torch.stack([codes // 16, codes % 16], 2).flatten(1).long()
        values = scales.new_tensor(E2M1, dtype=torch.float32)[nibbles]
    scales = untiled(scales, len(values), values.shape[1] // BLOCKS[kind])
    factors = torch.exp2(scales.float() - 127) if kind == "mxfp8" else scales.view(FP8).float()
    return values * factors.repeat_interleave(BLOCKS[kind], 1)


def dequantizing_matmul(
    kind: str, codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """Multiply two MXFP8 or NVFP4 matrices by dequantizing both."""
    sums = dequantize_blocks(kind, codes, scales) @ dequantize_blocks(kind, weight, weight_scales).T
    return sums.to(dtype_for_sums(dtype))


def block_matmul(
    kind: str, codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """Multiply two MXFP8 or NVFP4 matrices without dequantizing them, which needs a Blackwell GPU."""
    code_type = FP8 if kind == "mxfp8" else torch.float4_e2m1fn_x2
    scale_type = torch.float8_e8m0fnu if kind == "mxfp8" else FP8
    return torch._scaled_mm(
        codes.view(code_type),
        weight.view(code_type).T,
        scales.view(scale_type),
        weight_scales.view(scale_type),
        out_dtype=dtype_for_sums(dtype),
    )


def dtype_for_sums(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype for a matmul's unscaled output: `dtype`, but bf16 instead of fp16, which could overflow."""
    return torch.bfloat16 if dtype == torch.float16 else dtype
