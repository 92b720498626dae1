"""Decoding a picture into what a person sees in it: upright 8-bit sRGB, with transparency on white."""

import io
import re

import numpy as np
from PIL import ExifTags, Image, ImageCms

MAX_PIXELS = 160_000_000
FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
}
# Pillow cannot read the last three. Listing them gets such pictures reported, not passed over.
SUFFIXES = frozenset([*(suffix for suffixes in FORMATS.values() for suffix in suffixes), ".heic", ".heif", ".jxl"])
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(avif|heic)", re.DOTALL)
# What makes a picture upright, by its EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImageError(Exception):
    """The message completes a sentence that starts with the file's name."""


def looks_like_image(start: bytes) -> bool:
    return bool(_SIGNATURE.match(start))


def _open(content: bytes) -> Image.Image:
    if content.startswith(b"version https://git-lfs"):
        raise BadImageError("is a Git LFS pointer; fetch the picture with `git lfs pull`")
    too_large = BadImageError(f"has more than {MAX_PIXELS:,} pixels; scale it down")
    try:
        image = Image.open(io.BytesIO(content), formats=list(FORMATS))
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:
        raise BadImageError(f"is empty, damaged or in none of the formats {', '.join(FORMATS)}") from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    return image


def _load(image: Image.Image) -> None:
    try:
        image.load()
    except Exception as error:  # Decoders raise many types.
        raise BadImageError(f"is cut off or damaged ({error})") from None


def _orientation(image: Image.Image) -> int:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on those that cameras get wrong."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers, too, show a picture with unreadable tags as it is stored.
        return 1


def checked_size(content: bytes) -> tuple[int, int]:
    """The upright size of a picture. It is decoded to its end, since `verify` passes half a JPEG."""
    image = _open(content)
    width, height = image.size
    image.draft(None, (1, 1))  # A JPEG decodes several times as fast at an eighth of its size.
    _load(image)
    return (height, width) if _orientation(image) in (5, 6, 7, 8) else (width, height)


def decode_image(content: bytes) -> Image.Image:
    image = _open(content)
    _load(image)
    profile = image.info.get("icc_profile")
    turn = _TURNS.get(_orientation(image))
    image = _to_eight_bits(image if turn is None else image.transpose(turn))
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = _to_srgb(image, profile)
    canvas = Image.new("RGB", colours.size, "white")
    canvas.paste(colours, mask=opacity)
    return canvas


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys, which turns most of them white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if image.mode.startswith("I;16"):
        white = 65535
    else:  # 32-bit modes do not state their range.
        ranges = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        white = next((top for top in ranges if values.max() <= top * 1.01), 2**31 - 1)
    grey = Image.fromarray(np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA")
    if image.mode == "LAB":
        return image.convert("RGB")
    if profile:
        plain = image.convert({"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB"))
        try:
            converted = ImageCms.profileToProfile(
                plain, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
        except ImageCms.PyCMSError:
            converted = None  # Viewers, too, show a picture with an unusable profile as sRGB.
        if converted is not None:
            return converted
    return image.convert("RGB")
