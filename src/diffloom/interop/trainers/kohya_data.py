"""Translating the dataset, batch and sample prompt options of kohya's scripts and musubi-tuner."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import StrictInt

from diffloom.data.paths import locate
from diffloom.errors import InputError
from diffloom.interop.trainers.datasets.files import is_dataset_file, read_records
from diffloom.interop.trainers.datasets.options import Record
from diffloom.interop.trainers.options import validated
from diffloom.interop.trainers.translation import Translation
from diffloom.io.text import read_text
from diffloom.io.yaml_files import parse_file

_DATASET_OPTIONS: dict[Any, str] = {
    bool: "shuffle_caption enable_wildcard color_aug flip_aug random_crop enable_bucket bucket_no_upscale alpha_mask",
    int: "keep_tokens min_bucket_reso max_bucket_reso bucket_reso_steps caption_dropout_every_n_epochs",
    float: "caption_dropout_rate caption_tag_dropout_rate token_warmup_min token_warmup_step validation_split",
    str: "caption_extension caption_prefix caption_suffix caption_separator resize_interpolation conditioning_data_dir "
    "keep_tokens_separator",
}
"""The command-line options that apply to every dataset, by their types. A dataset file's own values override them."""
_SAMPLE_LETTERS = {
    "width": "w",
    "height": "h",
    "seed": "d",
    "sample_steps": "s",
    "scale": "l",
    "cfg_scale": "l",
    "guidance_scale": "g",
    "negative_prompt": "n",
}
_MAX_PROMPT_BYTES = 1 << 20


def translate(translation: Translation, trainer: str, dataset: str | None, defaults: Record) -> None:
    """Translate the datasets into `data.folders`, and also the batch size and the sample prompts.

    `defaults` are dataset options for which the config's script has values of its own.
    """
    ours = translation.ours
    shared = defaults | {
        key: translation.get(key, kind)
        for kind, keys in _DATASET_OPTIONS.items()
        for key in keys.split()
        if translation.peek(key) is not None
    }
    if trainer == "kohya":  # kohya's scripts also accept this misspelling.
        shared.setdefault("caption_extension", translation.get("caption_extention", str, ".caption"))
    if sides := re.findall(r"\d+", str(translation.get("resolution", list[int] | str, ""))):
        shared["resolution"] = [int(side) for side in sides]
    elif trainer == "musubi":
        shared["resolution"] = [960, 544]
    default_batch_size = translation.read("train_batch_size")
    batch_sizes = []
    validation_shares = []
    for record, origin in _dataset_records(translation, dataset):
        options = shared | record
        batch_size = options.get("batch_size") or default_batch_size
        batch_sizes.append(validated(batch_size, StrictInt, "batch_size", origin))
        share = options.pop("validation_split", 0)
        validation_shares.append(0 if options.get("is_reg") else share)
        translation.add_folder(trainer, options | {"batch_size": batch_size}, origin)
        if "batch_size" not in record:
            translation.translated.pop("batch_size", None)
    if "data.folders" not in ours:
        translation.notes.append("It names no dataset that is on this machine, so give one as DATA.")
    size = max(batch_sizes, default=default_batch_size)
    ours |= {
        "batch_size": size * translation.read("gradient_accumulation_steps") * translation.processes,
        "micro_batch_size": size,
        "data.bucket_batch": size,
        "validation.share": max(validation_shares, default=0) or None,
    }
    if any(folder.get("is_reg") for folder in ours.get("data.folders", ())):
        ours["prior.mixed"] = True
        translation.copy("prior_loss_weight")
    translation.copy_if_on("masked_loss")
    _translate_sample_prompts(translation)


def _dataset_records(translation: Translation, dataset: str | None) -> Iterator[tuple[Record, Path]]:
    """Yield each dataset folder's own options, with the file to which its paths are relative."""
    config = translation.path
    file = translation.read("dataset_config")
    folder = translation.read("train_data_dir")
    if dataset is not None:
        file = dataset if is_dataset_file(dataset) else None
        folder = dataset
    if file:
        translation.record_no_effect("train_data_dir", "reg_data_dir", "in_json")
        path = locate(file, config)
        yield from ((record, path) for _, record in read_records(path))
    elif folder and (metadata := translation.get("in_json", Path)):
        yield (
            {"image_dir": folder, "metadata_file": metadata, "num_repeats": translation.read("dataset_repeats")},
            config,
        )
    elif folder:
        root = Path(folder) if dataset is not None and Path(folder).is_dir() else locate(folder, config)
        yield from ((record, config) for record in _numbered_folders(root))
        if priors := translation.read("reg_data_dir"):
            yield from ((record | {"is_reg": True}, config) for record in _numbered_folders(locate(priors, config)))
    if not translation.peek("in_json"):
        translation.record_no_effect("dataset_repeats")


def _numbered_folders(root: Path) -> list[Record]:
    """Return a record for each folder such as `10_sks dog`, whose name gives its repeats and default caption."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder; with another trainer's config, give a folder or a dataset file")
    matches = {path: re.fullmatch(r"(\d+)(?:_(.*))?", path.name) for path in sorted(root.iterdir()) if path.is_dir()}
    records = [
        {"image_dir": str(folder.absolute()), "num_repeats": int(match[1]), "class_tokens": match[2]}
        for folder, match in matches.items()
        if match and int(match[1])
    ]
    return records or [{"image_dir": str(root.absolute())}]


def _translate_sample_prompts(translation: Translation) -> None:
    if not any(translation.peek(f"sample_{when}") for when in ("every_n_steps", "every_n_epochs", "at_first")):
        translation.record_no_effect("sample_prompts")
        return
    given = translation.read("sample_prompts", default=[])
    try:
        lines = given if isinstance(given, list) else _read_prompt_lines(locate(given, translation.path))
    except (InputError, KeyError, TypeError, AttributeError) as error:
        reason = str(error) if isinstance(error, InputError) else "its file lists no prompts"
        translation.record_unsupported("sample_prompts", reason)
        return
    if prompts := [line.strip() for line in lines if line.strip() and not line.startswith("#")]:
        translation.ours |= {"sample.prompts": prompts, "sample.options": True}


def _read_prompt_lines(path: Path) -> list[str]:
    """Read kohya's file of sample prompts, in text, TOML or JSON, as one line for each prompt."""
    if path.suffix.lower() not in (".toml", ".json"):
        return read_text(path, _MAX_PROMPT_BYTES).split("\n")
    samples = parse_file(path)
    if isinstance(samples, dict):
        samples = [samples["prompt"] | sample for sample in samples["prompt"]["subset"]]
    return [sample if isinstance(sample, str) else prompt_line(sample, _SAMPLE_LETTERS) for sample in samples]


def prompt_line(sample: Mapping[str, Any], letters: Mapping[str, str]) -> str:
    """Format a sample prompt and its settings as a line in kohya's syntax, such as `a fox --w 512`.

    `letters` maps each key of `sample` to its option's letter.
    """
    options = (f"--{letter} {sample[key]}" for key, letter in letters.items() if sample.get(key) not in (None, ""))
    return " ".join([str(sample["prompt"]), *options])
