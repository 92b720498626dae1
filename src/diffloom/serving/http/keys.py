"""The API keys and their names. A file of keys counts from the next request after it has changed."""

import hashlib
import re
from pathlib import Path

from diffloom.errors import InputError
from diffloom.io.logs import log
from diffloom.io.text import read_text

ANONYMOUS, SHARED, METRICS = "anonymous", "default", "metrics"
"""The names for a server without keys, for `--api-key`, and for `--metrics-key`."""
_MAX_FILE_BYTES = 1 << 20
_LINE = re.compile(r"([\w.@+-]{1,64})\s*:\s*([!-~]+)")


def _digest(key: bytes) -> bytes:
    """Looking a digest up takes a time that tells nothing of the key."""
    return hashlib.sha256(key).digest()


def read_keys(path: Path) -> tuple[dict[bytes, str], list[str]]:
    """Return the names by their keys' digests, and what is wrong. No message repeats a line, which may be a key."""
    names: dict[bytes, str] = {}
    problems = []
    for number, line in enumerate(map(str.strip, read_text(path, _MAX_FILE_BYTES).split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if not (match := _LINE.fullmatch(line)):
            problems.append(f"line {number} of {path} should be name:key, with an ASCII key and no spaces")
        elif match[1] in (ANONYMOUS, SHARED, METRICS):
            problems.append(f"line {number} of {path} has the reserved name {match[1]}; choose another")
        elif names.setdefault(_digest(match[2].encode()), match[1]) != match[1]:
            problems.append(f"line {number} of {path} repeats another name's key; give each name its own")
    return names, problems


class Keys:
    def __init__(self, file: str | None, api_key: str | None, metrics_key: str | None) -> None:
        self.are_needed, self._file = bool(file or api_key), file and Path(file)
        self._fixed = {_digest(key.encode()): name for name, key in ((METRICS, metrics_key), (SHARED, api_key)) if key}
        self._listed: dict[bytes, str] = {}
        self._version: object = object()

    def name_of(self, key: bytes) -> str | None:
        if self._file:
            self._refresh(self._file)
        return self._fixed.get(digest := _digest(key)) or self._listed.get(digest)

    def _refresh(self, path: Path) -> None:
        """A file that cannot be read lets nobody in, since it may have been removed to revoke its keys."""
        try:
            status = path.stat()
            version: object = status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
        except OSError:
            version = None
        if version == self._version:
            return
        try:
            self._listed, problems = read_keys(path)
        except InputError as error:
            self._listed, problems = {}, [str(error)]
        self._version = version
        for problem in problems:
            log.error("%s", problem)
        log.info("%d key(s) from %s are valid", len(self._listed), path)
