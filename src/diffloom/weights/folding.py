"""Adding low-rank updates to a weight, in fp32."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diffloom.core.logs import log
from diffloom.core.slicing import Slice

_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class Update:
    """`up @ down` (Hu et al. 2021, LoRA), with alpha and the user's scale already in `up`."""

    down: Tensor
    """[rank, inputs], followed by a convolution's kernel dimensions."""
    up: Tensor
    """[outputs, rank]"""
    magnitude: Tensor | None = None
    """The length of each output row afterwards (Liu et al. 2024, DoRA)."""
    magnitude_dim: int = 0
    """1 if the magnitudes are those of the inputs' columns instead."""

    def of_rows(self, rows: Tensor) -> "Update":
        by_row = self.magnitude is not None and self.magnitude_dim == 0
        return replace(self, up=self.up[rows], magnitude=self.magnitude[rows] if by_row else self.magnitude)  # type: ignore[index]

    def matrices(self, part: Slice | None = None) -> tuple[Tensor, Tensor]:
        """`down` and `up` for a part of the weight."""
        down = part.of(self.down) if part and part.dim == 1 else self.down
        return down, part.of(self.up) if part and part.dim == 0 else self.up

    def delta(self, part: Slice | None = None) -> Tensor:
        down, up = self.matrices(part)
        return up @ down.flatten(1)


def fold(weight: Tensor, updates: Sequence[Update], part: Slice | None = None) -> Tensor:
    """Apply updates to a weight, or to the `part` of one that was read. They stack as they do in peft."""
    base = weight.float().reshape(*weight.shape[:2], -1)
    total = base
    for update in updates:
        delta = update.delta(part).view(base.shape)
        total = total + delta
        if update.magnitude is not None:
            lengths = torch.linalg.vector_norm(base + delta, dim=(1 - update.magnitude_dim, 2), keepdim=True)
            total *= update.magnitude.view(lengths.shape) / lengths
    return total.view(weight.shape)


class Rounding:
    """Measures what a half type keeps of the updates: one under half a weight's last digit rounds to nothing."""

    def __init__(self, component: str) -> None:
        self._component, self._kept, self._meant = component, 0.0, 0.0

    def cast(self, weight: Tensor, folded: Tensor, dtype: torch.dtype) -> Tensor:
        rounded = folded.to(dtype)
        if dtype != torch.float32:
            before = weight[:_SAMPLED_ROWS].float()
            change = folded[:_SAMPLED_ROWS] - before
            self._kept += (change * (rounded[:_SAMPLED_ROWS] - before)).sum().item()
            self._meant += change.square().sum().item()
        return rounded

    def warn_of_loss(self) -> None:
        if self._kept < 0.9 * self._meant:
            log.warning(
                "the adapters change the %s so little that rounding keeps only %d%% of their effect; "
                "use a wider dtype, or a larger scale",
                *(self._component, max(0, 100 * self._kept / self._meant)),
            )
