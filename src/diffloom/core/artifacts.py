"""Compiled results on disk. An entry is checked before each use, and the least recently used make room."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import diffusers
import torch
from filelock import FileLock, Timeout

from diffloom.core.errors import InputError
from diffloom.core.logs import log
from diffloom.core.options import parse_amount
from diffloom.core.storage import (
    atomically,
    cache_folder,
    checksums_in,
    key_of,
    read_json,
    remembered_sha256,
    remove,
    sha256_of,
    write_json,
)

_LIMIT_VARIABLE, _DEFAULT_LIMIT = "DIFFLOOM_COMPILED_LIMIT", "64GiB"
_CHECKSUMS = "checksums.json"


def folder() -> Path:
    return cache_folder() / "compiled-v1"


@functools.cache
def code_identity() -> str:
    """A key of all the code that a compiled result may depend on."""
    own = [sha256_of(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return key_of(torch.__version__, diffusers.__version__, own)


def is_intact(key: str) -> bool:
    try:
        checksums = read_json(folder() / key / _CHECKSUMS)
        found = {path.name: remembered_sha256(path) for path in (folder() / key).iterdir() if path.name != _CHECKSUMS}
    except (InputError, OSError):
        return False
    return bool(found) and found == checksums


@contextmanager
def entry(key: str, build: Callable[[Path], None]) -> Iterator[Path]:
    """The entry's folder, which `build` fills if need be. No other job removes it within this context."""
    limit, path = _limit(), folder() / key
    with _lock(key):
        if not is_intact(key):
            if path.exists():
                log.warning("%s is damaged, and will be built again", path)
            for left_by_a_kill in folder().glob(f".{key}.*.partial"):
                remove(left_by_a_kill)
            with atomically(path) as partial:
                partial.mkdir()
                build(partial)
                write_json(partial / _CHECKSUMS, checksums_in(partial))
            _make_room(limit, key)
        os.utime(path)
        yield path


def _lock(key: str) -> FileLock:
    (locks := folder() / ".locks").mkdir(parents=True, exist_ok=True)
    return FileLock(locks / key)


def _limit() -> int:
    try:
        return parse_amount(os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT)
    except InputError as error:
        raise InputError(f"{_LIMIT_VARIABLE}: {error}") from None


def _make_room(limit: int, newest: str) -> None:
    entries = []
    for path in folder().glob("[!.]*"):
        with suppress(OSError):  # Another job may just have removed it.
            entries.append((path.stat().st_mtime_ns, sum(file.stat().st_size for file in path.iterdir()), path))
    total = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total > limit and path.name != newest:
            with suppress(Timeout), _lock(path.name).acquire(timeout=0):
                remove(path)
                total -= size
