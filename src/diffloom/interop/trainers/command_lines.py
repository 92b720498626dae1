"""Reading the options of kohya's and musubi-tuner's training scripts from a saved command line."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from diffloom.data.paths import locate
from diffloom.errors import InputError
from diffloom.interop.trainers.shells import UNKNOWN, commands_of, shell_of
from diffloom.io.yaml_files import parse_file

_SCRIPT = re.compile(r"\w*(?:train\w*|fine_tune)\.py$")
_LIST_OPTIONS = ("optimizer_args", "network_args", "lr_scheduler_args", "text_encoder_lr", "base_weights")
_UNET_SCRIPTS = ("train_network.py", "sdxl_train_network.py", "sdxl_train.py", "train_db.py", "fine_tune.py")
# The options that a script's name implies.
_IMPLIED_OPTIONS: dict[str, dict[str, Any]] = {
    "flux_train.py": {"model_type": "flux"},
    **{f"anima_train{kind}.py": {"model_type": "anima"} for kind in ("", "_network")},
    "qwen_image_21_train_network.py": {"network_module": "networks.lora_qwen_image_21"},
    "ltx2_train_network.py": {"network_module": "networks.lora_ltx2"},
    "train_db.py": {"train_text_encoder": True},
}


def without_sections(content: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten a TOML config into one dict of options, since kohya's scripts ignore its sections."""
    sections = (value if isinstance(value, dict) else {key: value} for key, value in content.items())
    return {key: value for section in sections for key, value in section.items()}


def options_of(words: Sequence[str], origin: object) -> dict[str, Any]:
    """Parse command-line words into options. A flag becomes True, and an option with several values a list."""
    options: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options[name] = values = [value] if equals else []
        elif values is None or word == "...":
            raise InputError(
                f"{origin} has {word[:60]!r} where an option such as --network_dim=16 should be; correct or remove it"
            )
        elif word.isspace():
            raise InputError(f"{origin} has a space after the character that joins two lines; remove that space")
        else:
            values.append(word)
    return {name: _value_of(name, given) for name, given in options.items()}


def _value_of(name: str, words: list[str]) -> Any:
    if name in _LIST_OPTIONS and len(words) != 1:
        return words
    return " ".join(words) if words else True


def options_of_script(text: str, path: Path) -> dict[str, Any] | None:
    """Return the options of the one training command in a shell script, or None if it has none."""
    if not re.search(r"(train\w*|fine_tune)\.py", text):
        return None
    commands = commands_of(text, shell_of(text, path.suffix.lower()), path)
    calls = [
        (words[:index], script[0], words[index + 1 :])
        for words in commands
        for index, word in enumerate(words)
        if (script := _SCRIPT.search(word)) and words[0].lower() not in ("echo", "@echo", "write-host", "if", "[")
    ]
    if not calls:
        return None
    if len(calls) > 1:
        raise InputError(f"{path} starts {len(calls)} training runs; keep one")
    launcher, name, words = calls[0]
    for word in words:
        _require_known(word, path)
    options = options_of(words, path)
    if isinstance(file := options.pop("config_file", None), str):
        options = without_sections(parse_file(locate(file.removesuffix(".toml") + ".toml", path))) | options
    if name in _UNET_SCRIPTS:  # These ignore FLUX's options, which would otherwise make it a FLUX config.
        options["model_type"] = "unet"
    return _launcher_options(launcher, path) | _IMPLIED_OPTIONS.get(name, {}) | options


def _require_known(word: str, path: Path) -> None:
    """Raise an `InputError` if a word has a shell variable whose value is not known."""
    if UNKNOWN in word:
        raise InputError(f"{path} has a variable in {word.replace(UNKNOWN, '')[:60]!r}; write its value there")


def _launcher_options(words: Sequence[str], path: Path) -> dict[str, Any]:
    """Return the precision and the number of processes that `accelerate launch` or `torchrun` is given."""
    start = next((index for index, word in enumerate(words) if word.startswith("--")), len(words))
    given = {name.replace("-", "_"): value for name, value in options_of(words[start:], path).items()}
    stored: dict[str, Any] = {}
    if isinstance(file := given.get("config_file"), str):
        with suppress(InputError):  # It often stays on the machine that it describes.
            content = parse_file(locate(file, path))
            stored = content if isinstance(content, dict) else {}
    processes = given.get("num_processes") or given.get("nproc_per_node") or stored.get("num_processes")
    if not processes and given.get("multi_gpu") and "," in str(given.get("gpu_ids")):
        processes = len(given["gpu_ids"].split(","))
    if str(processes).isdigit() and str(given.get("nnodes")).isdigit():
        processes = int(str(processes)) * int(given["nnodes"])
    options = {"mixed_precision": given.get("mixed_precision") or stored.get("mixed_precision")}
    # torchrun's `gpu` and `auto` mean as many as there are, which diffloom's own number of devices decides.
    options["num_processes"] = None if processes in ("gpu", "auto") else processes
    for value in options.values():
        _require_known(str(value), path)
    return {name: value for name, value in options.items() if value}
