"""Triton kernels that quantize a matmul's input. Each program handles one token, a piece at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffloom.kernels import low_precision
from diffloom.kernels.gpu.launching import as_matrix

_PIECE = 2048
_TINY = tl.constexpr(low_precision.TINY)


@triton.jit
def _load_piece(
    row: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    factors: tl.tensor,
    rotation: tl.tensor,
    GROUP: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tensor:
    """Load some channels of a token as fp32, and apply any `rotation` and `factors`."""
    values = tl.load(row + columns, mask=columns < width, other=0.0)
    if rotation is not None:
        indices = tl.arange(0, GROUP)
        matrix = tl.load(rotation + indices[:, None] * GROUP + indices[None, :]).to(values.dtype)
        rotated = tl.dot(tl.reshape(values, (PIECE // GROUP, GROUP)), matrix, input_precision="ieee")
        values = tl.reshape(rotated, (PIECE,))
    values = values.to(tl.float32)
    if factors is not None:
        values *= tl.load(factors + columns, mask=columns < width, other=0.0)
    return values


@triton.jit
def _largest_in_row(
    row: tl.tensor, width: tl.tensor, factors: tl.tensor, rotation: tl.tensor, GROUP: tl.constexpr, PIECE: tl.constexpr
) -> tl.tensor:
    """Return a token's largest magnitude, or infinity if it has a NaN, which must reach the matmul's result."""
    largest = tl.zeros((PIECE,), tl.float32)
    for start in range(0, width, PIECE):
        values = _load_piece(row, start + tl.arange(0, PIECE), width, factors, rotation, GROUP, PIECE)
        largest = tl.maximum(largest, tl.where(values == values, tl.abs(values), float("inf")))
    return tl.max(largest)


@triton.jit
def _quantize_rows(
    rows: tl.tensor,
    row_stride: tl.tensor,
    factors: tl.tensor,
    rotation: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    LARGEST_CODE: tl.constexpr,
    GROUP: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = rows + index * row_stride
    scale = _largest_in_row(row, width, factors, rotation, GROUP, PIECE) / LARGEST_CODE + _TINY
    tl.store(scales + index, scale)
    for start in range(0, width, PIECE):
        columns = start + tl.arange(0, PIECE)
        values = _load_piece(row, columns, width, factors, rotation, GROUP, PIECE) / scale
        if codes.dtype.element_ty == tl.int8:
            values = tl.floor(values + 0.5)
        tl.store(codes + index * width + columns, values.to(codes.dtype.element_ty), mask=columns < width)


def quantize_rows(kind: str, rows: Tensor, factors: Tensor | None, rotation: Tensor | None) -> tuple[Tensor, Tensor]:
    """Quantize a matrix to int8 or fp8 in one kernel, and return its codes and each row's scale."""
    if rotation is not None and len(rotation) != low_precision.ROTATION_SIZE:  # A larger one is too big to fuse.
        rows = low_precision.rotated(rows, rotation)
        rotation = None
    rows = as_matrix(rows)
    dtype, largest_code = low_precision.CODES[kind]
    codes = rows.new_empty(rows.shape, dtype=dtype)
    scales = rows.new_empty(len(rows), 1, dtype=torch.float32)
    _quantize_rows[(len(rows),)](
        rows,
        rows.stride(0),
        factors,
        rotation,
        codes,
        scales,
        rows.shape[1],
        largest_code,
        low_precision.ROTATION_SIZE,
        _PIECE,
    )
    return codes, scales


@triton.jit
def _as_e2m1(values: tl.tensor) -> tl.tensor:
    """Return the codes of the nearest 4-bit floats. Those step by 0.5 up to 2, by 1 up to 4, and then to 6."""
    size = tl.abs(values)
    steps = tl.minimum(size, 2.0) * 2 + tl.clamp(size - 2, 0.0, 2.0) + tl.clamp(size - 4, 0.0, 2.0) / 2
    return tl.floor(steps + 0.5).to(tl.int32) + tl.where(values < 0, 8, 0)


@triton.jit(do_not_specialize=["count"])
def _quantize_blocks(
    rows: tl.tensor,
    row_stride: tl.tensor,
    codes: tl.tensor,
    block_scales: tl.tensor,
    row_scales: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """Quantize one token per program, to NVFP4 if `row_scales` is given and otherwise to MXFP8.

    Programs beyond `count` only pad the last tile of scales.
    """
    index = tl.program_id(0).to(tl.int64)
    row = rows + index * row_stride
    valid_width = tl.where(index < count, width, 0)
    if row_scales is not None:
        row_scale = _largest_in_row(row, valid_width, None, None, 1, PIECE) / (6 * 448) + _TINY
        tl.store(row_scales + index, row_scale, mask=index < count)
    # Find this row's scales in cuBLAS's layout, which `low_precision.tiled` also writes.
    block_scales += index // 128 * (width // BLOCK) * 128 + index % 32 * 16 + index % 128 // 32 * 4
    for start in range(0, width, PIECE):
        columns = start + tl.arange(0, PIECE)
        values = tl.reshape(_load_piece(row, columns, valid_width, None, None, 1, PIECE), (PIECE // BLOCK, BLOCK))
        largest = tl.max(tl.abs(values), 1)
        if row_scales is not None:
            scales = (largest / (6 * row_scale)).to(tl.float8e4nv)
            nibbles = _as_e2m1(values / (scales.to(tl.float32) * row_scale + _TINY)[:, None])
            high, low = tl.split(tl.reshape(nibbles, (PIECE // 2, 2)))
            pairs = start // 2 + tl.arange(0, PIECE // 2)
            tl.store(codes + index * (width // 2) + pairs, (high * 16 + low).to(tl.uint8), mask=2 * pairs < valid_width)
        else:
            exponents = tl.ceil(tl.log2(largest / 448 + _TINY))
            scales = (exponents + 127).to(tl.int32).to(tl.uint8)
            scaled = tl.reshape(values * tl.exp2(-exponents)[:, None], (PIECE,))
            tl.store(codes + index * width + columns, scaled.to(tl.float8e4nv), mask=columns < valid_width)
        blocks = start // BLOCK + tl.arange(0, PIECE // BLOCK)
        indices = blocks // 4 * 512 + blocks % 4
        tl.store(block_scales + indices, scales.to(tl.uint8, bitcast=True), mask=blocks < width // BLOCK)


def quantize_blocks(kind: str, rows: Tensor) -> list[Tensor]:
    """Quantize a matrix to MXFP8 or NVFP4 in one kernel, and return its codes and scales."""
    rows = as_matrix(rows)
    count, width = rows.shape
    block = low_precision.BLOCKS[kind]
    padded_count = triton.cdiv(count, low_precision.TILE_ROWS) * low_precision.TILE_ROWS
    block_scales = rows.new_empty(padded_count * width // block, dtype=torch.uint8)
    if kind == "nvfp4":
        codes = rows.new_empty(count, width // 2, dtype=torch.uint8)
        row_scales = rows.new_empty(count, 1, dtype=torch.float32)
    else:
        codes = rows.new_empty(count, width, dtype=torch.float8_e4m3fn)
        row_scales = None
    _quantize_blocks[(padded_count,)](
        rows, rows.stride(0), codes, block_scales, row_scales, count, width, block, _PIECE
    )
    outputs = [codes.view(torch.uint8), block_scales]
    return outputs if row_scales is None else [*outputs, row_scales]
