"""Finding and checking ControlNets, and adding them to a model. They are never sharded across ranks."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffloom.errors import InputError, Message
from diffloom.families.file_kinds import describe_file
from diffloom.io import hub
from diffloom.io.cache import cached
from diffloom.io.storage import cache_folder, key_of, read_json, write_json
from diffloom.runtime.stock import Config
from diffloom.spec import ModelSpec
from diffloom.weights.loose import LooseFile
from diffloom.weights.source import CONTROLNET, Source

# A ControlNet adds to the denoiser's hidden states, so their configs must agree in whichever of these both have.
_SHARED_SIZES = "cross_attention_dim", "block_out_channels", "joint_attention_dim", "num_attention_heads", "dim"


def sort_given(given: object) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Sort the `controlnet` argument of `diffloom.load` into paths or Hub ids, and networks that are already loaded.

    The networks are keyed by their component names.
    """
    if given is None:
        return (), {}
    listed = list(given if isinstance(given, list | tuple) else getattr(given, "nets", [given]))
    named = tuple(os.fspath(item) for item in listed if isinstance(item, str | os.PathLike))
    if 0 < len(named) < len(listed):
        raise InputError(
            "controlnet mixes paths or Hub ids with loaded networks; give only names or only loaded networks"
        )
    return named, {} if named else {_component_name(index): network for index, network in enumerate(listed)}


def _component_name(index: int) -> str:
    return f"{CONTROLNET}_{index + 1}" if index else CONTROLNET


def with_controlnets(source: Source, family: ModelSpec, ready: Mapping[str, object], *, weights: bool) -> Source:
    """Return the model's description with these ControlNets as components, in place of any in the model's folder."""
    classes = {name: type(network).__name__ for name, network in ready.items() if name.startswith(CONTROLNET)}
    parts = dict(source.parts)
    configs = dict(source.configs)
    for index, place in enumerate(source.choice.controlnets):
        name = _component_name(index)
        parts[name] = path = _find(place, weights=weights)
        denoiser = source.config_of(family.denoiser.name)
        if path.is_file():
            config = _config_of_file(path, family, denoiser)
            configs[name] = _cached_folder(config)
        elif (path / "config.json").is_file():
            config = read_json(path / "config.json")
        else:
            raise InputError(f"the ControlNet {place} has no config.json; give its file, diffusers folder or Hub id")
        classes[name] = _checked_class(place, config, family, denoiser)
    entries = {name: ["diffusers", cls] for name, cls in classes.items()}
    return replace(source, index=source.index | entries, parts=parts, configs=configs)


def _find(place: str, *, weights: bool) -> Path:
    """Return the local path of a ControlNet, downloading it if it is given as a Hub repository or a file in one."""
    if not Path(place).exists() and place.count("/") > 1 and not Path(place).parent.exists() and place[0] not in "./~":
        return hub.fetch_adapter(place, "")
    return hub.local_path(place) or (hub.fetch_component(place) if weights else hub.fetch_configs(place))


def _cached_folder(config: Config) -> Path:
    """Return a folder in the cache that holds this config as its `config.json`."""
    place = cache_folder() / "controlnet-configs-v1" / key_of(config)
    return cached(place, lambda folder: write_json(folder / "config.json", config))


def _config_of_file(path: Path, family: ModelSpec, denoiser: Config) -> Config:
    """Return the config that a single ControlNet file's shapes imply. Raise if it is no ControlNet for the family."""
    file = LooseFile(path)
    config = family.controlnet.config_of_file(denoiser, file)
    if config is None:
        kind = describe_file(file.shapes)
        is_lora = str(kind).startswith("a LoRA")
        raise InputError.about(
            "{path} is not a ControlNet for {title}{but}; {remedy}",
            path=path,
            title=family.title,
            but=Message(", but {kind}", kind=kind) if kind else "",
            remedy=Message("give a control LoRA with $lora") if is_lora else "give a ControlNet for this model",
        )
    return config


def _checked_class(place: str, config: Config, family: ModelSpec, denoiser: Config) -> str:
    """Return the name of a ControlNet's class. Raise if the ControlNet does not fit the denoiser."""
    cls = str(config.get("_class_name"))
    if cls not in family.pipelines.classes:
        raise InputError(
            f"{place} is a {cls}, which no {family.title} pipeline takes; give a ControlNet for this model"
        )
    for key in _SHARED_SIZES:
        if config.get(key) and denoiser.get(key) and key_of(config[key]) != key_of(denoiser[key]):
            raise InputError(
                f"the ControlNet {place} is for another model: its {key} is {config[key]}, and this model's is "
                f"{denoiser[key]}; give a ControlNet for this model"
            )
    return cls
