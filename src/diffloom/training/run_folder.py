"""The folder of a run: its lock, its record of settings and metrics, and what may change on resuming."""

import json
import logging
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from diffloom.core.errors import InputError
from diffloom.core.logs import PrintableFormatter, log
from diffloom.core.storage import naming, read_json, remove_partials, require_writable_folder, write_json, write_text
from diffloom.training.checkpoints import Checkpoints
from diffloom.training.config import to_yaml
from diffloom.training.settings import Settings, entries
from diffloom.weights.adapters import ADAPTER_NAME

VERSION = 1
_OUTPUTS = (ADAPTER_NAME, "model", "config.yaml", "metrics.jsonl", "checkpoints", "samples", "README.md", "summary.png")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.samples = path / "samples"
        self._marker, self._metrics = path / "run.json", path / "metrics.jsonl"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when its process dies, so a killed run never blocks the next."""
        require_writable_folder(self.path)
        if not self._marker.exists() and (taken := [name for name in _OUTPUTS if (self.path / name).exists()]):
            raise InputError(f"{self.path} holds {taken[0]} but is not a diffloom run; give another folder")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=1)  # The ranks of a launcher that was just killed take a moment to follow.
        except Timeout:
            raise InputError(f"{self.path} is in use by another process; stop it, or give another folder") from None
        try:
            remove_partials(self.path)
            yield
        finally:
            lock.release()

    @property
    def id(self) -> str:
        return read_json(self._marker)["id"]

    def begin(self, settings: Settings, step: int) -> None:
        """Record the settings, and forget the steps after `step`, which will be run again."""
        if not self._marker.exists():
            write_json(self._marker, {"version": VERSION, "id": uuid.uuid4().hex})
        write_text(self.path / "config.yaml", to_yaml(settings))
        write_text(self._metrics, "".join(json.dumps(row) + "\n" for row in self.metrics() if row["step"] <= step))

    def metrics(self) -> Iterator[dict[str, Any]]:
        with suppress(FileNotFoundError), self._metrics.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # A kill can cut the last line short.
                    yield json.loads(line)

    def record(self, row: Mapping[str, Any], *, sync: bool) -> None:
        with naming(self._metrics), self._metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")
            if sync:  # A checkpoint must never be ahead of the metrics, even after a power cut.
                file.flush()
                os.fsync(file.fileno())

    @contextmanager
    def logging(self) -> Iterator[None]:
        (self.path / "logs").mkdir(exist_ok=True)
        handler = logging.FileHandler(self.path / "logs" / time.strftime("%Y%m%d-%H%M%S.log"), encoding="utf-8")
        handler.setFormatter(PrintableFormatter("%(asctime)s %(levelname)s %(message)s"))
        level = log.level
        log.setLevel(min(log.getEffectiveLevel(), logging.INFO))
        log.addHandler(handler)
        try:
            yield
        except Exception as error:
            handler.handle(log.makeRecord(log.name, logging.ERROR, "", 0, "%s", (error,), None))
            raise
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
            with suppress(OSError):
                handler.close()


def changes_on_resuming(run: Path, stored: Mapping[str, Any], identity: Mapping[str, Any]) -> list[str]:
    """Describe the settings that differ from a checkpoint's, and refuse those that cannot."""
    before, now = Settings.from_dict(stored["settings"]).flat(), Settings.from_dict(identity["settings"])
    changed = {key: f"{key} from {before[key]} to {value}" for key, value in now.flat().items() if before[key] != value}
    if now.gradient_checkpointing is None:  # The first release stored false for what is now left to the planner.
        changed.pop("gradient_checkpointing", None)
    refused = [changed[key] for key, field, _ in entries(now) if key in changed and field.metadata.get("fixed")]
    # The first release keyed such a file by a converted copy, so its runs have nothing to compare with.
    unknown = () if "read_in_place" in stored else identity["read_in_place"]
    keys = {name: key for name, key in identity["model"].items() if name not in unknown}
    if different := [name for name, key in keys.items() if stored["model"].get(name, key) != key]:
        refused.append(f"the model (its {', '.join(different)})")
    if now.helper_adapter and not before["helper_adapter"]:
        refused.append(changed["helper_adapter"])
    if stored["data"] != identity["data"]:
        refused.append("the data (an image or a caption was added, removed or edited)")
    if refused:
        raise InputError(
            f"{run} cannot resume, because this would change {'; '.join(refused)}. Restore that, or give another folder"
        )
    if now.steps < stored["step"]:
        raise InputError(f"steps is {now.steps}, but {run} is already at step {stored['step']}; give that many or more")
    return list(changed.values())
