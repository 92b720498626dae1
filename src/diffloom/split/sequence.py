"""The sequence axis: each rank holds some image tokens, and the layers that mix tokens reach across."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from diffloom.core.errors import DiffloomError, InputError
from diffloom.core.wrapping import wrap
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

        def all_tokens(tensor: Tensor) -> Tensor:
            shapes = [(batch, count, head_counts[group.index], width) for count in self.token_counts]
            return torch.cat(group.exchange(tensor.to(value.dtype).split(head_counts, 2), shapes), 1)

        mixed = self._attend(all_tokens(query), all_tokens(key), all_tokens(value), None)
        shapes = [(batch, tokens, count, width) for count in head_counts]
        return torch.cat(group.exchange(mixed.split(self.token_counts, 1), shapes), 2)


def exchange_border_rows(convolution: nn.Module, group: Group) -> None:
    """Let a 3×3 convolution see the adjoining row of each neighbouring rank."""

    def with_borders(forward: Callable[[Tensor], Tensor], band: Tensor) -> Tensor:
        edges = group.concatenate(band[:, :, [0, -1]], 2, [2] * group.size)
        edges = edges.contiguous(memory_format=torch.channels_last)
        mine = 2 * group.index
        above, below = edges[:, :, max(mine - 1, 0) : mine], edges[:, :, mine + 2 : mine + 3]
        parts: Any = [part for part in (above, band, below) if part.numel()]
        return forward(torch.cat(parts, 2)).narrow(2, above.shape[2], band.shape[2])

    wrap(convolution, "forward", with_borders)
