"""Stochastic rounding of merged weights to bf16 or fp16, so that a faint LoRA is not lost.

Rounding to nearest drops every change below half of a weight's last digit, whereas stochastic rounding keeps it on
average. The noise depends only on the parameter's name and on the position in the full tensor, so every split, device
and order of reading gives the same result.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diffloom.io.slicing import Slice

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
"""The dtypes that are rounded stochastically, each with the number of fp32 mantissa bits that it lacks."""
_NOISE_BITS = 16
_CPU_PIECE_ELEMENTS = 1 << 17


@dataclass(frozen=True, eq=False)
class Dither:
    """The noise for stochastically rounding one parameter.

    An element's noise is its row's number xor its column's. That is uniform, and independent for any two elements.
    """

    rows: Tensor
    columns: Tensor

    @classmethod
    def of(cls, name: str, shape: Sequence[int]) -> "Dither":
        """Create the rounding noise for the parameter with this name and full shape."""
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        rows_shape = (*shape[:1], *[1] * (len(shape) - 1))
        rows = torch.randint(1 << _NOISE_BITS, rows_shape, generator=generator, dtype=torch.int32)
        columns = torch.randint(1 << _NOISE_BITS, (1, *shape[1:]), generator=generator, dtype=torch.int32)
        return cls(rows, columns)

    def of_part(self, part: Slice | None) -> "Dither":
        """Return the rounding noise for one rank's part of the parameter. None stands for the full parameter."""
        if part is None:
            return self
        if part.dim == 0:
            return replace(self, rows=part.of(self.rows))
        return replace(self, columns=part.of(self.columns))

    def of_rows(self, rows: slice | Tensor) -> "Dither":
        """Return the rounding noise for some rows of the parameter."""
        return replace(self, rows=self.rows[rows])

    def to(self, device: torch.device) -> "Dither":
        return Dither(self.rows.to(device, non_blocking=True), self.columns.to(device, non_blocking=True))

    def mirrored(self) -> "Dither":
        """Return the complementary noise, with which subtracting a merged change restores the original weight."""
        return replace(self, rows=self.rows ^ ((1 << _NOISE_BITS) - 1))

    def round(self, merged: Tensor, dtype: torch.dtype) -> Tensor:
        """Round fp32 values stochastically to `dtype`: each goes to one of its two neighbours, without bias."""
        if dtype not in DROPPED_BITS:
            return merged.to(dtype)
        step = max(1, _CPU_PIECE_ELEMENTS // math.prod(merged.shape[1:]))
        if not merged.is_cpu or torch.compiler.is_compiling() or len(merged) <= step:
            return self._truncated(merged, dtype).to(dtype).contiguous()
        rounded = torch.empty_like(merged, dtype=dtype)
        for start in range(0, len(merged), step):  # A small piece stays in the CPU's cache between the passes over it.
            piece = slice(start, start + step)
            rounded[piece] = self.of_rows(piece)._truncated(merged[piece], dtype)
        return rounded

    def _truncated(self, merged: Tensor, dtype: torch.dtype) -> Tensor:
        """Add the noise to the mantissa bits that `dtype` lacks, and then drop those bits."""
        bits = (self.rows ^ self.columns).contiguous()
        if dtype == torch.bfloat16:  # A bf16 is the upper half of an fp32.
            return bits.add_(merged.detach().view(torch.int32)).view(dtype)[..., 1::2]
        dropped = (1 << DROPPED_BITS[dtype]) - 1
        bits.bitwise_and_(dropped).add_(merged.detach().view(torch.int32))
        return bits.bitwise_and_(~dropped).view(torch.float32)
