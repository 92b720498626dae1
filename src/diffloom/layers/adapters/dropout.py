"""LoRA dropout whose masks are a hash of each training sample's seed.

With a random generator, the masks would depend on the micro-batches, and change when a block is recomputed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


def _hash(numbers: Tensor) -> Tensor:
    """Hash 32-bit numbers. They are held in int64, so that the multiplications cannot overflow."""
    for _ in range(2):
        numbers = ((numbers ^ (numbers >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return numbers ^ (numbers >> 16)


@dataclass
class Dropout:
    """The dropout probabilities that all layers of one LoRA share: for single values, whole ranks and whole layers."""

    of_values: float
    of_ranks: float
    of_layers: float
    seeds: Tensor | None = None
    """A 32-bit seed for each batch entry of the current forward pass. It is None while the planner traces the model."""

    def thinned(self, salt: Tensor, hidden: Tensor) -> Tensor:
        """Apply dropout to the activations between a LoRA's two matrices. `salt` gives each layer its own masks."""
        assert self.seeds is not None
        values = hidden.reshape(len(self.seeds), -1, hidden.shape[-1])
        _, tokens, rank = values.shape
        keys = _hash(self.seeds ^ salt).view(-1, 1, 1)

        def keep_mask(probability: float, first_index: int, shape: tuple[int, int]) -> Tensor:
            indices = torch.arange(first_index, first_index + shape[0] * shape[1], device=values.device).view(shape)
            return _hash((keys + indices * 0x61C88647) & 0xFFFFFFFF) >= int(probability * 2**32)

        if self.of_layers:  # As in kohya's scripts, the remaining layers are not scaled up.
            values = values * keep_mask(self.of_layers, 0, (1, 1))
        if self.of_ranks:
            values = values * keep_mask(self.of_ranks, 1, (1, rank)) / (1 - self.of_ranks)
        if self.of_values:
            values = values * keep_mask(self.of_values, 1 + rank, (tokens, rank)) / (1 - self.of_values)
        return values.view(hidden.shape)
