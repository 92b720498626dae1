"""A labelled grid of images, for people to compare."""

import textwrap
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from diffloom.data.images import on_white
from diffloom.io.logs import printable
from diffloom.io.storage import atomically
from diffloom.media.videos import frames_in, is_video_file, overview

_GAP, _LINE, _CHARACTER_WIDTH, _CAPTION_LINES, _TITLE_LINES = 12, 18, 7.6, 4, 16
_SMALLEST_CELL, _LARGEST_CELL = 128, 384
_FONT_SIZE = 13

Cell = tuple[Path | Image.Image | None, str]
"""An image or a gap, and the text beneath it."""


def render_sheet(rows: Sequence[tuple[str, Sequence[Cell]]], path: Path) -> None:
    with atomically(path) as partial:
        sheet_of(rows).save(partial, Image.registered_extensions()[path.suffix.lower()])


def sheet_of(
    rows: Sequence[tuple[str, Sequence[Cell]]], largest: int = _LARGEST_CELL, least_width: int = 0
) -> Image.Image:
    """Each row has a title above its cells."""
    plain, bold = _font("DejaVuSans"), _font("DejaVuSans-Bold")
    images = [[_fitted(file, largest) for file, _ in cells] for _, cells in rows]
    width = max(image.width for row in images for image in row)
    whole_width = max(least_width, max(map(len, images)) * (width + _GAP) + _GAP)
    titles = [_wrapped(title, (whole_width - 2 * _GAP) * 0.9, _TITLE_LINES) or [""] for title, _ in rows]
    captions = [[_wrapped(text, width, _CAPTION_LINES) for _, text in cells] for _, cells in rows]
    heights = [
        _LINE * len(title) + max(image.height + _LINE * len(lines) for image, lines in zip(*row, strict=True)) + _GAP
        for title, *row in zip(titles, images, captions, strict=True)
    ]
    sheet = Image.new("RGB", (whole_width, sum(heights) + _GAP), "white")
    pen, top = ImageDraw.Draw(sheet), _GAP
    for title, row, texts, height in zip(titles, images, captions, heights, strict=True):
        pen.multiline_text((_GAP, top - 2), "\n".join(title), "black", bold, spacing=5)
        for column, (image, lines) in enumerate(zip(row, texts, strict=True)):
            left, start = _GAP + column * (width + _GAP), top + _LINE * len(title)
            sheet.paste(image, (left, start))
            pen.multiline_text((left, start + image.height + 2), "\n".join(lines), "#444444", plain, spacing=3)
        top += height
    return sheet


def _font(name: str) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Load one of matplotlib's fonts without its slow import, or else Pillow's own, which has only Latin letters."""
    try:
        path = metadata.distribution("matplotlib").locate_file(f"matplotlib/mpl-data/fonts/ttf/{name}.ttf")
    except metadata.PackageNotFoundError:
        return ImageFont.load_default(_FONT_SIZE)
    return ImageFont.truetype(str(path), _FONT_SIZE)


def _fitted(source: Path | Image.Image | None, largest: int) -> Image.Image:
    if source is None:
        return Image.new("RGB", (_SMALLEST_CELL, 1), "white")
    if isinstance(source, Path) and _moves(source):
        source = overview([ImageOps.contain(each, (largest, largest)) for each in frames_in(source)])
    with Image.open(source) if isinstance(source, Path) else nullcontext(source) as image:
        side = min(max(*image.size, _SMALLEST_CELL), largest)
        seen = on_white(image.convert("RGB"), image.convert("RGBA").getchannel("A"))
        return ImageOps.contain(seen, (side, side), Image.Resampling.LANCZOS)


def _moves(path: Path) -> bool:
    """Return whether a file is a video. A WebP may also be a still."""
    if path.suffix.lower() != ".webp":
        return is_video_file(path)
    with Image.open(path) as image:
        return getattr(image, "is_animated", False)


def _wrapped(text: str, pixels: float, most_lines: int) -> list[str]:
    width = max(8, int(pixels / _CHARACTER_WIDTH))
    lines = [line for part in printable(text[:4000]).split("\n") for line in textwrap.wrap(part, width)]
    return lines if len(lines) <= most_lines else [*lines[: most_lines - 1], lines[most_lines - 1][: width - 3] + "..."]
