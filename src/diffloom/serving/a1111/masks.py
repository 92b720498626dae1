"""Masks as A1111 reads them, and what it puts under one before inpainting."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageOps

from diffloom.data.masks import Mask, a1111_mask

_FILL_RADII = 256, 64, 16, 4, 2
_ENOUGH_KNOWN = 0.25
"""A blur replaces the wider ones where this share of what it averages lies outside the mask."""


@dataclass(frozen=True)
class MaskReading:
    """Reads a request's mask. It keeps only these fields, since the body's base64 would wait in the queue too."""

    rounds: bool
    inverts: bool
    blur: tuple[int, int]

    def __call__(self, content: bytes, image: Image.Image) -> Mask:
        mask = a1111_mask(content, image, rounds=self.rounds)
        marked = ImageOps.invert(mask.image) if self.inverts else mask.image
        # The blur only reaches outwards, so that a thin stroke is still redrawn whole.
        blurred = marked.filter(ImageFilter.GaussianBlur(self.blur))
        return replace(mask, image=ImageChops.lighter(marked, blurred))


def filled(image: Image.Image, mask: Image.Image) -> Image.Image:
    """Replace the masked part by the colours around it, which are blurred the more the farther away they are."""
    known = ImageOps.invert(mask)
    outside = Image.merge("RGBA", (*image.split(), known)).convert("RGBa")
    weights = np.asarray(known, np.float32)[..., None]
    mean = (np.asarray(image, np.float32) * weights).sum((0, 1)) / max(weights.sum(), 1)
    colours = np.broadcast_to(mean, (image.height, image.width, 3))
    for radius in _FILL_RADII:
        blurred = np.asarray(outside.filter(ImageFilter.GaussianBlur(radius)), np.float32)
        share = blurred[..., 3:] / 255
        trust = np.minimum(share / _ENOUGH_KNOWN, 1)
        colours = colours + trust * (blurred[..., :3] / np.maximum(share, 1e-6) - colours)
    return Image.composite(image, Image.fromarray(colours.clip(0, 255).round().astype(np.uint8)), known)
