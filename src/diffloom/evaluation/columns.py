"""Sorting the images in some folders into columns that differ in a setting, and labelling those columns."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from diffloom.errors import InputError
from diffloom.loras.saved import adapter_name, is_run
from diffloom.media.encoding import FORMATS_BY_SUFFIX, read_record
from diffloom.media.records import changed_files
from diffloom.media.videos import is_video_file

_NOT_SETTINGS = {"prompt", "seed", "version", "identities", "preset_settings", "switched_adapters", "a1111"}


class RecordedImage(NamedTuple):
    """An image or video file, and the record in it of how it was generated."""

    path: Path
    record: dict[str, Any]


@dataclass(frozen=True)
class Column:
    """A set of images that were generated with the same settings, with at most one for each prompt and seed."""

    folder: Path
    images: dict[tuple[str, int], RecordedImage]
    """The column's images, by prompt and seed."""


def differing_settings(records: Sequence[Mapping[str, object]]) -> list[str]:
    """Return the names of the settings that are not the same in all of these images' records."""
    names = dict.fromkeys(name for record in records for name in record if name not in _NOT_SETTINGS)
    return [name for name in names if any(record.get(name) != records[0].get(name) for record in records)]


def read_columns(given: Path, unpaired: list[Path]) -> list[Column]:
    """Read a folder's images, and group them into the columns of a comparison, by the settings that they share.

    There are several columns if the folder repeats a prompt and seed, as a training run's samples and a grid do.

    Images without a record are added to `unpaired`.
    """
    groups = _group_by_prompt_and_seed(given, unpaired).values()
    names = sorted({name for group in groups for name in differing_settings([image.record for image in group])})
    if any(changed_files(group[0].record, image.record) for group in groups for image in group[1:]):
        names.append("identities")  # LoRAs from different folders may have the same name.
    columns: dict[str, Column] = {}
    for image in sorted((image for group in groups for image in group), key=lambda image: image.path):
        column = columns.setdefault(json.dumps([image.record.get(name) for name in names]), Column(given, {}))
        first = column.images.setdefault((image.record["prompt"], image.record["seed"]), image)
        if first is not image:
            raise InputError(
                f"{first.path} and {image.path} have the same prompt, seed and settings; give each its own folder"
            )
    return list(columns.values())


def _group_by_prompt_and_seed(given: Path, unpaired: list[Path]) -> dict[tuple[str, int], list[RecordedImage]]:
    folder = given / "samples" if is_run(given) else given
    if not folder.is_dir():
        remedy = (
            "train with sample.prompts, so that the run has samples"
            if is_run(given)
            else "give a folder that `diffloom generate` wrote"
        )
        raise InputError(f"{folder} is not a folder; {remedy}")
    groups = defaultdict(list)
    for path in sorted(folder.glob("[!.]*")):
        is_media = path.suffix.lower() in FORMATS_BY_SUFFIX or is_video_file(path)
        is_video_overview = path.suffix == ".png" and path.with_suffix(".mp4").exists()
        if not is_media or is_video_overview:
            continue
        if record := read_record(path):
            groups[record["prompt"], record["seed"]].append(RecordedImage(path, record))
        elif not path.match("grid*.png"):
            unpaired.append(path)
    if not groups:
        raise InputError(
            f"{folder} has no image or video that records its prompt and seed; give a folder that diffloom wrote"
        )
    return groups


def labels_of(columns: Sequence[Column]) -> list[str]:
    """Label columns by the settings in which they differ, and by their folders where those do not tell them apart."""
    records = [next(iter(column.images.values())).record for column in columns]
    names = [name for name in _candidate_settings(columns) if len({_label(name, record) for record in records}) > 1]
    labels = []
    for record in records:
        # A training sample's step already says which LoRA it used.
        parts = [_label(name, record) for name in names if name != "adapters" or "training_step" not in record]
        if changed_files(records[0], record):
            parts.append("changed files")
        labels.append(", ".join(filter(None, parts)))
    return [
        label if label and labels.count(label) == 1 else f"{column.folder}: {label}".removesuffix(": ")
        for column, label in zip(columns, labels, strict=True)
    ]


def _candidate_settings(columns: Sequence[Column]) -> list[str]:
    """Return the settings that differ between the columns' images for some prompt and seed."""
    rows = [[column.images[key].record for column in columns if key in column.images] for key in columns[0].images]
    differing = [(name, row) for row in rows for name in differing_settings(row)]
    # A training sample records fewer settings than a generated image. One that it leaves out is not a difference.
    in_all = [name for name, row in differing if all(name in record for record in row)]
    return list(dict.fromkeys(in_all + [name for name, _ in differing if name in ("training_step", "adapters")]))


def _label(name: str, record: Mapping[str, Any]) -> str:
    """Describe one setting of a record in a few words, or return "" if the record lacks it."""
    if name not in record:
        return ""
    value = record[name]
    if name == "adapters":
        return " + ".join(f"{adapter_name(lora['path'])}:{lora['scale']:g}" for lora in value) or "no LoRA"
    return f"{'step' if name == 'training_step' else name} {Path(value).name if name == 'model' else value}"
