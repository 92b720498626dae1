"""The index, in the cache, of where this machine keeps the files that images name. Images hold no paths."""

import os
from contextlib import suppress
from pathlib import Path

from diffloom.errors import InputError
from diffloom.io.storage import cache_folder, key_of, read_json, write_json

_MOST_COPIES = 8


def _entry_of(name: str, identity: object) -> Path:
    return cache_folder() / "places-v1" / key_of(name, identity)


def _paths_in(entry: Path) -> list[str]:
    with suppress(InputError, KeyError, TypeError):
        return list(map(str, read_json(entry)["paths"]))
    return []


def remember_place(name: str, identity: object, path: str) -> None:
    """Note where the file with this name and hash is."""
    entry = _entry_of(name, identity)
    place = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 - a link keeps its own name
    known = _paths_in(entry)
    if known[:1] != [place]:
        with suppress(OSError):  # Without a writable cache, `--like` asks for the files.
            write_json(entry, {"paths": list(dict.fromkeys([place, *known]))[:_MOST_COPIES]})


def find_place(name: str, identity: object) -> str | None:
    """Return the latest path that this file was used from, and that still exists."""
    return next(filter(os.path.exists, _paths_in(_entry_of(name, identity))), None)
