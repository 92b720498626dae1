"""What all formats share in which a row is a run of blocks, each with its codes and its scale."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.io.slicing import Slice
from diffloom.layers.formats.base import Rows, WeightFormat


class Blocks(WeightFormat):
    """With the scales inside `data`, a layer is one tensor to offload, and its rows and columns are easy to cut."""

    def __init__(self, data: Tensor | None, width: int, size: int) -> None:
        """A block has `width` weights in `size` bytes."""
        super().__init__()
        self.data, self._width, self._size = data, width, size
        self._columns: Slice | None = None
        """The columns that count, where a row or a rank's share begins or ends within a block."""

    def unpack(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the weights of blocks that have a row each, in fp32 or in `dtype`."""
        raise NotImplementedError

    def restore(self, data: Tensor, rows: Rows, dtype: torch.dtype) -> Tensor:
        values = self.unpack(data.reshape(-1, self._size), dtype).reshape(len(data), -1)
        return (self._columns.of(values) if self._columns else values).to(dtype)

    def dequantize(self, data: Tensor, rows: Rows) -> Tensor:
        return self.restore(data, rows, torch.float32)

    def keep_columns(self, part: Slice) -> None:
        width, size, blocks, columns, start = self._width, self._size, [], [], 0
        for first, stop in part.spans:
            blocks.append((first // width * size, -(-stop // width) * size))
            columns.append((start + first % width, start + first % width + stop - first))
            start += (blocks[-1][1] - blocks[-1][0]) // size * width
        self.data = Slice(1, tuple(blocks)).of(self.data)
        self._columns = None if start == part.length else Slice(1, tuple(columns))


def interleaved(codes: Tensor, scales: Tensor) -> Tensor:
    """Put each scale's bytes after its block's. Both have a row for each output."""
    scale_bytes = scales.contiguous().view(torch.uint8).view(*scales.shape, -1)
    return torch.cat([codes.reshape(*scales.shape, -1), scale_bytes], 2).flatten(1)


def last_as_fp32(blocks: Tensor) -> Tensor:
    return blocks[:, -4:].clone(memory_format=torch.contiguous_format).view(torch.float32)


def nibble_table(values: Tensor) -> Tensor:
    """From the 16 values of a four-bit code, make those of each byte. Its high half comes first."""
    return torch.cartesian_prod(values, values)


def looked_up(table: Tensor, codes: Tensor) -> Tensor:
    return F.embedding(codes.int(), table).flatten(1)


def values_of(dtype: torch.dtype) -> Tensor:
    """Return the number that each byte stands for in an 8-bit type."""
    return torch.arange(256, dtype=torch.uint8).view(dtype).float()[:, None]
