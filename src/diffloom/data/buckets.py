"""The size at which a picture is trained on, and the crops that bring it there."""

import math
from dataclasses import dataclass

from PIL import Image

MAX_ASPECT = 4.0


def bucket_of(
    width: int, height: int, resolution: int, stride: int, *, keeps_shape: bool = True, enlarges: bool = True
) -> tuple[int, int]:
    """A width and height of about `resolution` squared pixels, in the picture's shape."""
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
    """A window on a picture that has been scaled to just cover it, and perhaps mirrored first."""

    original: tuple[int, int]
    size: tuple[int, int]
    left: int
    top: int
    flip: bool

    @classmethod
    def at(cls, original: tuple[int, int], size: tuple[int, int], position: float, flip: bool) -> "Crop":
        """`position` runs from 0 to 1 along the side that sticks out."""
        width, height = _covering(original, size)
        return cls(original, size, round((width - size[0]) * position), round((height - size[1]) * position), flip)

    def of(self, image: Image.Image) -> Image.Image:
        if self.flip:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        width, height = _covering(self.original, self.size)
        right, bottom = self.left + self.size[0], self.top + self.size[1]
        box = (
            self.left * image.width / width,
            self.top * image.height / height,
            right * image.width / width,
            bottom * image.height / height,
        )
        return image.resize(self.size, Image.Resampling.LANCZOS, box=box)

    @property
    def frame(self) -> tuple[int, ...]:
        """Return the original height and width, the top and left, and the final height and width."""
        return (*self.original[::-1], self.top, self.left, *self.size[::-1])


def _covering(original: tuple[int, int], size: tuple[int, int]) -> tuple[int, int]:
    scale = max(size[0] / original[0], size[1] / original[1])
    return max(size[0], round(original[0] * scale)), max(size[1], round(original[1] * scale))
