"""Images that were asked for by URL. Whoever has the URL may fetch one, as an <img> sends no key."""

import re
import secrets
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from diffloom.io.storage import atomically
from diffloom.serving.http.errors import RefusedError

KEPT_SECONDS = 3600
_KEPT_BYTES, _SWEEP_SECONDS = 256 << 20, 60
_NAME = re.compile(r"[\w-]{32}\.(png|jpeg|webp|mp4)", re.ASCII)


class Files:
    """They are kept in memory, or else in a folder that several servers can share."""

    def __init__(self, folder: str | None) -> None:
        self._folder, self._lock = None if folder is None else Path(folder), threading.Lock()
        self._kept: OrderedDict[str, tuple[float, bytes]] = OrderedDict()
        self._bytes, self._next_sweep = 0, 0.0

    def add(self, content: bytes, suffix: str) -> str:
        name, now = f"{secrets.token_urlsafe(24)}.{suffix}", time.monotonic()
        if self._folder:
            with atomically(self._folder / f"url-{name}") as partial:
                partial.write_bytes(content)
            self._sweep(self._folder, now)
            return name
        with self._lock:
            while self._kept and (self._bytes > _KEPT_BYTES or next(iter(self._kept.values()))[0] < now):
                self._bytes -= len(self._kept.popitem(last=False)[1][1])
            self._kept[name], self._bytes = (now + KEPT_SECONDS, content), self._bytes + len(content)
        return name

    def remove(self, name: str) -> None:
        if self._folder and _NAME.fullmatch(name):
            (self._folder / f"url-{name}").unlink(missing_ok=True)
        with self._lock:
            self._bytes -= len(self._kept.pop(name, (0, b""))[1])

    def _sweep(self, folder: Path, now: float) -> None:
        if now < self._next_sweep:
            return
        self._next_sweep = now + _SWEEP_SECONDS
        for path in (each for each in folder.glob("url-*") if _NAME.fullmatch(each.name.removeprefix("url-"))):
            with suppress(OSError):  # Another server may be sweeping too.
                if _has_expired(path):
                    path.unlink()

    def get(self, name: str) -> bytes:
        if self._folder and _NAME.fullmatch(name):
            with suppress(OSError):
                if not _has_expired(path := self._folder / f"url-{name}"):
                    return path.read_bytes()
        elif (kept := self._kept.get(name)) and kept[0] >= time.monotonic():
            return kept[1]
        raise RefusedError(404, "there is no such file, or it has expired")


def _has_expired(path: Path) -> bool:
    return path.stat().st_mtime < time.time() - KEPT_SECONDS
