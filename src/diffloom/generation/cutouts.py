"""The transparency of an input image (a cut-out). Most models see it on white, and the result gets it back."""

import numpy as np
from PIL import Image

from diffloom.data.images import decode_layers, on_white

_WHITE = 235
"""The least value in each channel at which a generated pixel still counts as the white background."""


def decode_cutout(content: bytes) -> Image.Image:
    """Decode an image to RGBA if it has transparency, and else to RGB."""
    colours, opacity = decode_layers(content)
    return Image.merge("RGBA", (*colours.split(), opacity)) if opacity else colours


def flattened(image: Image.Image) -> Image.Image:
    """Put an RGBA image on white, and return any other as it is."""
    return on_white(image.convert("RGB"), image.getchannel("A")) if image.mode == "RGBA" else image


def with_opacity(generated: Image.Image, opacity: Image.Image) -> Image.Image:
    """Return the image with `opacity` as its alpha channel.

    The white background is taken out of its translucent pixels, or they would glow.
    """
    colours = np.asarray(generated.convert("RGB"), np.float32)
    alpha = np.asarray(opacity, np.float32)[..., None] / 255
    unmixed = 255 - (255 - colours) / np.where(alpha > 0, alpha, 1)
    result = Image.fromarray(unmixed.round().clip(0, 255).astype(np.uint8))
    result.putalpha(opacity)
    return result


def inpainted_opacity(generated: Image.Image, opacity: Image.Image, mask: Image.Image) -> Image.Image:
    """Return the opacity of an inpainted area: opaque, except where the model has left the background as it was.

    That is where the cut-out was transparent, the result is still white, and both reach to beyond the mask. So a
    stroke that runs over the outline leaves no white patch, while a new object and a filled hole are opaque.
    """
    from skimage.measure import label

    is_outside = np.asarray(mask) < 128
    if not is_outside.any():
        return opacity
    is_white = np.asarray(generated.convert("RGB")).min(-1) >= _WHITE
    regions = label((np.asarray(opacity) == 0) & (is_white | is_outside), connectivity=1)
    is_background = np.isin(regions, regions[is_outside & (regions > 0)])
    return Image.fromarray(np.where(is_background, 0, 255).astype(np.uint8))
