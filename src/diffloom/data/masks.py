"""Telling which part of an image a mask marks. People and programs disagree about what transparency means."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageChops, ImageOps

from diffloom.data.images import BadImageError, decode_layers

_WHITE, _BLACK = 200, 55
_SURVEY_SIDE = 256
_BY_BRIGHTNESS = "its white part is redrawn"


@dataclass(frozen=True)
class Mask:
    image: Image.Image
    """White where the image is redrawn."""
    reading: str | None = None
    """How a mask with transparency was understood, to tell the user."""


def openai_mask(content: bytes, image: Image.Image) -> Mask:
    """OpenAI redraws where alpha is 0. It refuses a mask without such pixels, which is read here by its brightness."""
    colours, opacity = decode_layers(content, is_mask=True)
    if opacity is not None and (counts := opacity.histogram())[0]:
        is_surprising = counts[0] < max(sum(counts[1:128]), sum(counts) / 1000)
        note = (
            f"has only {counts[0]:,} fully transparent pixel(s), and no others are redrawn" if is_surprising else None
        )
        return Mask(opacity.point(lambda value: 255 * (value == 0)), note)
    reading = f"has no fully transparent pixel, so {_BY_BRIGHTNESS}" if opacity else None
    return Mask(_brightness(colours, opacity), reading)


def a1111_mask(content: bytes, image: Image.Image, *, rounds: bool = True) -> Mask:
    """A1111 redraws what is opaque in a mask with any transparency, and otherwise what is white."""
    colours, opacity = decode_layers(content, is_mask=True)
    if opacity is None:
        return Mask(colours.convert("L"))
    marked = opacity.point(lambda value: 255 * (value > 128)) if rounds else opacity
    return Mask(marked, "has transparency, so its opaque part is redrawn, whatever its colours")


def seen_mask(content: bytes, image: Image.Image) -> Mask:
    """Read a mask as a person who looks at it would, or refuse it if two people could disagree."""
    colours, opacity = decode_layers(content, is_mask=True)
    if opacity is None:
        return Mask(colours.convert("L"))
    if not any(opacity.histogram()[1:]):
        return Mask(ImageOps.invert(opacity), "is erased all over, so everything is redrawn")
    strongest = max(value for value, count in enumerate(opacity.histogram()) if count)
    cover = opacity.point(lambda value: min(255, round(value * 255 / strongest)))  # Brushes are often translucent.
    pixels, original, alpha = (_surveyed(each) for each in (colours, image.convert("RGB"), cover))
    is_visible = alpha > 127
    white = Mask(_brightness(colours, cover), f"is black and white, so {_BY_BRIGHTNESS}")
    hole = Mask(ImageOps.invert(opacity), "has an erased part, which is redrawn")
    strokes = Mask(cover, "has strokes on transparency, which are redrawn")
    if not is_visible.any():  # The strokes are so thin that the survey has missed them.
        return strokes
    visible = pixels[is_visible]
    if np.abs(visible - original[is_visible]).mean() < 8 and (visible.std(0).max() > 8 or is_visible.mean() > 0.5):
        return hole
    white_share, black_share = (visible.min(1) > _WHITE).mean(), (visible.max(1) < _BLACK).mean()
    edge = _share_of_border(is_visible)
    is_grey, margin = np.ptp(visible, axis=1).mean() < 8, _SURVEY_SIDE // 10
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
        "could mark its painted part or its transparent part for redrawing; "
        "save it without transparency, white where the image is to be redrawn and black elsewhere"
    )


def outline_mask(content: bytes, image: Image.Image) -> Mask:
    """Mark all that is visible of a cut-out."""
    opacity = decode_layers(content, is_mask=True)[1] or Image.new("L", image.size, 255)
    reading = "is a cut-out, so it is redrawn within its outline; send background=opaque to fill the space around it"
    return Mask(opacity.point(lambda value: 255 * (value > 0)), reading)


def transparent_part(content: bytes) -> str | None:
    """Return `background` for a cut-out, `hole` for an image with room left to fill, and None for any other."""
    opacity = decode_layers(content, is_mask=True)[1]
    if opacity is None or not opacity.histogram()[0]:
        return None
    is_visible = np.asarray(opacity) > 0
    edge = _share_of_border(is_visible)
    # A rectangle on a larger canvas is how OpenAI's clients ask for outpainting.
    is_rectangle = is_visible.sum() == is_visible.any(0).sum() * is_visible.any(1).sum()
    return "background" if edge < 0.5 and not is_rectangle else "hole"


def loss_weights(content: bytes, channel: str) -> Image.Image:
    """Return how much each pixel of a training image counts: by `alpha`, by `red`, or by `any` that a mask has."""
    colours, opacity = decode_layers(content, is_mask=True)
    if channel == "red":
        return colours.getchannel("R")
    if channel == "alpha":
        return opacity or Image.new("L", colours.size, 255)
    if opacity is None:
        return colours.convert("L")
    alpha, pixels = _surveyed(opacity), _surveyed(colours)
    visible = pixels[alpha > 127] if (alpha > 127).any() else pixels[0]
    is_black_and_white = (visible.max(1) < _BLACK).mean() + (visible.min(1) > _WHITE).mean() > 0.9
    # A black and white mask may have a translucent rim. Of a cut-out, what is left counts.
    return _brightness(colours, opacity) if is_black_and_white and (alpha < 16).mean() < 0.01 else opacity


def _brightness(colours: Image.Image, opacity: Image.Image | None) -> Image.Image:
    """Return a mask's brightness as seen on black."""
    return colours.convert("L") if opacity is None else ImageChops.multiply(colours.convert("L"), opacity)


def _share_of_border(is_visible: np.ndarray) -> float:
    return np.concatenate([is_visible[0], is_visible[-1], is_visible[:, 0], is_visible[:, -1]]).mean()


def _surveyed(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize((_SURVEY_SIDE, _SURVEY_SIDE), Image.Resampling.NEAREST), dtype=np.int16)
