"""Sorting the images of some folders into columns that differ in a setting, and labelling those."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffloom.errors import InputError
from diffloom.io.saved_adapters import adapter_name, is_run
from diffloom.media.encoding import FORMATS_BY_SUFFIX, read_record
from diffloom.media.records import changed_files
from diffloom.media.videos import is_video_file

Picture = tuple[Path, dict[str, Any]]
"""A file and its record."""
_NO_SETTINGS = (
    "prompt",
    "seed",
    "version",
    "minor_version",
    "identities",
    "preset_settings",
    "switched_adapters",
    "a1111",
)


@dataclass(frozen=True)
class Column:
    folder: Path
    images: dict[tuple[str, int], Picture]
    """By prompt and seed."""


def settings_in(record: Mapping[str, object]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in _NO_SETTINGS}


def read_columns(given: Path, unpaired: list[Path]) -> list[Column]:
    """Return one column, or several if the folder repeats a prompt and seed, as a run's samples and a grid do."""
    if not (folder := given / "samples" if is_run(given) else given).is_dir():
        remedy = (
            "train with sample.prompts, so that the run has samples"
            if is_run(given)
            else "give a folder that `diffloom generate` wrote"
        )
        raise InputError(f"{folder} is not a folder; {remedy}")
    twins: dict[tuple[str, int], list[Picture]] = defaultdict(list)
    for path in sorted(
        each for each in folder.glob("[!.]*") if each.suffix.lower() in FORMATS_BY_SUFFIX or is_video_file(each)
    ):
        if path.suffix == ".png" and path.with_suffix(".mp4").exists():  # It only shows some frames of a run's sample.
            continue
        if record := read_record(path):
            twins[record["prompt"], record["seed"]].append((path, record))
        elif not path.match("grid*.png"):
            unpaired.append(path)
    if not twins:
        raise InputError(
            f"{folder} has no image or clip that records its prompt and seed; give a folder that diffloom wrote"
        )
    names = sorted({name for group in twins.values() for name in _differing([record for _, record in group])})
    # LoRAs from different folders may have one name.
    names += (
        ["identities"]
        if any(changed_files(group[0][1], each) for group in twins.values() for _, each in group[1:])
        else []
    )
    columns: dict[str, Column] = {}
    for key, (path, record) in sorted(
        ((key, each) for key, group in twins.items() for each in group), key=lambda pair: pair[1][0]
    ):
        column = columns.setdefault(json.dumps([record.get(name) for name in names]), Column(given, {}))
        if (twin := column.images.setdefault(key, (path, record))[0]) != path:
            raise InputError(f"{twin} and {path} have the same prompt, seed and settings; give each its own folder")
    return list(columns.values())


def _differing(records: Sequence[Mapping[str, object]]) -> list[str]:
    names = dict.fromkeys(name for record in records for name in settings_in(record))
    return [name for name in names if any(each.get(name) != records[0].get(name) for each in records)]


def labels_of(columns: Sequence[Column]) -> list[str]:
    """Label columns by the settings in which they differ, and by their folders where those do not tell them apart."""
    rows = [[each.images[key][1] for each in columns if key in each.images] for key in columns[0].images]
    # A sample's record is shorter than an image's, and what it leaves out is no difference.
    names = dict.fromkeys(name for row in rows for name in _differing(row) if all(name in each for each in row))
    names |= dict.fromkeys(name for row in rows for name in _differing(row) if name in ("training_step", "adapters"))
    records = [next(iter(each.images.values()))[1] for each in columns]
    names = {
        name: None
        for name in names
        if len({_described(name, each[name]) if name in each else "" for each in records}) > 1
    }
    labels = [
        ", ".join(
            _described(name, record[name])
            for name in names
            if name in record and not (name == "adapters" and "training_step" in record)
        )
        for record in records
    ]
    for index, record in enumerate(records):
        labels[index] = ", ".join(
            filter(None, (labels[index], "changed files" * bool(changed_files(records[0], record))))
        )
    return [
        label if label and labels.count(label) == 1 else f"{column.folder}: {label}".removesuffix(": ")
        for column, label in zip(columns, labels, strict=True)
    ]


def _described(name: str, value: Any) -> str:
    if name == "adapters":
        return " + ".join(f"{adapter_name(each['path'])}:{each['scale']:g}" for each in value) or "no adapter"
    return f"{'step' if name == 'training_step' else name} {Path(value).name if name == 'model' else value}"
