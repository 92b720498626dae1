"""A run's checkpoint folders. They hold unsharded tensors, so any strategy and number of ranks can resume them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from diffloom.errors import InputError
from diffloom.io.logs import log
from diffloom.io.manifests import DamagedManifestError, read_manifest, write_manifest
from diffloom.io.storage import atomically, checksums_in, partial_name, remove, remove_partials, sha256_of
from diffloom.training.sections import CountOrAll
from diffloom.training.stored_runs import STATE_FORMAT, STATE_NAME, RunRecord
from diffloom.weights.files import WeightFiles, write_weights


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint's folder, and the content of its `state.json` in the current format."""

    folder: Path
    state: dict[str, Any]

    @property
    def record(self) -> RunRecord:
        return RunRecord.model_validate(self.state)

    def tensors(self, section: str) -> WeightFiles:
        return WeightFiles(self.folder / section)


class Checkpoints:
    """A run's checkpoints. Only the main rank touches them, so a run needs no shared file system."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _oldest_first(self) -> list[Path]:
        folders = [path for path in self._folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(folders, key=lambda path: int(path.name.removeprefix("step-")))

    def newest(self) -> Checkpoint | None:
        """Return the newest intact checkpoint. Damaged ones after it are set aside, not deleted."""
        remove_partials(self._folder)
        damaged: dict[Path, str] = {}
        for folder in reversed(self._oldest_first()):
            try:
                checkpoint = Checkpoint(folder, _verified_state(folder))
            except DamagedManifestError as error:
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
        """Write a checkpoint atomically. `state` is written last, so reading `sections` may add to it."""
        folder = self._folder / f"step-{state['step']:06}"
        with atomically(folder) as partial:
            for section, tensors in sections.items():
                write_weights(partial / section, "transformers", tensors)
            add_files(Checkpoint(partial, state))
            write_manifest(partial / STATE_NAME, STATE_FORMAT, state | {"files": checksums_in(partial)})
        return Checkpoint(folder, state)

    def prune(self, keep: CountOrAll) -> None:
        """Delete all but the newest `keep` checkpoints."""
        for old in () if keep == "all" else self._oldest_first()[:-keep]:
            # Renamed first, a half-deleted folder is never mistaken for a damaged checkpoint.
            remove(old.rename(partial_name(old)))


def _verified_state(folder: Path) -> dict[str, Any]:
    """Read a checkpoint's state, and verify each of its files against the checksum there."""
    state = read_manifest(folder / STATE_NAME, STATE_FORMAT)
    for name, digest in state["files"].items():
        if not (folder / name).is_file() or sha256_of(folder / name) != digest:
            raise DamagedManifestError(f"{name} is missing or does not match its checksum")
    return state
