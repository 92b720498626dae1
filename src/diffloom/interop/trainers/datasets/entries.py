"""Finding the images, captions and masks that another trainer's dataset file describes, as that trainer would."""

import itertools
import math
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from diffloom.data import layouts
from diffloom.data.files import MAX_FILE_BYTES, File, list_files
from diffloom.data.layouts import MAX_CAPTION_BYTES, Entry, Findings, Reading, Sidecars, find_images, find_masks
from diffloom.data.pairs import PairedFiles, is_trainer_output
from diffloom.data.paths import locate
from diffloom.data.tables import Row, read_table
from diffloom.data.videos import is_video_file
from diffloom.errors import InputError, some_of
from diffloom.interop.trainers.datasets import kohya_metadata
from diffloom.interop.trainers.datasets.files import is_dataset_file, read_subsets
from diffloom.interop.trainers.datasets.options import Subset
from diffloom.io.text import decode, read_text
from diffloom.io.yaml_files import parse_file

_MAX_WILDCARD_TEXTS = 256
_PATH_COLUMNS = ("image_path", "image_path_0", "video_path")
_WILDCARD = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")


def find_entries(name: str, reading: Reading, findings: Findings) -> Iterator[Entry]:
    """Yield the images of any dataset with their captions: another trainer's dataset file, or a plain layout."""
    if not (reading.folders or is_dataset_file(name)):
        find_captions = kohya_metadata.captions_beside if reading.follows_trainer else None
        yield from layouts.find_entries(name, reading, findings, find_captions)
        return
    subsets = read_subsets(name, reading.ignored, reading.folders)
    path = Path(name).expanduser()
    if not reading.regularisation:
        if no_effect := sorted({key for subset in subsets for key in subset.without_effect}):
            findings.information.append(
                f"these options of the dataset file have no effect in diffloom: {some_of(no_effect, 12)}"
            )
        if count := sum(subset.is_reg for subset in subsets):
            findings.information.append(f"the dataset file's {count} regularisation folder(s) serve as prior.data")
    _require_distinct_folders(subsets, path)
    if not reading.frames and any(subset.has_videos for subset in subsets):
        raise InputError(f"{name} lists videos, which need a video model; give one as the model, or list only images")
    for index, subset in enumerate(subsets):
        if subset.is_reg == reading.regularisation:
            read = _json_lines_entries if subset.is_json_lines else _folder_entries
            bucketing = subset.bucketing(index)
            for entry in read(subset, path, reading, findings):
                yield replace(entry, bucketing=bucketing, window_rule=subset.frame_extraction())


def _require_distinct_folders(subsets: Sequence[Subset], path: Path) -> None:
    """Raise an `InputError` if two different folder paths in a dataset file resolve to the same local folder.

    That happens to absolute paths from another machine, which are matched by their last parts.
    """
    seen: dict[Path, str] = {}
    for written in (subset.folder for subset in subsets if subset.folder and re.match("/|[A-Za-z]:", subset.folder)):
        folder = locate(written, path).resolve()
        name = posixpath.normpath(written.replace("\\", "/")).casefold()
        if seen.setdefault(folder, name) != name and not Path(written).exists():
            raise InputError(f"{written!r} and another folder in {path} would both be {folder}; give relative paths")


def _folder_entries(subset: Subset, path: Path, reading: Reading, findings: Findings) -> Iterator[Entry]:
    """Yield the images in one folder of a dataset file, with captions from its metadata file or from caption files."""

    def images_in(written: str) -> list[File]:
        return find_images(list_files(locate(written, path), findings.problems), findings)

    listing = locate(subset.listing, path) if subset.listing else None
    folder = listing.parent if listing and not subset.folder else locate(subset.folder, path)
    if folder.is_file():  # ai-toolkit's dataset_path may be the metadata file itself.
        listing = folder
        folder = folder.parent
    listed = parse_file(listing) if listing else None
    if listed is not None and not kohya_metadata.is_kohya_metadata(listed):
        raise InputError(f"{listing} should map each image to its caption or tags, as kohya's meta_cap.json does")
    is_recursive = listed or subset.has_subfolders
    files = [file for file in list_files(folder, findings.problems) if is_recursive or "/" not in file.name]
    with_videos = bool(reading.frames) and (subset.has_videos or not subset.has_only_listed_media)
    images = find_images(files, findings, with_videos=with_videos)
    if subset.has_videos and subset.trainer == "musubi":
        images = [image for image in images if is_video_file(image)]
    sidecars = Sidecars(files, images)
    by_name = {file.name.casefold(): file for file in files}
    captions = dict.fromkeys(images, "")
    if listed:
        captions = kohya_metadata.listed_captions(listed, images, folder, findings.problems)
    named_masks = find_masks(images, sidecars)
    masks = PairedFiles(images_in(subset.masks) if reading.masks and subset.masks else named_masks, are_masks=True)
    references = PairedFiles(
        images_in(subset.references) if subset.references else (), numbered_after=[image.name for image in images]
    )
    caption_suffixes = {Path(name).suffix for name in by_name} & {".caption", ".txt"}
    if subset.trainer and subset.caption_extension == ".caption" and caption_suffixes == {".txt"}:
        findings.notes.append(
            f'as in kohya, the .txt files in {folder.name} are not read; for that, set caption_extension = ".txt"'
        )
    uncaptioned = []
    left_out = []
    for image, caption in captions.items():
        if image in named_masks or (not listed and is_trainer_output(image.name)):
            if not (reading.masks and image in named_masks):
                left_out.append(image.name)
            continue
        with findings.recording_problems():
            if not listed and reading.shared_caption is None:
                beside = _read_caption(image, subset, path, sidecars, by_name)
                if beside is None and subset.trainer == "musubi":
                    uncaptioned.append(image.name)
                    continue
                caption = beside or ""
            entry = _entry(replace(image, name=f"{folder.resolve().name}/{image.name}"), caption, subset)
            if reading.masks:
                entry = _with_mask(entry, image.name, subset, masks)
            reference = references.find(image.name)
            if subset.references and not reference:
                raise InputError(f"{image.name} has no source image in {subset.references}; add one of the same name")
            yield replace(entry, reference=reference)
    findings.note_files("left out {count} mask(s) or control image(s): {names}", left_out)
    findings.note_files("as in musubi-tuner, files without a caption are left out: {names}", uncaptioned)


def _with_mask(entry: Entry, name: str, subset: Subset, masks: PairedFiles) -> Entry:
    """Add the loss mask of the image `name` to its entry, with the channel in which the trainer reads the weights."""
    if subset.has_alpha_masks and not subset.masks:
        return replace(entry, mask=entry.image, mask_channel="alpha")
    mask = masks.find(name)
    if subset.masks and subset.trainer == "kohya":
        if not mask:
            raise InputError(f"{name} has no mask in {subset.masks}; add one of the same name")
        return replace(entry, mask=mask, mask_channel="red")
    return replace(entry, mask=mask, mask_channel="alpha" if subset.has_alpha_masks else "any")


def _read_caption(image: File, subset: Subset, path: Path, sidecars: Sidecars, files: Mapping[str, File]) -> str | None:
    """Return an image's caption, or None if the trainer would find no file with the subset's caption extension."""
    stem = posixpath.splitext(image.name)[0]
    if subset.caption_source == "filename":
        return posixpath.basename(stem)
    if subset.caption_source == "concept":
        return read_text(locate(subset.caption_file, path), MAX_CAPTION_BYTES).strip()
    if not subset.caption_extension:
        return sidecars.caption(image)
    if file := files.get(f"{stem}.{subset.caption_extension.lstrip('.')}".casefold()):
        return decode(file.read(MAX_CAPTION_BYTES), file.name).strip()
    return None if subset.trainer else sidecars.caption(image)


def _entry(image: File, caption: str, subset: Subset) -> Entry:
    """Return an image's entry, with the subset's default caption, wildcards, prefix and suffix applied."""
    caption = caption or subset.default_caption
    lines = list(filter(str.strip, caption.split("\n"))) or [""]
    if subset.has_wildcards:
        lines = _expand_wildcards(lines, image.name)
    if subset.has_wildcards or subset.trainer == "kohya":
        caption = lines[0]
    caption, *lines = (f"{subset.caption_prefix} {text} {subset.caption_suffix}" for text in (caption, *lines))
    return Entry(image, caption, subset.repeats, lines=tuple(lines), resolutions=tuple(subset.values_of("resolution")))


def _expand_wildcards(lines: Sequence[str], name: str) -> list[str]:
    """Expand kohya's `{red|grey}` wildcards in a caption's lines into all possible captions.

    Captions are repeated so that each line is equally likely to be sampled.
    """

    def alternatives(piece: str) -> list[str]:
        if piece in ("{{", "}}"):
            return [piece[0]]
        return piece[1:-1].split("|") if _WILDCARD.fullmatch(piece) else [piece]

    choices = [list(map(alternatives, _WILDCARD.split(line))) for line in lines]
    counts = [math.prod(map(len, line)) for line in choices]
    texts_per_line = math.lcm(*counts)
    if texts_per_line * len(lines) > max(_MAX_WILDCARD_TEXTS, len(lines)):
        raise InputError(f"the wildcards in the caption of {name} give over {_MAX_WILDCARD_TEXTS} texts; use fewer")
    return [
        "".join(pieces)
        for line, count in zip(choices, counts, strict=True)
        for pieces in [*itertools.product(*line)] * (texts_per_line // count)
    ]


def _read_json_lines(listing: Path) -> list[Row]:
    return read_table(read_text(listing, MAX_FILE_BYTES), str(listing), _PATH_COLUMNS)


def lists_references(subset: Subset, path: Path) -> bool:
    """Return whether a dataset's images are listed in a JSON Lines file that names source images (`control_path`)."""
    rows = _read_json_lines(locate(subset.listing, path)) if subset.is_json_lines else []
    return any(key.startswith("control_path") for _, row in rows for key in row)


def _json_lines_entries(subset: Subset, path: Path, reading: Reading, findings: Findings) -> Iterator[Entry]:
    """Yield the entries of a JSON Lines file with `image_path` or `video_path`, `caption`, and maybe `control_path`."""
    listing = locate(subset.listing, path)
    folders = [path.parent, locate(subset.folder, path)] if subset.folder else [path.parent]

    def file_at(written: object) -> File:
        found = locate(str(written), listing, *folders)
        return File(f"{found.resolve().parent.name}/{found.name}", str(found))

    for number, row in _read_json_lines(listing):
        try:
            sources = [value for key, value in row.items() if key.startswith("control_path") and value]
            if not (paths := [row[column] for column in _PATH_COLUMNS if row.get(column)]):
                raise InputError(f"it has no {'video_path' if subset.has_videos else 'image_path'}; add one")
            if len(sources) > 1:
                raise InputError(f"it has {len(sources)} source images, and diffloom trains an edit with one; keep one")
            entry = _entry(file_at(paths[0]), kohya_metadata.caption_and_tags(row), subset)
            if reading.masks and subset.has_alpha_masks:
                entry = replace(entry, mask=entry.image, mask_channel="alpha")
            yield replace(entry, reference=file_at(sources[0]) if sources else None)
        except InputError as error:
            findings.problems.append(f"{listing.name}, line {number}: {error}")
