"""An index in the cache from a file's name and hash to its paths, since images' records hold only names."""

import os
from contextlib import suppress
from pathlib import Path

from diffloom.errors import InputError
from diffloom.io.storage import cache_folder, key_of, read_json, write_json

_MAX_PATHS = 8


def _entry_of(name: str, identity: object) -> Path:
    return cache_folder() / "places-v1" / key_of(name, identity)


def _paths_in(entry: Path) -> list[str]:
    with suppress(InputError, KeyError, TypeError):
        return list(map(str, read_json(entry)["paths"]))
    return []


def remember_location(name: str, identity: object, path: str) -> None:
    """Note in the index where the file with this name and hash is."""
    entry = _entry_of(name, identity)
    absolute = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 - a link keeps its own name
    known = _paths_in(entry)
    if known[:1] != [absolute]:
        with suppress(OSError):  # Without a writable cache, `--like` asks for the files.
            write_json(entry, {"paths": list(dict.fromkeys([absolute, *known]))[:_MAX_PATHS]})


def find_path(name: str, identity: object) -> str | None:
    """Return the most recently used path that still exists for the file with this name and hash, or None."""
    return next(filter(os.path.exists, _paths_in(_entry_of(name, identity))), None)
