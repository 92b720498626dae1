"""Filling the settings from a YAML file and overrides."""

import dataclasses
import functools
import re
import typing
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from pydantic import ConfigDict, TypeAdapter

from diffloom.errors import InputError, nearest
from diffloom.interop.trainers import MAX_CONFIG_BYTES
from diffloom.interop.trainers.datasets.files import ALL, is_dataset_file, parse_file
from diffloom.interop.trainers.datasets.subsets import OWN_FOR_PRIORS, implied_settings
from diffloom.io.logs import log
from diffloom.io.saved_adapters import is_run
from diffloom.io.text import read_text
from diffloom.io.yaml_files import BoundedLoader
from diffloom.options import plain_name
from diffloom.training.other_trainers import our_name_for
from diffloom.training.sections import CountOrAll, OneOrSeveral, ShiftOrRule
from diffloom.training.settings import Settings, as_typed, entries
from diffloom.training.stored_runs import kept_defaults, stored_settings

_TYPES: dict[str, Any] = {key: described.type for key, described, _ in entries(Settings())}
PLACES = "model", "dataset", "output", "vae", "base"
"""The keys by which a config may name what the command line otherwise does. `part` is a mapping."""
_SECTIONS = {key.partition(".")[0] for key in _TYPES if "." in key}
_FREE_FORM = "optimizer.args."
# Giving the first of each pair turns off the second, which would otherwise take its place.
_ALTERNATIVES = {
    "steps": "epochs",
    "schedule.warmup": "schedule.warmup_ratio",
    "validation.count": "validation.share",
    **{f"{section}.every": f"{section}.every_epochs" for section in ("checkpoint", "sample", "validation")},
}
_NULL = "tag:yaml.org,2002:null"


class _Loader(BoundedLoader):
    """YAML 1.1 would take 1e-4 for text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_]*\.?\d[\d_]*[eE][-+]?\d+$"), "-+0123456789."
)


def read_settings(
    file: Path | None, overrides: Mapping[str, object], dataset: str | None = None, run: Path | None = None
) -> Settings:
    """Read the settings alone, from a file of diffloom's own."""
    return merge_settings(f" in {file}", read_config(file) if file else {}, overrides, dataset, run)


def merge_settings(
    origin: str, values: Mapping[str, object], overrides: Mapping[str, object], dataset: str | None, run: Path | None
) -> Settings:
    """The overrides beat a file's values, and both beat the options of another trainer's datasets."""
    kept = kept_defaults(stored_settings(run))
    layers = [(f" in {run}", kept), (origin, values), ("", overrides)]
    settings, given = _merged(layers)
    folders = settings.data.folders
    files = [each for each in (dataset, settings.prior.data) if each and is_dataset_file(each)]
    if files and not folders and "data.ignore" not in given and run and _ignores_dataset_options(run):
        layers.append(("", {"data.ignore": [ALL]}))
        settings, given = _merged(layers)
    for name in dict.fromkeys([*[dataset or "data.folders"] * bool(folders), *files]):
        is_main = name != settings.prior.data or name == dataset
        implied = implied_settings(name, settings.data.ignore, folders * is_main)
        if implied.unsupported:
            raise InputError(implied.unsupported)
        if is_main:
            if conflicts := [message for key, message in implied.conflicts.items() if key not in given]:
                raise InputError("; ".join(conflicts))
            for note in implied.notes:
                log.info("%s", note)
            taken = {key: value for key, value in implied.values.items() if key not in given}
            if "data.shuffle_tags" in given and not (settings.data.varies_tags or taken.get("data.tag_dropout")):
                taken.pop("data.keep_tags", None)
            if settings.distills:  # It reads no regularisation images.
                taken.pop("prior.own", None)
            if taken and not folders:
                log.info("%s sets %s", name, " ".join(f"{key}={as_typed(value)}" for key, value in taken.items()))
            settings = _merged([(f" from {name}", taken), *layers])[0]
    settings.check()
    return settings


def _ignores_dataset_options(run: Path) -> bool:
    """A run that was begun before diffloom followed them must resume without them."""
    if not (is_run(run) and (stored := run / "config.yaml").is_file()):
        return False
    return ALL in dict(flatten(read_config(stored))).get("data.ignore", [ALL])


def _merged(layers: Sequence[tuple[str, Mapping[str, object]]]) -> tuple[Settings, set[str]]:
    """Return the settings, and the keys that any layer gave. Each layer has its origin for messages."""
    settings = dataclasses.asdict(Settings())
    given = set()
    for origin, values in layers:
        flat = dict(flatten(values))
        for key in (key for key in flat if key not in _TYPES and not key.startswith(_FREE_FORM)):
            _refuse(key, origin)
        flat = {other: None for key, other in _ALTERNATIVES.items() if key in flat} | flat
        for key, value in flat.items():
            given.add(key)
            *sections, leaf = key.split(".")
            try:
                section = functools.reduce(lambda outer, name: outer.setdefault(name, {}), sections, settings)
                section[leaf] = (
                    section[leaf] | _coerce(key, value) if _base_type(_TYPES.get(key)) is dict else _coerce(key, value)
                )
            except (ValueError, TypeError, AttributeError):
                raise InputError(f"{key}{origin} is {value!r}; give {_describe(_TYPES.get(key))}") from None
    result = Settings.from_dict(settings)
    if result.optimizer.name.lower() == "prodigy" and "lr" not in given:
        result.lr = 1.0  # It finds the step size itself, and this only multiplies it.
    result.given = frozenset(given)
    return result, given


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """`key=value` words. The value of a text setting is taken as typed, colons and commas included."""
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise InputError(f"{word!r} is not a setting; write key=value, as in steps=500")
        is_text = _is_text(key) and text != "null"
        is_list = _base_type(_TYPES.get(key)) is list and text.startswith("[") and text.endswith("]")
        overrides[key] = text if is_text and not is_list else _parse_yaml(text, word, key)
    return overrides


def to_yaml(settings: Settings) -> str:
    return yaml.safe_dump(dataclasses.asdict(settings), sort_keys=False, allow_unicode=True)


def read_config(file: Path) -> dict[str, Any]:
    text = read_text(file, MAX_CONFIG_BYTES)
    if file.suffix.lower() == ".toml":
        return parse_file(file)
    values = _parse_yaml(text, str(file))
    if not isinstance(values, dict | None):
        raise InputError(f"{file} should hold lines of the form `key: value`")
    return values or {}


def _parse_yaml(text: str, name: str, key: str = "") -> Any:
    def value_of(node: object, key: str) -> Any:
        """A setting that is text is taken as typed: YAML would make numbers of 007 and 12:30, and False of no."""
        is_text = _is_text(key) or key in PLACES
        if is_text and isinstance(node, yaml.ScalarNode):
            return None if node.tag == _NULL else node.value
        if is_text and isinstance(node, yaml.SequenceNode):
            return [
                each.value
                if isinstance(each, yaml.ScalarNode) and (each.value or each.style)
                else value_of(each, "item")
                for each in node.value
            ]
        if not isinstance(node, yaml.MappingNode) or key not in ("", *_SECTIONS):
            return loader.construct_object(node, deep=True)
        names = [str(each.value) for each, _ in node.value]
        if twice := [each for each, count in Counter(names).items() if count > 1]:
            raise InputError(f"{name} has the duplicate key {twice[0]}; keep one")
        loader.flatten_mapping(node)
        return {str(each.value): value_of(inner, f"{key}.{each.value}".lstrip(".")) for each, inner in node.value}

    try:
        root = (loader := _Loader(text)).get_single_node()
        return root and value_of(root, key)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None


def flatten(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in _TYPES and not key.startswith(_FREE_FORM):
            yield from flatten(value, f"{key}.")
        elif value is not None or key not in _SECTIONS:  # A section whose lines are all commented out.
            yield key, value


def _refuse(key: str, origin: str) -> NoReturn:
    same_leaf = [known for known in _TYPES if known.rpartition(".")[2] == key.rpartition(".")[2]]
    suggestion = nearest(key, same_leaf if "." not in key and same_leaf else _TYPES)
    if key in _SECTIONS:
        raise InputError(f"{key}{origin} is a section; set one of its keys, such as {suggestion}")
    if answer := our_name_for(key):
        raise InputError(f"unknown setting {key}{origin}; {answer}")
    raise InputError(f"unknown setting {key}{origin}; the nearest known one is {suggestion}")


def _is_text(key: str) -> bool:
    return _base_type(_TYPES.get(key)) in (str, list) and key != "data.folders"


def _base_type(annotation: object) -> Any:
    """`list` for `list[str] | None`, and so on."""
    if type(None) in typing.get_args(annotation):
        annotation = typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation


def _coerce(key: str, value: Any) -> Any:
    """Convert a value to its setting's type. pydantic does that, after diffloom's own shorthands are spelt out."""
    if key.startswith(_FREE_FORM):
        return list(value) if isinstance(value, tuple) else value
    kind = _base_type(_TYPES[key])
    if _TYPES[key] == CountOrAll and isinstance(value, bool):
        return "all" if value else 0
    if kind in (int, float) and isinstance(value, bool):
        raise ValueError
    if key == "prior.own":
        if value.keys() - {*OWN_FOR_PRIORS}:
            raise InputError(f"prior.own is {value}; give a mapping with some of {', '.join(OWN_FOR_PRIORS)}")
        return {name: _coerce(f"data.{name}", each) for name, each in value.items()}
    if key == "optimizer.args":
        return {name: _coerce(f"{key}.{name}", each) for name, each in value.items()}
    if kind is list and isinstance(value, str):
        return [value] if key == "sample.prompts" else [part.strip() for part in value.split(",") if part.strip()]
    if kind is str and not isinstance(value, dict | list | tuple | None):  # Such as a path, or a dtype of torch's.
        return plain_name(value)
    return _validator(key).validate_python(value)


@functools.cache
def _validator(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(_TYPES[key], config=ConfigDict(coerce_numbers_to_str=True))


def _describe(annotation: object) -> str:
    names = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}
    if annotation in (CountOrAll, CountOrAll | None):
        return "a whole number, or all"
    if annotation == OneOrSeveral | None:
        return "a whole number, or a list such as [512,768]"
    if annotation == ShiftOrRule | None:
        return "a number, or drawing, flux, qwen or krea"
    if typing.get_origin(annotation) is dict and annotation != _TYPES["optimizer.args"]:
        return 'a mapping from patterns to numbers, such as {"attn2.*": 4}'
    return names.get(_base_type(annotation), 'a list of texts, as in ["one, two", "three"]')
