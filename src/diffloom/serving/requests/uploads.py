"""A request's input images. They stay compressed while it waits, since decoding can make one 10,000 times larger."""

import base64
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from PIL import Image

from diffloom.data.images import BadImageError, count_pixels
from diffloom.data.masks import seen_mask
from diffloom.errors import InputError
from diffloom.generation.cutouts import decode_cutout
from diffloom.generation.inputs import InputImages, MaskReader, cropped, resized
from diffloom.options import InputFiles
from diffloom.serving.http.errors import ApiError
from diffloom.serving.settings import MAX_INPUT_PIXELS
from diffloom.spec import Sampling

Size = tuple[int, int]


def from_base64(text: str, field_name: str) -> bytes:
    """Decode an upload that is plain base64 or a data URL. Other URLs are rejected, and never fetched."""
    try:
        content = re.sub(r"^data:[^,]*,", "", text).encode("ascii")
        return base64.b64decode(content.translate(None, b" \t\r\n"), validate=True)
    except ValueError:
        message = f"{field_name} must be an image in base64; paths and URLs are not read"
        raise ApiError(400, message, field_name) from None


def padded(image: Image.Image, size: Size) -> Image.Image:
    """Scale an image to fit within the size, and fill the rest by repeating its edge pixels."""
    scale = min(size[0] / image.width, size[1] / image.height)
    width, height = (max(1, round(side * scale)) for side in image.size)
    return with_margins(resized(image, (width, height)), size)


def with_margins(image: Image.Image, size: Size) -> Image.Image:
    """Extend an image to a larger size, equally on both sides, by repeating its edge pixels."""
    pixels = np.asarray(image)
    margins = [(spare // 2, spare - spare // 2) for spare in (size[1] - image.height, size[0] - image.width)]
    return Image.fromarray(np.pad(pixels, margins + [(0, 0)] * (pixels.ndim - 2), mode="edge"))


@dataclass
class Uploads:
    """The image files that a client sent, and the way in which its API interprets them."""

    image: bytes | None = None
    mask: bytes | None = None
    references: Sequence[bytes] = ()
    controls: Sequence[bytes] = ()
    last_image: bytes | None = None
    read_mask: MaskReader = seen_mask
    resize: Callable[[Image.Image], Image.Image] | None = None
    """A function that is applied to each decoded image, except the references."""
    keeps_alpha: Literal["outside mask", "everywhere", "nowhere"] = "outside mask"
    """Where the result keeps the input image's transparency. With "nowhere", it keeps none of the model's either."""
    fill: Callable[[Image.Image, Image.Image], Image.Image] | None = None
    """A function of the image and its mask that returns what inpainting starts from, in place of the image."""

    def __bool__(self) -> bool:
        return self.files != InputFiles()

    @property
    def files(self) -> InputFiles:
        """Placeholder names for the uploads, such as `mask`, which errors and image metadata use in place of paths."""
        return InputFiles(
            image=None if self.image is None else "image",
            mask=None if self.mask is None else "mask",
            last_image=None if self.last_image is None else "last image",
            references=tuple(f"image {index + 1}" for index in range(len(self.references))),
            controls=tuple(f"control {index + 1}" for index in range(len(self.controls))),
        )

    def decode(self) -> InputImages:
        """Decode the uploads, after checking from their headers that they are not too large."""
        files = self.files
        names = files.image, files.mask, files.last_image, *files.references, *files.controls
        contents = self.image, self.mask, self.last_image, *self.references, *self.controls
        by_name = {name: content for name, content in zip(names, contents, strict=True) if name and content is not None}
        pixels = 0
        for name, content in by_name.items():
            try:
                pixels += count_pixels(content)
            except BadImageError as error:
                raise InputError(f"the {name} {error}") from None
        if pixels > MAX_INPUT_PIXELS:
            raise InputError(f"the input images have over {MAX_INPUT_PIXELS:,} pixels; scale them down")
        images = InputImages.read(files, by_name, self.read_mask)
        if self.keeps_alpha == "nowhere":
            images = replace(images, cutout=None)
        if not self.resize:
            return images
        return replace(
            images,
            image=images.image and self.resize(images.image),
            mask=images.mask and self.resize(images.mask),
            last_image=images.last_image and self.resize(images.last_image),
            cutout=images.cutout and self.resize(images.cutout),
            controls=tuple(map(self.resize, images.controls)),
        )

    def restore(self, generated: Any, *, at_own_size: bool, padding: int | None) -> Any:
        """Return a generated image with the input's transparency, and its pixels outside the mask, put back."""
        if self.image is None or not isinstance(generated, Image.Image):
            return generated
        images = replace(self, controls=()).decode()
        image = images.restore(generated, at_own_size=at_own_size, padding=padding)
        if images.cutout and images.mask and self.keeps_alpha == "everywhere":
            image.putalpha(resized(images.cutout.getchannel("A"), image.size))
        return image


@dataclass(frozen=True)
class PackedInputs:
    """A job's input images as they are sent to the workers: PNGs at the generated size, and references unchanged."""

    image: bytes | None = None
    mask: bytes | None = None
    last_image: bytes | None = None
    references: Sequence[bytes] = ()
    controls: Sequence[bytes] = ()
    reference_pixels: int = 0
    records: tuple[dict[str, str], ...] = field(default=(), compare=False)

    @classmethod
    def pack(cls, uploads: Uploads, images: InputImages, sampling: Sampling) -> "PackedInputs":
        """Crop, resize and encode the decoded uploads for a job."""
        size = sampling.width, sampling.height
        fit = cropped if sampling.frames else resized

        def as_png(image: Image.Image) -> bytes:
            buffer = io.BytesIO()
            fit(image, size).save(buffer, "PNG", compress_level=1)
            return buffer.getvalue()

        images = images.for_pipeline(sampling)
        if uploads.fill and images.image and images.mask:
            images = replace(images, image=uploads.fill(resized(images.image, size), resized(images.mask, size)))
        return cls(
            image=as_png(images.image) if images.image else None,
            mask=as_png(images.mask) if images.mask else None,
            last_image=as_png(images.last_image) if images.last_image else None,
            references=uploads.references,
            controls=tuple(map(as_png, images.controls)),
            reference_pixels=sum(reference.width * reference.height for reference in images.references),
            records=images.records,
        )

    def unpacked(self) -> InputImages:
        def from_png(content: bytes) -> Image.Image:
            return Image.open(io.BytesIO(content), formats=["PNG"]).copy()

        return InputImages(
            image=from_png(self.image) if self.image else None,
            mask=from_png(self.mask) if self.mask else None,
            last_image=from_png(self.last_image) if self.last_image else None,
            references=tuple(map(decode_cutout, self.references)),
            controls=tuple(map(from_png, self.controls)),
        )
