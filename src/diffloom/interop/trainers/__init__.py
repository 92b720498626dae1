"""Translating the training configs of kohya's scripts and GUI, musubi-tuner and ai-toolkit into diffloom's settings."""

import functools
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from diffloom.errors import InputError
from diffloom.interop.trainers import ai_toolkit, command_lines, kohya, kohya_gui, shells
from diffloom.interop.trainers.translation import Translation
from diffloom.io.text import read_text
from diffloom.io.yaml_files import parse_file

MAX_CONFIG_BYTES = 1 << 20
_SCRIPT_KEYS = {
    "pretrained_model_name_or_path",
    "dit",
    "ltx2_checkpoint",
    "dataset_config",
    "train_data_dir",
    "output_dir",
    "network_module",
    "network_dim",
    "learning_rate",
    "max_train_steps",
    "max_train_epochs",
    "optimizer_type",
}
"""The keys by which a config of kohya's scripts or musubi-tuner is recognised."""
_GUI_KEYS = {"LoRA_type", "max_resolution", "epoch", "lr_warmup"}
"""The keys by which a config of kohya's GUI is recognised."""


def translate(
    path: Path,
    dataset: str | None = None,
    ignored: Collection[str] = (),
    processes: int | None = None,
    devices: int = 1,
) -> Translation | None:
    """Translate another trainer's config file, or return None if the file is diffloom's own.

    Args:
        dataset: A dataset to use instead of the one that the config names.
        ignored: The options to leave out, from `data.ignore`.
        processes: The number of GPUs with which the other trainer would run. By default it is the config's, if that
            is above 1, and otherwise `devices`.
    """
    start = functools.partial(Translation, path=path, ignored=ignored, given_processes=processes, devices=devices)
    text = read_text(path, MAX_CONFIG_BYTES)
    suffix = path.suffix.lower()
    if suffix in shells.SUFFIXES and (options := command_lines.options_of_script(text, path)) is not None:
        return kohya.translate(start("", theirs=options), dataset)
    content: Any = None
    if suffix == ".toml" or (suffix == ".json" and any(f'"{key}"' in text for key in _GUI_KEYS)):
        content = parse_file(path)
    elif suffix in (".json", ".yaml", ".yml"):
        with suppress(InputError):  # The file may be diffloom's own, whose reader then reports the error.
            content = parse_file(path)
    if not isinstance(content, dict):
        return None
    if isinstance(content.get("config"), dict) and "process" in content["config"]:
        return ai_toolkit.translate(start("ai-toolkit", theirs={}), content, dataset)
    if suffix == ".json" and content.keys() & _GUI_KEYS:
        return kohya_gui.translate(start("kohya's GUI", theirs=content), dataset)
    options = command_lines.without_sections(content)
    if suffix in (".toml", ".json") and options.keys() & _SCRIPT_KEYS:
        return kohya.translate(start("", theirs=options), dataset)
    if "datasets" in content:
        raise InputError(f"{path} describes a dataset, and not a run; give it as DATA, after MODEL")
    return None
