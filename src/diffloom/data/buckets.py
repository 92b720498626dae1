"""Aspect-ratio buckets, which are the sizes at which images are trained, and the crops that bring an image there."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from PIL import Image

from diffloom.data.resampling import resized

MAX_ASPECT = 4.0


@dataclass(frozen=True)
class BucketGrid:
    """The constraints that a model and a run put on the size of every bucket."""

    stride: int
    """The step between diffloom's own bucket sizes: the pixels per position at the denoiser's coarsest level."""
    multiple: int
    """The number that every width and height must be a multiple of, also in another trainer's buckets."""
    keeps_shape: bool = True
    enlarges: bool = True


def bucket_of(
    width: int, height: int, resolution: int, stride: int, *, keeps_shape: bool = True, enlarges: bool = True
) -> tuple[int, int]:
    """Return an image's bucket: a width and height of about `resolution` squared pixels, in its aspect ratio."""
    if not keeps_shape:
        width = height = min(width, height)
    elif not enlarges and width * height <= resolution**2:
        return max(1, width // stride) * stride, max(1, height // stride) * stride
    aspect = min(max(width, height) / min(width, height), MAX_ASPECT)
    short = max(1, round(resolution / math.sqrt(aspect) / stride))
    long = short if aspect == 1 else max(short, round((resolution / stride) ** 2 / short))
    return (long * stride, short * stride) if width > height else (short * stride, long * stride)


@dataclass(frozen=True)
class Crop:
    """A crop of `size` pixels from an image that is first mirrored if `flip`, and scaled to just cover the crop."""

    original: tuple[int, int]
    size: tuple[int, int]
    left: int
    top: int
    flip: bool

    @classmethod
    def at(cls, original: tuple[int, int], size: tuple[int, int], position: float, flip: bool) -> "Crop":
        """Return the crop at `position`, which runs from 0 to 1 along the side where the scaled image is too long."""
        width, height = covering(original, size)
        return cls(original, size, round((width - size[0]) * position), round((height - size[1]) * position), flip)

    def of(self, image: Image.Image) -> Image.Image:
        """Apply the crop to an image."""
        if self.flip:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        width, height = covering(self.original, self.size)
        box = (
            self.left * image.width / width,
            self.top * image.height / height,
            (self.left + self.size[0]) * image.width / width,
            (self.top + self.size[1]) * image.height / height,
        )
        return image.resize(self.size, Image.Resampling.LANCZOS, box=box)

    def size_condition(self, kind: str) -> tuple[int, ...]:
        """Return the six numbers on which a model is conditioned: original size, crop offset and target size.

        The `kind` is `crop` for the true values, or `bucket` or `fit` for those that other trainers give.
        """
        width, height = self.size
        if kind == "bucket":
            return height, width, 0, 0, height, width
        if kind == "crop":
            return *self.original[::-1], self.top, self.left, height, width
        # With `fit`, the offsets are the margins that the whole image would leave if it were fitted into the bucket.
        aspect = self.original[0] / self.original[1]
        inner = (height * aspect, height) if width / height > aspect else (width, width / aspect)
        left = (width - inner[0]) // 2
        top = (height - inner[1]) // 2
        return *self.original[::-1], int(top), int(width - (left + inner[0]) if self.flip else left), height, width


@dataclass(frozen=True)
class ScaledCrop(Crop):
    """A crop as other trainers take it: resize to `scaled` with their `filter`, then crop, then mirror."""

    scaled: tuple[int, int]
    filter: str

    def of(self, image: Image.Image) -> Image.Image:
        box = self.left, self.top, self.left + self.size[0], self.top + self.size[1]
        image = resized(image, self.scaled, self.filter).crop(box)
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flip else image


class BucketRule(Protocol):
    """Another trainer's rule for choosing an image's aspect-ratio bucket and crop.

    It is used instead of `bucket_of` and `Crop.at`.
    """

    @property
    def dataset(self) -> int:
        """The number of the image's dataset. A batch never mixes two datasets."""

    @property
    def batch_size(self) -> int | None:
        """The dataset's own batch size, if it has one."""

    def crop(
        self,
        original: tuple[int, int],
        resolution: int,
        grid: BucketGrid,
        position: float,
        flip: bool,
        *,
        is_video: bool,
    ) -> Crop:
        """Return the crop for an image or video of the size `original`."""


def covering(
    original: tuple[int, int], size: tuple[int, int], rounded: Callable[[float], int] = round
) -> tuple[int, int]:
    """Return the smallest size, in the aspect ratio of `original`, that covers a rectangle of `size`."""
    scale = max(size[0] / original[0], size[1] / original[1])
    return max(size[0], rounded(original[0] * scale)), max(size[1], rounded(original[1] * scale))
