"""Measuring one side of a case, in the process that was started for it."""

import logging
import statistics
from contextlib import suppress
from pathlib import Path

from diffloom.assembly.model import Model
from diffloom.benchmarking import own_sides, stock_sides
from diffloom.benchmarking.options import Case, SideResult
from diffloom.benchmarking.recording import Recorder
from diffloom.benchmarking.stopwatch import FinishedError, Stopwatch
from diffloom.device.capabilities import choose_device
from diffloom.io.logs import log

_OWN_SIDES = {"generate": own_sides.generate, "train": own_sides.train, "serve": own_sides.serve}
# An accelerator compiles, chooses its kernels and records its graphs during these.
_WARM_UP_ROUNDS = {"generate": 1, "train": 4, "serve": 2}


def measure(case: Case, side: str, scratch: Path, recorded_call: Path, profile: Path | None) -> SideResult:
    """Time a side, and save one call of its denoiser for the reference."""
    device = choose_device(case.device)
    model = Model.open(case.model)
    # After the first training step, the adapter is no longer zero, and the reference has none.
    recorder = Recorder(model.source.class_of(model.family.denoiser.name), only_first_call=case.part == "train")
    if case.part == "serve" and side.startswith("diffloom") and device.type == "cpu":
        profile = None  # torch's profiler does not see the operators of the server's thread, only a device's kernels.
    warm_up = 1 if device.type == "cpu" else _WARM_UP_ROUNDS[case.part]
    watch = Stopwatch(device, warm_up, case.rounds, profile, after_first=recorder.stop)
    notes = _Notes()
    log.addHandler(notes)
    try:
        with suppress(FinishedError):
            _run(case, side, model, watch, scratch)
    finally:
        recorder.stop()
        log.removeHandler(notes)

    recorder.save(recorded_call)
    rounds = tuple(seconds / case.batch for seconds in watch.seconds)
    return SideResult(
        side,
        seconds=statistics.median(rounds),
        rounds=rounds,
        first_seconds=watch.first_seconds,
        peak_bytes=watch.peak_bytes,
        denoiser_calls=recorder.calls / case.batch,
        notes=tuple(dict.fromkeys(notes.lines)),
        profile=str(profile) if profile else None,
    )


def _run(case: Case, side: str, model: Model, watch: Stopwatch, scratch: Path) -> None:
    if side == "peft":
        stock_sides.train(case, model, watch)
    elif side.startswith("stock"):
        stock_sides.generate(case, model, watch, compiled=side == "stock-compiled")
    else:
        _OWN_SIDES[case.part](case, watch, scratch, fast=side == "diffloom-fast")


class _Notes(logging.Handler):
    """Keeps the messages that explain a side's figures: the planner's choice, and any warning."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.WARNING or message.startswith("the planner chose"):
            self.lines.append(message)
