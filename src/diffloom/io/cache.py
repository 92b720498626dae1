"""Folders in the disk cache, which are verified by their checksums before use, and rebuilt if damaged."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from diffloom.errors import InputError
from diffloom.io.eviction import Lease, limit_from
from diffloom.io.logs import log
from diffloom.io.storage import (
    atomically,
    checksums_in,
    final_name,
    read_json,
    remembered_sha256,
    require_cache,
    write_json,
)

_CHECKSUMS = ".checksums.json"


def _is_intact(folder: Path) -> bool:
    """Return whether a cache folder's files match the checksums that were stored with them."""
    try:
        found = checksums_in(folder, remembered_sha256)
        return found.pop(_CHECKSUMS, None) is not None and found == read_json(folder / _CHECKSUMS)
    except (InputError, OSError):
        return False


def lock_of(folder: Path) -> FileLock:
    """Return the lock that processes hold while they build a cache entry."""
    require_cache(folder.parent / ".locks")
    return FileLock(folder.parent / ".locks" / folder.name)


def rebuild_unless_intact(folder: Path, build: Callable[[Path], None]) -> bool:
    """Build a cache folder if it is missing or damaged, and return whether it was built. The caller holds its lock."""
    if _is_intact(folder):
        return False
    if folder.exists():
        log.warning("%s is damaged, and will be built again", folder)
    building = Lease(folder.parent)  # Otherwise another thread could delete the partial folder as a killed job's.
    building.claim([folder])
    with atomically(folder) as partial:
        partial.mkdir()
        build(partial)
        write_json(partial / _CHECKSUMS, checksums_in(partial))
    return True


@functools.cache
def _lease(cache: Path, process: int) -> Lease:
    """Return the `Lease` that protects the cache entries which this process uses from eviction.

    It is never released, since weights may be read again at any time.
    """
    return Lease(cache)


def cached(folder: Path, build: Callable[[Path], None]) -> Path:
    """Return a cache folder, calling `build` if it is missing or damaged, and then evicting old entries beside it."""
    limit = limit_from()
    _lease(folder.parent, os.getpid()).claim([folder])
    is_new = False
    if not _is_intact(folder):  # A read-only cache still serves what it has.
        with lock_of(folder):
            is_new = rebuild_unless_intact(folder, build)
    if is_new or any(map(final_name, folder.parent.iterdir())):
        _lease(folder.parent, os.getpid()).tidy(limit)
    return folder
