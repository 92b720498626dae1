"""Logging and progress bars. Only the command line configures them; a Python caller keeps its own logging setup."""

import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm

LEVELS = ("debug", "info", "warning", "error")

log = logging.getLogger("diffloom")


def printable(text: str) -> str:
    """Escape control characters, so that a file name or caption cannot send commands to the terminal."""
    return re.sub(
        "[\\x00-\\x08\\x0b-\\x1f\\x7f-\\x9f\\u202a-\\u202e\\u2066-\\u2069\\ud800-\\udfff]",
        lambda match: ascii(match[0])[1:-1],
        text,
    )


class PrintableFormatter(logging.Formatter):
    """A log formatter that escapes control characters."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class ConsoleHandler(logging.Handler):
    """A log handler that writes to stderr without breaking the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        tqdm.write(printable(prefix + self.format(record)), file=sys.stderr)


def configure(level: int) -> None:
    """Send diffloom's log to stderr at this level. Ranks other than 0 would repeat it, so they log only errors."""
    if level > logging.DEBUG and os.environ.get("RANK", "0") != "0":
        level = logging.ERROR
    log.handlers = [ConsoleHandler(level)]
    log.setLevel(min(level, logging.INFO))  # A run's log file is complete at any console level.
    log.propagate = False
    if level > logging.DEBUG:
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", module="PIL")  # About large images and odd tags, which are handled.
        warnings.filterwarnings("ignore", "Adapter .* was active")  # peft's warning; each call sets its own adapters.
        # transformers warns at import that torchvision is absent, which is as intended.
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if level > logging.WARNING:
        os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")


def _console() -> logging.Handler | None:
    return next((handler for handler in log.handlers if isinstance(handler, ConsoleHandler)), None)


def console_level() -> int:
    """Return the log level of the console, which is INFO if logging was not configured."""
    console = _console()
    return console.level if console else logging.INFO


@contextmanager
def silenced() -> Iterator[None]:
    """Hide info messages and progress bars within this context, unless the log level is debug."""
    console = _console() or logging.NullHandler()
    level = console.level
    if level == logging.INFO:
        console.setLevel(logging.WARNING)
    try:
        yield
    finally:
        console.setLevel(level)


@contextmanager
def libraries_silenced() -> Iterator[None]:
    """Hide what diffusers and transformers log in this thread, within this context."""
    thread = threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with ExitStack() as afterwards:
        for name in ("diffusers", "transformers"):
            for handler in logging.getLogger(name).handlers:
                handler.addFilter(is_from_other_thread)
                afterwards.callback(handler.removeFilter, is_from_other_thread)
        yield


def progress_bar(description: str, total: int, *, shown: bool = True, **options: Any) -> tqdm:
    """Return a tqdm progress bar, which is hidden when the log level is above INFO."""
    hidden = not shown or console_level() > logging.INFO
    interval = 0.1 if sys.stderr.isatty() else 5  # A log file keeps every refresh.
    return tqdm(desc=description, total=total, disable=hidden, mininterval=interval, **options)


def quiet_libraries() -> None:
    """Hide diffusers' and transformers' progress bars for loading and saving, which would bury a command's own."""
    if log.handlers:
        import diffusers.utils.logging
        import transformers.utils.logging
        from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars

        shows_downloads = console_level() <= logging.INFO and not are_progress_bars_disabled()
        diffusers.utils.logging.disable_progress_bar()
        transformers.utils.logging.disable_progress_bar()
        logging.getLogger("diffusers.models.modeling_utils").addFilter(_is_useful)
        if shows_downloads:
            enable_progress_bars()


def _is_useful(record: logging.LogRecord) -> bool:
    """Filter out diffusers' warning about an empty list of fp32 modules, which converting a single file causes."""
    return "should be kept in float32: []" not in record.getMessage()
