"""Choosing an image's aspect-ratio bucket and crop, as kohya's scripts, musubi-tuner and ai-toolkit do."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from diffloom.data.buckets import BucketGrid, ScaledCrop, covering

Size = tuple[int, int]


@dataclass(frozen=True)
class Bucketing:
    """The rules by which one dataset of another trainer sorts its images into buckets."""

    trainer: str
    dataset: int
    """The dataset's number. These trainers never mix two datasets in a batch."""
    batch_size: int | None
    sides: Size | None
    """The width and height of the dataset's resolution, if that is not square."""
    step: int
    min_side: int
    max_side: int
    filter: str

    def crop(
        self, original: Size, resolution: int, grid: BucketGrid, position: float, flip: bool, *, is_video: bool
    ) -> ScaledCrop:
        """Return the crop that the trainer would take from an image or video of the size `original`."""
        if is_video and self.trainer == "musubi":  # musubi-tuner follows these two options only for images.
            grid = replace(grid, keeps_shape=True, enlarges=True)
        multiple = grid.multiple
        sides = (resolution, resolution)
        if self.sides and round(math.sqrt(math.prod(self.sides))) == resolution:
            sides = self.sides
        # At a very small resolution even the default step is too large, which kohya would refuse.
        step = math.lcm(self.step, multiple) if self.step <= min(sides) else multiple
        scaled = None
        if not grid.keeps_shape:
            size = _rounded_down(sides, multiple)
        elif self.trainer == "ai-toolkit":
            size = _ai_toolkit_bucket(original, resolution**2, step, enlarges=grid.enlarges)
        elif not grid.enlarges and math.prod(original) <= math.prod(sides):
            size = _rounded_down(original, step if step <= min(original) else multiple)
            scaled = original if self.trainer == "kohya" else None
        elif self.trainer == "musubi":
            size = _nearest_shape(original, _musubi_buckets(math.prod(sides), step))
        elif grid.enlarges:
            min_side = max(step, self.min_side // step * step) if self.min_side <= min(sides) else step
            max_side = -(-max(self.max_side, *sides) // step) * step
            buckets = _kohya_buckets(math.prod(sides), step, min_side, max_side)
            size = original if original in buckets else _nearest_shape(original, buckets)
        else:
            scaled = _shrunk_to_area(original, math.prod(sides), step)
            size = _rounded_down(scaled, step)
        if not scaled or scaled[0] < size[0] or scaled[1] < size[1]:
            scaled = covering(original, size, math.ceil if self.trainer == "ai-toolkit" else _round_half_up)
        left, top = (int((whole - part) * position) for whole, part in zip(scaled, size, strict=True))
        return ScaledCrop(original, size, left, top, flip, scaled, self.filter)


def _round_half_up(number: float) -> int:
    return int(number + 0.5)


def _rounded_down(size: Size, step: int) -> Size:
    return max(1, size[0] // step) * step, max(1, size[1] // step) * step


def _nearest_shape(original: Size, buckets: list[Size]) -> Size:
    return min(buckets, key=lambda size: abs(size[0] / size[1] - original[0] / original[1]))


def _with_transposed(sizes: list[Size]) -> list[Size]:
    return sorted({*sizes, *((height, width) for width, height in sizes)})


@functools.cache
def _kohya_buckets(area: int, step: int, min_side: int, max_side: int) -> list[Size]:
    """Return kohya's buckets: the largest square, and the greatest height for each width within the limits."""
    side = math.isqrt(area) // step * step
    sizes = [
        (width, min(max_side, area // width // step * step)) for width in range(min_side, min(max_side, area) + 1, step)
    ]
    return _with_transposed([(side, side), *(size for size in sizes if size[1] >= min_side)])


@functools.cache
def _musubi_buckets(area: int, step: int) -> list[Size]:
    """Return musubi-tuner's bucket sizes for a pixel area.

    Widths run from half the side of a square of that area to the whole side, each with the greatest height that fits.
    """
    side = math.isqrt(area)
    widths = range(max(step, side // 2 // step * step), side + step, step)
    return _with_transposed([_rounded_down((width, area // width), step) for width in widths])


def _shrunk_to_area(original: Size, area: int, step: int) -> Size:
    """Return the size to which kohya shrinks a large image under `bucket_no_upscale`.

    It has at most this area, and the side that keeps the aspect ratio better is a multiple of `step`.
    """
    aspect = original[0] / original[1]

    def on_step(side: float) -> int:
        return max(1, _round_half_up(side) // step) * step

    exact_width = math.sqrt(area * aspect)
    width = on_step(exact_width)
    height = on_step(area / exact_width)
    if abs(width / on_step(width / aspect) - aspect) < abs(on_step(height * aspect) / height - aspect):
        return width, _round_half_up(width / aspect)
    return _round_half_up(height * aspect), height


def _ai_toolkit_bucket(original: Size, area: int, step: int, *, enlarges: bool) -> Size:
    """Return the bucket size that ai-toolkit chooses for an image.

    Each side is rounded up or down to a multiple of `step`, for the nearest area that does not exceed `area`.
    """
    wanted = area if enlarges else min(area, math.prod(original))
    steps = [side * math.sqrt(wanted / math.prod(original)) / step for side in original]
    sizes = list(itertools.product(*((math.floor(count) * step, math.ceil(count) * step) for count in steps)))
    fitting = [(width, height) for width, height in sizes if 0 < width * height <= area]
    smallest = max(step, sizes[0][0]), max(step, sizes[0][1])
    return min(fitting, key=lambda size: abs(math.prod(size) - wanted), default=smallest)
