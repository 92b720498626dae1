"""Pairing a dataset's images with the masks and references that are named after them."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from diffloom.data.files import File
from diffloom.data.images import SUFFIXES
from diffloom.errors import InputError, some_of

MASK_NAME = re.compile(r"(.+)[-_. ](?:mask|masklabel)")
MASK_FOLDER = re.compile(r"(?:(?:img|images?)[-_ ])?masks?(?:[-_ ](?:img|images?))?|_controls")
CONTROL_FOLDER = re.compile(r"(?:controls?|cond|conditioning)(?:[-_ ](?:img|images?|data|dir))?")


def is_trainer_output(name: str) -> bool:
    """Return whether a trainer generated an image, as in ai-toolkit's `_controls` or OneTrainer's `-condlabel`."""
    return "_controls" in name.split("/")[:-1] or posixpath.splitext(name)[0].endswith("-condlabel")


def reference_folder(dataset: Path, references: str | None) -> Path | None:
    """Return the folder of source images that `data.references` names, or None if it can only name a column.

    The folder may be in the dataset, in the working folder, or beside the dataset.
    """
    places = (start / Path(references).expanduser() for start in (dataset, Path(), dataset.parent) if references)
    return next((place.resolve() for place in places if place.is_dir()), None)


def _parts(name: str, *, is_mask: bool = False) -> tuple[str, ...]:
    """Split a path into case-folded parts without the extension, to match an image with its mask or source image.

    For a mask, the `mask` in its file or folder name is removed too.
    """
    stem = posixpath.splitext(unicodedata.normalize("NFC", name).casefold())[0]
    if is_mask and (match := MASK_NAME.fullmatch(stem)):
        stem = match[1]
    if posixpath.splitext(stem)[1] in SUFFIXES:  # As in fox.jpg.png.
        stem = posixpath.splitext(stem)[0]
    *folders, last = stem.split("/")
    return *(folder for folder in folders if not (is_mask and MASK_FOLDER.fullmatch(folder))), last


class PairedFiles:
    """An index of masks or source images, by the name of the training image that each belongs to.

    Extensions are ignored. Among files of the same name, the one in the most similar folders is chosen.
    """

    def __init__(
        self,
        files: Iterable[File],
        *,
        are_masks: bool = False,
        numbered_after: Collection[str] = (),
        prefers_same_name: bool = False,
    ) -> None:
        """Index mask or source image files by the name of the training image that each belongs to.

        Args:
            numbered_after: The training images' names. As in musubi-tuner, `fox_0.png` then goes with the image
                `fox`, unless there is an image `fox_0`.
            prefers_same_name: Whether `fox.png` wins over `fox_0.png`. Otherwise having both is an error.
        """
        self._prefers_same_name = prefers_same_name
        image_names = {_parts(name)[-1] for name in numbered_after}
        self._by_name: dict[str, list[tuple[set[str], File]]] = defaultdict(list)
        self._numbered: dict[str, list[File]] = defaultdict(list)
        for file in files:
            *folders, name = _parts(file.name, is_mask=are_masks)
            self._by_name[name].append((set(folders), file))
            if image_names and name not in image_names and (match := re.fullmatch(r"(.+)_\d+", name)):
                self._numbered[match[1]].append(file)

    def find(self, image: str) -> File | None:
        """Return the file that belongs to the training image of this name, if there is one."""
        *folders, name = _parts(image)
        distances = {file: len(other_folders ^ set(folders)) for other_folders, file in self._by_name.get(name, ())}
        nearest = [file for file, distance in distances.items() if distance == min(distances.values())]
        if not (nearest and self._prefers_same_name):
            nearest += self._numbered.get(name, ())
        if len(nearest) > 1:
            raise InputError(f"{image} could go with {some_of([file.name for file in nearest])}; keep one")
        return next(iter(nearest), None)
