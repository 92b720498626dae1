"""The slice of a weight that one rank holds under tensor parallelism."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Slice:
    """A part of a tensor, given as (start, stop) ranges along one dimension, which are concatenated.

    A fused layer, such as a QKV projection, needs several ranges.
    """

    dim: int
    spans: tuple[tuple[int, int], ...]

    @property
    def length(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    @property
    def indices(self) -> Tensor:
        return torch.cat([torch.arange(start, stop) for start, stop in self.spans])

    def of(self, tensor: Tensor) -> Tensor:
        """Return a copy of this part of a tensor."""
        return torch.cat([tensor.narrow(self.dim, start, stop - start) for start, stop in self.spans], self.dim)

    def put(self, part: Tensor, whole: Tensor) -> None:
        """Copy `part` into its place in the `whole` tensor. This is the inverse of `of`."""
        pieces = part.split([stop - start for start, stop in self.spans], self.dim)
        for (start, stop), piece in zip(self.spans, pieces, strict=True):
            whole.narrow(self.dim, start, stop - start).copy_(piece)
