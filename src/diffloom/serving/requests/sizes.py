"""Delivering a size that the model's stride does not divide, by generating a slightly larger one and cropping it."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import Image

from diffloom.generation.inputs import InputImages, resized
from diffloom.serving.requests.validation import ImageRequest, RequestValidator

Size = tuple[int, int]
Fit = Callable[[Image.Image, Size], Image.Image]
"""Brings an image to a size, by stretching, cropping or padding it."""


def deliver_size(asked: ImageRequest, size: Size, intake: RequestValidator, fit: Fit = resized) -> None:
    """Make a request give this size. Its input images are fitted to the part that is delivered."""
    width, height = (side + -side % intake.model.latent_space.multiple for side in size)
    asked.settings["size"] = f"{width}x{height}"
    if width * height > intake.settings.max_pixels:
        return  # The intake refuses it, and no input may be enlarged to it before that.
    if (width, height) != size:
        asked.crop = size
    if asked.crop or fit is not resized:
        asked.uploads.adjust = functools.partial(_fit_inputs, fit, size, (width, height))


def _fit_inputs(fit: Fit, size: Size, generated: Size, inputs: InputImages) -> InputImages:
    def fitted(image: Image.Image) -> Image.Image:
        return _with_margins(fit(image, size), generated)

    return replace(
        inputs,
        image=inputs.image and fitted(inputs.image),
        mask=inputs.mask and fitted(inputs.mask),
        last_image=inputs.last_image and fitted(inputs.last_image),
        controls=tuple(map(fitted, inputs.controls)),
    )


def padded(image: Image.Image, size: Size) -> Image.Image:
    """Fit an image within the size, and fill the rest by repeating its edges."""
    scale = min(size[0] / image.width, size[1] / image.height)
    width, height = (max(1, round(side * scale)) for side in image.size)
    return _with_margins(resized(image, (width, height)), size)


def _with_margins(image: Image.Image, size: Size) -> Image.Image:
    """Put an image at the centre of a larger one, whose margins repeat its edges."""
    pixels = np.asarray(image)
    margins = [(spare // 2, spare - spare // 2) for spare in (size[1] - image.height, size[0] - image.width)]
    return Image.fromarray(np.pad(pixels, margins + [(0, 0)] * (pixels.ndim - 2), mode="edge"))
