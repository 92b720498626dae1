"""The input images of a pipeline call: reading them, resizing them, and restoring what lies outside the mask."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image, ImageOps

from diffloom.data.images import BadImageError, decode_image, have_one_shape
from diffloom.data.masks import Mask, seen_mask
from diffloom.errors import InputError
from diffloom.generation.cutouts import decode_cutout, flattened, inpainted_opacity, with_opacity
from diffloom.options import InputFiles, task_of
from diffloom.runtime.pipelines import call_defaults
from diffloom.runtime.stock import Pipeline
from diffloom.spec import ModelSpec, Sampling

T = TypeVar("T")
MaskReader = Callable[[bytes, Image.Image], Mask]
"""Decodes a mask, given its file's content and the image that it is for."""
_MAX_BYTES = 512 << 20


@dataclass(frozen=True)
class InputImages:
    """The decoded input images of one pipeline call."""

    image: Image.Image | None = None
    mask: Image.Image | None = None
    references: tuple[Image.Image, ...] = ()
    """The reference images, with their transparency if they have any."""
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
        """Read and decode the input files. With `uploads`, their names are its keys, and no file is opened."""
        records = []

        def read(role: str, path: str, decode: Callable[[bytes], T]) -> T:
            content = _content_of(role, Path(path)) if uploads is None else uploads[path]
            records.append({"role": role, "path": path, "sha256": hashlib.sha256(content).hexdigest()})
            try:
                return decode(content)
            except BadImageError as error:
                raise InputError(f"{_subject(role, path, uploads)} {error}") from None

        found: dict[str, Any] = {}
        if files.image:
            image = read("image", files.image, decode_cutout)
            found["image"] = flattened(image)
            found["cutout"] = image if image.mode == "RGBA" else None
        if files.image and files.mask:
            mask = read("mask", files.mask, lambda content: read_mask(content, found["image"]))
            check_mask(mask.image, found["image"], files.mask)
            found["mask"] = mask.image
            found["mask_reading"] = mask.reading and f"{_subject('mask', files.mask, uploads)} {mask.reading}"
        return cls(
            **found,
            references=tuple(read("reference", path, decode_cutout) for path in files.references),
            controls=tuple(read("control", path, decode_image) for path in files.controls),
            last_image=read("last_image", files.last_image, decode_image) if files.last_image else None,
            records=tuple(records),
        )

    @property
    def task(self) -> str:
        return task_of(self)

    def arguments(self, pipeline: Pipeline, family: ModelSpec, sampling: Sampling, batch_size: int) -> dict[str, Any]:
        """Return the stock pipeline's arguments for these images, resized to the call's size.

        Each batch entry gets its own copy of an image whose encoding uses that entry's random generator.
        """
        size = sampling.width, sampling.height
        if sampling.task == "animate":  # A stretched first frame would stretch the whole video, so it is cropped.
            frames = {"image": self.image, "last_image": self.last_image}
            return {name: cropped(frame, size) for name, frame in frames.items() if frame}
        found: dict[str, Any] = {}
        if self.image:
            found["image"] = [resized(self.image, size)] * batch_size
        if self.mask:
            found["mask_image"] = [resized(self.mask, size)] * batch_size
        if self.references:
            references = self.references if family.autoencoder.has_alpha else map(flattened, self.references)
            found["image"] = list(references) * (batch_size if family.pipelines.most_references == 1 else 1)
        control_name = "control_image" if "control_image" in call_defaults(pipeline) else "image"
        by_controlnet: dict[str, Any] = {
            control_name: [resized(image, size) for image in self.controls],
            "controlnet_conditioning_scale": sampling.control_scales,
            "control_mode": sampling.control_modes,
        }
        return found | {
            name: list(values) if len(values) > 1 else values[0] for name, values in by_controlnet.items() if values
        }

    def _box(self, size: tuple[int, int], padding: int) -> tuple[int, int, int, int]:
        """Return the crop box for inpainting only the masked area: the mask's bounds plus `padding`.

        The box is widened to the aspect ratio of `size`, as far as the image allows.
        """
        from diffusers.image_processor import VaeImageProcessor

        assert self.image
        assert self.mask
        mask = self.mask.resize(self.image.size, Image.Resampling.BOX)
        return VaeImageProcessor.get_crop_region(mask, *size, pad=padding)

    def for_pipeline(self, sampling: Sampling) -> "InputImages":
        """Return the images as the pipeline gets them, which may be a crop around the mask."""
        if sampling.padding is None or not (self.image and self.mask):
            return self
        box = self._box((sampling.width, sampling.height), sampling.padding)
        controls = tuple(resized(control, self.image.size).crop(box) for control in self.controls)
        mask = self.mask.resize(self.image.size, Image.Resampling.BOX).crop(box)
        return replace(self, image=self.image.crop(box), mask=mask, controls=controls)

    def restore(self, result: Any, *, at_own_size: bool, padding: int | None = None, is_opaque: bool = False) -> Any:
        """Put back into a result what the model must not change: the transparency, and the pixels outside the mask.

        With `is_opaque`, the result is on white, even if the model has generated transparency.
        """
        if is_opaque and isinstance(result, Image.Image):
            result = flattened(result)
        if not (self.image and isinstance(result, Image.Image)):
            return result
        opacity = self.cutout.getchannel("A") if self.cutout and not is_opaque else None
        if not self.mask:
            # Unlike Lanczos, this filter does not ring, which would put specks around the outline.
            return with_opacity(result, opacity.resize(result.size, Image.Resampling.BILINEAR)) if opacity else result
        if padding is not None:
            left, top, right, bottom = self._box(result.size, padding)
            crop = resized(result, (right - left, bottom - top))
            result = self.image.copy()
            result.paste(crop, (left, top))
        size = self.image.size if at_own_size else result.size
        # Unlike Lanczos, this does not ring, which would reach beyond the mask.
        mask = self.mask.resize(size, Image.Resampling.BOX)
        original = resized(self.cutout or self.image, size)
        result = resized(result, size).convert(original.mode)
        if opacity:
            result = with_opacity(result, inpainted_opacity(result, original.getchannel("A"), mask))
        if self.cutout:  # Where the mask is grey, the hidden colours of transparent pixels must not show.
            blended = Image.composite(result.convert("RGBa"), original.convert("RGBa"), mask).convert("RGBA")
            return Image.composite(blended, original, mask.point(lambda value: 255 if value else 0))
        return Image.composite(result, original, mask)


def _subject(role: str, path: str, uploads: object) -> str:
    """Return the words for an input image in an error message, such as "the mask m.png".

    An upload's name already says its role.
    """
    return f"the {path}" if uploads else f"the {role} {path}"


def check_mask(mask: Image.Image, image: Image.Image, name: str) -> None:
    """Refuse a mask that is empty, or whose aspect ratio is not its image's."""
    subject = "the mask" if name == "mask" else f"the mask {name}"  # A server's upload has no other name.
    if not have_one_shape(mask.size, image.size):
        raise InputError(
            f"{subject} is {mask.width}x{mask.height}, but its image is {image.width}x{image.height}; "
            "give a mask of the same shape"
        )
    if not any(mask.histogram()[128:]):
        raise InputError(f"{subject} marks nothing; paint the area to inpaint white, or erase it")


def _content_of(role: str, path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"the {role} {path} cannot be read ({reason}); give an image's file") from None
    if len(content) > _MAX_BYTES:
        raise InputError(f"the {role} {path} has more than {_MAX_BYTES >> 20} MiB; scale it down")
    return content


def cropped(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Scale an image to cover a size, and crop it around its centre."""
    return ImageOps.fit(image, size, Image.Resampling.LANCZOS)


def resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.resize(size, Image.Resampling.LANCZOS)
