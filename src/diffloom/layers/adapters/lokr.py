"""LoKr (Yeh et al. 2023, LyCORIS), whose change to a weight is the Kronecker product of two small matrices."""

import functools
import math
from collections.abc import Callable
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.layers.adapters.base import (
    FullRank,
    LearnedAdapter,
    Parts,
    Scale,
    Style,
    Update,
    require_matrix_shape,
    scaled,
)
from diffloom.layers.adapters.loha import lycoris_pair
from diffloom.layers.layer import Layer, Product


class Kronecker(FullRank):
    """A LoKr's update to one weight. Its second factor may be a pair of low-rank matrices.

    Alpha applies only if the file stores one of the factors as such a pair.
    """

    endings: ClassVar = {
        f"lokr_{name}": rf"\.lokr_{name}" for name in ("w1", "w2", "t2", "w1_a", "w1_b", "w2_a", "w2_b")
    }
    rank_roles = "lokr_w2_b", "lokr_w1_b"

    @classmethod
    def read(cls, parts: Parts, shape: torch.Size, alpha_scale: float, strength: float) -> Self:
        first = parts["lokr_w1"].flatten(1) if "lokr_w1" in parts else torch.mm(*lycoris_pair(parts, "lokr", 1))
        second = (parts["lokr_w2"].flatten(1),) if "lokr_w2" in parts else lycoris_pair(parts, "lokr", 2)
        rows, columns = functools.reduce(torch.mm, second).shape
        require_matrix_shape((len(first) * rows, first.shape[1] * columns), shape)
        return cls(tuple(factor.contiguous() for factor in (first * (alpha_scale * strength), *second)), shape)

    def tensors(self, style: Style) -> dict[str, Tensor]:
        if self.selections:
            return super().tensors(style)
        first, *second = self.factors
        if len(second) == 1:
            return {"lokr_w1": first, "lokr_w2": second[0].reshape(len(second[0]), -1, *self.shape[2:])}
        alpha = {"alpha": torch.tensor(float(len(second[1])))} if style == "kohya" else {}
        return {"lokr_w1": first, "lokr_w2_a": second[0], "lokr_w2_b": second[1], **alpha}

    def multiply_out(self) -> Tensor:
        return torch.kron(self.factors[0], functools.reduce(torch.mm, self.factors[1:]))

    def apply(self, layer: Layer, base_forward: Product, states: Tensor, scale: Scale) -> Tensor:
        """Compute the layer's output by applying the LoKr's factors one after the other.

        In training, multiplying them out would take as much memory as a full fine-tune.
        """
        if self.selections or len(self.shape) > 2:
            return super().apply(layer, base_forward, states, scale)
        output = base_forward(states)
        first, *second = (factor.to(output.dtype) for factor in self.factors)
        change = states.to(output.dtype).unflatten(-1, (first.shape[1], -1))
        for matrix in reversed(second):
            change = F.linear(change, matrix)
        if isinstance(scale, Tensor):
            return output + scaled(F.linear(change.mT, first).mT.flatten(-2), scale)
        return output + F.linear(change.mT, first * scale).mT.flatten(-2)


class LearnedLokr(LearnedAdapter):
    """One layer's trainable LoKr. As in LyCORIS, the second factor is a low-rank pair unless that saves nothing."""

    def __init__(self, shape: tuple[int, ...], rank: int, alpha: float, factor: int | None) -> None:
        from peft.tuners.lokr.layer import factorization

        super().__init__(shape, rank, alpha, factor)
        outer_rows, rows = factorization(shape[0], factor or -1)
        outer_columns, channels = factorization(shape[1], factor or -1)
        columns = channels * math.prod(shape[2:])
        if rank >= max(rows, channels) / 2:
            second = {"lokr_w2": (rows, columns)}
            self.scale = 1.0
        else:
            second = {"lokr_w2_a": (rows, rank), "lokr_w2_b": (rank, columns)}
        self._second_names = tuple(second)
        self.add_parameters(lokr_w1=(outer_rows, outer_columns), **second)

    def update(self, tensor: Callable[[str], Tensor], scale: float = 1.0) -> Update:
        first = tensor("lokr_w1")
        return Kronecker((first if scale == 1 else first * scale, *map(tensor, self._second_names)), self.shape)

    def first_value(
        self, name: str, generator: torch.Generator, start: Update | None, weight: Callable[[], Tensor]
    ) -> Tensor:
        shape = getattr(self, name).shape
        if name == self._second_names[-1]:
            return torch.zeros(shape)
        return torch.empty(shape).uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)
