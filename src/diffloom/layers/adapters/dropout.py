"""Dropout inside a LoRA, as a function of each sample's seed.

A generator's state would make it depend on the micro-batches, and differ when a block is computed again.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


def _scrambled(numbers: Tensor) -> Tensor:
    """Hash 32-bit numbers. They are held in 64 bits, so no product overflows."""
    for _ in range(2):
        numbers = ((numbers ^ (numbers >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return numbers ^ (numbers >> 16)


@dataclass
class Dropout:
    """The shares to drop, for all layers of an adapter."""

    of_values: float
    of_ranks: float
    of_layers: float
    seeds: Tensor | None = None
    """32 bits for each row of the present forward pass. The planner's traces have none."""

    def thinned(self, salt: Tensor, narrow: Tensor) -> Tensor:
        """Drop from the values between a LoRA's two matrices. `salt` is the layer's own number."""
        assert self.seeds is not None
        rows = narrow.reshape(len(self.seeds), -1, narrow.shape[-1])
        keys, (tokens, rank) = _scrambled(self.seeds ^ salt).view(-1, 1, 1), rows.shape[1:]

        def kept(share: float, first: int, *shape: int) -> Tensor:
            places = torch.arange(first, first + shape[0] * shape[1], device=rows.device).view(shape)
            return _scrambled((keys + places * 0x61C88647) & 0xFFFFFFFF) >= int(share * 2**32)

        if self.of_layers:  # As in kohya's scripts, nothing makes up for a dropped layer.
            rows = rows * kept(self.of_layers, 0, 1, 1)
        if self.of_ranks:
            rows = rows * kept(self.of_ranks, 1, 1, rank) / (1 - self.of_ranks)
        if self.of_values:
            rows = rows * kept(self.of_values, 1 + rank, tokens, rank) / (1 - self.of_values)
        return rows.view(narrow.shape)
