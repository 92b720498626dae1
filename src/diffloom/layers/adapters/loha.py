"""LoHa (Hyeon-Woo et al. 2021, FedPara), whose change to a weight is the elementwise product of two LoRAs."""

import math
from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor

from diffloom.layers.adapters.base import FullRank, LearnedAdapter, Parts, Style, Update
from diffloom.layers.adapters.lora import apply_tucker_core, require_low_rank_shapes

_FACTORS = "hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"


def lycoris_pair(parts: Parts, kind: str, number: int) -> tuple[Tensor, Tensor]:
    """Return the up and down matrices of a LyCORIS adapter's first or second factor, such as `hada_w1`."""
    up = parts[f"{kind}_w{number}_a"]
    down = parts[f"{kind}_w{number}_b"]
    if (core := parts.get(f"{kind}_t{number}")) is None:
        return up.flatten(1), down.flatten(1)
    return up.T, apply_tucker_core(core, down)  # A Tucker decomposition stores `up` transposed.


class Hadamard(FullRank):
    """A LoHa's update to one weight."""

    endings: ClassVar = {role: rf"\.{role}" for role in ("hada_t1", "hada_t2", *_FACTORS)}
    rank_roles = ("hada_w1_b",)

    @classmethod
    def read(cls, parts: Parts, shape: torch.Size, alpha_scale: float, strength: float) -> Self:
        up, down = lycoris_pair(parts, "hada", 1)
        second = lycoris_pair(parts, "hada", 2)
        require_low_rank_shapes(up, down, shape)
        require_low_rank_shapes(*second, shape)
        return cls((up * (alpha_scale * strength), down, *second), shape)

    def tensors(self, style: Style) -> dict[str, Tensor]:
        if self.selections:
            return super().tensors(style)
        alpha = {"alpha": torch.tensor(float(len(self.factors[1])))} if style == "kohya" else {}
        return dict(zip(_FACTORS, self.factors, strict=True)) | alpha

    def multiply_out(self) -> Tensor:
        first_up, first_down, second_up, second_down = self.factors
        return (first_up @ first_down) * (second_up @ second_down)


class LearnedLoha(LearnedAdapter):
    """One layer's trainable LoHa."""

    def __init__(self, shape: tuple[int, ...], rank: int, alpha: float, factor: int | None) -> None:
        super().__init__(shape, rank, alpha, factor)
        up = shape[0], rank
        down = rank, math.prod(shape[1:])
        self.add_parameters(hada_w1_a=up, hada_w1_b=down, hada_w2_a=up, hada_w2_b=down)

    def update(self, tensor: Callable[[str], Tensor], scale: float = 1.0) -> Update:
        first, *others = map(tensor, _FACTORS)
        return Hadamard((first if scale == 1 else first * scale, *others), self.shape)

    def first_value(
        self, name: str, generator: torch.Generator, start: Update | None, weight: Callable[[], Tensor]
    ) -> Tensor:
        deviation = {"hada_w1_a": 0.1, "hada_w2_a": 0.0}.get(name, 1.0)  # LyCORIS initializes them this way.
        return torch.randn(getattr(self, name).shape, generator=generator) * deviation
