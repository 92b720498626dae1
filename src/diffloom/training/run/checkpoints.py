"""Checkpoint folders: whole tensors under plain names, which belong to no strategy or number of ranks."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from diffloom.errors import InputError
from diffloom.io.logs import log
from diffloom.io.storage import (
    atomically,
    checksums_in,
    key_of,
    partial_name,
    read_json,
    remove,
    remove_partials,
    sha256_of,
    write_manifest,
)
from diffloom.training.sections import CountOrAll
from diffloom.weights.files import WeightFiles, write_weights

VERSION = 1
_STATE_NAME = "state.json"
_FOLDER_NAME = re.compile(r"step-(\d+)")


class _DamagedError(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: dict[str, Any]

    def tensors(self, section: str) -> WeightFiles:
        return WeightFiles(self.folder / section)


class Checkpoints:
    """A run's checkpoints. Only the main rank touches them, so a run needs no shared file system."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _oldest_first(self) -> list[Path]:
        named = ((_FOLDER_NAME.fullmatch(path.name), path) for path in self._folder.glob("step-*"))
        return [path for _, path in sorted((int(match[1]), path) for match, path in named if match)]

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. Damaged ones after it are set aside, not deleted."""
        remove_partials(self._folder)
        damaged: dict[Path, str] = {}
        for folder in reversed(self._oldest_first()):
            try:
                checkpoint = Checkpoint(folder, _verified_state(folder))
            except _DamagedError as error:
                damaged[folder] = str(error)
                continue
            for bad, reason in damaged.items():
                log.warning("the checkpoint %s is damaged (%s); falling back to %s", bad, reason, folder.name)
                aside = bad.with_name(f"damaged-{bad.name}")
                remove(aside)
                bad.rename(aside)
            return checkpoint
        if damaged:
            reasons = "; ".join(f"{folder.name}: {reason}" for folder, reason in damaged.items())
            raise InputError(
                f"every checkpoint in {self._folder} is damaged ({reasons}); restore one, or give another folder"
            )
        return None

    def save(
        self,
        state: dict[str, Any],
        sections: dict[str, Iterable[tuple[str, Tensor]]],
        add_files: Callable[[Checkpoint], None],
    ) -> Checkpoint:
        """`state` is written last, so reading `sections` may add to it."""
        folder = self._folder / f"step-{state['step']:06}"
        with atomically(folder) as partial:
            for section, tensors in sections.items():
                write_weights(partial / section, "transformers", tensors)
            add_files(Checkpoint(partial, state))
            write_manifest(partial / _STATE_NAME, VERSION, state | {"files": checksums_in(partial)})
        return Checkpoint(folder, state)

    def prune(self, keep: CountOrAll) -> None:
        for old in () if keep == "all" else self._oldest_first()[:-keep]:
            # Renamed first, a half-deleted folder is never mistaken for a damaged checkpoint.
            remove(old.rename(partial_name(old)))


def _verified_state(folder: Path) -> dict[str, Any]:
    try:
        state = read_json(folder / _STATE_NAME)
    except InputError:
        raise _DamagedError(f"{_STATE_NAME} is missing or unreadable") from None
    if state.pop("checksum", None) != key_of(state):
        raise _DamagedError(f"{_STATE_NAME} does not match its checksum")
    if state["version"] > VERSION:
        raise InputError(f"{folder} has format version {state['version']}, newer than {VERSION}; upgrade diffloom")
    for name, digest in state["files"].items():
        if not (folder / name).is_file() or sha256_of(folder / name) != digest:
            raise _DamagedError(f"{name} is missing or does not match its checksum")
    return state
