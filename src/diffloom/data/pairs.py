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


def is_helper(name: str) -> bool:
    """Return whether a trainer made this image: ai-toolkit's `_controls`, or OneTrainer's `-condlabel`."""
    return "_controls" in name.split("/")[:-1] or posixpath.splitext(name)[0].endswith("-condlabel")


def reference_folder(dataset: Path, references: str | None) -> Path | None:
    """Find the folder in the dataset, beside it, or anywhere. Return None if `references` can only be a column."""
    places = (start / Path(references).expanduser() for start in (dataset, Path(), dataset.parent) if references)
    return next((place.resolve() for place in places if place.is_dir()), None)


def _parts(name: str, *, is_mask: bool = False) -> tuple[str, ...]:
    stem = posixpath.splitext(unicodedata.normalize("NFC", name).casefold())[0]
    if is_mask and (match := MASK_NAME.fullmatch(stem)):
        stem = match[1]
    if posixpath.splitext(stem)[1] in SUFFIXES:  # As in fox.jpg.png.
        stem = posixpath.splitext(stem)[0]
    *folders, last = stem.split("/")
    return *(folder for folder in folders if not (is_mask and MASK_FOLDER.fullmatch(folder))), last


class Partners:
    """A file belongs to the image of its name, whatever the extensions. Among several, the folders decide."""

    def __init__(
        self,
        files: Iterable[File],
        *,
        are_masks: bool = False,
        numbered_after: Collection[str] = (),
        prefers_own_name: bool = False,
    ) -> None:
        """As in musubi-tuner, `fox_0.png` goes with a `fox` in `numbered_after`, unless that has a `fox_0`.

        With `prefers_own_name`, it does so only where there is no `fox.png`.
        """
        self._prefers_own_name = prefers_own_name
        taken = {_parts(name)[-1] for name in numbered_after}
        self._by_name: dict[str, list[tuple[Collection[str], File]]] = defaultdict(list)
        self._numbered: dict[str, list[File]] = defaultdict(list)
        for file in files:
            *folders, name = _parts(file.name, is_mask=are_masks)
            self._by_name[name].append((set(folders), file))
            if taken and name not in taken and (match := re.fullmatch(r"(.+)_\d+", name)):
                self._numbered[match[1]].append(file)

    def of(self, image: str) -> File | None:
        *folders, name = _parts(image)
        distances = {file: len({*own} ^ {*folders}) for own, file in self._by_name.get(name, ())}
        nearest = [file for file, distance in distances.items() if distance == min(distances.values())]
        if not (nearest and self._prefers_own_name):
            nearest += self._numbered.get(name, ())
        if len(nearest) > 1:
            raise InputError(f"{image} could go with {some_of([file.name for file in nearest])}; keep one")
        return next(iter(nearest), None)
