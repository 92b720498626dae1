"""The size at which an image is trained on, and the crops that bring it there."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from diffloom.data.resampling import resized

MAX_ASPECT = 4.0


@dataclass(frozen=True)
class BucketGrid:
    """What a model and a run ask of every bucket."""

    stride: int
    """The pixels per position at the denoiser's coarsest level, by which diffloom's own buckets go."""
    multiple: int
    """What each side must be a multiple of in any case."""
    keeps_shape: bool = True
    enlarges: bool = True


def bucket_of(
    width: int, height: int, resolution: int, stride: int, *, keeps_shape: bool = True, enlarges: bool = True
) -> tuple[int, int]:
    """A width and height of about `resolution` squared pixels, in the image's shape."""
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
    """A window on an image that has been scaled to just cover it, and perhaps mirrored first."""

    original: tuple[int, int]
    size: tuple[int, int]
    left: int
    top: int
    flip: bool

    @classmethod
    def at(cls, original: tuple[int, int], size: tuple[int, int], position: float, flip: bool) -> "Crop":
        """`position` runs from 0 to 1 along the side that sticks out."""
        width, height = covering(original, size)
        return cls(original, size, round((width - size[0]) * position), round((height - size[1]) * position), flip)

    def of(self, image: Image.Image) -> Image.Image:
        if self.flip:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        width, height = covering(self.original, self.size)
        right, bottom = self.left + self.size[0], self.top + self.size[1]
        box = (
            self.left * image.width / width,
            self.top * image.height / height,
            right * image.width / width,
            bottom * image.height / height,
        )
        return image.resize(self.size, Image.Resampling.LANCZOS, box=box)

    def size_condition(self, kind: str) -> tuple[int, ...]:
        """Return `frame`, or what another trainer tells a model in its place."""
        width, height = self.size
        if kind == "bucket":
            return height, width, 0, 0, height, width
        if kind == "crop":
            return self.frame
        # The margins around the whole image, if it were scaled to fit inside the bucket.
        aspect = self.original[0] / self.original[1]
        inner = (height * aspect, height) if width / height > aspect else (width, width / aspect)
        left = (width - inner[0]) // 2
        top = (height - inner[1]) // 2
        return *self.original[::-1], int(top), int(width - (left + inner[0]) if self.flip else left), height, width

    @property
    def frame(self) -> tuple[int, ...]:
        """Return the original height and width, the top and left, and the final height and width."""
        return (*self.original[::-1], self.top, self.left, *self.size[::-1])


@dataclass(frozen=True)
class ScaledCrop(Crop):
    """A window that is cut as other trainers do: from the image at a given size, and before it is mirrored."""

    scaled: tuple[int, int]
    filter: str

    def of(self, image: Image.Image) -> Image.Image:
        box = self.left, self.top, self.left + self.size[0], self.top + self.size[1]
        image = resized(image, self.scaled, self.filter).crop(box)
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flip else image


def covering(
    original: tuple[int, int], size: tuple[int, int], rounded: Callable[[float], int] = round
) -> tuple[int, int]:
    """Return the size at which an image just covers a window."""
    scale = max(size[0] / original[0], size[1] / original[1])
    return max(size[0], rounded(original[0] * scale)), max(size[1], rounded(original[1] * scale))
