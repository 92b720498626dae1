"""The sequence axis: each rank holds some image tokens, and the layers that mix tokens reach across."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffloom.core.errors import DiffloomError, InputError
from diffloom.split.group import Group


def require_enough(units: int, what: str, ranks: int) -> None:
    if units < ranks:
        raise InputError(
            f"sequence={ranks} cannot divide a picture of {units} {what}; use a larger size, or sequence={units}"
        )


class AttentionAcrossRanks:
    """Trades tokens for heads around the attention itself (Jacobs et al. 2023, DeepSpeed-Ulysses).

    Attention does not depend on the order of tokens, so each rank's tokens may be any subset.
    """

    def __init__(self, group: Group, attend: Callable[..., Tensor]) -> None:
        self._group, self._attend = group, attend
        self.token_counts: list[int] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None:
            raise DiffloomError("an attention mask cannot be used with a sequence split")
        group = self._group
        batch, tokens, heads, width = value.shape
        head_counts = group.lengths(heads)
        together = torch.cat([query.to(value.dtype), key.to(value.dtype), value])
        shapes = [(3 * batch, count, head_counts[group.index], width) for count in self.token_counts]
        mixed = self._attend(*torch.cat(group.exchange(together.split(head_counts, 2), shapes), 1).chunk(3), None)
        shapes = [(batch, tokens, count, width) for count in head_counts]
        return torch.cat(group.exchange(mixed.split(self.token_counts, 1), shapes), 2)


def add_border_rows(group: Group, convolution: Any, args: tuple[Tensor]) -> Tensor:
    """A hook that lets a 3×3 convolution see the adjoining row of each neighbouring rank."""
    edges = group.concatenate(args[0][:, :, [0, -1]], 2, [2] * group.size).contiguous(memory_format=torch.channels_last)
    mine = 2 * group.index
    parts = edges[:, :, max(mine - 1, 0) : mine], args[0], edges[:, :, mine + 2 : mine + 3]
    return torch.cat([part for part in parts if part.numel()], 2)


def drop_border_rows(group: Group, convolution: Any, args: Any, band: Tensor) -> Tensor:
    return band[:, :, int(group.index > 0) : band.shape[2] - (group.index < group.size - 1)]
