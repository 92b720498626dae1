"""kohya's dataset files: the TOML or JSON that lists folders, and the fine-tuning JSON that lists captions."""

import json
import posixpath
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffloom.core.errors import InputError, some_of
from diffloom.data.files import MAX_FILE_BYTES, File, list_files
from diffloom.data.layouts import MAX_CAPTION_BYTES, Entry, Findings, Reading, Sidecars, find_images, find_masks
from diffloom.data.pairs import Partners
from diffloom.data.text import decode, read_text

_TYPES = {
    **dict.fromkeys(("image_dir", "image_directory", "metadata_file", "class_tokens"), str),
    **dict.fromkeys(("caption_extension", "caption_prefix", "caption_suffix"), str),
    "num_repeats": int,
    "is_reg": bool,
}


def _parse(path: Path) -> Any:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        return tomllib.loads(text) if path.suffix.lower() == ".toml" else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid {path.suffix[1:].upper()} ({error})") from None


def _lists_captions(content: Any) -> bool:
    records = content.values() if isinstance(content, dict) else ()
    return bool(records) and all(isinstance(each, dict) and each.keys() & {"caption", "tags"} for each in records)


def is_dataset_file(name: str) -> bool:
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    if path.suffix.lower() == ".json" and path.is_file():
        with suppress(InputError):  # Other JSON is a table of captions.
            return isinstance(content := _parse(path), dict) and ("datasets" in content or _lists_captions(content))
    return path.suffix.lower() == ".toml" and path.is_file()


def _subsets(path: Path) -> list[dict[str, Any]]:
    """Each with the options that it inherits."""
    if _lists_captions(content := _parse(path)):
        return [{"image_dir": ".", "metadata_file": path.name}]
    try:
        found = [
            {key: value for key, value in (content.get("general", {}) | dataset | subset).items() if key != "subsets"}
            for dataset in content["datasets"]
            for subset in dataset.get("subsets", [{}])
        ]
    except (KeyError, TypeError, AttributeError):
        raise InputError(
            f"{path} is no dataset file of kohya's; it needs [[datasets]] with [[datasets.subsets]]"
        ) from None
    for subset in found:
        for key in subset.keys() & _TYPES.keys():
            if type(subset[key]) is not _TYPES[key] or (key == "num_repeats" and not 1 <= subset[key] <= 10**4):
                wanted = {int: "a number from 1 to 10000", str: "text", bool: "true or false"}[_TYPES[key]]
                raise InputError(f"{key} in {path} is {subset[key]!r}; give {wanted}")
    return found


def has_regularisation(name: str) -> bool:
    return is_dataset_file(name) and any(subset.get("is_reg") for subset in _subsets(Path(name).expanduser()))


def find_entries(name: str, reading: Reading, findings: Findings) -> Iterator[Entry]:
    subsets = _subsets(path := Path(name).expanduser())
    if not reading.regularisation and (
        ignored := sorted({key for subset in subsets for key in subset} - _TYPES.keys())
    ):
        findings.notes.append(f"ignored its {some_of(ignored, 12)}; diffloom's own settings apply")
    if not reading.regularisation and (count := sum(bool(subset.get("is_reg")) for subset in subsets)):
        findings.notes.append(f"its {count} regularisation folder(s) serve as prior.data")
    for subset in subsets:
        if subset.get("is_reg", False) == reading.regularisation:
            yield from _entries_of(subset, path, reading, findings)


def _beside(path: Path, written: str | None, key: str) -> Path:
    if not written or not (found := path.parent / written.replace("\\", "/")).exists():
        raise InputError(f"the {key} {written!r} in {path} does not exist; give it relative to that file")
    return found


def _entries_of(subset: dict[str, Any], path: Path, reading: Reading, findings: Findings) -> Iterator[Entry]:
    folder = _beside(path, subset.get("image_dir") or subset.get("image_directory"), "image_dir")
    listed = _parse(_beside(path, subset["metadata_file"], "metadata_file")) if "metadata_file" in subset else None
    if listed is not None and not _lists_captions(listed):
        raise InputError(f"the metadata_file in {path} should map each image to its caption or tags")
    # As in kohya, a folder's own folders count only if a metadata file lists their images.
    files = [file for file in list_files(folder, findings.problems) if listed or "/" not in file.name]
    images = find_images(files, (), findings)
    sidecars, by_name = Sidecars(files, images, None), {file.name: file for file in files}
    captions = _listed_captions(listed, images, findings) if listed else dict.fromkeys(images, "")
    masks = Partners(named := find_masks(images, sidecars), are_masks=True)
    for image in captions.keys() & named:
        del captions[image]
    for image, caption in captions.items():
        own = by_name.get(posixpath.splitext(image.name)[0] + subset.get("caption_extension", "/"))
        try:
            if not listed and reading.shared_caption is None:
                caption = decode(own.read(MAX_CAPTION_BYTES), own.name).strip() if own else sidecars.caption(image)
            mask = masks.of(image.name) if reading.masks else None
        except InputError as error:
            findings.problems.append(str(error))
            continue
        caption = caption or subset.get("class_tokens", "")
        whole, *lines = (
            f"{subset.get('caption_prefix', '')} {text} {subset.get('caption_suffix', '')}"
            for text in (caption, *(list(filter(str.strip, caption.split("\n"))) or [""]))
        )
        image = replace(image, name=f"{folder.resolve().name}/{image.name}")
        yield Entry(image, whole, subset.get("num_repeats", 1), mask=mask, lines=tuple(lines))


def _listed_captions(listed: dict[str, Any], images: list[File], findings: Findings) -> dict[File, str]:
    """A key is an image's name, with or without its extension, or its path on the machine that wrote it."""
    known = {name: image for image in images for name in (posixpath.splitext(image.name)[0], image.name)}
    captions = {}
    for key, record in listed.items():
        parts = key.replace("\\", "/").split("/")
        if image := next(filter(None, (known.get("/".join(parts[start:])) for start in range(len(parts)))), None):
            captions[image] = ", ".join(str(record[name]) for name in ("caption", "tags") if record.get(name))
        else:
            findings.problems.append(f"{key} is in the metadata, but not among the images")
    return captions
