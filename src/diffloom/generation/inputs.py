"""The images that a call takes: read, sized, handed to the stock pipeline, and restored outside the mask."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image, ImageOps

from diffloom.data.images import BadImageError, decode_image, decode_layers, have_one_shape, on_white
from diffloom.data.masks import Mask, seen_mask
from diffloom.errors import InputError
from diffloom.generation.cutouts import inpainted_opacity, with_opacity
from diffloom.options import InputFiles
from diffloom.runtime.stock import Pipeline
from diffloom.spec import ModelSpec, Sampling

T = TypeVar("T")
MaskReader = Callable[[bytes, Image.Image], Mask]
"""Takes a mask's file and the image that it is for."""
_MOST_BYTES = 512 << 20


@dataclass(frozen=True)
class InputImages:
    image: Image.Image | None = None
    mask: Image.Image | None = None
    references: tuple[Image.Image, ...] = ()
    controls: tuple[Image.Image, ...] = ()
    records: tuple[dict[str, str], ...] = field(default=(), compare=False)
    """Each file's role, path and hash."""
    cutout: Image.Image | None = None
    """The input image with its transparency, if it has any. `image` shows it on white."""
    mask_reading: str | None = None
    """How a mask with transparency was understood, to tell the user."""
    last_image: Image.Image | None = None

    @classmethod
    def read(
        cls,
        files: InputFiles,
        uploads: Mapping[str, bytes] | None = None,
        read_mask: MaskReader = seen_mask,
    ) -> "InputImages":
        """With `uploads`, the files' names are keys of that, and no file is opened."""
        records = []

        def read(role: str, path: str, decode: Callable[[bytes], T]) -> T:
            content = _content_of(role, Path(path)) if uploads is None else uploads[path]
            records.append({"role": role, "path": path, "sha256": hashlib.sha256(content).hexdigest()})
            try:
                return decode(content)
            except BadImageError as error:
                raise InputError(f"the {path if uploads else f'{role} {path}'} {error}") from None

        image = mask = cutout = reading = None
        if files.image:
            colours, opacity = read("image", files.image, decode_layers)
            image = opaque = on_white(colours, opacity) if opacity else colours
            cutout = opacity and Image.merge("RGBA", (*colours.split(), opacity))
        if image and files.mask:
            marked = read("mask", files.mask, lambda content: read_mask(content, opaque))
            check_mask(mask := marked.image, image, files.mask)
            reading = marked.reading and f"the {files.mask if uploads else f'mask {files.mask}'} {marked.reading}"
        references = tuple(read("reference", path, decode_image) for path in files.references)
        controls = tuple(read("control", path, decode_image) for path in files.controls)
        last = read("last_image", files.last_image, decode_image) if files.last_image else None
        return cls(image, mask, references, controls, tuple(records), cutout, reading, last)

    @property
    def task(self) -> str:
        return "edit" if self.references else "inpaint" if self.mask else "redraw" if self.image else "text"

    def arguments(self, pipeline: Pipeline, family: ModelSpec, sampling: Sampling, rows: int) -> dict[str, Any]:
        """Each row gets its own copy where encoding an image draws from the row's generator."""
        size, taken = (sampling.width, sampling.height), inspect.signature(pipeline.__call__).parameters
        found: dict[str, Any] = {}
        if sampling.task == "animate":  # A stretched first frame would stretch the whole clip, so it is cropped.
            frames = {"image": self.image, "last_image": self.last_image}
            return {name: cropped(each, size) for name, each in frames.items() if each}
        if self.image:
            found["image"] = [resized(self.image, size)] * rows
        if self.mask:
            found["mask_image"] = [resized(self.mask, size)] * rows
        if self.references:
            found["image"] = list(self.references) * (rows if family.pipelines.most_references == 1 else 1)
        by_network: dict[str, Any] = {
            "control_image" if "control_image" in taken else "image": [resized(each, size) for each in self.controls],
            "controlnet_conditioning_scale": sampling.control_scales,
            "control_mode": sampling.control_modes,
        }
        return found | {name: list(each) if len(each) > 1 else each[0] for name, each in by_network.items() if each}

    def _box(self, size: tuple[int, int], padding: int) -> tuple[int, int, int, int]:
        """Return the mask's bounds with their margin, widened to the shape of `size` as far as the image allows."""
        from diffusers.image_processor import VaeImageProcessor

        assert self.image
        assert self.mask
        mask = self.mask.resize(self.image.size, Image.Resampling.BOX)
        return VaeImageProcessor.get_crop_region(mask, *size, pad=padding)

    def to_draw(self, sampling: Sampling) -> "InputImages":
        """Return the images as the pipeline gets them, which may be a crop around the mask."""
        if sampling.padding is None or not (self.image and self.mask):
            return self
        box, size = self._box((sampling.width, sampling.height), sampling.padding), self.image.size
        controls = tuple(resized(each, size).crop(box) for each in self.controls)
        mask = self.mask.resize(size, Image.Resampling.BOX).crop(box)
        return replace(self, image=self.image.crop(box), mask=mask, controls=controls)

    def restore(self, drawn: Any, *, at_own_size: bool, padding: int | None = None, is_opaque: bool = False) -> Any:
        """Put back what the model must not change: a cut-out's transparency, and the pixels outside the mask."""
        if not (self.image and isinstance(drawn, Image.Image)):
            return drawn
        opacity = self.cutout.getchannel("A") if self.cutout and not is_opaque else None
        if not self.mask:
            # Unlike Lanczos, this filter does not ring, which would put specks around the outline.
            return with_opacity(drawn, opacity.resize(drawn.size, Image.Resampling.BILINEAR)) if opacity else drawn
        if padding is not None:
            (left, top, right, bottom), crop, drawn = self._box(drawn.size, padding), drawn, self.image.copy()
            drawn.paste(resized(crop, (right - left, bottom - top)), (left, top))
        size = self.image.size if at_own_size else drawn.size
        # Unlike Lanczos, this does not ring, which would reach beyond the mask.
        mask = self.mask.resize(size, Image.Resampling.BOX)
        original = resized(self.cutout or self.image, size)
        drawn = resized(drawn, size).convert(original.mode)
        if opacity:
            drawn = with_opacity(drawn, inpainted_opacity(drawn, original.getchannel("A"), mask))
        if self.cutout:  # Where the mask is grey, the hidden colours of transparent pixels must not show.
            blended = Image.composite(drawn.convert("RGBa"), original.convert("RGBa"), mask).convert("RGBA")
            return Image.composite(blended, original, mask.point(lambda value: 255 * (value > 0)))
        return Image.composite(drawn, original, mask)


def check_mask(mask: Image.Image, image: Image.Image, name: str) -> None:
    subject = "the mask" if name == "mask" else f"the mask {name}"  # A server's upload has no other name.
    if not have_one_shape(mask.size, image.size):
        raise InputError(
            f"{subject} is {mask.width}x{mask.height}, but its image is {image.width}x{image.height}; "
            "give a mask of the same shape"
        )
    if not any(mask.histogram()[128:]):
        raise InputError(f"{subject} marks nothing; paint what is to be redrawn white, or erase it")


def _content_of(role: str, path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"the {role} {path} cannot be read ({reason}); give an image's file") from None
    if len(content) > _MOST_BYTES:
        raise InputError(f"the {role} {path} has more than {_MOST_BYTES >> 20} MiB; scale it down")
    return content


def cropped(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return ImageOps.fit(image, size, Image.Resampling.LANCZOS)


def resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.resize(size, Image.Resampling.LANCZOS)
