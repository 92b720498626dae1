"""LoHa (Hyeon-Woo et al. 2021, FedPara): a change that is the elementwise product of two LoRAs."""

import math
from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor

from diffloom.layers.adapters.base import FullRank, LearnedAdapter, Parts, Style, Update
from diffloom.layers.adapters.lora import require_matmul, through_core

_FACTORS = "hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"


def lycoris_pair(parts: Parts, kind: str, number: str) -> tuple[Tensor, Tensor]:
    """Return two matrices, from a product of two or from Tucker's form, which stores the first transposed."""
    up, down, core = parts[f"{kind}_w{number}_a"], parts[f"{kind}_w{number}_b"], parts.get(f"{kind}_t{number}")
    return (up.flatten(1), down.flatten(1)) if core is None else (up.T, through_core(core, down))


class Hadamard(FullRank):
    endings: ClassVar = {f"hada_{each}": rf"\.hada_{each}" for each in ("t1", "t2", "w1_a", "w1_b", "w2_a", "w2_b")}
    rank_roles = ("hada_w1_b",)

    @classmethod
    def read(cls, parts: Parts, shape: torch.Size, alpha_scale: float, strength: float) -> Self:
        (up, down), other = (lycoris_pair(parts, "hada", number) for number in "12")
        require_matmul(up, down, shape)
        require_matmul(*other, shape)
        return cls((up * (alpha_scale * strength), down, *other), shape)

    def tensors(self, style: Style) -> dict[str, Tensor]:
        if self.selections:
            return super().tensors(style)
        alpha = {"alpha": torch.tensor(float(len(self.factors[1])))} if style == "kohya" else {}
        return dict(zip(_FACTORS, self.factors, strict=True)) | alpha

    def multiply_out(self) -> Tensor:
        first_up, first_down, second_up, second_down = self.factors
        return (first_up @ first_down) * (second_up @ second_down)


class LearnedLoha(LearnedAdapter):
    def __init__(self, shape: tuple[int, ...], rank: int, alpha: float, factor: int | None) -> None:
        super().__init__(shape, rank, alpha, factor)
        self.add_parameters(**dict(zip(_FACTORS, [(shape[0], rank), (rank, math.prod(shape[1:]))] * 2, strict=True)))

    def update(self, tensor: Callable[[str], Tensor], scale: float = 1.0) -> Update:
        first, *others = map(tensor, _FACTORS)
        return Hadamard((first if scale == 1 else first * scale, *others), self.shape)

    def first_value(
        self, name: str, generator: torch.Generator, start: Update | None, weight: Callable[[], Tensor]
    ) -> Tensor:
        deviation = {"hada_w1_a": 0.1, "hada_w2_a": 0.0}.get(name, 1.0)  # These are LyCORIS's.
        return torch.randn(getattr(self, name).shape, generator=generator) * deviation
