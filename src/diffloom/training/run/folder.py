"""The folder of a run: its lock, its config, its metrics, its logs and its kept adapters."""

import filecmp
import json
import logging
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from diffloom.errors import InputError, StoppedError
from diffloom.io.logs import PrintableFormatter, log
from diffloom.io.storage import (
    copy_file,
    naming,
    read_json,
    remove_partials,
    require_writable_folder,
    write_json,
    write_text,
)
from diffloom.loras.saved import ADAPTER_NAME, KEPT_FOLDER, best_step, kept_path, read_metrics, saved_adapters
from diffloom.training.config import to_yaml
from diffloom.training.run.checkpoints import Checkpoints
from diffloom.training.settings import Settings

_MARKER_VERSION = 1
_OUTPUTS = (ADAPTER_NAME, "model", "config.yaml", "metrics.jsonl", "checkpoints", "samples", "README.md", "summary.png")


class RunFolder:
    """The output folder of a training run. Only the main rank writes to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.samples = path / "samples"
        self._marker = path / "run.json"
        self._metrics = path / "metrics.jsonl"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create and lock the folder. The system releases a dead process's lock, so a killed run blocks nothing."""
        require_writable_folder(self.path)
        taken = [name for name in _OUTPUTS if (self.path / name).exists()]
        if taken and not self._marker.exists():
            raise InputError(f"{self.path} holds {taken[0]} but is not a diffloom run; give another folder")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            # The ranks of a launcher that was just killed take a moment to follow.
            lock = FileLock(self.path / ".lock").acquire(timeout=1)
        except Timeout:
            raise InputError(f"{self.path} is in use by another process; stop it, or give another folder") from None
        with lock:
            remove_partials(self.path)
            yield

    @property
    def id(self) -> str:
        """A random name for the run, which stays the same when it resumes."""
        return read_json(self._marker)["id"]

    def begin(self, settings: Settings, step: int) -> None:
        """Record the settings, and forget the steps after `step`, which will be run again."""
        if not self._marker.exists():
            write_json(self._marker, {"version": _MARKER_VERSION, "id": uuid.uuid4().hex})
        write_text(self.path / "config.yaml", to_yaml(settings.flat()))
        write_text(self._metrics, "".join(json.dumps(row) + "\n" for row in self.metrics() if row["step"] <= step))

    def metrics(self) -> Iterator[dict[str, Any]]:
        return read_metrics(self.path)

    def sample_path(self, step: int, index: int) -> Path:
        return self.samples / f"step-{step:06}-{index}.png"

    def tidy(self, settings: Settings, step: int) -> None:
        """Copy the adapters to keep out of the checkpoints, update `best.safetensors`, then delete old checkpoints.

        A kill may interrupt this at any point without losing an adapter.
        """
        for saved_step, path in saved_adapters(self.path).items():
            if saved_step > step:  # The run has fallen back to an earlier checkpoint.
                path.replace(path.with_name(f"abandoned-{path.name}"))
        saved = saved_adapters(self.path)
        best = best_step(self.path)
        best_file = self.path / KEPT_FOLDER / "best.safetensors"
        remove_partials(best_file.parent)
        count = settings.checkpoint.keep_adapters
        recent = list(saved) if count == "all" else list(reversed(saved))[:count]
        for saved_step, source in saved.items():
            kept = kept_path(self.path, saved_step)
            if saved_step != best and saved_step not in recent:
                kept.unlink(missing_ok=True)
            elif source != kept:
                copy_file(source, kept)
        if best is None:
            best_file.unlink(missing_ok=True)
        elif not (best_file.exists() and filecmp.cmp(best_file, kept_path(self.path, best), shallow=False)):
            copy_file(kept_path(self.path, best), best_file)
        self.checkpoints.prune(settings.checkpoint.keep)

    def append_metrics(self, row: Mapping[str, object], *, sync: bool) -> None:
        """Add a line to `metrics.jsonl`. With `sync`, wait until it is on the disk."""
        with naming(self._metrics), self._metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")
            if sync:
                file.flush()
                os.fsync(file.fileno())

    @contextmanager
    def logging(self, earlier: MemoryHandler) -> Iterator[None]:
        """Write the log to a new file in the folder, starting with the `earlier` messages."""
        (self.path / "logs").mkdir(exist_ok=True)
        handler = logging.FileHandler(self.path / "logs" / time.strftime("%Y%m%d-%H%M%S.log"), encoding="utf-8")
        handler.setFormatter(PrintableFormatter("%(asctime)s %(levelname)s %(message)s"))
        earlier.setTarget(handler)
        earlier.flush()
        try:
            yield
        except Exception as error:
            level = logging.INFO if isinstance(error, StoppedError) else logging.ERROR
            handler.handle(log.makeRecord(log.name, level, "", 0, "%s", (error,), None))
            raise
        finally:
            earlier.setTarget(None)
            with suppress(OSError):
                handler.close()


@contextmanager
def holding_messages() -> Iterator[MemoryHandler]:
    """Keep log messages until there is a file for them, and then pass each on at once."""
    level = log.level
    handler = MemoryHandler(capacity=1)
    # Python prints warnings by itself only while a logger has no handler.
    handlers = [handler] if log.hasHandlers() or not logging.lastResort else [handler, logging.lastResort]
    log.setLevel(min(log.getEffectiveLevel(), logging.INFO))
    log.handlers = [*log.handlers, *handlers]
    try:
        yield handler
    finally:
        log.handlers = [other for other in log.handlers if other not in handlers]
        log.setLevel(level)
