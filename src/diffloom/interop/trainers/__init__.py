"""The training configs of kohya's scripts and GUI, musubi-tuner and ai-toolkit, as diffloom's settings."""

import functools
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from diffloom.errors import InputError
from diffloom.interop.trainers import ai_toolkit, command_lines, kohya, kohya_gui, shells
from diffloom.interop.trainers.datasets.files import parse_file
from diffloom.interop.trainers.translation import Translation
from diffloom.io.text import read_text

MAX_CONFIG_BYTES = 1 << 20
_OF_SCRIPTS = {
    *("pretrained_model_name_or_path", "dit", "dataset_config", "train_data_dir", "output_dir", "network_module"),
    *("network_dim", "learning_rate", "max_train_steps", "max_train_epochs", "optimizer_type"),
}
_OF_GUI = {"LoRA_type", "max_resolution", "epoch", "lr_warmup"}


def translate(
    path: Path,
    dataset: str | None = None,
    ignored: Collection[str] = (),
    processes: int | None = None,
    devices: int = 1,
) -> Translation | None:
    """Translate a config, unless it is diffloom's own. `dataset` takes the place of the one that it names.

    It trains as with this many `processes`, or else with the several that it names, or else with one for each device.
    """
    start = functools.partial(Translation, path=path, ignored=ignored, given_processes=processes, devices=devices)
    text, kind = read_text(path, MAX_CONFIG_BYTES), path.suffix.lower()
    if kind in shells.SUFFIXES and (options := command_lines.options_of_script(text, path)) is not None:
        return kohya.translate(start("", theirs=options), dataset)
    content: Any = None
    if kind == ".toml" or (kind == ".json" and any(f'"{key}"' in text for key in _OF_GUI)):
        content = parse_file(path)
    elif kind in (".json", ".yaml", ".yml"):
        with suppress(InputError):  # diffloom's own reader says what is wrong.
            content = parse_file(path)
    if not isinstance(content, dict):
        return None
    if isinstance(content.get("config"), dict) and "process" in content["config"]:
        return ai_toolkit.translate(start("ai-toolkit", theirs={}), content, dataset)
    if kind == ".json" and content.keys() & _OF_GUI:
        return kohya_gui.translate(start("kohya's GUI", theirs=content), dataset)
    if kind in (".toml", ".json") and (flat := command_lines.without_sections(content)).keys() & _OF_SCRIPTS:
        return kohya.translate(start("", theirs=flat), dataset)
    if "datasets" in content:
        raise InputError(f"{path} describes a dataset, and not a run; give it as DATA, after MODEL")
    return None
