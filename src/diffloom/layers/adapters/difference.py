"""Adapter updates that a file stores as a full tensor of differences, as it does for norms and biases."""

from typing import ClassVar, Self

import torch
from torch import Tensor

from diffloom.layers.adapters.base import FullRank, Parts, require_matrix_shape


class Difference(FullRank):
    """An update that adds one full-size tensor to a parameter."""

    endings: ClassVar = {"diff": r"\.(?:diff|w_norm)"}

    @classmethod
    def read(cls, parts: Parts, shape: torch.Size, alpha_scale: float, strength: float) -> Self:
        delta = parts["diff"] * strength
        require_matrix_shape((len(delta), delta[0].numel()) if delta.ndim else (), shape)
        return cls((delta,), shape)

    def multiply_out(self) -> Tensor:
        return self.factors[0].clone()
