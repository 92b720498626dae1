"""The base class and helpers for quantization formats that split each row of a weight into blocks with a scale each."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.io.slicing import Slice
from diffloom.layers.formats.base import Rows, WeightFormat


class Blocks(WeightFormat):
    """A weight whose rows consist of blocks, each with `width` quantized weights and their scale in `size` bytes.

    Since the scales are inside `data`, a layer is one tensor to offload, and is easy to split by rows or columns.
    """

    def __init__(self, data: Tensor | None, width: int, size: int) -> None:
        super().__init__()
        self.data = data
        self._width = width
        self._size = size
        self._columns: Slice | None = None
        """The columns to keep after dequantizing, if a row or a rank's part of it begins or ends inside a block."""

    def unpack(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        """Dequantize a matrix that has one block in each row. The result may be in fp32 or in `dtype`."""
        raise NotImplementedError

    def dequantize_to(self, data: Tensor, rows: Rows, dtype: torch.dtype) -> Tensor:
        values = self.unpack(data.reshape(-1, self._size), dtype).reshape(len(data), -1)
        return (self._columns.of(values) if self._columns else values).to(dtype)

    def dequantize(self, data: Tensor, rows: Rows) -> Tensor:
        return self.dequantize_to(data, rows, torch.float32)

    def keep_columns(self, part: Slice) -> None:
        byte_spans = []
        column_spans = []
        kept_columns = 0
        for start, stop in part.spans:
            first_block, offset = divmod(start, self._width)
            end_block = -(-stop // self._width)
            byte_spans.append((first_block * self._size, end_block * self._size))
            column_spans.append((kept_columns + offset, kept_columns + offset + stop - start))
            kept_columns += (end_block - first_block) * self._width
        self.data = Slice(1, tuple(byte_spans)).of(self.data)
        self._columns = None if kept_columns == part.length else Slice(1, tuple(column_spans))


def interleave_scales(codes: Tensor, scales: Tensor) -> Tensor:
    """Pack quantized values and their scales into one byte matrix, with each block followed by its scale.

    Both inputs have a row for each row of the weight.
    """
    scale_bytes = scales.contiguous().view(torch.uint8).view(*scales.shape, -1)
    return torch.cat([codes.reshape(*scales.shape, -1), scale_bytes], 2).flatten(1)


def fp32_scales(blocks: Tensor) -> Tensor:
    """Return the fp32 scale in the last four bytes of each row."""
    return blocks[:, -4:].clone(memory_format=torch.contiguous_format).view(torch.float32)


def nibble_table(values: Tensor) -> Tensor:
    """Build a table from each byte to its two 4-bit values, the high half first, given the values of the 16 codes."""
    return torch.cartesian_prod(values, values)


def byte_table(dtype: torch.dtype) -> Tensor:
    """Build a table from each byte to the value that it has in an 8-bit dtype."""
    return torch.arange(256, dtype=torch.uint8).view(dtype).float()[:, None]


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    """Replace each byte in a matrix by its values in a `byte_table` or `nibble_table`."""
    return F.embedding(codes.int(), table).flatten(1)
