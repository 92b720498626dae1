"""Timing one implementation, such as stock diffusers or diffloom, on one benchmark workload, in its own process."""

import logging
import statistics
import sys
from contextlib import suppress
from logging.handlers import BufferingHandler
from pathlib import Path

from diffloom.assembly.model import Model
from diffloom.benchmarking import own_sides, stock_sides
from diffloom.benchmarking.options import Case, SideResult
from diffloom.benchmarking.reference import Recorder
from diffloom.benchmarking.stopwatch import FinishedError, Stopwatch
from diffloom.device.capabilities import choose_device
from diffloom.io.logs import log

_OWN_SIDES = {"generate": own_sides.generate, "train": own_sides.train, "serve": own_sides.serve}
# An accelerator compiles, chooses its kernels and records its graphs during these.
_WARM_UP_ROUNDS = {"generate": 1, "train": 4, "serve": 2}


def measure(case: Case, side: str, scratch: Path, profile: Path | None) -> SideResult:
    """Time one implementation on a workload, and save one of its denoiser calls in `scratch` for the error check."""
    device = choose_device(case.device)
    model = Model.open(case.model)
    # After the first training step, the LoRA is no longer zero, and the reference has none.
    recorder = Recorder(model.source.class_of(model.family.denoiser.name), only_first_call=case.part == "train")
    if case.part == "serve" and side.startswith("diffloom") and device.type == "cpu":
        profile = None  # torch's profiler does not see the operators of the server's thread, only a device's kernels.
    warm_up = 1 if device.type == "cpu" else _WARM_UP_ROUNDS[case.part]
    watch = Stopwatch(device, warm_up, case.rounds, profile, after_first=recorder.stop)
    messages = BufferingHandler(capacity=sys.maxsize)
    messages.addFilter(_explains_results)
    log.addHandler(messages)
    try:
        with suppress(FinishedError):
            _run(case, side, model, watch, scratch)
    finally:
        recorder.stop()
        log.removeHandler(messages)

    recorder.save(scratch)
    rounds = tuple(seconds / case.batch for seconds in watch.seconds)
    return SideResult(
        side,
        seconds=statistics.median(rounds),
        rounds=rounds,
        first_seconds=watch.first_seconds,
        peak_bytes=watch.peak_bytes,
        denoiser_calls=recorder.calls / case.batch,
        notes=tuple(dict.fromkeys(record.getMessage() for record in messages.buffer)),
        profile=str(profile) if profile else None,
    )


def _run(case: Case, side: str, model: Model, watch: Stopwatch, scratch: Path) -> None:
    if side == "peft":
        stock_sides.train(case, model, watch)
    elif side.startswith("stock"):
        stock_sides.generate(case, model, watch, compiled=side == "stock-compiled")
    else:
        _OWN_SIDES[case.part](case, watch, scratch, fast=side == "diffloom-fast")


def _explains_results(record: logging.LogRecord) -> bool:
    """Return whether to show a log message in the benchmark's report: a warning, or the chosen memory plan."""
    return record.levelno >= logging.WARNING or record.getMessage().startswith("the planner chose")
