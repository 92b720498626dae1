"""Decoding an image into what a person sees in it: upright 8-bit sRGB, with transparency on white."""

import functools
import io
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import cast

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from diffloom.errors import InputError
from diffloom.io.libraries import MissingLibraryError

MAX_PIXELS = 160_000_000
FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "HEIF": (".heic", ".heif", ".hif"),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
}
# Pillow cannot read JPEG XL. Listing it gets such images reported, and not silently skipped.
SUFFIXES = frozenset([*(suffix for suffixes in FORMATS.values() for suffix in suffixes), ".jxl"])
_LARGE_PIXELS = 32_000_000
_ONE_LARGE_AT_A_TIME = threading.Lock()
_HEIF_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1"
_BUILT_IN = [name for name in FORMATS if name != "HEIF"]


class BadImageError(Exception):
    """An image that cannot be used. The message completes a sentence that starts with the file's name."""


@contextmanager
def naming_image(name: str) -> Iterator[None]:
    """Turn a `BadImageError` from the block into an `InputError` that names the file."""
    try:
        yield
    except BadImageError as error:
        raise InputError(f"{name} {error}") from None


def looks_like_image(start: bytes) -> bool:
    """Return whether a file's first bytes are an image's signature. BMP's is left out, since text may start so."""
    Image.init()
    has_signature = any(Image.OPEN[name][1](start) for name in _BUILT_IN if name != "BMP")  # type: ignore[misc]
    return has_signature or _is_heif(start)


def _is_heif(start: bytes) -> bool:
    """Return whether a file's first bytes are those of HEIF. AVIF may name a HEIF brand too, but also names `avif`."""
    if start[4:8] != b"ftyp":
        return False
    brands = start[8 : int.from_bytes(start[:4], "big")]
    return brands[:4] in _HEIF_BRANDS and b"avif" not in brands


@functools.cache
def _add_heif_to_pillow() -> None:
    try:
        import pillow_heif
    except ModuleNotFoundError:
        raise BadImageError(f"cannot be read: {MissingLibraryError.of('pillow_heif')}") from None
    pillow_heif.register_heif_opener()


def _open(content: bytes) -> Image.Image:
    """Open an image without decoding it, and refuse an unknown format or too many pixels."""
    if content.startswith(b"version https://git-lfs"):
        raise BadImageError("is a Git LFS pointer; fetch the image with `git lfs pull`")
    too_large = BadImageError(f"has more than {MAX_PIXELS:,} pixels; scale it down")
    formats = _BUILT_IN
    if _is_heif(content):
        _add_heif_to_pillow()
        formats = list(FORMATS)
    try:
        image = Image.open(io.BytesIO(content), formats=formats)
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:
        raise BadImageError(
            f"is empty, damaged or in none of the formats {', '.join(FORMATS)}; save it as PNG or JPEG"
        ) from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    return image


def count_pixels(content: bytes) -> int:
    """Count an image's pixels from its header."""
    with closing(_open(content)) as image:
        return image.width * image.height


def text_in(content: bytes) -> dict[str, str]:
    """Return the text metadata of an image, including the A1111 `parameters` in a JPEG's or WebP's EXIF comment."""
    with closing(_open(content)) as image:
        texts = {str(key): value for key, value in image.info.items() if isinstance(value, str)}
        with suppress(Exception):  # A damaged EXIF block holds no comment.
            exif = Image.Exif()
            exif.load(image.info["exif"])
            comment = exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment]
            encoding = "utf-16-be" if comment.startswith(b"UNICODE") else "utf-8"
            texts.setdefault("parameters", comment[8:].decode(encoding))
        return texts


def _load(image: Image.Image) -> None:
    try:
        image.load()
    except Exception as error:  # Decoders raise many types.
        raise BadImageError(f"is cut off or damaged ({error}); replace or remove it") from None


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers, too, show an image with unreadable tags as it is stored.
        return 1


def checked_size(content: bytes) -> tuple[int, int]:
    """Check that an image decodes to its end, and return its upright size. Pillow's `verify` passes half a JPEG."""
    image = _open(content)
    width, height = image.size
    image.draft(None, (1, 1))  # A JPEG decodes several times as fast at an eighth of its size.
    with _ONE_LARGE_AT_A_TIME if width * height > _LARGE_PIXELS else nullcontext(), closing(image):
        _load(image)
        return (height, width) if _orientation(image) in (5, 6, 7, 8) else (width, height)


def decode_image(content: bytes, *, draft: bool = False) -> Image.Image:
    """Decode an image to upright RGB. With `draft`, a JPEG may come at a fraction of its size, which is faster."""
    return on_white(*decode_layers(content, draft=draft))


def decode_rgba(content: bytes) -> Image.Image:
    """Decode an image to upright RGBA. An image without transparency gets full opacity."""
    colours, opacity = decode_layers(content)
    colours.putalpha(opacity or 255)
    return colours


def on_white(colours: Image.Image, opacity: Image.Image | None) -> Image.Image:
    """Composite an image onto a white background, given its opacity."""
    canvas = Image.new("RGB", colours.size, "white")
    canvas.paste(colours, mask=opacity)
    return canvas


def have_one_shape(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Return whether two sizes have the same aspect ratio, within the 2% that rounding a scaled copy may cause."""
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= 0.02


def decode_layers(
    content: bytes, *, is_mask: bool = False, draft: bool = False
) -> tuple[Image.Image, Image.Image | None]:
    """Decode an image into its sRGB colours and its opacity, or None for that if it is opaque.

    A mask's colour profile is ignored.
    """
    image = _open(content)
    if draft:
        image.draft(None, (128, 128))
    _load(image)
    profile = None if is_mask else image.info.get("icc_profile")
    with suppress(Exception):  # Pillow rotates the image first, and may then fail to rewrite a camera's bad tags.
        ImageOps.exif_transpose(image, in_place=True)
    image = _to_eight_bits(image)
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    return to_srgb(image, profile), opacity if opacity and opacity.getextrema() != (255, 255) else None


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a 16-bit, 32-bit or float greyscale image to 8 bits. Pillow's own conversion would clip it to white."""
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


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return the image's colours in sRGB, given its ICC profile."""
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA")
    if image.mode == "LAB":
        return image.convert("RGB")
    if profile:
        plain = image.convert({"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB"))
        with suppress(ImageCms.PyCMSError):  # Viewers, too, show an image with an unusable profile as sRGB.
            srgb = ImageCms.createProfile("sRGB")
            return cast(Image.Image, ImageCms.profileToProfile(plain, io.BytesIO(profile), srgb, outputMode="RGB"))
    return image.convert("RGB")
