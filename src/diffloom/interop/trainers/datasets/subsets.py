"""The images, captions and settings of another trainer's dataset file, each as that trainer means it."""

import itertools
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diffloom.data.files import MAX_FILE_BYTES, File, list_files
from diffloom.data.layouts import MAX_CAPTION_BYTES, Entry, Findings, Reading, Sidecars, find_images, find_masks
from diffloom.data.pairs import Partners, is_helper
from diffloom.data.paths import locate
from diffloom.data.tables import read_table
from diffloom.data.videos import is_video_file
from diffloom.errors import InputError, some_of
from diffloom.interop.trainers.datasets.files import (
    ALL,
    Record,
    Subset,
    is_dataset_file,
    lists_captions,
    parse_file,
    read_subsets,
)
from diffloom.interop.trainers.datasets.kohya_metadata import caption_and_tags, listed_captions
from diffloom.io.text import decode, read_text

OWN_FOR_PRIORS = ("flip", "crop", "shuffle_tags", "tag_dropout", "keep_tags", "caption_dropout")
"""The `data` settings in which regularisation images may differ from the others."""
_JOINED = ("resolution", "data.frames")
"""A run takes all the values that its folders have for these."""
_MOST_WILDCARD_TEXTS = 256
_PATH_COLUMNS = ("image_path", "image_path_0", "video_path")
_WILDCARD = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")


@dataclass
class ImpliedSettings:
    """What a dataset file asks of the run, by the names of diffloom's settings."""

    values: dict[str, Any] = field(default_factory=dict)
    conflicts: dict[str, str] = field(default_factory=dict)
    """For each setting of which the file asks several values, a sentence that says so."""
    notes: list[str] = field(default_factory=list)
    unsupported: str | None = None
    """A sentence on the options that change what is learnt, and that diffloom lacks."""


def implied_settings(name: str, ignored: Collection[str] = (), folders: Sequence[Record] = ()) -> ImpliedSettings:
    found, subsets = ImpliedSettings(), read_subsets(name, ignored, folders)
    asked: dict[str, list[tuple[str, list[Any]]]] = defaultdict(list)
    of_priors: dict[str, list[tuple[str, list[Any]]]] = defaultdict(list)
    for subset in subsets:
        for key, pair in subset.settings.items():
            (of_priors if subset.is_reg and key not in _JOINED else asked)[key].append(pair)
        if source := subset.references or (
            "control_path" if _lists_references(subset, Path(name).expanduser()) else None
        ):
            found.values["data.references"] = source
    for key, pairs in (of_priors | asked).items():
        theirs = next((their_name for their_name, _ in pairs if their_name), None)
        values = list(dict.fromkeys(value for _, each in pairs for value in each))
        if len(values) > 1 and key in _JOINED:
            found.values[key] = sorted(values)
        elif len(values) > 1:
            found.conflicts[key] = (
                f"{name} has several values for {theirs} ({some_of(values, 5)}), but a run has one; "
                f"choose it, as in {key}={str(values[-1]).lower() if isinstance(values[-1], bool) else values[-1]}"
            )
        elif theirs:
            found.values[key] = values if key == "data.frames" else values[0]
        if len(values) == 1 and any(each != values for _, each in of_priors.get(key, ())):
            _keep_for_priors(found, key, [value for _, each in of_priors[key] for value in each])
    if "data.references" in found.values and not all(each.references or each.listing for each in subsets):
        found.unsupported = f"only some datasets in {name} have source images, but an edit needs one for every image"
    if lacking := list(dict.fromkeys(key for subset in subsets for key in subset.unsupported)):
        found.unsupported = (
            f"{name} uses {some_of(lacking, 20)}, which would change what is learnt, and which diffloom cannot do; to "
            "train without such options, remove them from the file or set "
            f"data.ignore={','.join([*ignored, *lacking[:20]])}"
        )
    return found


def _keep_for_priors(found: ImpliedSettings, key: str, values: list[Any]) -> None:
    """Store the regularisation images' value of a setting in `prior.own`, or note that they get the run's."""
    name = key.removeprefix("data.")
    if name in OWN_FOR_PRIORS and all(each == values[0] for each in values):
        found.values.setdefault("prior.own", {})[name] = values[0]
    else:
        found.notes.append(f"the regularisation images get the other images' {key}, since a run has one")


def has_regularisation(name: str, folders: Sequence[Record] = ()) -> bool:
    return bool(folders or is_dataset_file(name)) and any(each.is_reg for each in read_subsets(name, [ALL], folders))


def find_entries(name: str, reading: Reading, findings: Findings) -> Iterator[Entry]:
    subsets, path = read_subsets(name, reading.ignored, reading.folders), Path(name).expanduser()
    if not reading.regularisation and (idle := sorted({key for each in subsets for key in each.without_effect})):
        findings.information.append(
            f"these options of the dataset file have no effect in diffloom: {some_of(idle, 12)}"
        )
    if not reading.regularisation and (count := sum(subset.is_reg for subset in subsets)):
        findings.information.append(f"the dataset file's {count} regularisation folder(s) serve as prior.data")
    _require_distinct_folders(subsets, path)
    if not reading.frames and any(subset.has_videos for subset in subsets):
        raise InputError(f"{name} lists videos, which need a video model; name one")
    for number, subset in enumerate(subsets):
        if subset.is_reg == reading.regularisation:
            read = _entries_of_lines if subset.is_json_lines else _entries_of_folder
            bucketing = subset.bucketing(number)
            for entry in read(subset, path, reading, findings):
                yield replace(entry, bucketing=bucketing, cutting=subset.cutting)


def _require_distinct_folders(subsets: Sequence[Subset], path: Path) -> None:
    """Two paths from another machine may end alike."""
    found: dict[Path, str] = {}
    for written in (each.folder for each in subsets if each.folder and re.match("/|[A-Za-z]:", each.folder)):
        place, name = locate(written, path).resolve(), posixpath.normpath(written.replace("\\", "/")).casefold()
        if found.setdefault(place, name) != name and not Path(written).exists():
            raise InputError(f"{written!r} and another folder in {path} would both be {place}; give relative paths")


def _entries_of_folder(subset: Subset, path: Path, reading: Reading, findings: Findings) -> Iterator[Entry]:
    listing = locate(subset.listing, path) if subset.listing else None
    folder = listing.parent if listing and not subset.folder else locate(subset.folder, path)
    if folder.is_file():  # ai-toolkit's dataset_path may be the list itself.
        listing, folder = folder, folder.parent
    if (listed := listing and parse_file(listing)) is not None and not lists_captions(listed):
        raise InputError(f"{listing} should map each image to its caption or tags")
    files = [
        each
        for each in list_files(folder, findings.problems)
        if listed or subset.has_subfolders or "/" not in each.name
    ]
    images = find_images(files, (), findings, with_clips=bool(reading.frames))
    if subset.has_videos and subset.trainer == "musubi":
        images = [each for each in images if is_video_file(each)]
    sidecars, by_name = Sidecars(files, images, None), {file.name.casefold(): file for file in files}
    captions = listed_captions(listed, images, folder, findings.problems) if listed else dict.fromkeys(images, "")
    named = find_masks(images, sidecars)
    masks, references = (
        find_images(list_files(locate(each, path), findings.problems), (), findings) if each else None
        for each in (reading.masks and subset.masks, subset.references)
    )
    partners = Partners(named if masks is None else masks, are_masks=True)
    sources = Partners(references or (), numbered_after=[each.name for each in images])
    uncaptioned, helpers, suffixes = [], [], {Path(name).suffix for name in by_name}
    if subset.trainer and subset.extension == ".caption" and suffixes & {".caption", ".txt"} == {".txt"}:
        findings.notes.append(
            f'as in kohya, the .txt files in {folder.name} are not read; for that, set caption_extension = ".txt"'
        )
    for image, caption in captions.items():
        if image in named or (not listed and is_helper(image.name)):
            helpers += [image.name] * (image not in named or not reading.masks)
            continue
        try:
            if not listed and reading.shared_caption is None:
                own = _own_caption(image, subset, path, sidecars, by_name)
                if own is None and subset.trainer == "musubi" and subset.extension:
                    uncaptioned.append(image.name)
                    continue
                caption = own or ""
            entry = _entry(replace(image, name=f"{folder.resolve().name}/{image.name}"), caption, subset)
            if reading.masks and subset.has_alpha_masks and masks is None:
                entry = replace(entry, mask=entry.image, mask_channel="alpha")
            elif reading.masks:
                entry = replace(entry, mask=partners.of(image.name), mask_channel=_mask_channel(subset))
                if masks is not None and subset.trainer == "kohya" and not entry.mask:
                    raise InputError(f"{image.name} has no mask in {subset.masks}")
            if references is not None and not (entry := replace(entry, reference=sources.of(image.name))).reference:
                raise InputError(f"{image.name} has no source image in {subset.references}")
            yield entry
        except InputError as error:
            findings.problems.append(str(error))
    if helpers:
        findings.notes.append(f"left out {len(helpers)} mask(s) or control image(s): {some_of(helpers)}")
    if uncaptioned:
        findings.notes.append(f"as in musubi-tuner, files without a caption are left out: {some_of(uncaptioned)}")


def _mask_channel(subset: Subset) -> str:
    """Return where the masks in a subset's own folder of masks have their weights."""
    if subset.masks and subset.trainer == "kohya":
        return "red"
    return "alpha" if subset.masks and subset.has_alpha_masks else "any"


def _own_caption(image: File, subset: Subset, path: Path, sidecars: Sidecars, files: Mapping[str, File]) -> str | None:
    stem = posixpath.splitext(image.name)[0]
    if subset.caption_source == "filename":
        return posixpath.basename(stem)
    if subset.caption_source == "concept":
        return read_text(locate(subset.caption_file, path), MAX_CAPTION_BYTES).strip()
    if not subset.extension:
        return sidecars.caption(image)
    if own := files.get(f"{stem}.{subset.extension.lstrip('.')}".casefold()):
        return decode(own.read(MAX_CAPTION_BYTES), own.name).strip()
    return None if subset.trainer else sidecars.caption(image)


def _entry(image: File, caption: str, subset: Subset) -> Entry:
    caption = caption or subset.default_caption
    lines = list(filter(str.strip, caption.split("\n"))) or [""]
    if subset.trainer == "kohya" and not subset.has_wildcards:
        caption = lines[0]
    if subset.has_wildcards:
        lines = _expanded(lines, image.name)
        caption = lines[0]
    whole, *lines = (f"{subset.prefix} {text} {subset.suffix}" for text in (caption, *lines))
    resolutions = subset.values_of("resolution")
    return Entry(image, whole, subset.repeats, lines=tuple(lines), resolutions=tuple(resolutions))


def _expanded(lines: Sequence[str], name: str) -> list[str]:
    """List the texts that kohya's `{red|grey}` wildcards give, so that each line is as likely as any other."""

    def options(piece: str) -> list[str]:
        return (
            [piece[0]] if piece in ("{{", "}}") else piece[1:-1].split("|") if _WILDCARD.fullmatch(piece) else [piece]
        )

    choices = [list(map(options, _WILDCARD.split(line))) for line in lines]
    counts = [math.prod(map(len, each)) for each in choices]
    if (each_line := math.lcm(*counts)) * len(lines) > max(_MOST_WILDCARD_TEXTS, len(lines)):
        raise InputError(f"the wildcards in the caption of {name} give over {_MOST_WILDCARD_TEXTS} texts; use fewer")
    return [
        "".join(pieces)
        for own, count in zip(choices, counts, strict=True)
        for pieces in [*itertools.product(*own)] * (each_line // count)
    ]


def _rows(subset: Subset, path: Path) -> tuple[Path, list[tuple[int, dict[str, Any]]]]:
    listing = locate(subset.listing, path)
    return listing, read_table(read_text(listing, MAX_FILE_BYTES), str(listing), _PATH_COLUMNS)


def _lists_references(subset: Subset, path: Path) -> bool:
    return subset.is_json_lines and any(
        key.startswith("control_path") for _, row in _rows(subset, path)[1] for key in row
    )


def _entries_of_lines(subset: Subset, path: Path, reading: Reading, findings: Findings) -> Iterator[Entry]:
    """Read entries from JSON Lines with `image_path` or `video_path`, `caption`, and for an edit `control_path`."""
    listing, rows = _rows(subset, path)
    folders = path.parent, *([locate(subset.folder, path)] if subset.folder else ())

    def file_at(written: object) -> File:
        found = locate(str(written), listing, *folders)
        return File(f"{found.resolve().parent.name}/{found.name}", str(found))

    for number, row in rows:
        try:
            sources = [value for key, value in row.items() if key.startswith("control_path") and value]
            if not (written := next(filter(None, map(row.get, _PATH_COLUMNS)), None)):
                raise InputError(f"it has no {'video_path' if subset.has_videos else 'image_path'}")
            if len(sources) > 1:
                raise InputError(f"it has {len(sources)} source images, and diffloom trains an edit with one")
            entry = _entry(file_at(written), caption_and_tags(row), subset)
            if reading.masks and subset.has_alpha_masks:
                entry = replace(entry, mask=entry.image, mask_channel="alpha")
            yield replace(entry, reference=file_at(sources[0]) if sources else None)
        except InputError as error:
            findings.problems.append(f"{listing.name}, line {number}: {error}")
