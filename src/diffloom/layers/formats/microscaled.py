"""ComfyUI's NVFP4 and MXFP8 weights: short blocks of 4-bit or 8-bit floats, each with a one-byte scale."""

from typing import Self

import torch
from torch import Tensor

from diffloom.io.slicing import Slice
from diffloom.kernels import low_precision
from diffloom.layers.formats.base import Packing, StoredFile
from diffloom.layers.formats.blocks import Blocks, byte_table, interleave_scales, look_up, nibble_table
from diffloom.layers.formats.comfy import layer_options, may_quantize_inputs
from diffloom.layers.formats.native import BlockScaled

_WEIGHTS_PER_BYTE = {"nvfp4": 2, "mxfp8": 1}


class Microscaled(Blocks):
    """An NVFP4 or MXFP8 weight from a ComfyUI file. For NVFP4, `scale` is the extra scale of the whole weight.

    The file must name the format, because other tools use the same keys with another order of codes and scales.
    """

    def __init__(self, data: Tensor, kind: str, scale: Tensor | None) -> None:
        width = low_precision.BLOCKS[kind]
        super().__init__(data, width, width // _WEIGHTS_PER_BYTE[kind] + 1)
        self._kind = kind
        self._scale = scale
        if scale is None:
            self._codes = byte_table(low_precision.FP8)
            self._scales = torch.exp2(byte_table(torch.uint8) - 127)
        else:
            self._codes = nibble_table(torch.tensor(low_precision.E2M1))
            self._scales = byte_table(low_precision.FP8) * scale

    @classmethod
    def packing(cls, file: StoredFile, key: str) -> Packing | None:
        if f"{key}_scale" not in file.header.types:
            return None
        if (kind := layer_options(file, key).get("format")) not in low_precision.BLOCKS:
            return None
        shape = file.header.shapes[key]
        per_byte = _WEIGHTS_PER_BYTE[kind]
        return Packing((shape[0], shape[1] * per_byte), 1 / per_byte + 1 / low_precision.BLOCKS[kind])

    @classmethod
    def read(cls, file: StoredFile, key: str, rows: Slice | None) -> Self:
        kind = layer_options(file, key)["format"]
        outputs, row_bytes = file.header.shapes[key]
        blocks = row_bytes * _WEIGHTS_PER_BYTE[kind] // low_precision.BLOCKS[kind]
        scales = low_precision.untiled(file.stored(f"{key}_scale").view(torch.uint8), outputs, blocks)
        data = interleave_scales(file.read_bytes(key, rows), rows.of(scales) if rows else scales)
        return cls(data, kind, file.stored(f"{key}_scale_2").float().reshape(()).clone() if kind == "nvfp4" else None)

    @classmethod
    def native_format(cls, file: StoredFile, key: str) -> str | None:
        return layer_options(file, key)["format"] if may_quantize_inputs(file, key) else None

    def as_native(self) -> BlockScaled | None:
        rows = len(self.data)
        blocks = self.data.shape[1] // self._size
        if self._columns or rows % low_precision.MULTIPLE or blocks % low_precision.TILE_COLUMNS:
            return None
        return BlockScaled(self._kind, (rows, blocks * (self._size - 1)), self._size, self._scale)

    def unpack(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        return look_up(self._codes, blocks[:, :-1]).mul_(look_up(self._scales, blocks[:, -1:]))
