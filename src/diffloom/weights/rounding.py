"""Telling how much of the folded adapters survives a half type."""

import torch
from torch import Tensor

from diffloom.io.logs import log

_SAMPLED_ROWS = 64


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
