"""Quantizing tokens to 8 or 4 bits and multiplying them, in plain torch. These define what the GPU kernels compute.

int8 and fp8 have a scale for each row. MXFP8 and NVFP4 have one for each short block, in the layout that cuBLAS reads.
A token's codes depend on that token alone, and so not on its batch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

TINY = 1e-20
"""It is added to each scale, so that a row of zeros is not divided by zero."""
FP8 = torch.float8_e4m3fn
CODES = {"int8": (torch.int8, 127), "fp8": (FP8, 448)}
"""The dtype and the largest code of each format that is scaled by row."""
BLOCKS = {"mxfp8": 32, "nvfp4": 16}
"""The channels that share a scale, in each format that is scaled by block."""
E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6
"""The magnitudes of a four-bit float. Its highest bit is the sign."""
ROTATED_TOGETHER = 64
"""The channels in each block of int8's Hadamard rotation, as in integers.h."""
MULTIPLE = 16
"""torch's 8-bit matmuls need this to divide a weight's sides."""
TILE_ROWS, TILE_COLUMNS = 128, 4
_FEWEST_INTEGER_ROWS = 32


def rotated(rows: Tensor, rotation: Tensor) -> Tensor:
    """Multiply each block of channels by a square matrix."""
    return (rows.reshape(-1, len(rotation)) @ rotation.to(rows.dtype)).view(rows.shape)


def multiplied(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply elementwise into `dtype`. An accelerator rounds as it writes, which saves a pass over a wider result."""
    if torch.compiler.is_compiling():
        return (left * right).to(dtype)
    return torch.mul(left, right, out=torch.empty_like(left, dtype=dtype, memory_format=torch.contiguous_format))


def padded(tensor: Tensor, padding: tuple[int, ...]) -> Tensor:
    """Pad with zeros. Unlike `F.pad`, this does not copy a tensor that needs no padding."""
    return F.pad(tensor, padding) if torch.compiler.is_compiling() or any(padding) else tensor


def _row_scales(rows: Tensor, largest_code: int) -> Tensor:
    largest = torch.linalg.vector_norm(rows, torch.inf, -1, keepdim=True, dtype=torch.float32)
    return torch.add(torch.tensor(TINY), largest, alpha=1 / largest_code)


def quantize_rows(kind: str, rows: Tensor, factors: Tensor | None, rotation: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the codes of a matrix and each row's scale, after any `rotation` and any `factors` by channel."""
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
        more_rows = max(_FEWEST_INTEGER_ROWS - len(codes), -len(codes) % 8)
        sums = torch._int_mm(padded(codes, (0, 0, 0, more_rows)), weight.T)[: len(codes)]
    else:  # bf16 has the range for sums of codes.
        one = scales.new_ones(())
        sums = torch._scaled_mm(codes, weight.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    output = multiplied(sums, weight_scales, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)
    return scale_rows(output, scales, bias).to(dtype)


def scale_rows(output: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply each row by its scale and add the bias, in place."""
    if bias is None:
        return output.mul_(scales)
    return torch.addcmul(bias, output, scales, out=None if torch.compiler.is_compiling() else output)


def rowwise_matmul(
    codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Compute `scaled_matmul` for fp8 in one of torch's kernels, which only some GPUs have."""
    by_output = weight_scales.contiguous()[None]
    bias = None if bias is None else bias.to(dtype)
    return torch._scaled_mm(codes, weight.T, scales, by_output, bias, out_dtype=dtype, use_fast_accum=True)


def transpose(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a transposed copy. `dtype` is that of the job, by which the kernel is chosen."""
    return codes.T.clone(memory_format=torch.contiguous_format)


def tiled(scales: Tensor) -> Tensor:
    """Lay out a matrix of scales in tiles of 128 rows by 4 columns, with rows that are 32 apart side by side."""
    scales = F.pad(scales, (0, 0, 0, -len(scales) % TILE_ROWS))
    return scales.view(-1, 4, 32, scales.shape[1] // TILE_COLUMNS, TILE_COLUMNS).permute(0, 3, 2, 1, 4).flatten()


def untiled(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Undo `tiled`."""
    across = -(-columns // TILE_COLUMNS)
    tiles = scales.reshape(-1, across, 32, 4, TILE_COLUMNS)
    return tiles.permute(0, 3, 2, 1, 4).reshape(-1, across * TILE_COLUMNS)[:rows, :columns]


def quantize_blocks(kind: str, rows: Tensor) -> list[Tensor]:
    """Return the bytes of a matrix's codes and of its blocks' scales. NVFP4 also has an fp32 scale for each row."""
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
    """Return the fp32 matrix that the bytes of `quantize_blocks` stand for, without NVFP4's further scale."""
    if kind == "mxfp8":
        values = codes.view(FP8).float()
    else:
        nibbles = torch.stack([codes // 16, codes % 16], 2).flatten(1).long()
        values = scales.new_tensor([*E2M1, *(-each for each in E2M1)], dtype=torch.float32)[nibbles]
    scales = untiled(scales, len(values), values.shape[1] // BLOCKS[kind])
    factors = torch.exp2(scales.float() - 127) if kind == "mxfp8" else scales.view(FP8).float()
    return values * factors.repeat_interleave(BLOCKS[kind], 1)


def unpacking_matmul(
    kind: str, codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """Multiply two results of `quantize_blocks` by unpacking both."""
    sums = dequantize_blocks(kind, codes, scales) @ dequantize_blocks(kind, weight, weight_scales).T
    return sums.to(dtype_for_sums(dtype))


def block_matmul(
    kind: str, codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """Compute `unpacking_matmul` without unpacking, which Blackwell GPUs can."""
    code_type, scale_type = (FP8, torch.float8_e8m0fnu) if kind == "mxfp8" else (torch.float4_e2m1fn_x2, FP8)
    return torch._scaled_mm(
        codes.view(code_type),
        weight.view(code_type).T,
        scales.view(scale_type),
        weight_scales.view(scale_type),
        out_dtype=dtype_for_sums(dtype),
    )


def dtype_for_sums(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype for sums that still lack a scale, and so could overflow fp16."""
    return torch.bfloat16 if dtype == torch.float16 else dtype
