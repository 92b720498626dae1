"""Rendering contact sheets: grids of images with a title for each row and a caption for each image."""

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

_GAP = 12
_LINE_HEIGHT = 18
_CHARACTER_WIDTH = 7.6
_SMALLEST_CELL = 128
_FONT_SIZE = 13

Cell = tuple[Path | Image.Image | None, str]
"""One cell of a contact sheet: an image, or None for a gap, and the caption beneath it."""


def render_sheet(rows: Sequence[tuple[str, Sequence[Cell]]], path: Path) -> None:
    """Render a contact sheet from each row's title and cells, and save it."""
    with atomically(path) as partial:
        sheet_of(rows).save(partial, Image.registered_extensions()[path.suffix.lower()])


def sheet_of(rows: Sequence[tuple[str, Sequence[Cell]]], largest: int = 384, least_width: int = 0) -> Image.Image:
    """Render a contact sheet from each row's title and cells. No image's side is longer than `largest`."""
    plain, bold = map(_font, ("DejaVuSans", "DejaVuSans-Bold"))
    images = [[_thumbnail(source, largest) for source, _ in cells] for _, cells in rows]
    cell_width = max(image.width for row in images for image in row)
    sheet_width = max(least_width, max(map(len, images)) * (cell_width + _GAP) + _GAP)
    titles = [_wrapped(title, (sheet_width - 2 * _GAP) * 0.9, max_lines=16) or [""] for title, _ in rows]
    captions = [[_wrapped(text, cell_width, max_lines=4) for _, text in cells] for _, cells in rows]
    heights = [
        _LINE_HEIGHT * len(title)
        + max(image.height + _LINE_HEIGHT * len(lines) for image, lines in zip(row, texts, strict=True))
        + _GAP
        for title, row, texts in zip(titles, images, captions, strict=True)
    ]
    sheet = Image.new("RGB", (sheet_width, sum(heights) + _GAP), "white")
    pen = ImageDraw.Draw(sheet)
    top = _GAP
    for title, row, texts, height in zip(titles, images, captions, heights, strict=True):
        pen.multiline_text((_GAP, top - 2), "\n".join(title), "black", bold, spacing=5)
        image_top = top + _LINE_HEIGHT * len(title)
        for column, (image, lines) in enumerate(zip(row, texts, strict=True)):
            left = _GAP + column * (cell_width + _GAP)
            sheet.paste(image, (left, image_top))
            pen.multiline_text((left, image_top + image.height + 2), "\n".join(lines), "#444444", plain, spacing=3)
        top += height
    return sheet


def _font(name: str) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Load one of matplotlib's fonts without its slow import, or else Pillow's own, which has only Latin letters."""
    try:
        path = metadata.distribution("matplotlib").locate_file(f"matplotlib/mpl-data/fonts/ttf/{name}.ttf")
    except metadata.PackageNotFoundError:
        return ImageFont.load_default(_FONT_SIZE)
    return ImageFont.truetype(str(path), _FONT_SIZE)


def _thumbnail(source: Path | Image.Image | None, largest: int) -> Image.Image:
    """Return an image scaled to fit a cell, on white. A video becomes an overview of some of its frames."""
    if source is None:
        return Image.new("RGB", (_SMALLEST_CELL, 1), "white")
    if isinstance(source, Path) and _is_video(source):
        source = overview([ImageOps.contain(frame, (largest, largest)) for frame in frames_in(source)])
    with Image.open(source) if isinstance(source, Path) else nullcontext(source) as image:
        side = min(max(*image.size, _SMALLEST_CELL), largest)
        opaque = on_white(image.convert("RGB"), image.convert("RGBA").getchannel("A"))
        return ImageOps.contain(opaque, (side, side), Image.Resampling.LANCZOS)


def _is_video(path: Path) -> bool:
    """Return whether the file is a video or an animated image. A WebP can be either that or a still."""
    if path.suffix.lower() != ".webp":
        return is_video_file(path)
    with Image.open(path) as image:
        return getattr(image, "is_animated", False)


def _wrapped(text: str, pixels: float, max_lines: int) -> list[str]:
    """Break text into at most `max_lines` lines of about this many pixels, ending in ... if it is cut."""
    width = max(8, int(pixels / _CHARACTER_WIDTH))
    lines = [line for part in printable(text[:4000]).split("\n") for line in textwrap.wrap(part, width)]
    return lines if len(lines) <= max_lines else [*lines[: max_lines - 1], lines[max_lines - 1][: width - 3] + "..."]
