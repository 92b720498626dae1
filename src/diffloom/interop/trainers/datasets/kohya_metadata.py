"""Reading kohya's metadata files, such as `meta_cap.json` and `meta_lat.json`, which map each image to its caption."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from diffloom.data.files import File
from diffloom.data.images import SUFFIXES
from diffloom.errors import some_of
from diffloom.io.yaml_files import parse_file

_LATEST_FIRST = ("meta_lat.json", "meta_clean.json", "meta_cap_dd.json", "meta_cap.json")
"""The metadata files that kohya's tools write one after the other, each adding to the one before."""
_IMAGE_KEYS = {"caption", "tags", "train_resolution", "image_size"}


def is_kohya_metadata(content: object) -> bool:
    """Return whether parsed JSON is a metadata file of kohya's, which has a record for each image."""
    records = content.values() if isinstance(content, dict) else ()
    return bool(records) and all(isinstance(record, dict) and record.keys() & _IMAGE_KEYS for record in records)


def caption_and_tags(record: Mapping[str, object]) -> str:
    """Return a record's caption followed by its tags."""
    return ", ".join(str(record[name]) for name in ("caption", "tags") if record.get(name))


def captions_beside(files: Sequence[File], images: Sequence[File], problems: list[str]) -> dict[File, str]:
    """Return the captions in kohya's metadata file, if one is among a folder's `files`."""
    by_name = {file.name.lower(): file for file in files if file.size is None}
    for name in filter(by_name.__contains__, _LATEST_FIRST):
        path = Path(by_name[name].path)
        listed = parse_file(path)
        if is_kohya_metadata(listed):
            return listed_captions(listed, images, path.parent, problems)
    return {}


def _endings(path: str) -> list[str]:
    """Return `a/b/c`, `b/c` and `c` for the path `a/b/c`, case-folded since Windows ignores case."""
    parts = unicodedata.normalize("NFC", path).casefold().split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def listed_captions(
    listed: Mapping[str, Any], images: Sequence[File], folder: Path, problems: list[str]
) -> dict[File, str]:
    """Match the records of a metadata file with the `images` in `folder`, and return each one's caption.

    A key is an image's name, with or without its extension, or its path on the machine that wrote it.
    """
    exact = {name: image for image in images for name in (posixpath.splitext(image.name)[0], image.name)}
    by_ending: dict[str, list[File]] = defaultdict(list)
    for name, image in exact.items():
        for ending in _endings(f"{folder.resolve().name}/{name}"):
            by_ending[ending].append(image)
    by_real_path = {Path(image.path).resolve(): image for image in images}
    captions: dict[File, str] = {}
    for key, record in listed.items():
        path = posixpath.normpath(str(key).replace("\\", "/"))
        endings = [path.split("/", start)[-1] for start in range(path.count("/") + 1)]
        if path.lower().endswith(tuple(SUFFIXES)) and (folder / path).is_file():
            real = (folder / path).resolve()
            matches = [by_real_path.get(real) or File(f"{real.parent.name}/{real.name}", str(real))]
        elif known := [exact[ending] for ending in endings if ending in exact]:
            matches = known[:1]
        else:
            matches = next((by_ending[ending] for ending in _endings(path) if ending in by_ending), [])
        if not matches:
            problems.append(f"{key} is in the metadata, but not among the images; correct or remove that entry")
        elif len(matches) > 1:
            problems.append(
                f"{key} in the metadata could be {some_of([image.name for image in matches])}; give its whole path"
            )
        elif captions.setdefault(matches[0], caption_and_tags(record)) != caption_and_tags(record):
            problems.append(f"the metadata has two captions for {matches[0].name}, one of them under {key}; keep one")
    return captions
