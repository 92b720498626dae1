"""The datasets, batches and sample prompts of kohya's scripts and musubi-tuner."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from diffloom.data.paths import locate
from diffloom.errors import InputError
from diffloom.interop.trainers.datasets.files import Record, is_dataset_file, parse_file, read_records
from diffloom.interop.trainers.translation import Translation
from diffloom.io.text import read_text

# A dataset file may set these too, and its values then count.
_SHARED: dict[Any, str] = {
    bool: "shuffle_caption enable_wildcard color_aug flip_aug random_crop enable_bucket bucket_no_upscale alpha_mask",
    int: "keep_tokens min_bucket_reso max_bucket_reso bucket_reso_steps caption_dropout_every_n_epochs",
    float: "caption_dropout_rate caption_tag_dropout_rate token_warmup_min token_warmup_step validation_split",
    str: "caption_extension caption_prefix caption_suffix caption_separator resize_interpolation conditioning_data_dir "
    "keep_tokens_separator",
}
_SAMPLE_OPTIONS = {"width": "w", "height": "h", "seed": "d", "sample_steps": "s", "scale": "l", "cfg_scale": "l"}
_SAMPLE_OPTIONS |= {"guidance_scale": "g", "negative_prompt": "n"}
_MAX_PROMPT_BYTES = 1 << 20


def translate(found: Translation, trainer: str, dataset: str | None) -> None:
    shared = {key: found.get(key, kind) for kind, keys in _SHARED.items() for key in keys.split()}
    shared = {key: value for key, value in shared.items() if value is not None}
    if trainer == "kohya":
        shared.setdefault("caption_extension", found.get("caption_extention", str, ".caption"))
    if sides := re.findall(r"\d+", str(found.get("resolution", list[int] | str, ""))):
        shared["resolution"] = [int(each) for each in sides]
    elif trainer == "musubi":
        shared["resolution"] = [960, 544]
    sizes, shares, usual = set(), set(), found.get("train_batch_size", int, 1)
    for record, origin in _records(found, dataset):
        own = shared | record
        own["batch_size"] = own.get("batch_size") or usual
        if type(own["batch_size"]) is not int:
            raise InputError(f"batch_size in {origin} is {repr(own['batch_size'])[:100]}; give a whole number")
        sizes.add(own["batch_size"])
        shares.add(0 if own.get("is_reg") else own.get("validation_split", 0))
        own.pop("validation_split", None)
        found.add_folder(trainer, own, origin)
        if "batch_size" not in record:
            found.translated.pop("batch_size", None)
    if "data.folders" not in found.ours:
        found.notes.append("It names no dataset that is on this machine, so give one as DATA.")
    size = max(sizes or [usual])
    groups = found.get("gradient_accumulation_steps", int, 1) * found.processes
    found.ours |= {"batch_size": size * groups, "micro_batch_size": size, "data.bucket_batch": size}
    found.ours["validation.share"] = max(shares, default=0) or None
    if any(each.get("is_reg") for each in found.ours.get("data.folders", ())):
        found.ours |= {"prior.mixed": True, "prior.weight": found.get("prior_loss_weight", float)}
    found.copy(bool, {"masked_loss": "data.masks"})
    _sample_prompts(found)


def _records(found: Translation, dataset: str | None) -> Iterator[tuple[Record, Path]]:
    """Yield each folder's own options, with the file from which its paths start."""
    file, folder = found.place("dataset_config"), found.place("train_data_dir")
    if dataset is not None:
        file, folder = (dataset, None) if is_dataset_file(dataset) else (None, dataset)
    if file:
        found.pass_over(["train_data_dir", "reg_data_dir", "in_json"])
        path = locate(file, found.path)
        yield from ((record, path) for _, record in read_records(path))
    elif folder and (listing := found.place("in_json")):
        repeats = found.get("dataset_repeats", int, 1)
        yield {"image_dir": folder, "metadata_file": listing, "num_repeats": repeats}, found.path
    elif folder:
        root = Path(folder) if dataset is not None and Path(folder).is_dir() else locate(folder, found.path)
        yield from ((record, found.path) for record in numbered_folders(root))
        if priors := found.place("reg_data_dir"):
            yield from ((each | {"is_reg": True}, found.path) for each in numbered_folders(locate(priors, found.path)))
    found.pass_over(["dataset_repeats"] * (not found.peek("in_json")))


def numbered_folders(root: Path) -> list[Record]:
    """Read folders such as `10_sks dog`, whose names give the repeats and the default caption."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder; with another trainer's config, give a folder or a dataset file")
    named = ((re.fullmatch(r"(\d+)(?:_(.*))?", each.name), each) for each in sorted(root.iterdir()) if each.is_dir())
    records = [
        {"image_dir": str(folder.absolute()), "num_repeats": int(match[1]), "class_tokens": match[2]}
        for match, folder in named
        if match and int(match[1])
    ]
    return records or [{"image_dir": str(root.absolute())}]


def _sample_prompts(found: Translation) -> None:
    if not any(found.peek(f"sample_{when}") for when in ("every_n_steps", "every_n_epochs", "at_first")):
        found.pass_over(["sample_prompts"])
        return
    written = found.get("sample_prompts", list[str] | str, [])
    try:
        lines = written if isinstance(written, list) else _read_prompts(locate(written, found.path))
    except (InputError, KeyError, TypeError, AttributeError) as error:
        found.drop("sample_prompts", str(error) if isinstance(error, InputError) else "its file lists no prompts")
        return
    if prompts := [line.strip() for line in lines if line.strip() and not line.startswith("#")]:
        found.ours |= {"sample.prompts": prompts, "sample.options": True}


def _read_prompts(path: Path) -> list[str]:
    if path.suffix.lower() not in (".toml", ".json"):
        return read_text(path, _MAX_PROMPT_BYTES).split("\n")
    content = parse_file(path)
    if isinstance(content, dict):
        content = [content["prompt"] | each for each in content["prompt"]["subset"]]
    return [each if isinstance(each, str) else line_of(each, _SAMPLE_OPTIONS) for each in content]


def line_of(sample: Mapping[str, Any], letters: Mapping[str, str]) -> str:
    """Write a sample's settings as the options at the end of its prompt."""
    options = (f"--{letter} {sample[key]}" for key, letter in letters.items() if sample.get(key) not in (None, ""))
    return " ".join([str(sample["prompt"]), *options])
