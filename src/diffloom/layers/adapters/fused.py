"""Training one LoRA across several layers that the original model has as one, such as the query, key and value."""

from typing import Any

import torch

from diffloom.layers.adapters.lora import LearnedLora


class FusedPart(LearnedLora):
    """The LoRA of one layer in a fused group. It has its own `lora_B`, and shares `lora_A` with the group's first."""

    def __init__(self, shape: tuple[int, ...], first: LearnedLora) -> None:
        rank = len(first.get_parameter("lora_A"))
        super().__init__(shape, rank, first.scale * rank, None)
        del self._parameters["lora_A"]
        self._first = (first,)  # The tuple keeps it from becoming a submodule, whose weights would be counted twice.

    def __getattr__(self, name: str) -> Any:
        return self._first[0].lora_A if name == "lora_A" else super().__getattr__(name)


@torch.no_grad()
def limit_fused_norm(parts: list[LearnedLora], limit: float) -> None:
    """Scale a fused group's LoRA matrices down, so that its change to the fused weight has at most the norm `limit`."""
    norm = torch.stack([part.norm() for part in parts]).norm()
    factor = (limit / norm.clamp(min=limit)).sqrt()
    for part in parts:
        for matrix in part.parameters():
            matrix.mul_(factor)
