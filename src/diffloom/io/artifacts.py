"""Compiled results on disk. An entry is checked before each use, and the least recently used make room."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import diffusers
import torch
from filelock import Timeout

from diffloom.errors import InputError
from diffloom.io.amounts import parse_amount
from diffloom.io.cache import lock_of, rebuild_unless_intact
from diffloom.io.storage import cache_folder, key_of, remove, sha256_of

_LIMIT_VARIABLE, _DEFAULT_LIMIT = "DIFFLOOM_COMPILED_LIMIT", "64GiB"


def folder() -> Path:
    return cache_folder() / "compiled-v2"


@functools.cache
def code_identity() -> str:
    """A key of all the code that a compiled result may depend on."""
    own = [sha256_of(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return key_of(torch.__version__, diffusers.__version__, own)


@contextmanager
def entry(key: str, build: Callable[[Path], None]) -> Iterator[Path]:
    """The entry's folder, which `build` fills if need be. No other job removes it within this context."""
    limit, path = _limit(), folder() / key
    with lock_of(path):
        if rebuild_unless_intact(path, build):
            _make_room(limit, key)
        os.utime(path)
        yield path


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
            with suppress(Timeout), lock_of(path).acquire(timeout=0):
                remove(path)
                total -= size
