"""The record of how an image or a video was made, which its file holds as JSON.

A stored record names files only by their names and hashes, so that sharing an image reveals no folders.
"""

import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from diffloom.errors import InputError
from diffloom.interop.a1111.prompt_syntax import lora_tags
from diffloom.io.versions import StoredFormat
from diffloom.loras.saved import adapter_name
from diffloom.media.file_index import find_path, remember_location

RECORD_KEY = "diffloom"
DAMAGE = TypeError, KeyError, AttributeError, ValueError
"""The exceptions that reading a malformed record may raise. Anyone may have written one."""

Record = dict[str, Any]


def _from_version_1(record: Record) -> Record:
    """Migrate an image's metadata from version 1 to 2, by stating each setting whose default has changed since."""
    if record.get("split") == "tensor=1":
        record["split"] = "none"
    if record.pop("minor_version", 0):
        return record
    # The image was generated before there were few-step presets, long prompts and transparent results.
    record |= {"preset": "none", "truncate": True}
    if record.get("task") in ("redraw", "inpaint"):
        record["opaque"] = True
    if record.get("training_step"):  # The first training samples did not list their LoRA.
        record.setdefault("adapters", [{"path": f"step-{record['training_step']}", "scale": 1.0}])
    with suppress(InputError, *DAMAGE):
        loras = record["adapters"]
        for lora in loras:
            lora["version"] = 1
        # The first records did not say which LoRAs a tag chose.
        if record["prompt_syntax"] == "a1111" and not any("in_prompt" in lora for lora in loras):
            tags = {tag.path for tag in lora_tags(record["prompt"])}
            for lora in loras:
                if tags & {adapter_name(lora["path"]), Path(lora["path"]).stem}:
                    lora["in_prompt"] = True
    return record


_FORMAT = StoredFormat([_from_version_1])


def as_text(record: Mapping[str, object], *, ensure_ascii: bool = True) -> str:
    """Return a record as the JSON that a file stores, with the format's version."""
    return json.dumps({"version": _FORMAT.version, **record}, ensure_ascii=ensure_ascii)


def parse_record(text: object, file: object) -> Record | None:
    """Parse an image's JSON metadata and migrate it to the current version. Return None if it is not diffloom's."""
    record = json.loads(text) if isinstance(text, str) and text.startswith("{") else None
    if not (record and isinstance(record.get("prompt"), str) and isinstance(record.get("seed"), int)):
        return None
    return _FORMAT.migrate(record, f"the record in {file}")


def expanded(path: str) -> Path:
    """Return a path with `~` expanded. Unlike `Path.expanduser`, this leaves an unknown `~name` as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def exists(path: str) -> bool:
    """Return whether a path exists. Unlike `Path.exists`, this accepts any text, of any length."""
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def public_name(source: str) -> str:
    """Return a Hub id as it is, and a local file or folder without the folders that lead to it."""
    path = expanded(source)
    if not (exists(source) or path.is_absolute()):
        return source
    path = Path(os.path.abspath(path))  # noqa: PTH100 - a link keeps its own name
    # A LoRA with a standard file name is called after its run, but nothing is called after the user.
    name = adapter_name(str(path))
    return path.name if path.parent == expanded("~") or name == path.name.removesuffix(".safetensors") else name


def _with_files(record: Mapping[str, Any], change: Callable[[str, object], str]) -> Record:
    """Return a copy of an image's metadata in which each file's path is replaced by `change(path, identity)`.

    The identity is the hash, or the hashes, by which the file's content is recognized.
    """
    identities = record.get("identities", {})
    of_model = [identities.get(key) for key in ("model", "checkpoint", "embeddings")]
    changed = dict(record)
    for key in ("model", "vae", "base"):
        if record.get(key):
            changed[key] = change(record[key], [key, of_model])
    if parts := record.get("parts"):
        changed["parts"] = {name: change(file, [name, of_model]) for name, file in parts.items()}
    if controlnets := record.get("controlnets"):
        changed["controlnets"] = [change(file, [index, of_model]) for index, file in enumerate(controlnets)]
    if embeddings := record.get("embeddings"):
        changed["embeddings"] = [[change(file, [word, of_model]), word] for file, word in embeddings]
    if inputs := record.get("inputs"):
        changed["inputs"] = [file | {"path": change(file["path"], file["sha256"])} for file in inputs]
    if loras := record.get("adapters"):
        digests = dict(enumerate(identities.get("adapters", ())))
        changed["adapters"] = [
            lora | {"path": change(lora["path"], digests.get(index))} for index, lora in enumerate(loras)
        ]
    return changed


def without_folders(record: Mapping[str, Any], names: Collection[str] = ()) -> Record:
    """Return the record with file names in place of paths, and note in the cache where those files are.

    `names` are left as they are, such as a server's names for its LoRAs.
    """

    def named(source: str, identity: object) -> str:
        if source in names:
            return source
        name = public_name(source)
        if exists(source):
            remember_location(name, identity, source)
        return name

    return _with_files(record, named)


def with_folders(record: Mapping[str, Any]) -> Record:
    """Return the record with the full paths of those files that the cache knows."""
    with suppress(*DAMAGE):
        return _with_files(record, lambda name, identity: find_path(name, identity) or name)
    return dict(record)


def changed_files(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """List the files that two records name alike, but which differ in content."""
    theirs = _identities_of(second)
    return [name for name, identity in _identities_of(first).items() if theirs.get(name, identity) != identity]


def _identities_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hash of each file in a record, by a description such as "the mask mask.png"."""
    found = {}
    with suppress(*DAMAGE):
        record = _with_files(record, lambda source, identity: public_name(source))
        identities = record.get("identities", {})
        replaced = {"vae": record.get("vae"), **record.get("parts", {})}
        for name, identity in identities.get("model", {}).items():
            found[f"the {name} of {replaced.get(name) or record['model']}"] = identity
        for adapter, identity in zip(record.get("adapters", ()), identities.get("adapters", ()), strict=False):
            found[f"the LoRA {adapter['path']}"] = identity
        for (file, _), identity in zip(record.get("embeddings", ()), identities.get("embeddings", ()), strict=False):
            found[f"the embedding {file}"] = identity
        found |= {f"the {file['role']} {file['path']}": file["sha256"] for file in record.get("inputs", ())}
    return found
