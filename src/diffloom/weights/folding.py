"""The changes that adapters make to a weight, and adding them to it in fp32."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffloom.io.logs import log
from diffloom.io.slicing import Slice

_SAMPLED_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class Update(ABC):
    """Alpha and the user's scale are already in its tensors."""

    magnitude: Tensor | None = None
    """The length of each output row afterwards (Liu et al. 2024, DoRA)."""
    magnitude_dim: int = 0
    """1 if the magnitudes are those of the inputs' columns instead."""
    is_normalised: bool = False
    """Whether the magnitudes are already divided by the lengths that they replace."""

    @abstractmethod
    def delta(self) -> Tensor:
        """As [outputs, everything else]."""

    @abstractmethod
    def _select(self, dim: int, indices: Tensor) -> Self: ...

    def select(self, dim: int, indices: Tensor) -> Self:
        """For some of the weight's outputs or inputs."""
        magnitude = (
            self.magnitude[indices] if self.magnitude is not None and self.magnitude_dim == dim else self.magnitude
        )
        return replace(self._select(dim, indices), magnitude=magnitude)

    def of_part(self, part: Slice | None) -> Self:
        return self if part is None else self.select(part.dim, part.indices)

    def normalised(self, weight: Tensor) -> Self:
        """Given the whole weight, an update that any part of it can take."""
        if self.magnitude is None or self.is_normalised:
            return self
        changed = (weight.float().flatten(1) + self.delta()).reshape(*weight.shape[:2], -1)
        lengths = torch.linalg.vector_norm(changed, dim=(1 - self.magnitude_dim, 2))
        return replace(self, magnitude=self.magnitude / lengths, is_normalised=True)

    def to(self, device: torch.device) -> Self:
        moved = tree_map_only(Tensor, lambda tensor: tensor.to(device), vars(self))
        return replace(self, **moved)


@dataclass(frozen=True)
class LowRank(Update):
    """`up @ down` (Hu et al. 2021, LoRA)."""

    down: Tensor
    """[rank, inputs], followed by a convolution's kernel dimensions."""
    up: Tensor
    """[outputs, rank]"""

    def delta(self) -> Tensor:
        return self.up @ self.down.flatten(1)

    def _select(self, dim: int, indices: Tensor) -> Self:
        return replace(self, down=self.down[:, indices]) if dim else replace(self, up=self.up[indices])


@dataclass(frozen=True)
class FullRank(Update):
    """A change that is kept as its factors, since whole it would be as large as the model."""

    product: Callable[..., Tensor]
    factors: tuple[Tensor, ...]
    shape: tuple[int, ...]
    selections: tuple[tuple[int, Tensor], ...] = ()

    def delta(self) -> Tensor:
        delta = self.product(*self.factors).reshape(self.shape)
        for dim, indices in self.selections:
            delta = delta.index_select(dim, indices)
        return delta.reshape(len(delta), -1)

    def _select(self, dim: int, indices: Tensor) -> Self:
        return replace(self, selections=(*self.selections, (dim, indices)))


def hadamard(first_up: Tensor, first_down: Tensor, second_up: Tensor, second_down: Tensor) -> Tensor:
    """LoHa (Hyeon-Woo et al. 2021, FedPara)."""
    return (first_up @ first_down) * (second_up @ second_down)


def kronecker(first: Tensor, *second: Tensor) -> Tensor:
    """LoKr (Yeh et al. 2023, LyCORIS). The second factor may itself be a product of two."""
    return torch.kron(first, functools.reduce(torch.mm, second))


def fold(weight: Tensor, updates: Sequence[Update]) -> Tensor:
    """They stack as they do in peft."""
    total = weight.float()
    for update in updates:
        total = total + update.delta().view(weight.shape)
        if (factors := update.normalised(weight).magnitude) is not None:
            total *= factors.view([-1 if dim == update.magnitude_dim else 1 for dim in range(weight.ndim)])
    return total


class Rounding:
    """Measures what a half type keeps of the updates: one under half a weight's last digit rounds to nothing."""

    def __init__(self, component: str) -> None:
        self._component = component
        self._kept: Tensor | float = 0.0
        self._meant: Tensor | float = 0.0

    def cast(self, weight: Tensor, folded: Tensor, dtype: torch.dtype) -> Tensor:
        """Return `folded` in `dtype`. On a device that takes the place of `weight`, which leaves no hole there."""
        before = weight[:_SAMPLED_ROWS].to(torch.float32, copy=True)
        rounded = weight.copy_(folded) if weight.dtype == dtype and not weight.is_cpu else folded.to(dtype)
        if dtype != torch.float32:
            change = folded[:_SAMPLED_ROWS] - before
            self._kept += (change * (rounded[:_SAMPLED_ROWS] - before)).sum()
            self._meant += change.square().sum()
        return rounded

    def warn_of_loss(self) -> None:
        if self._kept < 0.9 * self._meant:
            log.warning(
                "the adapters change the %s so little that rounding keeps only %d%% of their effect; "
                "use a wider dtype, or a larger scale",
                *(self._component, max(0, float(100 * self._kept / self._meant))),
            )
