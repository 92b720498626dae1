"""Process-wide settings that hold during the steps of a run, and are put back afterwards."""

import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from diffloom.core.errors import ending_signals

_COLLECT_EVERY = 10


@contextmanager
def deferring_signals() -> Iterator[list[int]]:
    """Note the signals that end a run, so that it can save first. A second Ctrl-C acts as usual."""
    caught: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in ending_signals() if is_main_thread}

    def note(number: int, frame: Any) -> None:
        caught.append(number)
        if number == signal.SIGINT:  # Launchers and schedulers send SIGTERM more than once.
            signal.signal(number, before[signal.SIGINT])

    for number in before:
        signal.signal(number, note)
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def scheduled_collection() -> Iterator[None]:
    """Left alone, the collector walks every imported object, and stalls each rank at a different step."""
    was_enabled, was_frozen = gc.isenabled(), gc.get_freeze_count() > 0
    gc.collect()
    if not was_frozen:  # A caller's frozen objects could not be told from ours afterwards.
        gc.freeze()
    gc.disable()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def collect_on_schedule(step: int) -> None:
    if step % _COLLECT_EVERY == 0:
        gc.collect()
