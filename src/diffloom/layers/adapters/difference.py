"""A change that a file holds whole, as it does for norms and biases."""

from typing import ClassVar, Self

import torch
from torch import Tensor

from diffloom.layers.adapters.base import FullRank, Parts, require_fit


class Difference(FullRank):
    endings: ClassVar = {"diff": r"\.(?:diff|w_norm)"}

    @classmethod
    def read(cls, parts: Parts, shape: torch.Size, alpha_scale: float, strength: float) -> Self:
        delta = parts["diff"] * strength
        require_fit((len(delta), delta[0].numel()) if delta.ndim else (), shape)
        return cls((delta,), shape)

    def multiply_out(self) -> Tensor:
        return self.factors[0].clone()
