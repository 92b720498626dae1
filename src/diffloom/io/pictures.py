"""Numbered pictures and clips that record how they were made."""

import io
import itertools
import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from diffloom.errors import InputError
from diffloom.io import clips
from diffloom.io.a1111_text import parameters_of
from diffloom.io.logs import printable
from diffloom.io.storage import naming, partial_name

RECORD_KEY = "diffloom"
RECORD_VERSION = 1


def _as_text(record: dict[str, Any], *, ensure_ascii: bool = True) -> str:
    return json.dumps({"version": RECORD_VERSION, **with_paths(record, without_home)}, ensure_ascii=ensure_ascii)


def encode_clip(clip: clips.Clip, record: dict[str, Any], file_format: str = "mp4") -> bytes:
    text = _as_text(record)
    return clips.as_webp(clip, text) if file_format == "webp" else clips.as_mp4(clip, RECORD_KEY, text)


def encode_png(image: Image.Image, record: dict[str, Any], **options: object) -> bytes:
    text = PngImagePlugin.PngInfo()
    text.add_text(RECORD_KEY, _as_text(record, ensure_ascii=False))
    if record.keys() >= {"model", "steps", "width"}:
        text.add_text("parameters", printable(parameters_of(record)))
    buffer = io.BytesIO()
    image.save(buffer, "PNG", pnginfo=text, **options)
    return buffer.getvalue()


def read_record(path: str | Path) -> dict[str, Any] | None:
    """Return how a picture or a clip was made, or None if diffloom did not make it."""
    path = Path(path)
    kind = path.suffix[1:].upper() if path.suffix.lower() in clips.SUFFIXES else "PNG"
    try:
        if kind == "PNG":
            with Image.open(path / "0000.png" if path.is_dir() else path, formats=["PNG"]) as image:
                record = json.loads(image.info.get(RECORD_KEY, "null"))
        else:
            text = str(clips.recorded_text(path, RECORD_KEY))
            record = json.loads(text) if text.startswith("{") else None
    except (OSError, EOFError, ValueError, RecursionError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable {kind} ({error}); remove it or draw it again") from None
    is_ours = isinstance(record, dict) and isinstance(record.get("prompt"), str) and isinstance(record.get("seed"), int)
    return record if is_ours else None


def without_home(path: object) -> Any:
    """Write `~` for the user's home, since people share pictures, and its name is often theirs."""
    home = os.path.expanduser("~").rstrip(os.sep) + os.sep  # noqa: PTH111 - Path.home raises if there is none
    return (
        f"~{os.sep}{path.removeprefix(home)}"
        if len(home) > 1 and isinstance(path, str) and path.startswith(home)
        else path
    )


def with_paths(record: Mapping[str, object], change: Callable[[Any], Any]) -> dict[str, Any]:
    """The record, with `change` applied to each value that may be a path."""

    def changed(value: object) -> Any:
        if isinstance(value, Mapping):
            return {key: changed(each) for key, each in value.items()}
        return list(map(changed, value)) if isinstance(value, list | tuple) else change(value)

    return {key: value if key in ("prompt", "negative") else changed(value) for key, value in record.items()}


def changed_files(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    """List the files that two records name alike, but which differ in content."""
    ours, theirs = map(_contents_of, (first, second))
    return [name for name, identity in ours.items() if theirs.get(name, identity) != identity]


def _contents_of(record: Mapping[str, object]) -> dict[str, Any]:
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

    def __init__(self, folder: Path, suffix: str = ".png") -> None:
        """Without a suffix, each entry is a folder of frames."""
        self._folder, self._suffix = folder, suffix
        taken = (int(path.stem) for path in folder.glob("*") if path.stem.isdecimal() and path.suffix.lower() == suffix)
        self._numbers = itertools.count(max(taken, default=-1) + 1)

    def add(self, content: bytes | Sequence[bytes], name: str | None = None) -> Path:
        """If a picture's own `name` is taken, it becomes `name-2`, and so on."""
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = partial_name(self._folder / "picture")
        try:
            with naming(self._folder):
                _write(partial, content)
            numbered = (f"{number:05}" for number in self._numbers)
            named = (f"{name}{f'-{copy}' * (copy > 1)}" for copy in itertools.count(1))
            paths = (self._folder / f"{stem}{self._suffix}" for stem in (named if name else numbered))
            return next(path for path in paths if _claim(path, partial))
        finally:
            shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)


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


def _claim(path: Path, content: Path) -> bool:
    try:
        if content.is_dir():
            path.mkdir()
            for frame in content.iterdir():
                frame.rename(path / frame.name)
            return True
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
