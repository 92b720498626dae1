"""An 8-bit matmul that applies its scales and its bias before it writes, and the transposing of 8-bit weights."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    """For each of the two dots in a turn of the loop."""
    warps: int
    stages: int


TILES = {
    "small": Tile(128, 128, 64, warps=4, stages=3),
    "large": Tile(128, 256, 64, warps=8, stages=3),
}
_ROW_TILES_TOGETHER = 8
_TRANSPOSED_SIDE = 64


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
    TOGETHER: tl.constexpr,
) -> None:
    # Programs go through the result in bands of a few tiles of rows, so that neighbours share operands in the cache.
    in_band = TOGETHER * tl.cdiv(outputs, OUTPUTS)
    first_tile = tl.program_id(0) // in_band * TOGETHER
    band_height = tl.minimum(tl.cdiv(rows, ROWS) - first_tile, TOGETHER)
    place = tl.program_id(0) % in_band
    first_row = (first_tile + place % band_height) * ROWS
    first_column = place // band_height * OUTPUTS
    # Only a tile's corner needs 64 bits. With wide offsets within it, the registers would overflow.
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
    # Around a loop's only dot, Triton would carry the next operands from turn to turn with a register for each byte.
    for turn in range(0, inputs, 2 * INPUTS):
        for half in tl.static_range(2):
            start = turn + half * INPUTS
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
        _ROW_TILES_TOGETHER,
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
    rows, columns = codes.shape
    target = codes.new_empty(columns, rows)
    grid = triton.cdiv(rows, _TRANSPOSED_SIDE), triton.cdiv(columns, _TRANSPOSED_SIDE)
    _transpose[grid](codes.contiguous().view(torch.int8), target.view(torch.int8), rows, columns, _TRANSPOSED_SIDE)
    return target
