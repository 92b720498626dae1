"""Timing the rounds of a benchmark. A round is an image, a training step, or one request from each client."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from torch.autograd import DeviceType

from diffloom.device.capabilities import synchronize
from diffloom.io.storage import write_text

_SLOWEST_KERNELS = 40


class FinishedError(Exception):
    """The exception with which the stopwatch ends a benchmarked job after its last round."""


class Stopwatch:
    """Times `rounds` rounds after `warm_up` untimed ones, and then profiles one more if `profile` names a file."""

    def __init__(
        self, device: torch.device, warm_up: int, rounds: int, profile: Path | None, after_first: Callable[[], None]
    ) -> None:
        self.seconds: list[float] = []
        self.first_seconds = 0.0
        """The time from the stopwatch's creation to the end of the first round."""
        self.peak_bytes: int | None = None
        self._device = device
        self._timed = range(warm_up, warm_up + rounds)
        self._profile = profile
        self._after_first = after_first
        self._profiler: torch.profiler.profile | None = None
        self._done = 0
        self._made = self._started = time.perf_counter()

    @contextmanager
    def round(self) -> Iterator[None]:
        self.start_round()
        yield
        self.end_round()

    def start_round(self) -> None:
        if self._done == self._timed.stop:
            self._profiler = torch.profiler.profile()
            self._profiler.start()
        synchronize(self._device)
        self._started = time.perf_counter()

    def end_round(self) -> None:
        """Record a round's time and peak memory, and raise `FinishedError` if it was the last round."""
        synchronize(self._device)
        now = time.perf_counter()
        if self._done == 0:
            self.first_seconds = now - self._made
            self._after_first()
        if self._done in self._timed:
            self.seconds.append(now - self._started)
            self.peak_bytes = _peak_bytes(self._device)
        self._done += 1
        if self._profiler and self._profile:
            self._profiler.stop()
            write_text(self._profile, _slowest_kernels(self._profiler))
        if self._profiler or (self._done == self._timed.stop and not self._profile):
            raise FinishedError


def _peak_bytes(device: torch.device) -> int | None:
    """Return this process's peak memory: reserved bytes on an accelerator, or resident bytes on a CPU."""
    if device.type != "cpu":
        most_reserved = getattr(torch.get_device_module(device), "max_memory_reserved", None)
        return most_reserved(device) if most_reserved else None
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _slowest_kernels(profiler: torch.profiler.profile) -> str:
    """Return a table of the device's kernels by their total time, or on a CPU, of torch's operators."""
    # An annotation spans kernels that are listed themselves.
    events = [event for event in profiler.key_averages() if not event.is_user_annotation]
    rows = [
        (event.self_device_time_total, event.count, event.key)
        for event in events
        if event.device_type != DeviceType.CPU
    ]
    rows = rows or [(event.self_cpu_time_total, event.count, event.key) for event in events]
    total = sum(microseconds for microseconds, _, _ in rows) or 1
    lines = [f"{'ms':>10} {'share':>6} {'calls':>7}  kernel"]
    for microseconds, count, name in sorted(rows, reverse=True)[:_SLOWEST_KERNELS]:
        lines.append(f"{microseconds / 1000:>10.2f} {microseconds / total:>6.1%} {count:>7}  {name}")
    return "\n".join(lines) + "\n"
