"""A labelled grid of pictures, for people to compare."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from diffloom.core.storage import atomically

_GAP, _LINE, _CHARACTER_WIDTH, _CAPTION_LINES = 12, 18, 7.6, 3
_SMALLEST_CELL, _LARGEST_CELL = 128, 384

Cell = tuple[Path, str]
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


def _fitted(file: Path) -> Image.Image:
    with Image.open(file) as stored:
        scale = min(max(*stored.size, _SMALLEST_CELL), _LARGEST_CELL) / max(stored.size)
        size = max(1, round(stored.width * scale)), max(1, round(stored.height * scale))
        return stored.convert("RGB").resize(size, Image.Resampling.LANCZOS)


def _wrapped(text: str, pixels: int, lines: int) -> list[str]:
    text = text[:500].encode(errors="replace").decode()
    return textwrap.wrap(text, max(8, int(pixels / _CHARACTER_WIDTH)), max_lines=lines, placeholder="...")
