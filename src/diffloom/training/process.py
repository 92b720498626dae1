"""Process-wide settings that hold during the steps of a run, and are put back afterwards."""

import gc
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_COLLECT_EVERY = 10


def interrupt_at_second_ctrl_c(caught: list[int]) -> None:
    """Interrupt at a second Ctrl-C. Any other signal lets the run save first.

    Launchers and schedulers send SIGTERM more than once.
    """
    if caught.count(signal.SIGINT) > 1:
        raise KeyboardInterrupt


@contextmanager
def scheduled_collection() -> Iterator[None]:
    """Turn off automatic garbage collection, in favour of `collect_on_schedule`.

    Left alone, the collector walks every imported object, and stalls each rank at a different step.
    """
    with ExitStack() as stack:
        gc.collect()
        if not gc.get_freeze_count():  # A caller's frozen objects could not be told from ours afterwards.
            gc.freeze()
            stack.callback(gc.unfreeze)
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


def collect_on_schedule(step: int) -> None:
    """Collect garbage every few steps, at the same step on all ranks."""
    if step % _COLLECT_EVERY == 0:
        gc.collect()
