"""Reading inpainting masks as A1111 does, and its "fill" mode for the masked content."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageOps

from diffloom.data.masks import Mask, a1111_mask

_FILL_RADII = 256, 64, 16, 4, 2
_ENOUGH_UNMASKED = 0.25
"""The fraction of unmasked pixels that a blur must cover for its colour to replace that of the wider blurs."""


@dataclass(frozen=True)
class A1111MaskReader:
    """A callable that decodes an inpainting mask with an A1111 request's rounding, inversion and blur.

    It copies the options, so that the request's body and its base64 images need not be kept while the job waits.
    """

    rounds: bool
    inverts: bool
    blur: tuple[int, int]

    def __call__(self, content: bytes, image: Image.Image) -> Mask:
        mask = a1111_mask(content, image, rounds=self.rounds)
        sharp = ImageOps.invert(mask.image) if self.inverts else mask.image
        # The blur only grows the mask, so that a thin stroke is still fully inpainted.
        return replace(mask, image=ImageChops.lighter(sharp, sharp.filter(ImageFilter.GaussianBlur(self.blur))))


def filled(image: Image.Image, mask: Image.Image) -> Image.Image:
    """Fill the masked part of an image with the colours around it, blurred more with distance."""
    unmasked = ImageOps.invert(mask)
    outside = Image.merge("RGBA", (*image.split(), unmasked)).convert("RGBa")
    weights = np.asarray(unmasked, np.float32)[..., None]
    mean = (np.asarray(image, np.float32) * weights).sum((0, 1)) / max(weights.sum(), 1)
    colours = np.broadcast_to(mean, (image.height, image.width, 3))
    for radius in _FILL_RADII:
        blurred = np.asarray(outside.filter(ImageFilter.GaussianBlur(radius)), np.float32)
        coverage = blurred[..., 3:] / 255
        blend = np.minimum(coverage / _ENOUGH_UNMASKED, 1)
        colours = colours + blend * (blurred[..., :3] / np.maximum(coverage, 1e-6) - colours)
    return Image.composite(image, Image.fromarray(colours.clip(0, 255).round().astype(np.uint8)), unmasked)
