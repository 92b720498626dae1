"""The part of a stored tensor that one rank holds."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Slice:
    """Half-open spans along one dimension, joined in order. Packed layers have several."""

    dim: int
    spans: tuple[tuple[int, int], ...]

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Slice":
        return cls(value["dim"], tuple((start, stop) for start, stop in value["spans"]))

    @property
    def length(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    @property
    def indices(self) -> Tensor:
        return torch.cat([torch.arange(start, stop) for start, stop in self.spans])

    def of(self, tensor: Tensor) -> Tensor:
        """A copy of the part."""
        return torch.cat([tensor.narrow(self.dim, start, stop - start) for start, stop in self.spans], self.dim)

    def put(self, part: Tensor, whole: Tensor) -> None:
        pieces = part.split([stop - start for start, stop in self.spans], self.dim)
        for (start, stop), piece in zip(self.spans, pieces, strict=True):
            whole.narrow(self.dim, start, stop - start).copy_(piece)
