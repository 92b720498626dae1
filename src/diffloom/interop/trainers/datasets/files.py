"""Recognising the dataset files of kohya, musubi-tuner, ai-toolkit and OneTrainer, and listing their folders."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from diffloom.errors import InputError
from diffloom.interop.trainers.datasets.kohya_metadata import is_kohya_metadata
from diffloom.interop.trainers.datasets.options import Record, Subset, parse_subset
from diffloom.io.yaml_files import parse_file

ALL = "all"
"""The value of `data.ignore` that keeps only a dataset file's basic options, which is all that early runs read."""
_BASIC_OPTIONS = """
    image_dir image_directory metadata_file class_tokens num_repeats is_reg caption_extension caption_prefix
    caption_suffix
"""


def is_dataset_file(name: str) -> bool:
    """Return whether `name` is another trainer's dataset file, as opposed to a folder, an archive or a table."""
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    if path.suffix.lower() == ".json" and path.is_file():
        with suppress(InputError):  # Any other JSON file is read as a table of captions.
            content = parse_file(path)
            is_config = isinstance(content, dict) and ("datasets" in content or {"job", "config"} <= content.keys())
            return is_config or is_kohya_metadata(content) or bool(_onetrainer_concepts(content))
    return path.suffix.lower() in (".toml", ".yaml", ".yml") and path.is_file()


def read_subsets(name: str, ignored: Collection[str] = (), folders: Sequence[Record] = ()) -> list[Subset]:
    """Return the image folders that another trainer's dataset file lists, each with its validated options.

    `folders`, if given, is used instead of the file `name`. The `ignored` options are left out.
    """
    path = Path(name).expanduser()
    records = [(folder.get("trainer"), _without(folder, "trainer")) for folder in folders] or read_records(path)
    if ALL in ignored:
        records = [(None, _without(record, *(record.keys() - set(_BASIC_OPTIONS.split())))) for _, record in records]
    return [parse_subset(trainer, _without(record, *ignored), path) for trainer, record in records]


def read_records(path: Path) -> list[tuple[str | None, Record]]:
    """Return a `(trainer, options)` pair for each folder in a dataset file, with inherited options filled in."""
    content = parse_file(path)
    try:
        if is_kohya_metadata(content):
            return [(None, {"image_dir": ".", "metadata_file": path.name})]
        if _onetrainer_concepts(content):
            return _onetrainer_records(content)
        return _kohya_records(content) if "datasets" in content else _ai_toolkit_records(content)
    except (KeyError, IndexError, TypeError, AttributeError):
        raise InputError(
            f"{path} is not a dataset file of kohya, musubi-tuner, ai-toolkit or OneTrainer, since it lists no "
            "datasets; give such a file, or the folder of images"
        ) from None


def _kohya_records(content: Any) -> list[tuple[str | None, Record]]:
    """Return the folders in a dataset file of kohya's scripts, or of musubi-tuner, whose datasets have no subsets."""
    records: list[tuple[str | None, Record]] = []
    for number, dataset in enumerate(content["datasets"]):
        trainer = "kohya" if "subsets" in dataset else "musubi"
        numbering = {"dataset_number": number} if number and trainer == "kohya" else {}
        for subset in dataset.get("subsets", [{}]):
            records.append((trainer, _without(content.get("general", {}) | dataset | subset, "subsets") | numbering))
    return records


def _ai_toolkit_records(content: Any) -> list[tuple[str | None, Record]]:
    job = content["config"]["process"][0]
    trigger = job.get("trigger_word")
    return [
        (
            "ai-toolkit",
            dataset | {"include_subdirectories": True, "trigger_word": dataset.get("trigger_word") or trigger},
        )
        for dataset in job["datasets"]
    ]


def _onetrainer_concepts(content: object) -> list[Record]:
    """Return the concepts in OneTrainer's config or concept file, or an empty list for any other content."""
    concepts = content.get("concepts") if isinstance(content, dict) else content
    if not isinstance(concepts, list):
        return []
    return concepts if all(isinstance(item, dict) and {"path", "enabled"} <= item.keys() for item in concepts) else []


def _onetrainer_records(content: Any) -> list[tuple[str | None, Record]]:
    config = content if isinstance(content, dict) else {}
    sides = [int(side) for side in re.findall(r"\d{1,6}", str(config.get("resolution", "")))]
    shared = {"masked_training": config.get("masked_training"), "resolution": sides or None}
    return [
        ("onetrainer", shared | _without(concept, "image", "text") | concept.get("image", {}) | concept.get("text", {}))
        for concept in _onetrainer_concepts(content)
        if concept["enabled"] and concept.get("type") != "VALIDATION" and not concept.get("validation_concept")
    ]


def _without(record: Mapping[str, object], *keys: str) -> Record:
    return {key: value for key, value in record.items() if key not in keys}
