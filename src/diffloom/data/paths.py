"""Finding the files and folders that a config names, even if it was written on another machine."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from diffloom.errors import InputError


def locate(written: str | None, origin: Path, *others: Path) -> Path:
    """Return the existing file or folder that a path in the config file `origin` refers to.

    The path may be relative to that file, to one of the folders `others`, or to the working folder.

    An absolute path from another machine, such as `C:\\data\\img`, is found by its last parts. Letter case is ignored
    where it must be, since Windows ignores it.
    """
    if not written:
        raise InputError(f"{origin} has a dataset that names no folder; give it one, such as image_dir")
    text = written.strip().replace("\\", "/")
    parts = [part for part in text.split("/") if part not in ("", ".")]
    is_absolute = re.match("/|~|[A-Za-z]:", text)
    endings = [parts[start:] for start in range(1, len(parts))] if is_absolute else [parts]
    exact = [Path(text).expanduser()] if text.startswith(("/", "~/")) or Path(text).is_absolute() else []
    starts = [origin.parent, *others] if is_absolute else [origin.parent, *others, Path()]
    candidates = (_join_ignoring_case(start, ending) for ending in endings for start in starts)
    for path in itertools.chain(exact, candidates):
        if path and path.exists():
            return path
    raise InputError(f"{written!r} in {origin} does not exist; give it relative to that file")


def _join_ignoring_case(folder: Path, parts: Sequence[str]) -> Path | None:
    """Return the existing path `folder/parts`, whatever the case of its parts, or None if there is none."""
    for part in parts:
        if not (folder / part).exists():
            names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
            if not (matches := [name for name in names if name.casefold() == part.casefold()]):
                return None
            part = matches[0]
        folder /= part
    return folder


def located(written: str, origin: Path) -> str:
    """Return the absolute form of a path in a config file, or the text unchanged if it is not found.

    Such a text may be a Hub id.
    """
    try:
        return str(locate(written, origin).absolute())
    except (InputError, OSError):
        return written
