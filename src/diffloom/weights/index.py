"""A model's index: the `model_index.json` of a classic pipeline, or the `modular_model_index.json` of a modular one.

Both are read into the classic form, in which each component is a [library, class].
"""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffloom.errors import InputError
from diffloom.io import hub
from diffloom.io.cache import cached
from diffloom.io.storage import cache_folder, key_of, read_json, write_json
from diffloom.runtime.pipelines import BLOCKS_KEY, build_pipeline, is_component, is_modular
from diffloom.runtime.stock import Config

INDEX_NAME = "model_index.json"
MODULAR_INDEX_NAME = "modular_model_index.json"
_REPOSITORY = "pretrained_model_name_or_path"


def names_modular_pipeline(index: Config) -> bool:
    """Return whether an index describes a `ModularPipeline`."""
    return BLOCKS_KEY in index or str(index.get("_class_name")).endswith("ModularPipeline")


def index_name(index: Config) -> str:
    """Return the name of the file in which diffusers looks for this index."""
    return MODULAR_INDEX_NAME if names_modular_pipeline(index) else INDEX_NAME


def _names_classic_pipeline(path: Path) -> bool:
    import diffusers

    index = read_json(path)
    return not names_modular_pipeline(index) and hasattr(diffusers, str(index.get("_class_name")))


def index_file(folder: Path) -> Path | None:
    """Return the index of a model's folder, or None. Of two, the classic one counts if diffusers has its pipeline."""
    classic = folder / INDEX_NAME
    modular = folder / MODULAR_INDEX_NAME
    if modular.is_file() and not (classic.is_file() and _names_classic_pipeline(classic)):
        return modular
    return classic if classic.is_file() else None


def fetch_index(repository: str, revision: str | None) -> Path:
    """Download the index of a model on the Hub, chosen as `index_file` chooses it."""
    try:
        classic = hub.fetch_file(repository, INDEX_NAME, revision)
    except InputError as error:
        try:
            return hub.fetch_file(repository, MODULAR_INDEX_NAME, revision)
        except InputError:
            raise error from None
    if _names_classic_pipeline(classic):
        return classic
    try:
        return hub.fetch_file(repository, MODULAR_INDEX_NAME, revision)
    except InputError:
        return classic


def _is_modular_entry(entry: object) -> bool:
    return isinstance(entry, list) and len(entry) == 3 and isinstance(entry[2], dict)


def _is_damaged(entry: Any) -> bool:
    """Return whether a modular component's entry has a value of the wrong type."""
    if not _is_modular_entry(entry):
        return False
    *names, loading = entry
    hint = loading.get("type_hint") or [None, None]
    places = [loading.get(key) for key in (_REPOSITORY, "repo", "subfolder", "revision")]
    return not (is_component([*names, *places]) and is_component(hint) and len(hint) == 2)


def _as_classic_entry(entry: Any) -> Any:
    """Return a modular component's [library, class]. One that was never loaded has only a type hint and a place."""
    if not _is_modular_entry(entry):
        return entry
    library, class_name, loading = entry
    if library and class_name:
        return [library, class_name]
    has_place = loading.get(_REPOSITORY) or loading.get("repo")
    return list(loading.get("type_hint") or [None, None]) if has_place else [None, None]


def read_index(path: Path) -> dict[str, Any]:
    """Read an index file of either kind."""
    entries = read_json(path)
    for name, entry in entries.items():
        if _is_damaged(entry):
            raise InputError(f"the entry for {name} in {path} is damaged; restore the file or download it again")
    return {name: _as_classic_entry(entry) for name, entry in entries.items()}


def index_in(folder: Path) -> dict[str, Any]:
    """Read the index of a model's folder, or refuse a folder that has none."""
    path = index_file(folder)
    if path is None:
        raise InputError(f"{folder} is not a diffusers folder; give the folder that holds {INDEX_NAME}")
    return read_index(path)


def components_in(index: Config) -> list[str]:
    """Return the names of the components that an index gives a class for."""
    return [
        name
        for name, entry in index.items()
        if not name.startswith("_") and is_component(entry) and len(entry) > 1 and all(entry)
    ]


def without_unused(index: Config, used: Collection[str]) -> dict[str, Any]:
    """Return an index in which only the `used` components have a class."""
    return {**index, **{name: [None, None] for name in components_in(index) if name not in used}}


def default_scheduler(index: Config) -> tuple[list[str], Path] | None:
    """Return the [library, class] and a config folder for the scheduler that a modular pipeline's blocks create.

    Return None if they create none, as the model must then have its own.
    """
    import diffusers

    cls = getattr(diffusers, str(index.get("_class_name")), None)
    scheduler = getattr(build_pipeline(cls, index, {}), "scheduler", None) if is_modular(cls) else None
    if scheduler is None:
        return None
    folder = cached(cache_folder() / "schedulers" / key_of(scheduler.to_json_string()), scheduler.save_config)
    return ["diffusers", type(scheduler).__name__], folder


def write_index(folder: Path, index: Config) -> None:
    """Write the index of a folder that holds each component under its own name, as diffusers reads it."""
    entries = dict(index)
    for name, entry in index.items() if names_modular_pipeline(index) else ():
        if is_component(entry):
            # diffusers prefers the folder that holds the index to the place that the index names.
            place = {_REPOSITORY: "." if all(entry) else None, "subfolder": name, "variant": None, "revision": None}
            entries[name] = [*entry, {"type_hint": entry, **place}]
    write_json(folder / index_name(index), entries)


@dataclass(frozen=True)
class _Place:
    """Where a modular index says that a component is."""

    repository: str | None
    subfolder: str
    revision: str | None


def _places(path: Path, names: Collection[str]) -> dict[str, _Place]:
    places = {}
    for name, entry in read_json(path).items():
        if name in names and _is_modular_entry(entry):
            loading = entry[2]
            repository = loading.get(_REPOSITORY) or loading.get("repo")
            places[name] = _Place(
                repository and str(repository), loading.get("subfolder") or "", loading.get("revision")
            )
        elif name in names:
            places[name] = _Place(None, name, None)
    return places


def subfolders_of(path: Path, names: Collection[str]) -> list[str]:
    """Return the subfolders in which a modular model's own repository would hold these components."""
    return [place.subfolder for place in _places(path, names).values() if place.subfolder]


def components_elsewhere(
    folder: Path, names: Collection[str], variant: str | None, *, weights: bool
) -> dict[str, Path]:
    """Return the folder of each of these components that is not under its own name beside the modular index.

    A component that the model's folder lacks is fetched from the folder or the Hub repository that the index names.
    """
    path = index_file(folder)
    assert path
    found = {}
    for name, place in _places(path, names).items():
        own = folder / place.subfolder
        if place.subfolder == name and own.is_dir():
            continue
        if place.subfolder and own.is_dir():
            found[name] = own
        elif place.repository not in (None, "."):
            assert place.repository
            try:
                root = hub.local_path(place.repository) or hub.fetch_subfolders(
                    place.repository, place.revision, [place.subfolder], variant, weights=weights
                )
            except InputError as error:
                raise InputError.about(
                    "{path} names a place for its {name}, but {error}", path=path, name=name, error=error
                ) from None
            found[name] = root / place.subfolder
    return found
