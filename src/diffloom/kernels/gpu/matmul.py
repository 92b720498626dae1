"""Triton kernels for an 8-bit matmul that is fused with its scales and bias, and for transposing 8-bit weights."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tile(NamedTuple):
    """The size of the output tile that one matmul program computes, and its launch options."""

    rows: int
    outputs: int
    inputs: int
    """The number of input channels in each of the two `tl.dot` calls of a loop iteration."""
    warps: int
    stages: int


TILES = {
    "small": Tile(128, 128, 64, warps=4, stages=3),
    "large": Tile(128, 256, 64, warps=8, stages=3),
}
_ROW_TILES_PER_BAND = 8
_TRANSPOSE_TILE = 64


@triton.jit(do_not_specialize=["rows"])
def _scaled_matmul(
    codes: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    # Programs cover the output in bands of a few row tiles, so that neighbouring programs share operands in the cache.
    tiles_per_band = BAND * tl.cdiv(outputs, OUTPUTS)
    first_tile = tl.program_id(0) // tiles_per_band * BAND
    band_height = tl.minimum(tl.cdiv(rows, ROWS) - first_tile, BAND)
    tile_in_band = tl.program_id(0) % tiles_per_band
    first_row = (first_tile + tile_in_band % band_height) * ROWS
    first_column = tile_in_band // band_height * OUTPUTS
    # Only the offset of a tile's corner needs 64 bits. 64-bit offsets within the tile would spill registers.
    codes += first_row.to(tl.int64) * inputs
    weight += first_column.to(tl.int64) * inputs
    output += first_row.to(tl.int64) * outputs + first_column

    # A tile that overhangs an operand reads its last row again, and does not store that part.
    row = tl.arange(0, ROWS)
    column = tl.arange(0, OUTPUTS)
    read_row = tl.minimum(row, rows - 1 - first_row)
    read_column = tl.minimum(column, outputs - 1 - first_column)
    depth = tl.arange(0, INPUTS)
    left = read_row[:, None] * inputs + depth[None, :]
    right = read_column[None, :] * inputs + depth[:, None]
    total = tl.zeros((ROWS, OUTPUTS), tl.int32 if codes.dtype.element_ty == tl.int8 else tl.float32)
    # Two dots per iteration: with only one, Triton would prefetch the next operands into a register for each byte.
    for offset in range(0, inputs, 2 * INPUTS):
        for half in tl.static_range(2):
            start = offset + half * INPUTS
            left_tile = tl.load(codes + start + left, mask=depth[None, :] < inputs - start, other=0.0)
            right_tile = tl.load(weight + start + right, mask=depth[:, None] < inputs - start, other=0.0)
            total = tl.dot(left_tile, right_tile, total, out_dtype=total.dtype)

    result = total.to(tl.float32) * tl.load(scales + first_row + read_row)[:, None]
    result *= tl.load(weight_scales + first_column + read_column)[None, :]
    if bias is not None:
        result += tl.load(bias + first_column + read_column)[None, :]
    is_inside = (row[:, None] == read_row[:, None]) & (column[None, :] < outputs - first_column)
    tl.store(output + row[:, None] * outputs + column[None, :], result, mask=is_inside)


def scaled_matmul(
    tile_name: str,
    codes: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Compute `(codes * scales) @ (weight * weight_scales).T + bias` in one kernel, with the named tile size."""
    tile = TILES[tile_name]
    rows, inputs = codes.shape
    outputs = len(weight)
    output = codes.new_empty(rows, outputs, dtype=dtype)
    programs = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs)
    _scaled_matmul[(programs,)](
        *(tensor.contiguous() for tensor in (codes, scales, weight, weight_scales)),
        None if bias is None else bias.contiguous(),
        output,
        rows,
        outputs,
        inputs,
        tile.rows,
        tile.outputs,
        tile.inputs,
        _ROW_TILES_PER_BAND,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return output


@triton.jit
def _transpose(source: tl.tensor, target: tl.tensor, rows: tl.tensor, columns: tl.tensor, SIDE: tl.constexpr) -> None:
    row = (tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE))[:, None]
    column = (tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE))[None, :]
    is_inside = (row < rows) & (column < columns)
    tl.store(target + column * rows + row, tl.load(source + row * columns + column, mask=is_inside), mask=is_inside)


def transpose(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a transposed copy of an 8-bit matrix."""
    rows, columns = codes.shape
    target = codes.new_empty(columns, rows)
    grid = triton.cdiv(rows, _TRANSPOSE_TILE), triton.cdiv(columns, _TRANSPOSE_TILE)
    _transpose[grid](codes.contiguous().view(torch.int8), target.view(torch.int8), rows, columns, _TRANSPOSE_TILE)
    return target
