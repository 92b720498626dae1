"""The buckets of kohya's scripts, musubi-tuner and ai-toolkit, and how each brings an image into its bucket."""

import functools
import itertools
import math
from dataclasses import dataclass

from diffloom.data.buckets import ScaledCrop, covering

Size = tuple[int, int]


@dataclass(frozen=True)
class Bucketing:
    """What one dataset of another trainer says about its buckets."""

    trainer: str
    dataset: int
    """Its number, since a batch never has images of two datasets."""
    batch_size: int | None
    sides: Size | None
    """Its resolution, if that is no square."""
    step: int
    smallest: int
    largest: int
    filter: str

    def crop(
        self,
        original: Size,
        resolution: int,
        multiple: int,
        position: float,
        flip: bool,
        *,
        keeps_shape: bool,
        enlarges: bool,
    ) -> ScaledCrop:
        """Return an image's window. `multiple` is what the model needs each side to be a multiple of."""
        is_own = self.sides and round(math.sqrt(math.prod(self.sides))) == resolution
        sides = self.sides if self.sides and is_own else (resolution, resolution)
        # kohya refuses a step above the resolution, as its default is for a very small one.
        step = math.lcm(self.step, multiple) if self.step <= min(sides) else multiple
        scaled = None
        if not keeps_shape:
            size = _rounded_down(sides, multiple)
        elif self.trainer == "ai-toolkit":
            size = _of_largest_area(original, resolution**2, step, enlarges=enlarges)
        elif not enlarges and math.prod(original) <= math.prod(sides):
            size = _rounded_down(original, step if step <= min(original) else multiple)
            scaled = original if self.trainer == "kohya" else None
        elif self.trainer == "musubi":
            size = _nearest_shape(original, _musubis_buckets(math.prod(sides), step))
        elif enlarges:
            smallest = max(step, self.smallest // step * step) if self.smallest <= min(sides) else step
            largest = -(-max(self.largest, *sides) // step) * step
            buckets = _kohyas_buckets(math.prod(sides), step, smallest, largest)
            size = original if original in buckets else _nearest_shape(original, buckets)
        else:
            scaled = _shrunk_to_area(original, math.prod(sides), step)
            size = _rounded_down(scaled, step)
        if not scaled or scaled[0] < size[0] or scaled[1] < size[1]:
            scaled = covering(original, size, math.ceil if self.trainer == "ai-toolkit" else _nearest)
        left, top = (int((whole - part) * position) for whole, part in zip(scaled, size, strict=True))
        return ScaledCrop(original, size, left, top, flip, scaled, self.filter)


def _nearest(number: float) -> int:
    return int(number + 0.5)


def _rounded_down(size: Size, step: int) -> Size:
    return max(1, size[0] // step) * step, max(1, size[1] // step) * step


def _nearest_shape(original: Size, buckets: list[Size]) -> Size:
    return min(buckets, key=lambda each: abs(each[0] / each[1] - original[0] / original[1]))


def _both_ways(sizes: list[Size]) -> list[Size]:
    return sorted({*sizes, *((height, width) for width, height in sizes)})


@functools.cache
def _kohyas_buckets(area: int, step: int, smallest: int, largest: int) -> list[Size]:
    """List the largest square, and for each width within the limits the greatest height."""
    side = math.isqrt(area) // step * step
    sizes = [
        (width, min(largest, area // width // step * step)) for width in range(smallest, min(largest, area) + 1, step)
    ]
    return _both_ways([(side, side), *(each for each in sizes if each[1] >= smallest)])


@functools.cache
def _musubis_buckets(area: int, step: int) -> list[Size]:
    """List the greatest height for each width from half of the square's side to all of it."""
    side = math.isqrt(area)
    widths = range(max(step, side // 2 // step * step), side + step, step)
    return _both_ways([_rounded_down((width, area // width), step) for width in widths])


def _shrunk_to_area(original: Size, area: int, step: int) -> Size:
    """Scale an image down to this area, and further until the side that keeps its shape better is on a step."""
    aspect = original[0] / original[1]

    def on_step(side: float) -> int:
        return max(1, _nearest(side) // step) * step

    exact_width = math.sqrt(area * aspect)
    width = on_step(exact_width)
    height = on_step(area / exact_width)
    if abs(width / on_step(width / aspect) - aspect) < abs(on_step(height * aspect) / height - aspect):
        return width, _nearest(width / aspect)
    return _nearest(height * aspect), height


def _of_largest_area(original: Size, area: int, step: int, *, enlarges: bool) -> Size:
    """Round each side up or down to a step, so that the area stays within its limit and changes least."""
    wanted = area if enlarges else min(area, math.prod(original))
    steps = [side * math.sqrt(wanted / math.prod(original)) / step for side in original]
    sizes = list(itertools.product(*((math.floor(each) * step, math.ceil(each) * step) for each in steps)))
    fitting = [(width, height) for width, height in sizes if 0 < width * height <= area]
    smallest = max(step, sizes[0][0]), max(step, sizes[0][1])
    return min(fitting, key=lambda each: abs(math.prod(each) - wanted), default=smallest)
