"""Reading inpainting masks and loss masks. People and programs disagree about what transparency in a mask means."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageChops, ImageOps

from diffloom.data.images import BadImageError, decode_layers

_WHITE = 200
_BLACK = 55
_THUMBNAIL_SIDE = 256


@dataclass(frozen=True)
class Mask:
    """An inpainting mask, with a note for the user on how it was interpreted."""

    image: Image.Image
    """A greyscale image that is white where the input is inpainted."""
    reading: str | None = None
    """The note, for a mask with transparency. It completes a sentence that starts with the mask's name."""


def openai_mask(content: bytes, image: Image.Image) -> Mask:
    """Read a mask as OpenAI's API does: inpaint where alpha is 0.

    OpenAI refuses a mask without such pixels. Here its white part is inpainted.
    """
    colours, opacity = decode_layers(content, is_mask=True)
    if opacity is not None and (counts := opacity.histogram())[0]:
        is_surprising = counts[0] < max(sum(counts[1:128]), sum(counts) / 1000)
        note = f"has only {counts[0]:,} fully transparent pixel(s), and no others are inpainted"
        return Mask(opacity.point(lambda value: 255 if value == 0 else 0), note if is_surprising else None)
    note = "has no fully transparent pixel, so its white part is inpainted"
    return Mask(_brightness(colours, opacity), note if opacity else None)


def a1111_mask(content: bytes, image: Image.Image, *, rounds: bool = True) -> Mask:
    """Read a mask as A1111 does: inpaint what is opaque if it has any transparency, and otherwise what is white."""
    colours, opacity = decode_layers(content, is_mask=True)
    if opacity is None:
        return Mask(colours.convert("L"))
    inpainted = opacity.point(lambda value: 255 if value > 128 else 0) if rounds else opacity
    return Mask(inpainted, "has transparency, so its opaque part is inpainted, whatever its colours")


def seen_mask(content: bytes, image: Image.Image) -> Mask:
    """Read a mask for `image` as a person would: inpaint its white part, its painted strokes or its erased hole.

    A mask on which two people could disagree raises a `BadImageError`.
    """
    colours, opacity = decode_layers(content, is_mask=True)
    if opacity is None:
        return Mask(colours.convert("L"))
    if not any(opacity.histogram()[1:]):
        return Mask(ImageOps.invert(opacity), "is erased all over, so everything is inpainted")
    strongest = max(value for value, count in enumerate(opacity.histogram()) if count)
    cover = opacity.point(lambda value: min(255, round(value * 255 / strongest)))  # Brushes are often translucent.
    pixels, original, alpha = map(_thumbnail_array, (colours, image.convert("RGB"), cover))
    is_visible = alpha > 127
    white = Mask(_brightness(colours, cover), "is black and white, so its white part is inpainted")
    hole = Mask(ImageOps.invert(opacity), "has an erased part, which is inpainted")
    strokes = Mask(cover, "has strokes on transparency, which are inpainted")
    if not is_visible.any():  # The strokes are so thin that the thumbnail has missed them.
        return strokes
    visible = pixels[is_visible]
    if np.abs(visible - original[is_visible]).mean() < 8 and (visible.std(0).max() > 8 or is_visible.mean() > 0.5):
        return hole  # What is left of the mask is the image itself.
    white_share = (visible.min(1) > _WHITE).mean()
    black_share = (visible.max(1) < _BLACK).mean()
    edge = _share_of_border(is_visible)
    is_grey = np.ptp(visible, axis=1).mean() < 8
    margin = _THUMBNAIL_SIDE // 10
    has_hole = (alpha[margin:-margin, margin:-margin] < 16).mean() >= 0.01
    if is_grey and black_share and visible.max() > 127 and (not has_hole or white_share + black_share > 0.7):
        if not has_hole:
            return white
    elif np.sort(np.unique(visible // 32, axis=0, return_counts=True)[1])[-4:].sum() < 0.9 * len(visible):
        return hole  # It has too many colours for strokes, so it is an image.
    elif white_share > 0.9:
        if edge < 0.9 or is_visible.mean() < 0.5:
            return strokes
    elif edge < 0.5 and is_visible.mean() < 0.5:
        return strokes
    elif black_share > 0.9 and edge > 0.75:
        return hole
    raise BadImageError(
        "could mark its painted part or its transparent part for inpainting, so it is ambiguous as a mask; "
        "save it without transparency, white where the image is to be inpainted and black elsewhere"
    )


def outline_mask(content: bytes, image: Image.Image) -> Mask:
    """Return an inpainting mask that covers the visible pixels of an image with a transparent background."""
    opacity = decode_layers(content, is_mask=True)[1] or Image.new("L", image.size, 255)
    note = "is a cut-out, so it is inpainted within its outline; send background=opaque to fill the space around it"
    return Mask(opacity.point(lambda value: 255 if value > 0 else 0), note)


def transparent_part(content: bytes) -> str | None:
    """Classify an image's fully transparent part: `background` around a cut-out, a `hole` to fill, or None."""
    opacity = decode_layers(content, is_mask=True)[1]
    if opacity is None or not opacity.histogram()[0]:
        return None
    is_visible = np.asarray(opacity) > 0
    edge = _share_of_border(is_visible)
    # A rectangle on a larger canvas is how OpenAI's clients ask for outpainting.
    is_rectangle = is_visible.sum() == is_visible.any(0).sum() * is_visible.any(1).sum()
    return "background" if edge < 0.5 and not is_rectangle else "hole"


def loss_weights(content: bytes, channel: str) -> Image.Image:
    """Return a loss mask as a greyscale image.

    `channel` says where the weights are: in `alpha`, in `red`, or with `any` wherever the mask seems to have them.
    """
    colours, opacity = decode_layers(content, is_mask=True)
    if channel == "red":
        return colours.getchannel("R")
    if channel == "alpha":
        return opacity or Image.new("L", colours.size, 255)
    if opacity is None:
        return colours.convert("L")
    alpha = _thumbnail_array(opacity)
    pixels = _thumbnail_array(colours)
    visible = pixels[alpha > 127] if (alpha > 127).any() else pixels[0]
    is_black_and_white = (visible.max(1) < _BLACK).mean() + (visible.min(1) > _WHITE).mean() > 0.9
    # A black and white mask may have a translucent rim. Any other is a cut-out, whose visible part counts.
    return _brightness(colours, opacity) if is_black_and_white and (alpha < 16).mean() < 0.01 else opacity


def _brightness(colours: Image.Image, opacity: Image.Image | None) -> Image.Image:
    """Return a mask's brightness as seen on black."""
    return colours.convert("L") if opacity is None else ImageChops.multiply(colours.convert("L"), opacity)


def _share_of_border(is_visible: np.ndarray) -> float:
    """Return the fraction of the pixels on the image's border that are visible."""
    return np.concatenate([is_visible[0], is_visible[-1], is_visible[:, 0], is_visible[:, -1]]).mean()


def _thumbnail_array(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.NEAREST), dtype=np.int16)
