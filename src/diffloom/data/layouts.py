"""Finding the images, captions and masks among a dataset's files, in whichever of the common layouts they are."""

import json
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diffloom.data import metadata, parquet, videos
from diffloom.data.buckets import BucketRule
from diffloom.data.files import File, find_dataset, list_files
from diffloom.data.images import SUFFIXES, looks_like_image
from diffloom.data.pairs import CONTROL_FOLDER, MASK_FOLDER, MASK_NAME, PairedFiles, is_trainer_output, reference_folder
from diffloom.data.tables import caption_column, caption_of, column_name
from diffloom.errors import InputError, some_of
from diffloom.io.text import decode

CaptionFinder = Callable[[Sequence[File], Sequence[File], list[str]], dict[File, str]]
"""A function that finds captions in a further format, given a folder's files, its images and the list of problems."""
MAX_CAPTION_BYTES = 64 << 10
_CAPTION_SUFFIXES = (".txt", ".caption")
_NOT_A_CAPTION = re.compile(r"readme|licen[cs]e|notice|credits", re.IGNORECASE)
# A folder such as `10_fox`. The number has no leading zero and is under 1000, unlike in `01_intro` or `2024_holiday`.
_REPEATS_FOLDER = re.compile(r"([1-9]\d{0,2})_(\D.*|\d+[^\W\d_].*)")
# Raw photos start as a TIFF does, but Pillow would find only a thumbnail in them.
_RAW_SUFFIXES = (".arw", ".cr2", ".dng", ".nef", ".pef", ".srw")


@dataclass(frozen=True)
class Reading:
    """The user's options for reading a dataset."""

    shared_caption: str | None = None
    """One caption for all images. The dataset's own captions are then not read."""
    caption_column: str | None = None
    image_column: str | None = None
    regularisation: bool = False
    """Whether to read the regularisation images of another trainer's dataset file, instead of its training images."""
    references: str | None = None
    """The folder or column that holds the source images for training an edit."""
    masks: bool = False
    ignored: tuple[str, ...] = ()
    """The options to leave out of another trainer's dataset file."""
    folders: tuple[dict[str, Any], ...] = ()
    """The datasets in another trainer's config, which are read in place of a dataset file."""
    frames: tuple[int, ...] = ()
    """The numbers of frames to which videos are cut. If there are none, videos are skipped."""
    fps: int = 0
    windows: int | None = None
    """The maximum number of training windows to take from one video."""
    display: bool = True
    """Whether videos are read as a player shows them, rather than as they are stored."""
    follows_trainer: bool = True
    """Whether to follow another trainer's buckets, and to take captions from its metadata file in a plain folder."""


@dataclass(frozen=True)
class Entry:
    """An image or video that was found in a dataset and is not yet checked. The fields are as in `Sample`."""

    image: File | parquet.Cell
    caption: str
    repeats: int = 1
    reference: File | parquet.Cell | None = None
    mask: File | parquet.Cell | None = None
    lines: tuple[str, ...] = ()
    """The alternative captions, if they are not simply the lines of `caption`."""
    mask_channel: str = "any"
    resolutions: tuple[int, ...] = ()
    bucketing: BucketRule | None = None
    window_rule: videos.WindowRule | None = None
    is_named_by_folder: bool = False
    """Whether the caption is only the name of a folder such as `10_fox`."""


@dataclass
class Findings:
    """The messages for the user that are collected while a dataset is read."""

    problems: list[str] = field(default_factory=list)
    """Errors about files and rows that cannot be used."""
    notes: list[str] = field(default_factory=list)
    """Warnings about what was left out on purpose, or assumed."""
    information: list[str] = field(default_factory=list)
    """Remarks on things that work as the user most likely meant."""
    stray_captions: list[str] = field(default_factory=list)
    """The names of the caption files that belong to no image."""

    def note_files(self, template: str, names: Sequence[str]) -> None:
        """Add a warning about some files, if there are any. The template may use `{count}` and `{names}`."""
        if names:
            self.notes.append(template.format(count=len(names), names=some_of(names)))

    @contextmanager
    def recording_problems(self) -> Iterator[None]:
        """Add an `InputError` from the block to `problems` instead of raising it, so that all are reported at once."""
        try:
            yield
        except InputError as error:
            self.problems.append(str(error))


def _stem(file: File) -> str:
    return unicodedata.normalize("NFC", posixpath.splitext(file.name)[0])


def find_entries(
    dataset: str, reading: Reading, findings: Findings, find_captions: CaptionFinder | None = None
) -> Iterator[Entry]:
    """Yield the images of a folder, archive, table or Hub dataset with their captions.

    `find_captions` is asked for further captions if the dataset has no table of them.
    """
    root = find_dataset(dataset)
    root_file = File(root.name, str(root))
    image_tables = []
    if root.is_file() and root_file.suffix in metadata.SUFFIXES and not parquet.has_images(root_file):
        files = list_files(root.parent, findings.problems)
        caption_tables = [root_file]
    else:
        files = _training_split(list_files(root, findings.problems), findings)
        files = _without_kohya_project_extras(files, root, findings)
        image_tables = [file for file in files if _is_image_table(file, findings)]
        caption_tables = [file for file in files if metadata.is_metadata(file) and file not in image_tables]
        findings.note_files(
            "{names} is not read; to use another trainer's dataset file, give that file as DATA",
            [file.name for file in files if file.suffix == ".toml" and "/" not in file.name],
        )
    if folder := reference_folder(root, reading.references):  # The images in it are paired later, by name.
        files = [file for file in files if not Path(file.path).resolve().is_relative_to(folder)]
        reading = replace(reading, references=None)
    root_name = root.resolve().name if root.is_dir() else ""
    if dataset.lower().endswith(".zip"):
        root_name = Path(dataset).stem
    yield from _file_entries(files, caption_tables, root_name, reading, findings, find_captions)
    for table in image_tables:
        reference, mask = parquet.paired_columns(table, reading.references, masks=reading.masks)
        for cell, caption in parquet.embedded_images(
            table,
            reading.image_column,
            reading.caption_column,
            with_captions=reading.shared_caption is None,
            other_columns=(reference, mask),
        ):
            yield Entry(cell, caption, reference=cell.in_column(reference), mask=cell.in_column(mask))


def _is_image_table(file: File, findings: Findings) -> bool:
    """Return whether a file is a Parquet table with images inside. A damaged table of captions raises an error."""
    with nullcontext() if metadata.is_metadata(file) else findings.recording_problems():
        return parquet.has_images(file)
    return False


def _training_split(files: list[File], findings: Findings) -> list[File]:
    """Leave out the test and validation splits of a dataset that has a `train` split."""

    def in_split(names: str) -> set[File]:
        pattern = rf"(?:^|/)(?:{names})(?:/|(?:[-_.][^/]*)?\.(?:parquet|tar|tgz|tar\.gz)(?:/|$))"
        return {file for file in files if re.search(pattern, file.name)}

    training = in_split("train")
    held_out = in_split("test|validation|valid|val") - training if training else set()
    findings.note_files("left out {count} file(s) of the test and validation splits", [file.name for file in held_out])
    return [file for file in files if file not in held_out]


def _without_kohya_project_extras(files: list[File], root: Path, findings: Findings) -> list[File]:
    """Leave out the `reg`, `model` and `log` folders of a kohya project, whose training images are in `img`."""
    projects = {match[1] for file in files if (match := re.match(r"((?:[^/]+/)?)img/\d+_[^/]+/", file.name))}
    candidates = sorted(f"{project}{name}/" for project in projects for name in ("reg", "model", "log"))
    extras = tuple(folder for folder in candidates if any(file.name.startswith(folder) for file in files))
    if extras:
        priors = [root / folder for folder in extras if folder.endswith("reg/")]
        advice = f"; to use the regularisation images, set prior.data={priors[0]}" if priors else ""
        findings.notes.append(f"this is a kohya project, so {', '.join(extras)} are left out{advice}")
    return [file for file in files if not file.name.startswith(extras)]


def find_images(
    files: Sequence[File], findings: Findings, *, tables: Sequence[File] = (), with_videos: bool = False
) -> list[File]:
    """Return the files that are images, judging by their extension or content.

    Skipped files that the user may expect to be read, such as zips and backups, get a warning in `findings`.
    """
    images = []
    skipped = []
    for file in files:
        suffix = file.suffix
        if suffix in SUFFIXES or (with_videos and suffix in videos.SUFFIXES):
            images.append(file)
        elif suffix == ".zip" or (posixpath.basename(file.name).lower() == "metadata.json" and file not in tables):
            findings.notes.append(f"did not read {file.name}; such a file is read only when it is given as DATA")
        elif suffix not in (*_CAPTION_SUFFIXES, *metadata.SUFFIXES) and looks_like_image(file.first_bytes()):
            is_backup = _stem(file).lower().endswith(tuple(SUFFIXES)) or suffix.endswith("~")
            if is_backup or suffix in _RAW_SUFFIXES:
                skipped.append(file.name)
            else:
                images.append(file)
    findings.note_files("ignored {count} backup or raw file(s): {names}", skipped)
    return images


def _file_entries(
    files: Sequence[File],
    tables: Sequence[File],
    root_name: str,
    reading: Reading,
    findings: Findings,
    find_captions: CaptionFinder | None,
) -> Iterator[Entry]:
    """Yield the images that are files of their own, with captions from `tables`, caption files or folder names."""
    images = find_images(files, findings, tables=tables, with_videos=bool(reading.frames))
    sidecars = Sidecars(files, images, reading.caption_column)
    findings.stray_captions += sidecars.strays(images)
    # If there are caption files, a table's column such as `license` is not the caption.
    guess = not any(sidecars.text_files(image) for image in images)
    listed = metadata.read_metadata(
        tables, images, reading.caption_column, findings.problems, guess=guess, references=reading.references
    )
    if find_captions and not tables:
        found = find_captions(files, images, findings.problems)
        listed.captions = {image: caption for image, caption in found.items() if not sidecars.of(image)}
    named_masks = find_masks(images, sidecars) - listed.captions.keys()
    companions = (named_masks | listed.companions) - listed.captions.keys()
    controls = _find_control_images(images, sidecars) - companions - listed.captions.keys()
    findings.note_files(
        "left out {count} control image(s), which are not training images: {names}",
        sorted(file.name for file in controls),
    )
    used_masks = {*named_masks, *listed.masks.values()} if reading.masks else set()
    findings.note_files(
        "ignored {count} mask file(s): {names}; data.masks=true weights the loss by them",
        sorted(file.name for file in companions - set(listed.references.values()) - used_masks),
    )
    images = [image for image in images if image not in companions and image not in controls]
    if tables:
        findings.note_files(
            "{count} image(s) are not in the metadata, and are used too: {names}",
            [image.name for image in images if image not in listed.captions],
        )
    masks = PairedFiles(named_masks, are_masks=True)
    for image in images:
        folder_caption, repeats = _parse_repeats_folder([root_name, *image.name.split("/")[:-1]])
        with findings.recording_problems():
            caption = _choose_caption(image, listed.captions.get(image, "").strip(), sidecars, reading)
            yield Entry(
                image,
                caption or folder_caption,
                repeats,
                reference=listed.references.get(image),
                mask=(listed.masks.get(image) or masks.find(image.name)) if reading.masks else None,
                is_named_by_folder=bool(folder_caption and not caption),
            )


def _parse_repeats_folder(folders: Sequence[str]) -> tuple[str, int]:
    """Return the caption and the repeats that the innermost folder such as `10_fox` gives, if there is one."""
    match = next(filter(None, map(_REPEATS_FOLDER.fullmatch, reversed(folders))), None)
    return (match[2], int(match[1])) if match else ("", 1)


def _choose_caption(image: File, listed: str, sidecars: "Sidecars", reading: Reading) -> str:
    """Return an image's caption, from the metadata table (`listed`) or else from its caption file.

    Two different captions are an error, unless the user has chosen the table's column.
    """
    if reading.shared_caption is not None or (listed and reading.caption_column):
        return listed
    beside = sidecars.caption(image).strip()
    if listed and beside and tidy_caption(listed) != tidy_caption(beside):
        raise InputError(
            f"{image.name} has one caption in the metadata and another in {sidecars.of(image)[0].name}; "
            "keep one, or choose the metadata's with data.caption_column"
        )
    return listed or beside


def tidy_caption(caption: str) -> str:
    """Return a caption as one line, without the byte-order marks that joining files leaves inside it."""
    return unicodedata.normalize("NFC", " ".join(caption.replace("\ufeff", "").split()))


class Sidecars:
    """An index of the caption files that are named after images, such as `fox.txt` or `fox.png.json` for `fox.png`."""

    def __init__(self, files: Sequence[File], images: Sequence[File], json_key: str | None = None) -> None:
        self._json_key = json_key
        self._image_stems = {*map(_stem, images), *(unicodedata.normalize("NFC", image.name) for image in images)}
        self._by_stem: dict[str, list[File]] = defaultdict(list)
        for file in files:
            if file.suffix in (*_CAPTION_SUFFIXES, ".json"):
                self._by_stem[_stem(file).casefold()].append(file)

    def of(self, image: File) -> list[File]:
        """Return an image's caption files.

        A file whose name differs in letter case counts only if it matches no other image exactly.
        """

        def named(stem: str) -> list[File]:
            candidates = self._by_stem.get(stem.casefold(), [])
            return [file for file in candidates if _stem(file) == stem or _stem(file) not in self._image_stems]

        return named(unicodedata.normalize("NFC", image.name)) or named(_stem(image))

    def text_files(self, image: File) -> list[File]:
        """Return those of an image's caption files that are plain text, and not JSON."""
        return [file for file in self.of(image) if file.suffix != ".json"]

    def strays(self, images: Sequence[File]) -> list[str]:
        """Return the names of the caption files that belong to no image."""
        files = {file for group in self._by_stem.values() for file in group if file.suffix in _CAPTION_SUFFIXES}
        names = (file.name for file in files.difference(*map(self.of, images)))
        return sorted(name for name in names if not _NOT_A_CAPTION.match(posixpath.basename(name)))

    def caption(self, image: File) -> str:
        """Read an image's caption from its text file, or else from its JSON file. Return "" if it has none."""
        text_files = self.text_files(image)
        json_files = [file for file in self.of(image) if file.suffix == ".json"]
        texts = (decode(file.read(MAX_CAPTION_BYTES), file.name).strip() for file in text_files)
        distinct = {tidy_caption(text): text for text in texts if text}
        if json_files and (self._json_key or not distinct):
            return self._json_caption(json_files[0])
        if len(distinct) > 1:
            names = some_of([file.name for file in text_files])
            raise InputError(f"{image.name} has different captions in {names}; keep one")
        return next(iter(distinct.values()), "")

    def _json_caption(self, file: File) -> str:
        try:
            record = json.loads(decode(file.read(16 << 20), file.name))
        except (ValueError, RecursionError):
            raise InputError(f"{file.name} is not valid JSON; correct or remove it") from None
        values = {column_name(key): value for key, value in record.items()} if isinstance(record, dict) else {}
        # Such files hold all sorts of text, so only a well-known key counts as the caption.
        return caption_of(values.get(caption_column(list(values), [], self._json_key, file.name) or ""))


def _find_control_images(images: Sequence[File], sidecars: Sidecars) -> set[File]:
    """Return the control images among a dataset's images.

    These are the ones that a trainer generated, and those in a folder such as `control` that have no caption and share
    their name with an image outside it.
    """
    in_control_folder = {
        image for image in images if any(map(CONTROL_FOLDER.fullmatch, image.name.casefold().split("/")[:-1]))
    }
    names = {posixpath.basename(_stem(image)).casefold() for image in images if image not in in_control_folder}

    def is_named_after_another(image: File) -> bool:
        name = posixpath.basename(_stem(image)).casefold()
        return not sidecars.of(image) and (name in names or re.sub(r"_\d+$", "", name) in names)

    generated = {image for image in images if is_trainer_output(image.name)}
    return generated | set(filter(is_named_after_another, in_control_folder))


def find_masks(images: Sequence[File], sidecars: Sidecars) -> set[File]:
    """Return the images that are masks: those named after another, as `fox_mask.png` is, and without a caption.

    `gas_mask.jpg` is a photo, unless there is also an image named `gas`.
    """
    stems = {_stem(image).casefold() for image in images}

    def in_mask_folder(stem: str) -> bool:
        return any(map(MASK_FOLDER.fullmatch, stem.split("/")[:-1]))

    names = {posixpath.basename(stem) for stem in stems if not in_mask_folder(stem)}

    def is_mask(stem: str) -> bool:
        base = match[1] if (match := MASK_NAME.fullmatch(stem)) else None
        if is_trainer_output(f"{stem}.png"):  # ai-toolkit keeps a.mask.webp beside a.depth.jpg.
            return base is not None
        if in_mask_folder(stem):
            return posixpath.splitext(posixpath.basename(base or stem))[0] in names or posixpath.basename(stem) in names
        return base is not None and (
            base in stems or posixpath.splitext(base)[0] in stems or stem.endswith("masklabel")
        )

    return {image for image in images if is_mask(_stem(image).casefold()) and not sidecars.of(image)}
