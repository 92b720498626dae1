"""`serve`: from its options and its config to the models that the server offers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffloom.commands.keywords import GenerateKeywords, Given, checked, model_choice, take_load_options
from diffloom.data.paths import located
from diffloom.errors import InputError, nearest
from diffloom.generation.request import Request
from diffloom.interop.trainers.datasets.files import parse_file
from diffloom.options import OPTION_NAMES, Prompt
from diffloom.runtime.importing import import_name
from diffloom.serving.models import ServedModel, check_names, named
from diffloom.serving.settings import ServerSettings

_OF_ALL = {"device", "split", "devices", "max_memory", "timeout"}
_DEFAULTS = {"size", "steps", "guidance", "true_cfg", "guidance_rescale", "negative", "frames"}
_OF_EACH = {"model", "revision", "variant", "vae", "base", "part", "controlnet", *_DEFAULTS, *OPTION_NAMES} - _OF_ALL
_PLACES = "model", "vae", "base", "loras", "graphs"


def serve(words: Sequence[str], config: str | None, given: Given, settings: ServerSettings) -> dict[str, Any]:
    """The options that are `given` hold for every model, unless the config has that model's own."""
    shared, configured = dict(given), _read_config(Path(config)) if config is not None else {}
    devices = shared.pop("devices", None)
    every = [*((name, {"model": place}) for name, place in map(named, words)), *configured.items()]
    check_names([name for name, _ in every], configured)
    models = [_served(name, shared | own) for name, own in every]
    start, first = import_name("diffloom.generation.start:start"), models[0]
    arguments = {"first": first, "others": models[1:], "settings": settings}
    return start("diffloom.serving.job:serve", first.choice, first.options, devices, finishes_first=True, **arguments)


def _served(name: str, options: Given) -> ServedModel:
    choice, loading = model_choice(options), take_load_options(options)
    return ServedModel(name, choice, replace(loading, loras=None), Request([Prompt("")], **options), loading.loras)


def _read_config(path: Path) -> dict[str, Given]:
    content = parse_file(path)
    if not (isinstance(content, dict) and content.keys() == {"models"} and isinstance(content["models"], dict)):
        raise InputError(f"{path} should hold only `models:`, with each model's name and under that its options")
    return {str(name): _options_of(str(name), own, path) for name, own in content["models"].items()}


def _options_of(name: str, written: object, path: Path) -> Given:
    written = {"model": written} if isinstance(written, str) else written
    if not (isinstance(written, dict) and written.get("model")):
        raise InputError(f"{name} in {path} needs `model:`, with a Hub id, a folder or a file")
    options = {str(key).replace("-", "_"): value for key, value in written.items()}
    for key in (each for each in options if each not in _OF_EACH):
        if key in _OF_ALL or key in ServerSettings.__dataclass_fields__:
            raise InputError(f"{key} in {path} is for the whole server; give it as --{key.replace('_', '-')}")
        raise InputError(f"{name} in {path} has the unknown option {key[:60]!r}; try {nearest(key[:60], _OF_EACH)}")
    try:
        options = checked(
            options, GenerateKeywords, {"model": str, "lora": str | list[str], "embedding": str | list[str]}
        )
    except InputError as error:
        raise InputError(f"{name} in {path}: {error}") from None
    return options | {key: located(options[key], path) for key in _PLACES if key in options}
