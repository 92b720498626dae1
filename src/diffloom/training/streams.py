"""Handling a model's streams of latents alike, whether it has one, or a video and its sound."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffloom.assembly.model import Model
from diffloom.runtime.stock import Network
from diffloom.spec import Condition, DenoiserSpec


def predict_streams(
    spec: DenoiserSpec, denoiser: Network, noisy: Sequence[Tensor], time: Tensor, condition: Condition
) -> tuple[Tensor, ...]:
    """Return the denoiser's prediction for each stream of noisy latents."""
    predict: Any = spec.predict
    if len(noisy) == 1:
        return (predict(denoiser, noisy[0], time, condition),)
    return predict(denoiser, tuple(noisy), time, condition)


@dataclass(frozen=True)
class Streams:
    """The shapes of one example's latents in each stream, to join them into one tensor for a sampler's arithmetic.

    A single stream keeps its shape.
    """

    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, model: Model, size: tuple[int, int], frames: int, fps: int | None) -> "Streams":
        """Return the streams of an image of this size, or of a video with this many frames at this rate."""
        space = model.latent_space
        _, *others = model.family.streams.values()
        # The other streams' lengths are given for the model's own frame rate.
        lasting = max(1, round(frames * space.fps / fps)) if fps and space.fps else frames
        further = (stream.latent_space(model.source).shape(*size, lasting)[1:] for stream in others)
        return cls(((space.channels, *space.sides(*size, frames)), *further))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example's joined latents."""
        return self.shapes[0] if len(self.shapes) == 1 else (sum(map(math.prod, self.shapes)),)

    def split(self, joined: Tensor) -> tuple[Tensor, ...]:
        """Return each stream's part of a batch of joined latents."""
        if len(self.shapes) == 1:
            return (joined,)
        parts = joined.split([math.prod(shape) for shape in self.shapes], 1)
        return tuple(part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True))

    @staticmethod
    def join(parts: Sequence[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else torch.cat([part.flatten(1) for part in parts], 1)


ONE_STREAM = Streams(((),))
"""Leaves latents of any shape as they are."""
