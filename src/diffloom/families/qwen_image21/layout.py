"""The order and the positions of the tokens in Qwen-Image 2.1's one sequence: the prefix, and then the image.

The prefix is the prompt, with each reference image's latents in the place where the text encoder saw that image.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from diffloom.errors import InputError
from diffloom.families.shared.joint_attention import Rope

TOKENS_PER_SLOT = 4
"""The number of latent tokens for each of the text encoder's tokens of a reference image."""
_THETA = 10_000

Grid = tuple[int, int]
"""The number of rows and of columns of an image's tokens."""


class Run(NamedTuple):
    """Consecutive tokens of the prefix: a stretch of text, or one reference image."""

    start: int
    """Where they begin in the text encoder's states, or for an image in the latents."""
    length: int
    grid: Grid | None = None


@dataclass(frozen=True)
class Layout:
    """The runs of the prefix in order, and the grid of the image that is generated."""

    prefix: tuple[Run, ...]
    image: Grid

    @classmethod
    def of(cls, text_length: int, shapes: Sequence[Sequence[int]], slots: Sequence[range]) -> "Layout":
        """Lay out a text and images, of which the last is generated. The others replace `slots` of the text."""
        *references, image = [(rows, columns) for _, rows, columns in shapes]
        runs = []
        in_text = 0
        in_latents = 0
        for grid, replaced in zip(references, slots, strict=True):
            runs += [Run(in_text, replaced.start - in_text), Run(in_latents, math.prod(grid), grid)]
            in_text = replaced.stop
            in_latents += math.prod(grid)
        runs.append(Run(in_text, text_length - in_text))
        return cls(tuple(run for run in runs if run.length), image)

    @classmethod
    def of_mask(cls, text_length: int, shapes: Sequence[Sequence[int]], is_slot: Tensor) -> "Layout":
        """Lay out a text and images by the pipeline's mask of the text's slots. It is read only for references."""
        flags = is_slot[:text_length].tolist() if len(shapes) > 1 else []
        slots = [range(0)]
        for shape in shapes[:-1]:
            start = next((index for index in range(slots[-1].stop, len(flags)) if flags[index]), len(flags))
            slots.append(range(start, start + math.prod(shape) // TOKENS_PER_SLOT))
            if sum(flags[start : slots[-1].stop]) != len(slots[-1]):
                raise InputError(
                    "the text encoder and the autoencoder saw a reference at different sizes; "
                    "leave out output_resolution, or give a larger one"
                )
        return cls.of(text_length, shapes, slots[1:])

    @property
    def prefix_length(self) -> int:
        return sum(run.length for run in self.prefix)

    @property
    def image_length(self) -> int:
        return math.prod(self.image)

    def rope(self, axes: Sequence[int], device: torch.device, padding: Tensor | None) -> Rope:
        """Return the rotary embedding of all tokens.

        `padding` counts the unused tokens at the end of each batch entry's text. They take up no positions.
        """
        positions = torch.cat(list(self._positions(device))).float()
        if padding is not None:
            positions = positions.repeat(len(padding), 1, 1)
            positions[:, self.prefix_length :, 0] -= padding[:, None]
        frequencies = [1 / _THETA ** (torch.arange(0, width, 2, device=device) / width) for width in axes]
        angles = torch.cat([positions[..., axis, None] * each for axis, each in enumerate(frequencies)], -1)
        table = torch.stack([angles.cos(), angles.sin()], -1)
        return table[..., 0], table[..., 1]

    def _positions(self, device: torch.device) -> Iterator[Tensor]:
        """Yield each run's frames, rows and columns. Text counts up on all three, and an image is one centred frame."""
        frame = 0
        for run in (*self.prefix, Run(0, self.image_length, self.image)):
            if run.grid:
                centred = (torch.arange(side // 2 - side, side // 2, device=device) for side in run.grid)
                yield torch.cartesian_prod(torch.arange(frame, frame + 1, device=device), *centred)
            else:
                yield torch.arange(frame, frame + run.length, device=device)[:, None].expand(-1, 3)
            frame += max(run.grid or [run.length])
