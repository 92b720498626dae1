"""int8 or fp8 weights from files that have a scale for each row or tile, including ComfyUI's rotated int8 (ConvRot)."""

import math
from typing import Self

import torch
from torch import Tensor

from diffloom.io.slicing import Slice
from diffloom.kernels.low_precision import MULTIPLE
from diffloom.kernels.matmul import hadamard
from diffloom.layers.formats.base import Packing, StoredFile
from diffloom.layers.formats.blocks import Blocks, byte_table, fp32_scales, interleave_scales, look_up
from diffloom.layers.formats.comfy import layer_options, may_quantize_inputs
from diffloom.layers.formats.fp8 import scale_keys
from diffloom.layers.formats.native import RowScaled

_FP8_TYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_NATIVE_FORMATS = {"I8": "int8", "F8_E4M3": "fp8"}
_COMFY_FORMATS = (
    None,
    "int8_tensorwise",
    "int8_rowwise",
    "int8_blockwise",
    "float8_e4m3fn",
    "float8_e4m3fn_rowwise",
    "float8_e4m3fn_blockwise",
    "float8_e5m2",
)
_WIDEST_BLOCK = 256
_ROTATION_SIZES = 4, 16, 64, 256, 1024


class Scaled(Blocks):
    """An int8 or fp8 weight whose file has a scale for each row or tile. Each block holds a copy of its scale."""

    def __init__(self, data: Tensor, width: int, kind: str, *, is_rotated: bool) -> None:
        super().__init__(data, width, width + 4)
        self._kind = kind
        self._codes = byte_table(_FP8_TYPES[kind]) if kind in _FP8_TYPES else None
        # The Hadamard rotation is the Kronecker product of two smaller ones, which are cheaper to apply in turn.
        side = 4 ** math.ceil(math.log(width, 4) / 2 - 0.01)
        self._outer = hadamard(width // side) if is_rotated else None
        self._inner = hadamard(side) if is_rotated else None

    @classmethod
    def packing(cls, file: StoredFile, key: str) -> Packing | None:
        width = _block_width(file, key)
        return Packing(file.header.shapes[key], 1 + 4 / width) if width else None

    @classmethod
    def read(cls, file: StoredFile, key: str, rows: Slice | None) -> Self:
        outputs, columns = file.header.shapes[key]
        width = _block_width(file, key)
        assert width
        scales = file.stored(scale_keys(file, key)[0]).float().reshape(_scale_grid(file, key))
        scales = scales.repeat_interleave(outputs // len(scales), 0)
        scales = (rows.of(scales) if rows else scales).repeat_interleave(columns // width // scales.shape[1], 1)
        data = interleave_scales(file.read_bytes(key, rows), scales)
        return cls(data, width, file.header.types[key], is_rotated=bool(layer_options(file, key).get("convrot")))

    @classmethod
    def native_format(cls, file: StoredFile, key: str) -> str | None:
        is_by_row = _scale_grid(file, key)[1] == 1
        return _NATIVE_FORMATS.get(file.header.types[key]) if is_by_row and may_quantize_inputs(file, key) else None

    def as_native(self) -> RowScaled | None:
        columns = self.data.shape[1] // self._size * self._width
        if self._columns or len(self.data) % MULTIPLE or columns % MULTIPLE:
            return None
        rotation_size = None if self._inner is None else self._width
        return RowScaled(_NATIVE_FORMATS[self._kind], fp32_scales(self.data).flatten(), self._size, rotation_size)

    def unpack(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        codes = blocks[:, :-4]
        values = codes.view(torch.int8).float() if self._codes is None else look_up(self._codes, codes)
        if self._outer is not None and self._inner is not None:
            with torch.autocast(blocks.device.type, enabled=False):
                values = (self._outer @ (values.unflatten(1, (len(self._outer), -1)) @ self._inner)).flatten(1)
        return values.mul_(fp32_scales(blocks))


def _scale_grid(file: StoredFile, key: str) -> tuple[int, int]:
    """Return how many scales a weight has down its rows and across its columns."""
    shape = file.header.shapes[scale_keys(file, key)[0]]
    return math.prod(shape[:1]), math.prod(shape[1:])


def _block_width(file: StoredFile, key: str) -> int | None:
    """Return how many weights of a row go into one block, or None if the weight is not in the `Scaled` format."""
    types = file.header.types
    shape = file.header.shapes[key]
    if len(shape) != 2 or types[key] not in ("I8", *_FP8_TYPES):
        return None
    names = scale_keys(file, key)
    if not names or types[names[0]] not in ("F32", "F16", "BF16"):
        return None
    down, across = _scale_grid(file, key)
    if shape[0] % down or shape[1] % across or (types[key] in _FP8_TYPES and down * across == 1):
        return None
    # A tile's sides must be powers of two. Otherwise, tiles that overhang the weight would pass for smaller ones.
    if any(count > 1 and (side // count).bit_count() > 1 for side, count in zip(shape, (down, across), strict=True)):
        return None
    options = layer_options(file, key)
    if options.get("format") not in _COMFY_FORMATS:
        return None
    if not options.get("convrot"):
        return math.gcd(shape[1] // across, _WIDEST_BLOCK)
    size = options.get("convrot_groupsize", _WIDEST_BLOCK)
    return size if size in _ROTATION_SIZES and shape[1] // across % size == 0 else None
