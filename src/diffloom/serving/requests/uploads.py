"""A request's input images. They wait as files, since a decoded one can be ten thousand times as large."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from PIL import Image

from diffloom.data.images import BadImageError, count_pixels, decode_image
from diffloom.data.masks import seen_mask
from diffloom.errors import InputError
from diffloom.generation.inputs import InputImages, MaskReader, cropped, resized
from diffloom.options import InputFiles
from diffloom.serving.settings import MAX_INPUT_PIXELS
from diffloom.spec import Sampling


@dataclass
class Uploads:
    """The files as the client sent them, and how its protocol reads them."""

    image: bytes | None = None
    mask: bytes | None = None
    references: Sequence[bytes] = ()
    controls: Sequence[bytes] = ()
    read_mask: MaskReader = seen_mask
    adjust: Callable[[InputImages], InputImages] | None = None
    transparency: str = "outside mask"
    """Where the result keeps its alpha: `outside mask`, `everywhere` or `nowhere`."""
    last_image: bytes | None = None
    fill: Callable[[Image.Image, Image.Image], Image.Image] | None = None
    """From the image and its mask, what inpainting starts from. By default that is the image."""

    def __bool__(self) -> bool:
        return bool(self._named()[1])

    def _named(self) -> tuple[InputFiles, Mapping[str, bytes]]:
        given = {"image": self.image, "mask": self.mask, "last image": self.last_image}
        single = {name: each for name, each in given.items() if each is not None}
        references, controls = (
            {f"{role} {number}": each for number, each in enumerate(contents, 1)}
            for role, contents in (("image", self.references), ("control", self.controls))
        )
        image, mask, last = (name if name in single else None for name in given)
        return InputFiles(image, mask, tuple(references), tuple(controls), last), single | references | controls

    @property
    def files(self) -> InputFiles:
        """The names by which messages and records call them."""
        return self._named()[0]

    def read(self) -> InputImages:
        files, contents = self._named()
        pixels = 0
        for name, content in contents.items():
            try:
                pixels += count_pixels(content)
            except BadImageError as error:
                raise InputError(f"the {name} {error}") from None
        if pixels > MAX_INPUT_PIXELS:
            raise InputError(f"the input images have over {MAX_INPUT_PIXELS:,} pixels; scale them down")
        images = InputImages.read(files, contents, self.read_mask)
        images = replace(images, cutout=None) if self.transparency == "nowhere" else images
        if not self.adjust:
            return images
        cutout = images.cutout and self.adjust(InputImages(images.cutout)).image
        return replace(self.adjust(images), cutout=cutout)

    def restore(self, drawn: Image.Image, *, at_own_size: bool, padding: int | None) -> Image.Image:
        """Put back the image's transparency, and what lies outside the mask."""
        if self.image is None or not isinstance(drawn, Image.Image):
            return drawn
        images = replace(self, controls=()).read()
        image = images.restore(drawn, at_own_size=at_own_size, padding=padding)
        if images.cutout and images.mask and self.transparency == "everywhere":
            image.putalpha(resized(images.cutout.getchannel("A"), image.size))
        return image


@dataclass(frozen=True)
class PackedInputs:
    """What a rank needs of the uploads: each as a PNG of the size that is drawn, and references as they came."""

    image: bytes | None = None
    mask: bytes | None = None
    references: Sequence[bytes] = ()
    controls: Sequence[bytes] = ()
    reference_pixels: int = 0
    records: tuple[dict[str, str], ...] = field(default=(), compare=False)
    last_image: bytes | None = None

    @classmethod
    def of(cls, uploads: Uploads, images: InputImages, sampling: Sampling) -> "PackedInputs":
        def packed(image: Image.Image) -> bytes:
            fitted = (cropped if sampling.frames else resized)(image, (sampling.width, sampling.height))
            fitted.save(buffer := io.BytesIO(), "PNG", compress_level=1)
            return buffer.getvalue()

        images = images.to_draw(sampling)
        if uploads.fill and images.image and images.mask:
            size = sampling.width, sampling.height
            images = replace(images, image=uploads.fill(resized(images.image, size), resized(images.mask, size)))
        image, mask, last = (packed(each) if each else None for each in (images.image, images.mask, images.last_image))
        pixels = sum(each.width * each.height for each in images.references)
        return cls(image, mask, uploads.references, tuple(map(packed, images.controls)), pixels, images.records, last)

    def unpacked(self) -> InputImages:
        def opened(content: bytes) -> Image.Image:
            return Image.open(io.BytesIO(content), formats=["PNG"]).copy()

        image, mask, last = (opened(each) if each else None for each in (self.image, self.mask, self.last_image))
        return InputImages(
            image, mask, tuple(map(decode_image, self.references)), tuple(map(opened, self.controls)), last_image=last
        )
