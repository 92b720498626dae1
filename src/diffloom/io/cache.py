"""Folders in the cache. Each is checked before use, and built again if it is damaged."""

import glob
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from diffloom.errors import InputError
from diffloom.io.logs import log
from diffloom.io.storage import (
    atomically,
    checksums_in,
    read_json,
    remembered_sha256,
    remove,
    require_cache,
    write_json,
)

_CHECKSUMS = ".checksums.json"


def is_intact(folder: Path) -> bool:
    try:
        found = checksums_in(folder, remembered_sha256)
        return found.pop(_CHECKSUMS, None) is not None and found == read_json(folder / _CHECKSUMS)
    except (InputError, OSError):
        return False


def lock_of(folder: Path) -> FileLock:
    require_cache(locks := folder.parent / ".locks")
    return FileLock(locks / folder.name)


def rebuild_unless_intact(folder: Path, build: Callable[[Path], None]) -> bool:
    """Rebuild a folder unless it is intact, and return whether that was needed. The caller holds its lock."""
    if is_intact(folder):
        return False
    if folder.exists():
        log.warning("%s is damaged, and will be built again", folder)
    for left_by_a_kill in folder.parent.glob(f".{glob.escape(folder.name)}.*.partial"):
        remove(left_by_a_kill)
    with atomically(folder) as partial:
        partial.mkdir()
        build(partial)
        write_json(partial / _CHECKSUMS, checksums_in(partial))
    return True


def cached(folder: Path, build: Callable[[Path], None]) -> Path:
    if not is_intact(folder):  # A read-only cache still serves what it has.
        with lock_of(folder):
            rebuild_unless_intact(folder, build)
    return folder
