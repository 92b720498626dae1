"""Handling the signals that end a job."""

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
    """Note Ctrl-C, SIGTERM and a closed terminal, and call `react` with all so far. Only the main thread can.

    It yields that list, and a function that puts the handlers in place again.
    """
    caught: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in _SIGNALS if is_main_thread}
    # Under nohup a closed terminal is ignored, and must stay so.
    ours = [
        each for each in before if each.name != "SIGQUIT" and (each.name, before[each]) != ("SIGHUP", signal.SIG_IGN)
    ]

    def note(number: int, frame: object) -> None:
        caught.append(number)
        if react:
            react(caught)

    def install(handlers: dict[Any, Any]) -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    catch = functools.partial(install, before | dict.fromkeys(ours, note))
    catch()
    try:
        yield caught, catch
    finally:
        install(before)
