"""Adding ControlNets to a model, as components that every rank holds."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffloom.errors import InputError
from diffloom.families.file_kinds import describe_file
from diffloom.io import hub
from diffloom.io.cache import cached
from diffloom.io.storage import cache_folder, key_of, read_json, write_json
from diffloom.runtime.stock import Config
from diffloom.spec import ModelSpec
from diffloom.weights.loose import LooseFile
from diffloom.weights.source import CONTROLNET, Source

# A ControlNet adds to the denoiser's own states, so the two must agree in those of these that they have.
_SHARED_SIZES = "cross_attention_dim", "block_out_channels", "joint_attention_dim", "num_attention_heads", "dim"


def sort_given(given: object) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Sort a program's ControlNets into those that it names and those that are ready, by component."""
    listed = (
        [] if given is None else list(given) if isinstance(given, list | tuple) else [*getattr(given, "nets", [given])]
    )
    named = tuple(os.fspath(each) for each in listed if isinstance(each, str | os.PathLike))
    if 0 < len(named) < len(listed):
        raise InputError(
            "controlnet mixes paths or Hub ids with loaded networks; give only names or only loaded networks"
        )
    return named, {} if named else dict(zip(_component_names(len(listed)), listed, strict=True))


def _component_names(count: int) -> list[str]:
    return [CONTROLNET + f"_{number}" * (number > 1) for number in range(1, count + 1)]


def with_controlnets(source: Source, family: ModelSpec, ready: Mapping[str, object], *, weights: bool) -> Source:
    """Add the ControlNets that were named or that a program brings. They replace any in the model's folder."""
    classes = {name: type(each).__name__ for name, each in ready.items() if name.startswith(CONTROLNET)}
    named, parts, configs = source.choice.controlnets, dict(source.parts), dict(source.configs)
    for name, place in zip(_component_names(len(named)), named, strict=True):
        parts[name] = path = _find(place, weights=weights)
        denoiser = source.config_of(family.denoiser.name)
        if path.is_file():
            config = _config_of_file(path, family, denoiser)
            configs[name] = _stored(config)
        elif (path / "config.json").is_file():
            config = read_json(path / "config.json")
        else:
            raise InputError(f"the ControlNet {place} has no config.json; give its file, diffusers folder or Hub id")
        classes[name] = _checked_class(place, config, family, denoiser)
    index = source.index | {name: ["diffusers", cls] for name, cls in classes.items()}
    return replace(source, index=index, parts=parts, configs=configs)


def _find(place: str, *, weights: bool) -> Path:
    if not Path(place).exists() and place.count("/") > 1 and not Path(place).parent.exists() and place[0] not in "./~":
        return hub.fetch_adapter(place, "")
    return hub.local_path(place) or (hub.fetch_component(place) if weights else hub.fetch_configs(place))


def _stored(config: Config) -> Path:
    place = cache_folder() / "controlnet-configs-v1" / key_of(config)
    return cached(place, lambda folder: write_json(folder / "config.json", config))


def _config_of_file(path: Path, family: ModelSpec, denoiser: Config) -> Config:
    file = LooseFile(path)
    if (config := family.controlnet.config_of_file(denoiser, file)) is None:
        kind = describe_file(file.shapes) or ""
        remedy = (
            "give a control LoRA with --lora" if kind.startswith("an adapter") else "give a ControlNet for this model"
        )
        raise InputError(f"{path} is not a ControlNet for {family.title}{f', but {kind}' * bool(kind)}; {remedy}")
    return config


def _checked_class(place: str, config: Config, family: ModelSpec, denoiser: Config) -> str:
    cls = str(config.get("_class_name"))
    shared: Sequence[str] = [key for key in _SHARED_SIZES if config.get(key) and denoiser.get(key)]
    if cls not in family.pipelines.classes:
        raise InputError(
            f"{place} is a {cls}, which no {family.title} pipeline takes; give a ControlNet for this model"
        )
    for key in (key for key in shared if key_of(config[key]) != key_of(denoiser[key])):
        raise InputError(
            f"the ControlNet {place} is for another model: its {key} is {config[key]}, and this model's is "
            f"{denoiser[key]}"
        )
    return cls
