"""A file's int8 or fp8 weights with a scale for each row or tile, and ComfyUI's int8 with rotated inputs (ConvRot)."""

import functools
import math
from typing import Self

import torch
from torch import Tensor

from diffloom.io.slicing import Slice
from diffloom.kernels.narrow import MULTIPLE
from diffloom.kernels.products import hadamard
from diffloom.layers.formats.base import Packing, StoredFile
from diffloom.layers.formats.blocks import Blocks, interleaved, last_as_fp32, looked_up, values_of
from diffloom.layers.formats.comfy import layer_options, may_quantize_inputs
from diffloom.layers.formats.fp8 import SCALE_NAMES
from diffloom.layers.formats.native import RowScaled

_FLOATS = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_NATIVE = {"I8": "int8", "F8_E4M3": "fp8"}
_NAMES = None, "int8_tensorwise", "int8_rowwise", "int8_blockwise", "float8_e4m3fn_rowwise", "float8_e4m3fn_blockwise"
_WIDEST, _ROTATED_GROUPS = 256, (4, 16, 64, 256, 1024)


class Scaled(Blocks):
    def __init__(self, data: Tensor, width: int, kind: str, *, is_rotated: bool) -> None:
        super().__init__(data, width, width + 4)
        self._kind = kind
        self._codes = values_of(_FLOATS[kind]) if kind in _FLOATS else None
        # The rotation is the Kronecker product of a smaller one with itself, or with one of 4.
        side = 4 ** math.ceil(math.log(width, 4) / 2 - 0.01)
        self._outer = hadamard(width // side) if is_rotated else None
        self._inner = hadamard(side) if is_rotated else None

    @classmethod
    def packing(cls, file: StoredFile, key: str) -> Packing | None:
        return Packing(file.header.shapes[key], 1 + 4 / width) if (width := _width_of(file, key)) else None

    @classmethod
    def read(cls, file: StoredFile, key: str, rows: Slice | None) -> Self:
        (outputs, columns), width, name = file.header.shapes[key], _width_of(file, key), _scale_name(file, key)
        assert width
        assert name
        scales = file.stored(name).float().reshape(_tiles_of(file, name))
        scales = scales.repeat_interleave(outputs // len(scales), 0)
        scales = (rows.of(scales) if rows else scales).repeat_interleave(columns // width // scales.shape[1], 1)
        is_rotated = bool(layer_options(file, key).get("convrot"))
        return cls(
            interleaved(file.read_bytes(key, rows), scales), width, file.header.types[key], is_rotated=is_rotated
        )

    @classmethod
    def native_format(cls, file: StoredFile, key: str) -> str | None:
        name = _scale_name(file, key)
        assert name
        is_by_row = _tiles_of(file, name)[1] == 1
        return _NATIVE.get(file.header.types[key]) if is_by_row and may_quantize_inputs(file, key) else None

    def as_native(self) -> RowScaled | None:
        columns = self.data.shape[1] // self._size * self._width
        if self._columns or len(self.data) % MULTIPLE or columns % MULTIPLE:
            return None
        scales = last_as_fp32(self.data).flatten()
        group = None if self._inner is None else self._width
        return RowScaled(_NATIVE[self._kind], functools.partial(_without_scales, self._size), scales, group)

    def unpack(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        codes = blocks[:, :-4]
        values = codes.view(torch.int8).float() if self._codes is None else looked_up(self._codes, codes)
        if self._outer is not None and self._inner is not None:
            with torch.autocast(blocks.device.type, enabled=False):
                values = (self._outer @ (values.unflatten(1, (len(self._outer), -1)) @ self._inner)).flatten(1)
        return values.mul_(last_as_fp32(blocks))


def _without_scales(block_bytes: int, data: Tensor) -> Tensor:
    return data.unflatten(1, (-1, block_bytes))[..., :-4].flatten(1).contiguous()


def _scale_name(file: StoredFile, key: str) -> str | None:
    return next(
        (name for each in SCALE_NAMES if (name := key.removesuffix("weight") + each) in file.header.types), None
    )


def _tiles_of(file: StoredFile, name: str) -> tuple[int, int]:
    shape = file.header.shapes[name]
    return math.prod(shape[:1]), math.prod(shape[1:])


def _width_of(file: StoredFile, key: str) -> int | None:
    """Return how many weights of a row can share a block, if the weight is in this format."""
    kind, shape, name = file.header.types[key], file.header.shapes[key], _scale_name(file, key)
    if (
        not name
        or len(shape) != 2
        or kind not in ("I8", *_FLOATS)
        or file.header.types[name] not in ("F32", "F16", "BF16")
    ):
        return None
    (down, across), options = _tiles_of(file, name), layer_options(file, key)
    if shape[0] % down or shape[1] % across or (kind in _FLOATS and down * across == 1):
        return None
    # Tiles that overhang the weight would pass for smaller ones.
    if any(count > 1 and (side // count).bit_count() > 1 for side, count in zip(shape, (down, across), strict=True)):
        return None
    if options.get("format") not in (*_NAMES, "float8_e4m3fn", "float8_e5m2"):
        return None
    if not options.get("convrot"):
        return math.gcd(shape[1] // across, _WIDEST)
    group = options.get("convrot_groupsize", _WIDEST)
    return group if group in _ROTATED_GROUPS and shape[1] // across % group == 0 else None
