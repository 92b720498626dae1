"""Writing output files atomically, under numbers or names, without ever overwriting one."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from diffloom.io.storage import naming, partial_name, remove

_PARTIAL_STEM = "picture"
_ABANDONED_SECONDS = 3600


class OutputFolder:
    """A folder in which new files are numbered after those that it holds. Several jobs may write to it at once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stems: dict[tuple[str | None, str], Iterator[str]] = {}
        """The names that have not been tried yet, by the wanted name and the suffix."""

    def add(self, content: bytes | Sequence[bytes], suffix: str, name: str | None = None) -> Path:
        """Write a file, or a folder of frames. If its own `name` is taken, it becomes `name-2`, and so on."""
        self._folder.mkdir(parents=True, exist_ok=True)
        if not self._stems:
            self._remove_abandoned()
        if (name, suffix) not in self._stems:
            self._stems[name, suffix] = _copies_of(name) if name else self._numbers(suffix)
        partial = partial_name(self._folder / _PARTIAL_STEM)
        try:
            with naming(self._folder):
                _write(partial, content)
            paths = (self._folder / f"{stem}{suffix}" for stem in self._stems[name, suffix])
            return next(path for path in paths if _publish(partial, path))
        finally:
            remove(partial)

    def _numbers(self, suffix: str) -> Iterator[str]:
        numbered = (path for path in self._folder.glob("*") if path.stem.isdecimal() and path.suffix.lower() == suffix)
        first = max((int(path.stem) for path in numbered), default=-1) + 1
        return (f"{number:05}" for number in itertools.count(first))

    def _remove_abandoned(self) -> None:
        """Remove the old temporary files that killed jobs left. A recent one may belong to a running job."""
        for path in self._folder.glob(f".{_PARTIAL_STEM}.*.partial"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    remove(path)


def _copies_of(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{copy}" for copy in itertools.count(2)))


def _write(path: Path, content: bytes | Sequence[bytes]) -> None:
    if not isinstance(content, bytes):
        path.mkdir()
        for index, frame in enumerate(content):
            _write(path / f"{index:04}.png", frame)
        return
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _publish(content: Path, path: Path) -> bool:
    """Atomically give a finished temporary file its final name, and return whether that name was free."""
    try:
        path.hardlink_to(content)
    except FileExistsError:
        return False
    except OSError:  # It is a folder, or the file system has no hard links.
        return _rename_unless_taken(content, path)
    return True


def _rename_unless_taken(content: Path, path: Path) -> bool:
    """Rename a file if the new name is free. A hidden lock file keeps this from replacing another job's file."""
    claim = path.with_name(f".{_PARTIAL_STEM}.{path.name}.partial")
    try:
        claim.touch(exist_ok=False)
    except FileExistsError:
        return False
    try:
        if os.path.lexists(path):
            return False
        content.rename(path)
    finally:
        claim.unlink()
    return True
