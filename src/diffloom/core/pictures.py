"""Numbered PNG files that record how they were made."""

import io
import itertools
import json
import os
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from diffloom.core.errors import InputError
from diffloom.core.storage import naming, partial_name

RECORD_KEY = "diffloom"
RECORD_VERSION = 1


def encode_png(image: Image.Image, record: dict[str, Any], **options: Any) -> bytes:
    text = PngImagePlugin.PngInfo()
    text.add_text(RECORD_KEY, json.dumps({"version": RECORD_VERSION, **record}, ensure_ascii=False))
    buffer = io.BytesIO()
    image.save(buffer, "PNG", pnginfo=text, **options)
    return buffer.getvalue()


def read_record(path: Path) -> dict[str, Any] | None:
    """How a picture was made, or None if diffloom did not make it."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            record = json.loads(image.info.get(RECORD_KEY, "null"))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable PNG ({error}); remove it or draw it again") from None
    is_ours = isinstance(record, dict) and isinstance(record.get("prompt"), str) and isinstance(record.get("seed"), int)
    return record if is_ours else None


class PictureFolder:
    """Numbers on from what a folder holds. Nothing is overwritten, even by two jobs at once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        taken = (int(path.stem) for path in folder.glob("*.[pP][nN][gG]") if path.stem.isdecimal())
        self._numbers = itertools.count(max(taken, default=-1) + 1)

    def add(self, png: bytes) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = partial_name(self._folder / "picture")
        try:
            with naming(self._folder), partial.open("wb") as file:
                file.write(png)
                file.flush()
                os.fsync(file.fileno())
            paths = (self._folder / f"{number:05}.png" for number in self._numbers)
            return next(path for path in paths if _claim(path, partial))
        finally:
            partial.unlink(missing_ok=True)


def _claim(path: Path, content: Path) -> bool:
    try:
        try:
            path.hardlink_to(content)
        except FileExistsError:
            raise
        except OSError:  # A file system without hard links.
            path.touch(exist_ok=False)
            content.replace(path)
    except FileExistsError:
        return False
    return True
