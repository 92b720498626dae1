"""Catching the signals that end a job, so that it can stop cleanly."""

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# torch's launcher replaces the handlers of all four.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]


@contextmanager
def catching_signals(
    react: Callable[[list[int]], None] | None = None,
) -> Iterator[tuple[list[int], Callable[[], None]]]:
    """Catch SIGINT, SIGTERM and SIGHUP within this context, and call `react` with the list of all caught so far.

    Yield that list, and a function that reinstalls the handlers. Outside the main thread, nothing is caught.
    """
    caught: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in _SIGNALS if is_main_thread}
    # Under nohup, SIGHUP is ignored and must stay so.
    ours = [
        number
        for number, handler in before.items()
        if number.name != "SIGQUIT" and not (number.name == "SIGHUP" and handler == signal.SIG_IGN)
    ]

    def on_signal(number: int, frame: object) -> None:
        caught.append(number)
        if react:
            react(caught)

    def install(handlers: dict[Any, Any]) -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    catch = functools.partial(install, before | dict.fromkeys(ours, on_signal))
    catch()
    try:
        yield caught, catch
    finally:
        install(before)
