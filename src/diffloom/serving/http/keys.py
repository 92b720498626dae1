"""The server's API keys, each of which has a name for the logs, the metrics and fair queueing."""

import hashlib
import re
from pathlib import Path

from diffloom.errors import InputError
from diffloom.io.logs import log
from diffloom.io.text import read_text

ANONYMOUS = "anonymous"
"""The key name of requests to a server that has no keys."""
SHARED = "default"
"""The name of the key that is given as `--api-key`."""
METRICS = "metrics"
"""The name of the key that is given as `--metrics-key`."""
_MAX_FILE_BYTES = 1 << 20


def _digest(key: bytes) -> bytes:
    """Hash a key before looking it up, so that the time of the lookup reveals nothing about the valid keys."""
    return hashlib.sha256(key).digest()


def read_keys(path: Path) -> tuple[dict[bytes, str], list[str]]:
    """Read a file of `name:key` lines. Return the names by their keys' digests, and a message for each bad line.

    The messages do not quote the line, since it may hold a key.
    """
    names: dict[bytes, str] = {}
    problems = []
    for number, line in enumerate(map(str.strip, read_text(path, _MAX_FILE_BYTES).split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if not (match := re.fullmatch(r"([\w.@+-]{1,64})\s*:\s*([!-~]+)", line)):
            problems.append(f"line {number} of {path} should be name:key, with an ASCII key and no spaces")
        elif match[1] in (ANONYMOUS, SHARED, METRICS):
            problems.append(f"line {number} of {path} has the reserved name {match[1]}; choose another")
        elif names.setdefault(_digest(match[2].encode()), match[1]) != match[1]:
            problems.append(f"line {number} of {path} repeats another name's key; give each name its own key")
    return names, problems


class ApiKeys:
    """The valid API keys. The file of keys is read again whenever it has changed."""

    def __init__(self, file: str | None, api_key: str | None, metrics_key: str | None) -> None:
        self._file = file
        self._fixed = {_digest(key.encode()): name for name, key in ((METRICS, metrics_key), (SHARED, api_key)) if key}
        self._from_file: dict[bytes, str] = {}
        self._file_version: object = "unread"

    def name_of(self, key: bytes) -> str | None:
        """Return the name of a key, or None if the key is not valid."""
        if self._file:
            self._reload_if_changed(Path(self._file))
        return self._fixed.get(_digest(key)) or self._from_file.get(_digest(key))

    def _reload_if_changed(self, path: Path) -> None:
        """Reload the file of keys. An unreadable file has no valid keys, so deleting it revokes them all."""
        try:
            status = path.stat()
            version: object = status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
        except OSError:
            version = None
        if version == self._file_version:
            return
        try:
            self._from_file, problems = read_keys(path)
        except InputError as error:
            self._from_file = {}
            problems = [str(error)]
        self._file_version = version
        for problem in problems:
            log.error("%s", problem)
        log.info("%d key(s) from %s are valid", len(self._from_file), path)
