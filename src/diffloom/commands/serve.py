"""The `serve` command: reading the models from its arguments and its config file, and starting the server."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffloom.commands.keywords import Given, ServedKeywords, model_choice, request_of
from diffloom.data.paths import located
from diffloom.errors import InputError, field_named
from diffloom.io.yaml_files import parse_file
from diffloom.options import LoadOptions, Prompt
from diffloom.runtime.importing import import_name
from diffloom.schema import take
from diffloom.serving.models import ServedModel
from diffloom.serving.settings import ServerSettings

_MODEL_NAME = r"\w[\w.+-]{0,99}"
_SERVER_WIDE_KEYS = {"device", "split", "devices", "max_memory", "timeout", *ServerSettings.model_fields}
_PATH_KEYS = "model", "vae", "base", "loras", "graphs"


def serve(models: Sequence[str], config: str | None, given: Given, settings: ServerSettings) -> dict[str, Any]:
    """Serve the models, each written as `[NAME=]MODEL`, and those in the config file.

    The options in `given` apply to every model, unless its entry in the config overrides them.
    """
    entries = [*map(_parse_model, models), *(_read_config(Path(config)) if config is not None else ())]
    if not entries:
        raise InputError.about("there is no MODEL; give a Hub id, a folder or a file, or list models in $config")
    names = [name for name, _ in entries]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two models are called {repeated[0]!r}; give each its own name, as in NAME=MODEL")
    first, *others = (_served_model(name, given | own) for name, own in entries)
    return import_name("diffloom.generation.start:start")(
        "diffloom.serving.job:serve",
        first.choice,
        first.options,
        given.get("devices"),
        finishes_first=True,
        first=first,
        others=others,
        settings=settings,
    )


def _parse_model(argument: str) -> tuple[str, Given]:
    """Return the name and the options for `[NAME=]MODEL`. The default name is the Hub id, or a path's last part."""
    is_path = os.path.exists(argument)  # noqa: PTH110 - Path.exists raises if the name is too long
    if not is_path and (match := re.fullmatch(rf"({_MODEL_NAME})=(.+)", argument)):
        return match[1], {"model": match[2]}
    return Path(argument).resolve().name if is_path or Path(argument).is_absolute() else argument, {"model": argument}


def _served_model(name: str, given: Given) -> ServedModel:
    choice = model_choice(given)
    options = take(LoadOptions, given)
    return ServedModel(name, choice, replace(options, loras=None), request_of([Prompt("")], given), options.loras)


def _read_config(path: Path) -> list[tuple[str, Given]]:
    """Return the name and the options of each model in a config file."""
    content = parse_file(path)
    if not (isinstance(content, dict) and content.keys() == {"models"} and isinstance(content["models"], dict)):
        raise InputError(f"{path} should hold only `models:`, with each model's name and under that its options")
    return [(str(name), _parse_entry(str(name), entry, path)) for name, entry in content["models"].items()]


def _parse_entry(name: str, entry: object, path: Path) -> Given:
    """Validate one model's entry in a config file. Its relative paths start at the file's folder."""
    if not re.fullmatch(_MODEL_NAME, name):
        raise InputError(f"{name[:100]!r} cannot name a model; use letters, digits, dots and hyphens")
    entry = {"model": entry} if isinstance(entry, str) else entry
    if not (isinstance(entry, dict) and entry.get("model")):
        raise InputError(f"{name} in {path} needs `model:`, with a Hub id, a folder or a file")
    given = {str(key).replace("-", "_"): value for key, value in entry.items()}
    if key := min(given.keys() & _SERVER_WIDE_KEYS, default=None):
        raise InputError.about(
            "{key} in {path} is for the whole server; give it as {option}", key=key, path=path, option=field_named(key)
        )
    try:
        given = ServedKeywords.parse(given).given()
    except InputError as error:  # The file has keys, so its fields are not spelled as flags.
        raise InputError(f"{name} in {path}: {error.message.spelled(str)}") from None
    return given | {key: located(given[key], path) for key in _PATH_KEYS if key in given}
