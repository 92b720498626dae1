"""Variation seeds: an image starts from a blend of two seeds' noise."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def slerp(first: Tensor, second: Tensor, share: float) -> Tensor:
    """Interpolate between two noise tensors on the sphere, which keeps the noise's variance (White 2016)."""
    cosine = torch.cosine_similarity(first.flatten(), second.flatten(), dim=0).item()
    if abs(cosine) > 0.9995:
        return first.lerp(second, share)
    angle = math.acos(cosine)
    return (math.sin((1 - share) * angle) * first + math.sin(share * angle) * second) / math.sin(angle)


class Variation(TorchFunctionMode):
    """A wrapper for a pipeline's `prepare_latents`, which blends another seed's noise into each `torch.randn` there.

    This works however the pipeline then packs or scales the noise.
    """

    def __init__(self, generators: Sequence[torch.Generator], seed: int, share: float) -> None:
        super().__init__()
        self._others = {generator: torch.Generator("cpu").manual_seed(seed) for generator in generators}
        self._share = share

    def __call__(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        with self:
            return method(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        other = self._others.get(kwargs.get("generator")) if function is torch.randn else None
        if other is None:
            return result
        return slerp(result, function(*args, **kwargs | {"generator": other}), self._share)
