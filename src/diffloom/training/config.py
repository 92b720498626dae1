"""Filling the settings from a YAML file and overrides, through OmegaConf."""

import dataclasses
import os
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from diffloom.core.errors import InputError, nearest
from diffloom.core.options import plain_name
from diffloom.data.text import read_text
from diffloom.training.settings import Settings, entries

MAX_FILE_BYTES = 1 << 20
_TYPES = {key: described.type for key, described, _ in entries(Settings())}
_SECTIONS = {key.partition(".")[0] for key in _TYPES if "." in key}
_FREE_FORM = "optimizer.args."
# Prompts are text. While OmegaConf holds them, its markers for interpolation and missing values
# are swapped for characters that Unicode reserves for such use.
_HIDDEN = {"${": "\ufdd0", "???": "\ufdd1"}


def read_settings(file: Path | None, overrides: Mapping[str, Any]) -> Settings:
    config = OmegaConf.structured(Settings)
    for origin, values in ((f" in {file}", _read_file(file) if file else {}), ("", overrides)):
        for key, value in _flatten(values):
            _require_known(key, origin)
            try:
                OmegaConf.update(config, key, _swap(_coerce(key, value), _HIDDEN))
            except (OmegaConfBaseException, ValueError):
                raise InputError(f"{key}{origin} is {value!r}; give {_describe(_TYPES.get(key))}") from None
    settings = Settings.from_dict(_reveal(OmegaConf.to_container(config)))
    settings.check()
    return settings


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """`key=value` words. The value of a text setting is taken as typed, colons and commas included."""
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise InputError(f"{word!r} is not a setting; write key=value, as in steps=500")
        is_text = _base_type(_TYPES.get(key)) in (str, list) and text != "null"
        is_list = _base_type(_TYPES.get(key)) is list and text.startswith("[") and text.endswith("]")
        overrides[key] = text if is_text and not is_list else _parse_yaml(f"value: {text}", word)["value"]
    return overrides


def to_yaml(settings: Settings) -> str:
    return _reveal(OmegaConf.to_yaml(_swap(dataclasses.asdict(settings), _HIDDEN)))


def _read_file(file: Path) -> dict[str, Any]:
    return _parse_yaml(read_text(file, MAX_FILE_BYTES), str(file))


def _parse_yaml(text: str, name: str) -> dict[str, Any]:
    hidden = _swap(text, _HIDDEN)
    try:
        if not isinstance(yaml.compose(hidden, yaml.SafeLoader), yaml.MappingNode | None):
            raise InputError(f"{name} should hold lines of the form `key: value`")
        return _reveal(OmegaConf.to_container(OmegaConf.create(hidden)))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in _TYPES and not key.startswith(_FREE_FORM):
            yield from _flatten(value, f"{key}.")
        elif value is not None or key not in _SECTIONS:  # A section whose lines are all commented out.
            yield key, value


def _require_known(key: str, origin: str) -> None:
    if key in _TYPES or key.startswith(_FREE_FORM):
        return
    same_leaf = [known for known in _TYPES if known.rpartition(".")[2] == key.rpartition(".")[2]]
    suggestion = nearest(key, same_leaf if "." not in key and same_leaf else _TYPES)
    if key in _SECTIONS:
        raise InputError(f"{key}{origin} is a section; set one of its keys, such as {suggestion}")
    raise InputError(f"unknown setting {key}{origin}; the nearest known one is {suggestion}")


def _base_type(annotation: Any) -> Any:
    """`list` for `list[str] | None`, and so on."""
    if type(None) in typing.get_args(annotation):
        annotation = typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation


def _coerce(key: str, value: Any) -> Any:
    kind = _base_type(_TYPES.get(key))
    if key == "dtype":
        return plain_name(value)
    if key == "device" or isinstance(value, os.PathLike):
        return str(value)
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if kind is list and isinstance(value, str):
        return [value] if key == "sample.prompts" else [part.strip() for part in value.split(",") if part.strip()]
    if kind is list and value is not None:
        if not isinstance(value, list | tuple) or any(isinstance(each, dict | list | None) for each in value):
            raise ValueError
        return list(value)
    return value


def _describe(annotation: Any) -> str:
    names = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}
    return names.get(_base_type(annotation), 'a list of texts, as in ["one, two", "three"]')


def _swap(value: Any, replacements: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        for old, new in replacements.items():
            value = value.replace(old, new)
    elif isinstance(value, list | tuple):
        return [_swap(each, replacements) for each in value]
    elif isinstance(value, Mapping):
        return {key: _swap(each, replacements) for key, each in value.items()}
    return value


def _reveal(value: Any) -> Any:
    return _swap(value, {hidden: marker for marker, hidden in _HIDDEN.items()})
