"""From the tensors that an adapter holds for one layer to the change that they mean."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from diffloom.weights.folding import FullRank, LowRank, Update, hadamard, kronecker

_ENDINGS = {
    "down": r"(?:\.lora_A(?:\.\w+)?|[._]lora(?:_linear_layer)?[._]down|(?<=_lora\d)\.down)\.weight",
    "up": r"(?:\.lora_B(?:\.\w+)?|[._]lora(?:_linear_layer)?[._]up|(?<=_lora\d)\.up)\.weight",
    "mid": r"\.lora_mid\.weight",
    "up_bias": r"\.lora_B(?:\.\w+)?\.bias",
    "magnitude": r"\.lora_magnitude_vector(?:\.\w+){0,2}",
    "diff": r"\.(?:diff|w_norm)",
    "diff_b": r"\.(?:diff_b|b_norm)",
    **{name: rf"\.{name}" for name in ("dora_scale", "alpha", "lokr_w1", "lokr_w2", "lokr_t2", "hada_t1", "hada_t2")},
    **{f"{kind}_w{n}_{half}": rf"\.{kind}_w{n}_{half}" for kind in ("lokr", "hada") for n in "12" for half in "ab"},
}
KEY = re.compile("(?P<layer>.+?)(?:" + "|".join(f"(?P<{role}>{ending})" for role, ending in _ENDINGS.items()) + ")")
"""Its last group is named after the tensor's role."""

Parts = Mapping[str, Tensor]


def rank_of(parts: Parts) -> int | None:
    """What alpha is divided by. LoKr ignores alpha if neither of its factors is a product."""
    found = (parts[role] for role in ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b") if role in parts)
    return next((tensor.shape[:1].numel() or 1 for tensor in found), None)


def updates_of(parts: Parts, shape: torch.Size, alpha_scale: float, strength: float) -> dict[str, Update]:
    """The changes to the layer's `weight` and `bias`. KeyError names a missing tensor, and ValueError is a misfit."""
    updates: dict[str, Update] = {}
    for role, scale in (("diff_b", strength), ("up_bias", alpha_scale * strength)):
        if role in parts:
            updates["bias"] = _whole(parts[role] * scale, shape[:1])
    if parts.keys() - {"diff_b", "alpha"} or not updates:
        try:
            updates["weight"] = _with_magnitudes(_of_weight(parts, shape, alpha_scale, strength), parts, shape)
        except (RuntimeError, IndexError) as error:
            raise ValueError from error
    return updates


def _of_weight(parts: Parts, shape: torch.Size, alpha_scale: float, strength: float) -> Update:
    scale = alpha_scale * strength
    if "diff" in parts:
        return _whole(parts["diff"] * strength, shape)
    if any(role.startswith("lokr") for role in parts):
        first = parts["lokr_w1"].flatten(1) if "lokr_w1" in parts else torch.mm(*_pair(parts, "lokr", "1"))
        second = (parts["lokr_w2"].flatten(1),) if "lokr_w2" in parts else _pair(parts, "lokr", "2")
        rows, columns = functools.reduce(torch.mm, second).shape
        _require((len(first) * rows, first.shape[1] * columns), shape)
        return FullRank(kronecker, tuple(each.contiguous() for each in (first * scale, *second)), shape)
    if any(role.startswith("hada") for role in parts):
        (up, down), other = (_pair(parts, "hada", n) for n in "12")
        for each in ((up, down), other):
            _require_product(*each, shape)
        return FullRank(hadamard, (up * scale, down, *other), shape)
    up, down = parts["up"].flatten(1), parts["down"]
    if down.shape[1] != shape[1]:
        raise ValueError
    down = _through_core(parts["mid"], down) if "mid" in parts else down.flatten(1)
    _require_product(up, down, shape)
    return LowRank(down.reshape(-1, *shape[1:]), up * scale)


def _pair(parts: Parts, kind: str, number: str) -> tuple[Tensor, Tensor]:
    """Two matrices, from a product of two or from Tucker's form, which stores the first transposed."""
    up, down, core = parts[f"{kind}_w{number}_a"], parts[f"{kind}_w{number}_b"], parts.get(f"{kind}_t{number}")
    return (up.flatten(1), down.flatten(1)) if core is None else (up.T, _through_core(core, down))


def _through_core(core: Tensor, down: Tensor) -> Tensor:
    return torch.einsum("ab...,bi->ai...", core, down.flatten(1)).flatten(1)


def _whole(delta: Tensor, shape: torch.Size) -> FullRank:
    _require((len(delta), delta[0].numel()) if delta.ndim else (), shape)
    return FullRank(torch.clone, (delta,), shape)


def _require(sides: tuple[int, ...], shape: torch.Size) -> None:
    if sides != (shape[0], math.prod(shape[1:])):
        raise ValueError


def _require_product(up: Tensor, down: Tensor, shape: torch.Size) -> None:
    _require((len(up), down.shape[1]) if up.shape[1] == len(down) > 0 else (), shape)


def _with_magnitudes(update: Update, parts: Parts, shape: torch.Size) -> Update:
    if (magnitude := parts.get("magnitude", parts.get("dora_scale"))) is None:
        return update
    # kohya's earlier DoRA files normalise each input's column, and show it by their shape.
    dim = int("dora_scale" in parts and magnitude.shape[:1] == (1,) and shape[0] > 1)
    if magnitude.numel() != shape[dim]:
        raise ValueError
    return replace(update, magnitude=magnitude.flatten(), magnitude_dim=dim)
