"""Numbered PNG files that record how they were made."""

import io
import itertools
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from diffloom.errors import InputError
from diffloom.io.a1111_text import parameters_of
from diffloom.io.logs import printable
from diffloom.io.storage import naming, partial_name

RECORD_KEY = "diffloom"
RECORD_VERSION = 1


def encode_png(image: Image.Image, record: dict[str, Any], **options: Any) -> bytes:
    text = PngImagePlugin.PngInfo()
    text.add_text(
        RECORD_KEY, json.dumps({"version": RECORD_VERSION, **with_paths(record, without_home)}, ensure_ascii=False)
    )
    if record.keys() >= {"model", "steps", "width"}:
        text.add_text("parameters", printable(parameters_of(record)))
    buffer = io.BytesIO()
    image.save(buffer, "PNG", pnginfo=text, **options)
    return buffer.getvalue()


def read_record(path: Path) -> dict[str, Any] | None:
    """How a picture was made, or None if diffloom did not make it."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            record = json.loads(image.info.get(RECORD_KEY, "null"))
    except (OSError, ValueError, RecursionError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable PNG ({error}); remove it or draw it again") from None
    is_ours = isinstance(record, dict) and isinstance(record.get("prompt"), str) and isinstance(record.get("seed"), int)
    return record if is_ours else None


def without_home(path: Any) -> Any:
    """With `~` for the user's home, since people share pictures, and its name is often theirs."""
    home = os.path.expanduser("~").rstrip(os.sep) + os.sep  # noqa: PTH111 - Path.home raises if there is none
    return (
        f"~{os.sep}{path.removeprefix(home)}"
        if len(home) > 1 and isinstance(path, str) and path.startswith(home)
        else path
    )


def with_paths(record: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """The record, with `change` applied to each value that may be a path."""

    def changed(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: changed(each) for key, each in value.items()}
        return list(map(changed, value)) if isinstance(value, list | tuple) else change(value)

    return {key: value if key in ("prompt", "negative") else changed(value) for key, value in record.items()}


def changed_files(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Those that two records name alike, but which differ in content."""
    ours, theirs = map(_contents_of, (first, second))
    return [name for name, identity in ours.items() if theirs.get(name, identity) != identity]


def _contents_of(record: Mapping[str, Any]) -> dict[str, Any]:
    record, found = with_paths(record, without_home), {}
    with suppress(TypeError, KeyError, AttributeError):  # Anyone may have written it.
        identities, replaced = record.get("identities", {}), {"vae": record.get("vae"), **record.get("parts", {})}
        for name, identity in identities.get("model", {}).items():
            found[f"the {name} of {replaced.get(name) or record['model']}"] = identity
        for adapter, identity in zip(record.get("adapters", ()), identities.get("adapters", ()), strict=False):
            found[f"the adapter {adapter['path']}"] = identity
        found |= {f"the {each['role']} {each['path']}": each["sha256"] for each in record.get("inputs", ())}
    return found


class PictureFolder:
    """Numbers on from what a folder holds. Nothing is overwritten, even by two jobs at once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        taken = (int(path.stem) for path in folder.glob("*.[pP][nN][gG]") if path.stem.isdecimal())
        self._numbers = itertools.count(max(taken, default=-1) + 1)

    def add(self, png: bytes) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = partial_name(self._folder / "picture")
        try:
            with naming(self._folder), partial.open("wb") as file:
                file.write(png)
                file.flush()
                os.fsync(file.fileno())
            paths = (self._folder / f"{number:05}.png" for number in self._numbers)
            return next(path for path in paths if _claim(path, partial))
        finally:
            partial.unlink(missing_ok=True)


def _claim(path: Path, content: Path) -> bool:
    try:
        try:
            path.hardlink_to(content)
        except FileExistsError:
            raise
        except OSError:  # A file system without hard links.
            path.touch(exist_ok=False)
            content.replace(path)
    except FileExistsError:
        return False
    return True
