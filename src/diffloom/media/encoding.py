"""Encoding images and videos with the record of how they were made, and reading that record back."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

from diffloom.errors import InputError
from diffloom.interop.a1111.parameters import parameters_of
from diffloom.io.logs import printable
from diffloom.media import videos
from diffloom.media.records import RECORD_KEY, Record, as_text, parse_record

IMAGE_SUFFIXES = {"png": ".png", "jpeg": ".jpg", "webp": ".webp"}
"""The file suffix for each image format."""
FORMATS_BY_SUFFIX = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp", ".mp4": "mp4"}
LONGEST_SIDES = {"webp": 16383, "jpeg": 65500}
"""The largest width or height that a format can hold."""
_QUALITY = 95
_MAX_JPEG_EXIF = 65533


def encode_video(video: videos.Video, record: Mapping[str, Any] | None, file_format: str = "mp4") -> bytes:
    """Encode a video as an MP4 or an animated WebP, with its record if there is one."""
    text = None if record is None else as_text(record)
    return videos.as_webp(video, text) if file_format == "webp" else videos.as_mp4(video, RECORD_KEY, text)


def encode_png(image: Image.Image, record: Mapping[str, Any] | None, **options: object) -> bytes:
    """Encode a PNG, with the record and A1111's `parameters` as text chunks if there is a record."""
    text = PngImagePlugin.PngInfo()
    if record is not None:
        text.add_text(RECORD_KEY, as_text(record, ensure_ascii=False))
        if parameters := _parameters_of(record):
            text.add_text("parameters", parameters)
    return _saved(image, "PNG", pnginfo=text, **options)


def encode_image(
    image: Image.Image, record: Mapping[str, Any] | None, file_format: str, quality: int = _QUALITY
) -> bytes:
    """Encode an image as a PNG, JPEG or WebP. Without a record, the file holds only pixels."""
    if file_format == "png":
        return encode_png(image, record)
    exif = b"" if record is None else exif_of(record, file_format)
    options = {"subsampling": 0} if file_format == "jpeg" else {}  # Chroma subsampling blurs coloured lines.
    return _saved(image, file_format, quality=quality, exif=exif, **options)


def exif_of(record: Mapping[str, Any], file_format: str) -> bytes:
    """Return the EXIF bytes that hold an image's generation settings.

    The description holds diffloom's JSON record. The user comment holds A1111's `parameters` text, as A1111 expects.
    """
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = as_text(record)
    if parameters := _parameters_of(record):
        exif[ExifTags.IFD.Exif] = {ExifTags.Base.UserComment: b"UNICODE\0" + parameters.encode("utf-16-be")}
    content = exif.tobytes()
    if file_format == "jpeg" and len(content) > _MAX_JPEG_EXIF:
        raise InputError("the prompt is too long for a JPEG's metadata; use png or webp")
    return content


def _parameters_of(record: Mapping[str, Any]) -> str | None:
    """Return A1111's `parameters` text for a record, or None if the record lacks the main settings."""
    return printable(parameters_of(record)) if record.keys() >= {"model", "steps", "width"} else None


def _saved(image: Image.Image, file_format: str, **options: Any) -> bytes:
    bare = image.copy()
    bare.info = {}  # Pillow would otherwise pass on the profile and the comments of an input image.
    buffer = io.BytesIO()
    bare.save(buffer, file_format, **options)
    return buffer.getvalue()


def record_in(image: Image.Image, name: object = "the image") -> Record | None:
    """Return the record of an opened PNG, JPEG or WebP."""
    if image.format == "PNG":
        return parse_record(image.info.get(RECORD_KEY), name)
    return parse_record(image.getexif().get(ExifTags.Base.ImageDescription), name)


def read_record(path: str | Path) -> Record | None:
    """Return the record of how an image or a video was made, or None if its file has none."""
    path = Path(path)
    kind = FORMATS_BY_SUFFIX.get(path.suffix.lower(), "png").upper()
    try:
        if kind == "MP4":
            return parse_record(videos.recorded_text(path, RECORD_KEY), path)
        with Image.open(path / "0000.png" if path.is_dir() else path, formats=["PNG", "JPEG", "WEBP"]) as image:
            return record_in(image, path)
    except (OSError, EOFError, ValueError, SyntaxError, RecursionError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable {kind} ({error}); remove it or generate it again") from None
