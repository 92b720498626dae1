"""ComfyUI's NVFP4 and MXFP8: short blocks of small floats, each with a scale of one byte."""

import functools
from typing import Self

import torch
from torch import Tensor

from diffloom.io.slicing import Slice
from diffloom.kernels import narrow
from diffloom.layers.formats.base import Packing, StoredFile
from diffloom.layers.formats.blocks import Blocks, interleaved, looked_up, nibble_table, values_of
from diffloom.layers.formats.comfy import layer_options, may_quantize_inputs
from diffloom.layers.formats.native import BlockScaled

_WEIGHTS_IN_A_BYTE = {"nvfp4": 2, "mxfp8": 1}


class Microscaled(Blocks):
    """Other tools order NVFP4's halves and scales otherwise, under the same keys. So the file must name its format."""

    def __init__(self, data: Tensor, kind: str, scale: Tensor | None) -> None:
        """`scale` is the one that NVFP4 has for the whole weight."""
        width = narrow.BLOCKS[kind]
        super().__init__(data, width, width // _WEIGHTS_IN_A_BYTE[kind] + 1)
        self._kind = kind
        self._scale = scale
        if scale is None:
            self._codes = values_of(narrow.FP8)
            self._scales = torch.exp2(values_of(torch.uint8) - 127)
        else:
            self._codes = nibble_table(torch.tensor([*narrow.E2M1, *(-each for each in narrow.E2M1)]))
            self._scales = values_of(narrow.FP8) * scale

    @classmethod
    def packing(cls, file: StoredFile, key: str) -> Packing | None:
        if f"{key}_scale" not in file.header.types:
            return None
        if (kind := layer_options(file, key).get("format")) not in narrow.BLOCKS:
            return None
        shape = file.header.shapes[key]
        in_byte = _WEIGHTS_IN_A_BYTE[kind]
        return Packing((shape[0], shape[1] * in_byte), 1 / in_byte + 1 / narrow.BLOCKS[kind])

    @classmethod
    def read(cls, file: StoredFile, key: str, rows: Slice | None) -> Self:
        kind = layer_options(file, key)["format"]
        outputs, size = file.header.shapes[key]
        blocks = size * _WEIGHTS_IN_A_BYTE[kind] // narrow.BLOCKS[kind]
        scales = narrow.untiled(file.stored(f"{key}_scale").view(torch.uint8), outputs, blocks)
        data = interleaved(file.read_bytes(key, rows), rows.of(scales) if rows else scales)
        return cls(data, kind, file.stored(f"{key}_scale_2").float().reshape(()).clone() if kind == "nvfp4" else None)

    @classmethod
    def native_format(cls, file: StoredFile, key: str) -> str | None:
        return layer_options(file, key)["format"] if may_quantize_inputs(file, key) else None

    def as_native(self) -> BlockScaled | None:
        rows = len(self.data)
        blocks = self.data.shape[1] // self._size
        if self._columns or rows % narrow.MULTIPLE or blocks % narrow.TILE_COLUMNS:
            return None
        repack = functools.partial(_codes_then_scales, self._size)
        return BlockScaled(self._kind, repack, (rows, blocks * (self._size - 1)), self._scale)

    def unpack(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        return looked_up(self._codes, blocks[:, :-1]).mul_(looked_up(self._scales, blocks[:, -1:]))


def _codes_then_scales(block_bytes: int, data: Tensor) -> Tensor:
    blocks = data.unflatten(1, (-1, block_bytes))
    return torch.cat([blocks[..., :-1].flatten(), narrow.tiled(blocks[..., -1].contiguous())])
