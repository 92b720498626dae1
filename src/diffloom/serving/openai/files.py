"""Temporary storage for the images and videos that clients download later.

Anyone who has an image's URL may fetch it, since an <img> tag sends no API key. The names are therefore random.
"""

import re
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from diffloom.io.storage import atomically
from diffloom.serving.http.errors import ApiError

KEPT_SECONDS = 3600
_MAX_MEMORY_BYTES = 256 << 20
_CLEANUP_SECONDS = 60
_NAME = re.compile(r"[\w-]{32}\.(png|jpeg|webp|mp4)", re.ASCII)


class _StoredFile(NamedTuple):
    content: bytes
    expires_at: float


class FileStore:
    """Files that expire after an hour. They are kept in memory, or in a folder that several servers can share."""

    def __init__(self, folder: str | None) -> None:
        self._folder = None if folder is None else Path(folder)
        self._lock = threading.Lock()
        self._in_memory: dict[str, _StoredFile] = {}
        self._memory_bytes = 0
        self._next_cleanup = 0.0

    def add(self, content: bytes, suffix: str) -> str:
        """Store a file, remove those that have expired, and return the new file's name."""
        name = f"{secrets.token_urlsafe(24)}.{suffix}"
        if self._folder:
            with atomically(self._folder / f"url-{name}") as partial:
                partial.write_bytes(content)
            self._clean_up(self._folder)
            return name
        with self._lock:
            while self._in_memory:
                oldest = next(iter(self._in_memory))
                if self._memory_bytes <= _MAX_MEMORY_BYTES and self._in_memory[oldest].expires_at >= time.monotonic():
                    break
                self._memory_bytes -= len(self._in_memory.pop(oldest).content)
            self._in_memory[name] = _StoredFile(content, time.monotonic() + KEPT_SECONDS)
            self._memory_bytes += len(content)
        return name

    def get(self, name: str) -> bytes:
        """Return a file's content, or raise a 404 error."""
        if self._folder and _NAME.fullmatch(name):
            with suppress(OSError):
                if not _has_expired(self._folder / f"url-{name}"):
                    return (self._folder / f"url-{name}").read_bytes()
        elif (file := self._in_memory.get(name)) and file.expires_at >= time.monotonic():
            return file.content
        raise ApiError(404, "there is no such file, or it has expired; generate it again")

    def remove(self, name: str) -> None:
        if self._folder and _NAME.fullmatch(name):
            (self._folder / f"url-{name}").unlink(missing_ok=True)
        with self._lock:
            if name in self._in_memory:
                self._memory_bytes -= len(self._in_memory.pop(name).content)

    def _clean_up(self, folder: Path) -> None:
        """Delete the folder's expired files, at most once a minute."""
        if time.monotonic() < self._next_cleanup:
            return
        self._next_cleanup = time.monotonic() + _CLEANUP_SECONDS
        for path in folder.glob("url-*"):
            with suppress(OSError):  # Another server may have just deleted it.
                if _NAME.fullmatch(path.name.removeprefix("url-")) and _has_expired(path):
                    path.unlink()


def _has_expired(path: Path) -> bool:
    return path.stat().st_mtime < time.time() - KEPT_SECONDS
