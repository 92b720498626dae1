"""The kinds of adapter, such as LoRA and LoKr. Each has one file that reads, merges, applies, trains and writes it."""

import re

import torch

from diffloom.layers.adapters.base import LearnedAdapter, Parts, Update
from diffloom.layers.adapters.difference import Difference
from diffloom.layers.adapters.dora import Dora, LearnedDora
from diffloom.layers.adapters.loha import Hadamard, LearnedLoha
from diffloom.layers.adapters.lokr import Kronecker, LearnedLokr
from diffloom.layers.adapters.lora import LearnedLora, LowRank
from diffloom.layers.adapters.relative import Generalized, Orthogonal, Replacement

KINDS: tuple[type[Update], ...] = (Replacement, Difference, Kronecker, Hadamard, Generalized, Orthogonal, LowRank)
"""The kinds of adapter that can be read from files, in the order in which they are tried."""
LEARNED: dict[str, type[LearnedAdapter]] = {
    "lora": LearnedLora,
    "dora": LearnedDora,
    "lokr": LearnedLokr,
    "loha": LearnedLoha,
}
"""The trainable adapter class for each value of the `method` setting."""

_ENDINGS = {
    "alpha": r"\.alpha",
    "up_bias": r"\.lora_B(?:\.\w+)?\.bias",
    "diff_b": r"\.(?:diff_b|b_norm)",
    "diff_m": r"\.diff_m",
    "reshape": r"\.reshape_weight",
    **{role: ending for kind in KINDS for role, ending in kind.endings.items()},
    **Dora.endings,
}
KEY = re.compile("(?P<layer>.+?)(?:" + "|".join(f"(?P<{role}>{ending})" for role, ending in _ENDINGS.items()) + ")")
"""The pattern of a key in an adapter file. The last group that matches is named after the tensor's role."""


def _kind_of(parts: Parts) -> type[Update]:
    return next((kind for kind in KINDS if kind.endings.keys() & parts.keys()), LowRank)


def rank_of(parts: Parts) -> int | None:
    """Return the rank by which a layer's alpha is divided, or None if this kind of adapter ignores alpha."""
    return next((parts[role].shape[:1].numel() or 1 for role in _kind_of(parts).rank_roles if role in parts), None)


def updates_of(parts: Parts, shape: torch.Size, alpha_scale: float, strength: float) -> dict[str, Update]:
    """Build the updates to a layer's `weight` and `bias` from an adapter's tensors for that layer.

    Raises KeyError with the role of a missing tensor, and ValueError if the tensors do not fit the weight's `shape`.
    """
    updates: dict[str, Update] = {}
    for role, scale in (("diff_b", strength), ("up_bias", alpha_scale * strength)):
        if role in parts:
            updates["bias"] = Difference.read({"diff": parts[role]}, shape[:1], 1, scale)
    if parts.keys() - {"diff_b", "alpha", "reshape"} or not updates:
        try:
            updates["weight"] = Dora.around(_kind_of(parts).read(parts, shape, alpha_scale, strength), parts, shape)
        except (RuntimeError, IndexError) as error:
            raise ValueError from error
    return updates
