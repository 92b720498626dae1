"""Telling from a dataset's files which are its images, and where each one's caption is."""

import json
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diffloom.data import metadata, parquet
from diffloom.data import videos as clips
from diffloom.data.columns import caption_column, caption_of
from diffloom.data.files import File, find_dataset, list_files
from diffloom.data.images import SUFFIXES, looks_like_image
from diffloom.data.pairs import CONTROL_FOLDER, MASK_FOLDER, MASK_NAME, Partners, is_helper, reference_folder
from diffloom.data.tables import column_name
from diffloom.errors import InputError, some_of
from diffloom.interop.trainers.datasets.buckets import Bucketing
from diffloom.interop.trainers.datasets.frames import Cutting
from diffloom.interop.trainers.datasets.kohya_metadata import captions_beside
from diffloom.io.text import decode

MAX_CAPTION_BYTES = 64 << 10
NETWORK_TAG = re.compile(r"<(lora|lyco|hypernet):[^<>]+>", re.IGNORECASE)
_CAPTION_SUFFIXES = (".txt", ".caption")
_NO_CAPTION = re.compile(r"readme|licen[cs]e|notice|credits", re.IGNORECASE)
# No leading zero and under 1000, so that `01_intro` and `2024_holiday` are ordinary names.
_KOHYA_FOLDER = re.compile(r"([1-9]\d{0,2})_(\D.*|\d+[^\W\d_].*)")
# These start as a TIFF does, but Pillow would find only a thumbnail in them.
_RAW_SUFFIXES = (".arw", ".cr2", ".dng", ".nef", ".pef", ".srw")


@dataclass(frozen=True)
class Reading:
    """A user's choices. A shared caption replaces all others, which are then not read."""

    shared_caption: str | None = None
    caption_column: str | None = None
    image_column: str | None = None
    regularisation: bool = False
    """Of another trainer's dataset file, read the regularisation images instead of the others."""
    references: str | None = None
    """A folder or a column."""
    masks: bool = False
    ignored: tuple[str, ...] = ()
    """Options in another trainer's dataset file."""
    folders: tuple[dict[str, Any], ...] = ()
    """Such a trainer's datasets, which are read in place of a file's."""
    frames: tuple[int, ...] = ()
    """The lengths to which clips are cut. Without any, clips are passed over."""
    fps: int = 0
    windows: int | None = None
    """The most samples that a video gives."""
    display: bool = True
    """Whether videos are read as a player shows them."""
    follows_trainer: bool = True
    """Whether another trainer's files also decide the buckets, and give captions when they only lie in a folder."""


@dataclass(frozen=True)
class Entry:
    image: File | parquet.Cell
    caption: str
    repeats: int = 1
    reference: File | parquet.Cell | None = None
    mask: File | parquet.Cell | None = None
    lines: tuple[str, ...] = ()
    """If they are not just the caption's."""
    mask_channel: str = "any"
    resolutions: tuple[int, ...] = ()
    bucketing: Bucketing | None = None
    cutting: Cutting | None = None
    is_named_by_folder: bool = False
    """Whether the caption is only the name of a folder such as `10_fox`."""


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    """What cannot be used."""
    notes: list[str] = field(default_factory=list)
    """What was left out on purpose, or assumed."""
    information: list[str] = field(default_factory=list)
    """What is just as the user meant it."""
    stray_captions: list[str] = field(default_factory=list)


def _in_one_line(caption: str) -> str:
    return unicodedata.normalize("NFC", " ".join(caption.split()))


def _suffix(file: File) -> str:
    return posixpath.splitext(file.name)[1].lower()


def _stem(file: File) -> str:
    return unicodedata.normalize("NFC", posixpath.splitext(file.name)[0])


def find_entries(dataset: str, reading: Reading, findings: Findings) -> Iterator[Entry]:
    root = find_dataset(dataset)
    root_name = Path(dataset).stem if dataset.lower().endswith(".zip") else root.resolve().name * root.is_dir()
    is_sheet = root.is_file() and root.suffix.lower() in metadata.SUFFIXES
    if is_sheet and not (root.suffix.lower() == ".parquet" and parquet.has_images(File(root.name, str(root)))):
        files = list_files(root.parent, findings.problems)
        sheets, stores = [File(root.name, str(root))], []
    else:
        files = _without_kohyas_extras(_training_split(list_files(root, findings.problems), findings), root, findings)
        stores = [file for file in files if _suffix(file) == ".parquet" and _holds_images(file, findings)]
        sheets = [file for file in files if metadata.is_metadata(file) and file not in stores]
        if configs := [file.name for file in files if _suffix(file) == ".toml" and "/" not in file.name]:
            findings.notes.append(
                f"{some_of(configs)} is not read; to use another trainer's dataset file, give that file as DATA"
            )
    if folder := reference_folder(root, reading.references):  # Its images are paired later, by name.
        files = [file for file in files if not Path(file.path).resolve().is_relative_to(folder)]
        reading = replace(reading, references=None)
    yield from _loose_entries(files, sheets, root_name, reading, findings)
    for store in stores:
        wanted = reading.shared_caption is None
        reference, mask = parquet.paired_columns(store, reading.references, masks=reading.masks)
        for cell, caption in parquet.embedded_images(
            store, reading.image_column, reading.caption_column, captions=wanted, others=(reference, mask)
        ):
            yield Entry(cell, caption, 1, cell.beside(reference), cell.beside(mask))


def _holds_images(file: File, findings: Findings) -> bool:
    try:
        return parquet.has_images(file)
    except InputError as error:
        if metadata.is_metadata(file):
            raise
        findings.problems.append(str(error))
        return False


def _training_split(files: list[File], findings: Findings) -> list[File]:
    """Where a dataset has a `train` split, its test and validation splits are not for training."""

    def is_in(file: File, splits: str) -> bool:
        return bool(
            re.search(rf"(?:^|/)(?:{splits})(?:/|(?:[-_.][^/]*)?\.(?:parquet|tar|tgz|tar\.gz)(?:/|$))", file.name)
        )

    if not any(is_in(file, "train") for file in files):
        return files
    others = {file for file in files if is_in(file, "test|validation|valid|val") and not is_in(file, "train")}
    if others:
        findings.notes.append(f"left out {len(others)} file(s) of the test and validation splits")
    return [file for file in files if file not in others]


def _without_kohyas_extras(files: list[File], root: Path, findings: Findings) -> list[File]:
    """kohya's project folder has the training images in `img`, beside regularisation images and results."""
    projects = {match[1] for file in files if (match := re.match(r"((?:[^/]+/)?)img/\d+_[^/]+/", file.name))}
    extras = {
        file: match
        for file in files
        if (match := re.match(r"((?:[^/]+/)?)(reg|model|log)/", file.name)) and match[1] in projects
    }
    if folders := sorted({match[0] for match in extras.values()}):
        prior = next(
            (
                f"; to use the regularisation images, set prior.data={root / each}"
                for each in folders
                if each.endswith("reg/")
            ),
            "",
        )
        findings.notes.append(f"this is a kohya project, so {', '.join(folders)} are left out{prior}")
    return [file for file in files if file not in extras]


def find_images(
    files: Sequence[File], sheets: Sequence[File], findings: Findings, *, with_clips: bool = False
) -> list[File]:
    """Find images by their extension or else their content. What only looks like part of the dataset is noted."""
    images: list[File] = []
    passed_over: list[File] = []
    for file in files:
        suffix = _suffix(file)
        if suffix in SUFFIXES or (with_clips and suffix in clips.SUFFIXES):
            images.append(file)
        elif suffix == ".zip" or (posixpath.basename(file.name).lower() == "metadata.json" and file not in sheets):
            findings.notes.append(f"did not read {file.name}; such a file is read only when it is given as DATA")
        elif suffix not in (*_CAPTION_SUFFIXES, *metadata.SUFFIXES) and looks_like_image(file.start()):
            is_backup = _stem(file).lower().endswith(tuple(SUFFIXES)) or suffix.endswith("~")
            (passed_over if is_backup or suffix in _RAW_SUFFIXES else images).append(file)
    if passed_over:
        findings.notes.append(
            f"ignored {len(passed_over)} backup or raw file(s): {some_of([f.name for f in passed_over])}"
        )
    return images


def _caption(image: File, listed: str, sidecars: "Sidecars", reading: Reading) -> str:
    if reading.shared_caption is not None or (listed and reading.caption_column):
        return listed
    beside = sidecars.caption(image).strip()
    if listed and beside and _in_one_line(listed) != _in_one_line(beside):
        raise InputError(
            f"{image.name} has one caption in the metadata and another in {sidecars.of(image)[0].name}; "
            "keep one, or choose the metadata's with data.caption_column"
        )
    return listed or beside


def _loose_entries(
    files: Sequence[File], sheets: Sequence[File], root_name: str, reading: Reading, findings: Findings
) -> Iterator[Entry]:
    images = find_images(files, sheets, findings, with_clips=bool(reading.frames))
    sidecars = Sidecars(files, images, reading.caption_column)
    findings.stray_captions += sidecars.strays(images)
    # Beside caption files, a column such as `license` is not the caption.
    guess = not any(_suffix(file) != ".json" for image in images for file in sidecars.of(image))
    listed = metadata.read_metadata(
        sheets, images, reading.caption_column, findings.problems, guess=guess, references=reading.references
    )
    if reading.follows_trainer and not sheets:
        beside = captions_beside(files, images, findings.problems)
        listed.captions = {image: caption for image, caption in beside.items() if not sidecars.of(image)}
    named = find_masks(images, sidecars) - listed.captions.keys()
    if helpers := _find_helpers(images, sidecars) - named - listed.captions.keys() - listed.companions:
        names = some_of(sorted(file.name for file in helpers))
        findings.notes.append(f"left out {len(helpers)} control image(s), which are not training images: {names}")
        images = [image for image in images if image not in helpers]
    others, masks = (named | listed.companions) - listed.captions.keys(), Partners(named, are_masks=True)
    if (
        unused := others
        - {*listed.references.values()}
        - ({*named, *listed.masks.values()} if reading.masks else set())
    ):
        names = some_of(sorted(file.name for file in unused))
        findings.notes.append(f"ignored {len(unused)} mask file(s): {names}; data.masks=true weights the loss by them")
    images = [image for image in images if image not in others]
    if sheets and (unlisted := [image.name for image in images if image not in listed.captions]):
        findings.notes.append(
            f"{len(unlisted)} image(s) are not in the metadata, and are used too: {some_of(unlisted)}"
        )
    for image in images:
        folders = reversed([root_name, *image.name.split("/")[:-1]])
        kohya = next(filter(None, map(_KOHYA_FOLDER.fullmatch, folders)), None)
        try:
            caption = _caption(image, listed.captions.get(image, "").strip(), sidecars, reading)
            mask = listed.masks.get(image) or masks.of(image.name) if reading.masks else None
        except InputError as error:
            findings.problems.append(str(error))
            continue
        name, repeats = (kohya[2], int(kohya[1])) if kohya else ("", 1)
        reference = listed.references.get(image)
        yield Entry(image, caption or name, repeats, reference, mask, is_named_by_folder=bool(name and not caption))


class Sidecars:
    """The files beside an image that share its name."""

    def __init__(self, files: Sequence[File], images: Sequence[File], json_key: str | None) -> None:
        self._json_key = json_key
        self._image_stems = {*map(_stem, images), *(unicodedata.normalize("NFC", each.name) for each in images)}
        self._by_stem: dict[str, list[File]] = defaultdict(list)
        for file in files:
            if _suffix(file) in (*_CAPTION_SUFFIXES, ".json"):
                self._by_stem[_stem(file).casefold()].append(file)

    def of(self, image: File) -> list[File]:
        def named(stem: str) -> list[File]:
            # A name that differs in case counts only if it is no other image's.
            candidates = self._by_stem.get(stem.casefold(), [])
            return [file for file in candidates if _stem(file) == stem or _stem(file) not in self._image_stems]

        return named(unicodedata.normalize("NFC", image.name)) or named(_stem(image))

    def strays(self, images: Sequence[File]) -> list[str]:
        """The caption files that belong to no image."""
        files = {file for group in self._by_stem.values() for file in group if _suffix(file) in _CAPTION_SUFFIXES}
        names = (file.name for file in files.difference(*map(self.of, images)))
        return sorted(name for name in names if not _NO_CAPTION.match(posixpath.basename(name)))

    def caption(self, image: File) -> str:
        plain = [file for file in self.of(image) if _suffix(file) != ".json"]
        records = [file for file in self.of(image) if _suffix(file) == ".json"]
        written = (decode(file.read(MAX_CAPTION_BYTES), file.name).strip() for file in plain)
        texts = {_in_one_line(text): text for text in written if text}
        if records and (self._json_key or not texts):
            return self._json_caption(records[0])
        if len(texts) > 1:
            raise InputError(
                f"{image.name} has different captions in {some_of([file.name for file in plain])}; keep one"
            )
        return next(iter(texts.values()), "")

    def _json_caption(self, file: File) -> str:
        try:
            record = json.loads(decode(file.read(16 << 20), file.name))
        except (ValueError, RecursionError):
            raise InputError(f"{file.name} is not valid JSON") from None
        values = {column_name(key): value for key, value in record.items()} if isinstance(record, dict) else {}
        # Such records hold all sorts of things, so only a well-known key counts.
        return caption_of(values.get(caption_column(list(values), [], self._json_key, file.name) or ""))


def _find_helpers(images: Sequence[File], sidecars: Sidecars) -> set[File]:
    """Return the images that a trainer made, and those in a folder such as `control` that have an image's name."""
    apart = {each for each in images if any(map(CONTROL_FOLDER.fullmatch, each.name.casefold().split("/")[:-1]))}
    names = {posixpath.basename(_stem(each)).casefold() for each in images if each not in apart}

    def is_named_after_one(image: File) -> bool:
        name = posixpath.basename(_stem(image)).casefold()
        return not sidecars.of(image) and bool({name, re.sub(r"_\d+$", "", name)} & names)

    return {each for each in images if is_helper(each.name)} | set(filter(is_named_after_one, apart))


def find_masks(images: Sequence[File], sidecars: Sidecars) -> set[File]:
    """Find images that are named after another and have no caption. `gas_mask.jpg` alone is a photo."""
    stems = {_stem(image).casefold() for image in images}

    def in_mask_folder(stem: str) -> bool:
        return any(map(MASK_FOLDER.fullmatch, stem.split("/")[:-1]))

    names = {posixpath.basename(stem) for stem in stems if not in_mask_folder(stem)}

    def is_mask(stem: str) -> bool:
        base = match[1] if (match := MASK_NAME.fullmatch(stem)) else None
        if is_helper(f"{stem}.png"):  # ai-toolkit keeps a.mask.webp beside a.depth.jpg.
            return base is not None
        if in_mask_folder(stem):
            return posixpath.splitext(posixpath.basename(base or stem))[0] in names or posixpath.basename(stem) in names
        return base is not None and (
            base in stems or posixpath.splitext(base)[0] in stems or stem.endswith("masklabel")
        )

    return {image for image in images if is_mask(_stem(image).casefold()) and not sidecars.of(image)}
