"""Encoding images and videos with the record of how they were made, and reading that record back."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

from diffloom.errors import InputError
from diffloom.interop.a1111.parameters import parameters_of
from diffloom.io.logs import printable
from diffloom.media import videos as clips
from diffloom.media.records import RECORD_KEY, Record, as_text, parse_record

IMAGE_SUFFIXES = {"png": ".png", "jpeg": ".jpg", "webp": ".webp"}
"""By the format of an image."""
FORMATS_BY_SUFFIX = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp", ".mp4": "mp4"}
LONGEST_SIDES = {"webp": 16383, "jpeg": 65500}
_QUALITY = 95
_MOST_JPEG_EXIF = 65533


def encode_video(clip: clips.Video, record: Mapping[str, Any] | None, file_format: str = "mp4") -> bytes:
    text = None if record is None else as_text(record)
    return clips.as_webp(clip, text) if file_format == "webp" else clips.as_mp4(clip, RECORD_KEY, text)


def encode_png(image: Image.Image, record: Mapping[str, Any] | None, **options: object) -> bytes:
    text = PngImagePlugin.PngInfo()
    if record is not None:
        text.add_text(RECORD_KEY, as_text(record, ensure_ascii=False))
        if parameters := _parameters_of(record):
            text.add_text("parameters", parameters)
    return _saved(image, "PNG", pnginfo=text, **options)


def encode_image(
    image: Image.Image, record: Mapping[str, Any] | None, file_format: str, quality: int = _QUALITY
) -> bytes:
    """Encode an image in one of the `IMAGE_SUFFIXES`' formats. Without a record, the file holds only pixels."""
    if file_format == "png":
        return encode_png(image, record)
    exif = b"" if record is None else exif_of(record, file_format)
    options = {"subsampling": 0} if file_format == "jpeg" else {}  # Halving the colours would blur coloured lines.
    return _saved(image, file_format, quality=quality, exif=exif, **options)


def exif_of(record: Mapping[str, Any], file_format: str) -> bytes:
    """Return EXIF with the record as its description, and A1111's text as its user comment, where A1111 has it."""
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = as_text(record)
    if parameters := _parameters_of(record):
        exif[ExifTags.IFD.Exif] = {ExifTags.Base.UserComment: b"UNICODE\0" + parameters.encode("utf-16-be")}
    content = exif.tobytes()
    if file_format == "jpeg" and len(content) > _MOST_JPEG_EXIF:
        raise InputError("the prompt is too long for a JPEG's metadata; use png or webp")
    return content


def _parameters_of(record: Mapping[str, Any]) -> str | None:
    return printable(parameters_of(record)) if record.keys() >= {"model", "steps", "width"} else None


def _saved(image: Image.Image, file_format: str, **options: Any) -> bytes:
    bare = image.copy()
    bare.info = {}  # Pillow would otherwise pass on the profile and the comments of an input image.
    buffer = io.BytesIO()
    bare.save(buffer, file_format, **options)
    return buffer.getvalue()


def record_in(image: Image.Image) -> Record | None:
    """Return the record of an opened PNG, JPEG or WebP."""
    if image.format == "PNG":
        return parse_record(image.info.get(RECORD_KEY))
    return parse_record(image.getexif().get(ExifTags.Base.ImageDescription))


def read_record(path: str | Path) -> Record | None:
    """Return how an image or a video was made, or None if its file does not say."""
    path = Path(path)
    kind = FORMATS_BY_SUFFIX.get(path.suffix.lower(), "png").upper()
    try:
        if kind == "MP4":
            return parse_record(clips.recorded_text(path, RECORD_KEY))
        with Image.open(path / "0000.png" if path.is_dir() else path, formats=["PNG", "JPEG", "WEBP"]) as image:
            return record_in(image)
    except (OSError, EOFError, ValueError, SyntaxError, RecursionError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable {kind} ({error}); remove it or draw it again") from None
