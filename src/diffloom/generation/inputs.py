"""The pictures that a call takes: read, sized, handed to the stock pipeline, and restored outside the mask."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image

from diffloom.core.errors import InputError
from diffloom.core.options import InputFiles
from diffloom.data.images import BadImageError, decode_image, decode_mask, have_one_shape
from diffloom.families.base import Family, Sampling

_MOST_BYTES = 512 << 20


@dataclass(frozen=True)
class InputPictures:
    image: Image.Image | None = None
    mask: Image.Image | None = None
    references: tuple[Image.Image, ...] = ()
    controls: tuple[Image.Image, ...] = ()
    records: tuple[dict[str, str], ...] = field(default=(), compare=False)
    """Each file's role, path and hash."""

    @classmethod
    def read(
        cls,
        files: InputFiles,
        uploads: Mapping[str, bytes] | None = None,
        read_mask: Callable[[bytes], Image.Image] = decode_mask,
    ) -> "InputPictures":
        """With `uploads`, the files' names are keys of that, and no file is opened."""
        records = []

        def read(role: str, path: str, decode: Callable[[bytes], Image.Image] = decode_image) -> Image.Image:
            content = _content_of(role, Path(path)) if uploads is None else uploads[path]
            records.append({"role": role, "path": path, "sha256": hashlib.sha256(content).hexdigest()})
            try:
                return decode(content)
            except BadImageError as error:
                raise InputError(f"the {path if uploads else f'{role} {path}'} {error}") from None

        image = read("image", files.image) if files.image else None
        mask = read("mask", files.mask, read_mask) if files.mask else None
        if image and mask:
            check_mask(mask, image, str(files.mask))
        references = tuple(read("reference", path) for path in files.references)
        controls = tuple(read("control", path) for path in files.controls)
        return cls(image, mask, references, controls, tuple(records))

    @property
    def task(self) -> str:
        return "edit" if self.references else "inpaint" if self.mask else "redraw" if self.image else "text"

    def fitted(self, sampling: Sampling) -> "InputPictures":
        """Without the pixels that will not be used, for a picture that has to wait."""
        size = sampling.width, sampling.height
        image = _resized(self.image, size) if self.image and not self.mask else self.image
        return replace(self, image=image, controls=tuple(_resized(each, size) for each in self.controls))

    def arguments(self, pipeline: Any, family: Family, sampling: Sampling, rows: int) -> dict[str, Any]:
        """Each row gets its own copy where encoding a picture draws from the row's generator."""
        size, taken = (sampling.width, sampling.height), inspect.signature(pipeline.__call__).parameters
        found: dict[str, Any] = {}
        if self.image:
            found["image"] = [_resized(self.image, size)] * rows
        if self.mask:
            found["mask_image"] = [_resized(self.mask, size)] * rows
        if self.references:
            found["image"] = list(self.references) * (rows if family.most_references == 1 else 1)
        by_network: dict[str, Any] = {
            "control_image" if "control_image" in taken else "image": [_resized(each, size) for each in self.controls],
            "controlnet_conditioning_scale": sampling.control_scales,
            "control_mode": sampling.control_modes,
        }
        return found | {name: list(each) if len(each) > 1 else each[0] for name, each in by_network.items() if each}

    def restore(self, drawn: Image.Image, *, at_own_size: bool) -> Image.Image:
        """The autoencoder changes every pixel a little, so those outside the mask are taken from the picture."""
        if not (self.image and self.mask):
            return drawn
        size = self.image.size if at_own_size else drawn.size
        # Unlike Lanczos, this does not ring, which would reach beyond the mask.
        mask = self.mask.resize(size, Image.Resampling.BOX)
        return Image.composite(_resized(drawn, size), _resized(self.image, size), mask)


def check_mask(mask: Image.Image, image: Image.Image, name: str) -> None:
    if not have_one_shape(mask.size, image.size):
        raise InputError(
            f"the mask {name} is {mask.width}x{mask.height}, but its picture is {image.width}x{image.height}; "
            "give a mask of the same shape"
        )
    if not any(mask.histogram()[128:]):
        raise InputError(f"the mask {name} marks nothing; paint what is to be redrawn white, or erase it")


def _content_of(role: str, path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"the {role} {path} cannot be read ({reason}); give a picture's file") from None
    if len(content) > _MOST_BYTES:
        raise InputError(f"the {role} {path} has more than {_MOST_BYTES >> 20} MiB; scale it down")
    return content


def _resized(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    return picture.resize(size, Image.Resampling.LANCZOS)
