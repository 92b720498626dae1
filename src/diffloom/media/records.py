"""The record of how an image or a video was made. A stored one names its files by their names and hashes only."""

import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from diffloom.io.saved_adapters import adapter_name
from diffloom.media.file_index import find_place, remember_place

RECORD_KEY = "diffloom"
RECORD_VERSION = 1
_MINOR_VERSION = 1
"""It rises when a default changes that older records do not state."""
_DAMAGE = TypeError, KeyError, AttributeError, ValueError  # Anyone may have written a record.

Record = dict[str, Any]


def as_text(record: Mapping[str, object], *, ensure_ascii: bool = True) -> str:
    versioned = {"version": RECORD_VERSION, "minor_version": _MINOR_VERSION, **record}
    return json.dumps(versioned, ensure_ascii=ensure_ascii)


def parse_record(text: object) -> Record | None:
    """Return the record in a file's text, brought up to date, or None if diffloom did not write that text."""
    record = json.loads(text) if isinstance(text, str) and text.startswith("{") else None
    if not (record and isinstance(record.get("prompt"), str) and isinstance(record.get("seed"), int)):
        return None
    if "minor_version" not in record:
        record |= {"minor_version": 0, "preset": "none", "truncate": True}
        record |= {"opaque": True} if record.get("task") in ("redraw", "inpaint") else {}
    return record


def public_name(place: str) -> str:
    """Return a Hub id as it is, and a local file or folder without the folders that lead to it."""
    path = os.path.expanduser(place)  # noqa: PTH111 - Path.expanduser raises on an unknown ~name
    if not (os.path.exists(path) or os.path.isabs(path)):  # noqa: PTH110, PTH117
        return place
    own = Path(os.path.abspath(path))  # noqa: PTH100 - a link keeps its own name
    # A LoRA with a standard file name is called after its run, but nothing is called after the user.
    is_in_home = str(own.parent) == os.path.expanduser("~")  # noqa: PTH111
    name = adapter_name(str(own))
    return own.name if is_in_home or name == own.name.removesuffix(".safetensors") else name


def _with_files(record: Mapping[str, Any], change: Callable[[str, object], str]) -> Record:
    """Return the record with each file's path or name changed. `change` also gets what identifies its content."""
    identities = record.get("identities", {})
    of_model = [identities.get(key) for key in ("model", "checkpoint", "embeddings")]
    changed = dict(record)
    for key in ("model", "vae", "base"):
        if record.get(key):
            changed[key] = change(record[key], [key, of_model])
    if parts := record.get("parts"):
        changed["parts"] = {name: change(file, [name, of_model]) for name, file in parts.items()}
    if networks := record.get("controlnets"):
        changed["controlnets"] = [change(each, [index, of_model]) for index, each in enumerate(networks)]
    if embeddings := record.get("embeddings"):
        changed["embeddings"] = [[change(file, [word, of_model]), word] for file, word in embeddings]
    if inputs := record.get("inputs"):
        changed["inputs"] = [each | {"path": change(each["path"], each["sha256"])} for each in inputs]
    if adapters := record.get("adapters"):
        digests = dict(enumerate(identities.get("adapters", ())))
        changed["adapters"] = [
            each | {"path": change(each["path"], digests.get(index))} for index, each in enumerate(adapters)
        ]
    return changed


def without_folders(record: Mapping[str, Any], names: Collection[str] = ()) -> Record:
    """Return the record as it may be shared, and note in the cache where its files are. `names` are no paths."""

    def named(place: str, identity: object) -> str:
        if place in names:
            return place
        name = public_name(place)
        if os.path.exists(os.path.expanduser(place)):  # noqa: PTH110, PTH111
            remember_place(name, identity, place)
        return name

    return _with_files(record, named)


def with_folders(record: Mapping[str, Any]) -> Record:
    """Return the record with the paths of those files that the cache knows."""
    with suppress(*_DAMAGE):
        return _with_files(record, lambda name, identity: find_place(name, identity) or name)
    return dict(record)


def changed_files(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """List the files that two records name alike, but which differ in content."""
    theirs = _contents_of(second)
    return [name for name, identity in _contents_of(first).items() if theirs.get(name, identity) != identity]


def _contents_of(record: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    with suppress(*_DAMAGE):
        record = _with_files(record, lambda place, identity: public_name(place))
        identities = record.get("identities", {})
        replaced = {"vae": record.get("vae"), **record.get("parts", {})}
        for name, identity in identities.get("model", {}).items():
            found[f"the {name} of {replaced.get(name) or record['model']}"] = identity
        for adapter, identity in zip(record.get("adapters", ()), identities.get("adapters", ()), strict=False):
            found[f"the adapter {adapter['path']}"] = identity
        for (file, _), identity in zip(record.get("embeddings", ()), identities.get("embeddings", ()), strict=False):
            found[f"the embedding {file}"] = identity
        found |= {f"the {each['role']} {each['path']}": each["sha256"] for each in record.get("inputs", ())}
    return found
