"""Reading the training settings from a YAML file, KEY=VALUE words, a dataset file and a stored run."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from diffloom.errors import InputError, nearest
from diffloom.interop.trainers import MAX_CONFIG_BYTES
from diffloom.interop.trainers.datasets.files import ALL, is_dataset_file
from diffloom.interop.trainers.datasets.subsets import implied_settings
from diffloom.interop.trainers.hints import hint_for
from diffloom.io.logs import log
from diffloom.io.text import read_text, syntax_remedy
from diffloom.io.yaml_files import BoundedLoader, parse_file
from diffloom.schema import input_error
from diffloom.training.conflicts import refuse_conflicts
from diffloom.training.objectives import DEFAULT_OBJECTIVE, objective_names
from diffloom.training.sections import Section, base_type
from diffloom.training.settings import Settings, as_typed, settings_class
from diffloom.training.stored_runs import CONFIG_FORMAT, newest_record

PATH_KEYS = "model", "dataset", "output", "vae", "base"
"""The keys of a config that name what the command line otherwise does. A config may have a `part` mapping too."""
_FREE_FORM = "optimizer.args."
_ALTERNATIVES = {
    "steps": "epochs",
    "schedule.warmup": "schedule.warmup_ratio",
    "validation.count": "validation.share",
    "validation.every": "validation.every_epochs",
    "checkpoint.every": "checkpoint.every_epochs",
    "sample.every": "sample.every_epochs",
}
"""Giving the first key of a pair clears the second, which would otherwise take its place."""

Layer = tuple[object, dict[str, Any]]
"""The file or folder that some settings came from, or None, and their values by dotted keys."""


class _Loader(BoundedLoader):
    """A YAML loader that reads 1e-4 as a number, which YAML 1.1 takes for text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_]*\.?\d[\d_]*[eE][-+]?\d+$"), "-+0123456789."
)


def read_settings(
    file: Path | None, overrides: Mapping[str, object], dataset: str | None = None, run: Path | None = None
) -> Settings:
    """Read and validate the settings in an optional diffloom config, with overrides."""
    return merge_settings(file, read_config(file) if file else {}, overrides, dataset, run)


def merge_settings(
    file: Path | None,
    values: Mapping[str, object],
    overrides: Mapping[str, object],
    dataset: str | None,
    run: Path | None,
) -> Settings:
    """Combine and validate all sources of settings.

    From the highest priority down, those are the overrides, the file's values, what a resumed run keeps, and the
    options in another trainer's dataset file.
    """
    values = _migrated(values, file)
    overrides = _migrated(overrides, "the settings")
    objective = str((values | overrides).get("objective", DEFAULT_OBJECTIVE))
    layers: list[Layer] = [(run, _kept_by(run, objective)), (file, values), (None, overrides)]
    settings = _validate(objective, layers)
    if implied := _implied_by_datasets(settings, dataset):
        settings = _validate(objective, [(dataset or "data.folders", implied), *layers])
    refuse_conflicts(settings)
    return settings


def _migrated(values: Mapping[str, object], origin: object) -> dict[str, Any]:
    """Return flat settings in the current format. Without a `version`, they already are."""
    flat = CONFIG_FORMAT.migrate({"version": CONFIG_FORMAT.version} | dict(flatten(values)), origin)
    del flat["version"]
    return flat


def _kept_by(run: Path | None, objective: str) -> dict[str, Any]:
    """Return the settings that a resumed run takes from its checkpoint, unless they are given again."""
    record = newest_record(run)
    if record is None:
        return {}
    schema = settings_class(objective)
    keys = [key for key in schema.kept_on_resuming if key in schema.by_key() and key in record.settings]
    if ALL in record.settings["data.ignore"]:  # Following a dataset file's options now would change the run.
        keys.append("data.ignore")
    return {key: record.settings[key] for key in keys}


def _implied_by_datasets(settings: Settings, dataset: str | None) -> dict[str, Any]:
    """Return the settings that the options in another trainer's dataset file imply, except those already given.

    A dataset with unsupported or conflicting options is refused.
    """
    data = settings.data
    prior = settings.prior.data
    if prior and is_dataset_file(prior) and (problem := implied_settings(prior, data.ignore).unsupported):
        raise InputError(problem)
    name = dataset or "data.folders"
    if not (data.folders or is_dataset_file(name)):
        return {}
    implied = implied_settings(name, data.ignore, data.folders)
    if implied.unsupported:
        raise InputError(implied.unsupported)
    if conflicts := [message for key, message in implied.conflicts.items() if not settings.was_given(key)]:
        raise InputError("; ".join(conflicts))
    for note in implied.notes:
        log.info("%s", note)
    taken = {
        key: value for key, value in implied.values.items() if key in settings.by_key() and not settings.was_given(key)
    }
    if data.was_given("shuffle_tags") and not (data.varies_tags or taken.get("data.tag_dropout")):
        taken.pop("data.keep_tags", None)
    if taken and not data.folders:
        log.info("%s sets %s", name, " ".join(f"{key}={as_typed(value)}" for key, value in taken.items()))
    return taken


def _validate(objective: str, layers: Sequence[Layer]) -> Settings:
    """Merge and validate the values from several sources as an objective's settings. Later sources take priority."""
    schema = settings_class(objective)
    origins = {}
    foreign = {}
    nested: dict[str, Any] = {}
    for source, values in layers:
        cleared = {other: None for key, other in _ALTERNATIVES.items() if key in values}
        for key, value in (cleared | values).items():
            origins[key] = f" in {source}" if source else ""
            if key in schema.by_key() or key.startswith(_FREE_FORM):
                nested = with_value(nested, key, value)
            else:
                foreign[key] = value
    for key, value in foreign.items():
        _check_foreign_key(objective, key, value, origins[key])
    try:
        return schema.model_validate(nested)
    except ValidationError as error:
        location = ".".join(map(str, error.errors()[0]["loc"])) + "."
        origin = next((origins[key] for key in origins if location.startswith(f"{key}.")), "")
        raise input_error(error, schema, origin) from None


def with_value(nested: Mapping[str, Any], key: str, value: object) -> dict[str, Any]:
    """Return a copy of nested settings with a dotted key set. A mapping is merged into the one that is there."""
    name, _, rest = key.partition(".")
    before = nested[name] if isinstance(nested.get(name), dict) else {}
    if rest:
        value = with_value(before, rest, value)
    elif isinstance(value, Mapping):
        value = before | dict(value)
    return {**nested, name: value}


def _check_foreign_key(objective: str, key: str, value: object, origin: str) -> None:
    """Raise an error for a setting that the chosen training objective does not have.

    Another objective's setting is tolerated if it has its default value.
    """
    for other in objective_names():
        owner = settings_class(other)
        if key in owner.by_key():
            if value == owner.defaults()[key]:
                return
            raise InputError(
                f"{key}{origin} has no meaning with objective={objective}; "
                f"leave it out, or run `{owner.command}` with objective={other}"
            )
    known = settings_class(objective).by_key()
    same_name = [other for other in known if other.rpartition(".")[2] == key]
    suggestion = nearest(key, same_name or known)
    if _is_section(key):
        raise InputError(f"{key}{origin} is a section; set one of its keys, such as {suggestion}")
    remedy = hint_for(key, known) or f"the nearest known one is {suggestion}"
    raise InputError.about("unknown setting {key}{origin}; {remedy}", key=key, origin=origin, remedy=remedy)


def _type_of(key: str) -> Any:
    """Return the base type of a setting or a section, from the first objective that has it, or else None."""
    for schema in map(settings_class, objective_names()):
        if field := schema.by_key().get(key) or schema.model_fields.get(key):
            return base_type(field.annotation)
    return None


def _is_section(key: str) -> bool:
    return isinstance(_type_of(key), type(Section))


def _is_text(key: str) -> bool:
    """Return whether a key takes a text or a list of texts, which must stay as they were typed."""
    return key in PATH_KEYS or (key != "data.folders" and _type_of(key) in (str, list))


def flatten(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each setting in a nested mapping."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not key.startswith(_FREE_FORM) and (_is_section(key) or not _type_of(key)):
            yield from flatten(value, f"{key}.")
        elif value is not None or not _is_section(key):  # A section is None if all its lines are commented out.
            yield key, value


def to_yaml(flat: Mapping[str, Any]) -> str:
    """Return the text of a config with these values, which are given by their dotted keys."""
    nested: dict[str, Any] = {"version": CONFIG_FORMAT.version}
    for key, value in flat.items():
        nested = with_value(nested, key, value)
    return yaml.safe_dump(nested, sort_keys=False, allow_unicode=True, width=120)


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """Parse KEY=VALUE words. The value of a text setting is taken as typed, with any colons and commas."""
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise InputError(f"{word!r} is not a setting; write key=value, as in steps=500")
        is_list = _type_of(key) is list and text.startswith("[") and text.endswith("]")
        is_plain_text = _is_text(key) and text != "null" and not is_list
        overrides[key] = text if is_plain_text else _parse_yaml(text, word, key)
    return overrides


def read_config(file: Path) -> dict[str, Any]:
    """Parse a diffloom config file, in YAML or TOML, without validating it."""
    text = read_text(file, MAX_CONFIG_BYTES)
    values = parse_file(file) if file.suffix.lower() == ".toml" else _parse_yaml(text, str(file))
    if not isinstance(values, dict | None):
        raise InputError(f"{file} should hold lines of the form `key: value`")
    return values or {}


def _parse_yaml(text: str, origin: str, key: str = "") -> Any:
    """Parse a whole config, or the value of `key`.

    Text settings stay as typed, although YAML would make numbers of 007 and 12:30, and False of no.
    """

    def value_of(node: Any, key: str) -> Any:
        if isinstance(node, yaml.MappingNode) and (not key or _is_section(key)):
            counts = Counter(str(name.value) for name, _ in node.value)
            if duplicates := [name for name, count in counts.items() if count > 1]:
                raise InputError(f"{origin} has the duplicate key {duplicates[0]}; keep one")
            loader.flatten_mapping(node)
            return {str(name.value): value_of(item, f"{key}.{name.value}".lstrip(".")) for name, item in node.value}
        if isinstance(node, yaml.ScalarNode) and _is_text(key):
            return None if node.tag == "tag:yaml.org,2002:null" else node.value
        if isinstance(node, yaml.SequenceNode) and _is_text(key):
            return list(map(text_item, node.value))
        return loader.construct_object(node, deep=True)

    def text_item(node: Any) -> Any:
        is_written = isinstance(node, yaml.ScalarNode) and (node.value or node.style)
        return node.value if is_written else loader.construct_object(node, deep=True)

    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        return root and value_of(root, key)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{origin} is not valid YAML: {' '.join(str(error).split())}; {syntax_remedy(text)}") from None
