"""Keeping a disk cache under its size limit, by evicting the least recently used entries that no job is using."""

import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from diffloom.errors import InputError
from diffloom.io.amounts import parse_amount
from diffloom.io.storage import final_name, remove


def limit_from(variable: str = "DIFFLOOM_CACHE_LIMIT", default: str = "32GiB") -> int:
    """Return a cache's size limit in bytes, from an environment variable or else the default."""
    try:
        return parse_amount(os.environ.get(variable) or default)
    except InputError as error:
        raise InputError(f"{variable}: {error}") from None


class Lease:
    """Protects the cache entries that a job uses from eviction, until this object or its process is gone."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._leases = folder / ".leases"
        self._list = self._leases / f"{uuid.uuid4().hex}.names"
        self._names: set[str] = set()
        # The system frees this lock even after `kill -9`, which tells other jobs that the list no longer counts.
        self._alive = FileLock(self._list.with_suffix(".lock"), thread_local=False)

    def _lock(self) -> FileLock:
        """Return the lock that every job holds while it claims or evicts entries."""
        self._leases.mkdir(parents=True, exist_ok=True)
        return FileLock(self._leases / "turn")

    def claim(self, entries: Iterable[Path]) -> None:
        """Protect cache entries from eviction, and mark them as recently used. They need not exist yet."""
        entries = list(entries)
        names = {entry.name for entry in entries} - self._names
        with suppress(OSError), self._lock():  # Nothing is removed from a read-only cache.
            if not self._alive.is_locked:
                self._alive.acquire()
                self._claimed_by_others()  # This clears the lists of ended jobs, even if nothing is ever tidied.
            with self._list.open("a") as file:
                file.writelines(f"{name}\n" for name in names)
            self._names |= names
            for entry in filter(Path.exists, entries):
                os.utime(entry)

    def tidy(self, limit: int, pattern: str = "*") -> None:
        """Delete what killed jobs left half written, and evict old entries until the cache is within `limit` bytes.

        Call it only while this job is not writing to the cache.
        """
        with suppress(OSError), self._lock():
            others = self._claimed_by_others()
            entries = []
            for path in self._folder.glob(pattern):
                if (intended := final_name(path)) and intended not in others:
                    remove(path)
                elif not any(part.startswith(".") for part in path.relative_to(self._folder).parts):
                    with suppress(FileNotFoundError):  # Its job is building it again.
                        entries.append((path.stat().st_mtime_ns, _size_of(path), path))
            total = sum(size for _, size, _ in entries)
            for _, size, path in sorted(entries):
                if total > limit and path.name not in others and path.name not in self._names:
                    remove(path)
                    total -= size

    def _claimed_by_others(self) -> set[str]:
        """Return the entries that other running jobs have claimed, and delete the leases of jobs that have ended."""
        names: set[str] = set()
        for listed in self._leases.glob("*.names"):
            if listed == self._list:
                continue
            try:
                with FileLock(listed.with_suffix(".lock"), timeout=0):
                    listed.unlink()
                listed.with_suffix(".lock").unlink(missing_ok=True)
            except Timeout:
                names.update(listed.read_text().splitlines())
        return names


def _size_of(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())
