"""ComfyUI's NVFP4 and MXFP8: short blocks of small floats, each with a scale of one byte."""

from typing import Self

import torch
from torch import Tensor

from diffloom.io.slicing import Slice
from diffloom.layers.formats.base import Packing, StoredFile
from diffloom.layers.formats.blocks import Blocks, interleaved, looked_up, nibble_table, values_of
from diffloom.layers.formats.comfy import layer_options

_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6
# The weights in a block, and in a byte.
_FORMATS = {"nvfp4": (16, 2), "mxfp8": (32, 1)}


class Microscaled(Blocks):
    """Other tools order NVFP4's halves and scales otherwise, under the same keys. So the file must name its format."""

    def __init__(self, data: Tensor, width: int, codes: Tensor, scales: Tensor) -> None:
        super().__init__(data, width, width // codes.shape[1] + 1)
        self._codes, self._scales = codes, scales

    @classmethod
    def packing(cls, file: StoredFile, key: str) -> Packing | None:
        shape = file.header.shapes[key]
        if f"{key}_scale" not in file.header.types or (name := layer_options(file, key).get("format")) not in _FORMATS:
            return None
        width, in_byte = _FORMATS[name]
        return Packing((shape[0], shape[1] * in_byte), 1 / in_byte + 1 / width)

    @classmethod
    def read(cls, file: StoredFile, key: str, rows: Slice | None) -> Self:
        width, in_byte = _FORMATS[name := layer_options(file, key)["format"]]
        outputs, size = file.header.shapes[key]
        scales = _untiled(file.stored(f"{key}_scale").view(torch.uint8), outputs, size * in_byte // width)
        data = interleaved(file.read_bytes(key, rows), rows.of(scales) if rows else scales)
        if name == "mxfp8":
            return cls(data, width, values_of(torch.float8_e4m3fn), torch.exp2(values_of(torch.uint8) - 127))
        codes = nibble_table(torch.tensor([*_E2M1, *(-each for each in _E2M1)]))
        return cls(data, width, codes, values_of(torch.float8_e4m3fn) * file.stored(f"{key}_scale_2").float().item())

    def unpack(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        return looked_up(self._codes, blocks[:, :-1]).mul_(looked_up(self._scales, blocks[:, -1:]))


def _untiled(scales: Tensor, rows: int, columns: int) -> Tensor:
    """cuBLAS wants scales in tiles of 128 rows by 4 columns, within which rows that are 32 apart lie side by side."""
    across = -(-columns // 4)
    return scales.reshape(-1, across, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(-1, across * 4)[:rows, :columns]
