"""A labelled grid of pictures, for people to compare."""

import textwrap
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from diffloom.core.logs import printable
from diffloom.core.storage import atomically

_GAP, _LINE, _CHARACTER_WIDTH, _CAPTION_LINES = 12, 18, 7.6, 4
_SMALLEST_CELL, _LARGEST_CELL = 128, 384

Cell = tuple[Path | Image.Image, str]
"""A picture, and the text beneath it."""


def draw_sheet(rows: Sequence[tuple[str, Sequence[Cell]]], path: Path) -> None:
    """Each row has a title above its cells."""
    from matplotlib.font_manager import findfont

    plain, bold = (ImageFont.truetype(findfont(f"DejaVu Sans:weight={weight}"), 13) for weight in ("normal", "bold"))
    pictures = [[_fitted(file) for file, _ in cells] for _, cells in rows]
    width = max(picture.width for row in pictures for picture in row)
    columns = max(map(len, pictures))
    captions = [[_wrapped(text, width, _CAPTION_LINES) for _, text in cells] for _, cells in rows]
    heights = [
        _LINE + max(picture.height + _LINE * len(lines) for picture, lines in zip(*row, strict=True)) + _GAP
        for row in zip(pictures, captions, strict=True)
    ]
    sheet = Image.new("RGB", (columns * (width + _GAP) + _GAP, sum(heights) + _GAP), "white")
    pen, top = ImageDraw.Draw(sheet), _GAP
    for (title, _), row, texts, height in zip(rows, pictures, captions, heights, strict=True):
        pen.text((_GAP, top - 2), "".join(_wrapped(title, sheet.width - 2 * _GAP, 1)), "black", bold)
        for column, (picture, lines) in enumerate(zip(row, texts, strict=True)):
            left = _GAP + column * (width + _GAP)
            sheet.paste(picture, (left, top + _LINE))
            pen.multiline_text((left, top + _LINE + picture.height + 2), "\n".join(lines), "#444444", plain, spacing=3)
        top += height
    with atomically(path) as partial:
        sheet.save(partial, Image.registered_extensions()[path.suffix.lower()])


def _fitted(picture: Path | Image.Image) -> Image.Image:
    with Image.open(picture) if isinstance(picture, Path) else nullcontext(picture) as image:
        side = min(max(*image.size, _SMALLEST_CELL), _LARGEST_CELL)
        return ImageOps.contain(image.convert("RGB"), (side, side), Image.Resampling.LANCZOS)


def _wrapped(text: str, pixels: int, most_lines: int) -> list[str]:
    width = max(8, int(pixels / _CHARACTER_WIDTH))
    lines = [line for part in printable(text[:500]).split("\n") for line in textwrap.wrap(part, width)]
    return lines if len(lines) <= most_lines else [*lines[: most_lines - 1], lines[most_lines - 1][: width - 3] + "..."]
