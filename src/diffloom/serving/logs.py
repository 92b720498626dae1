"""A server's log: each record is one line, or one that only indented lines follow, and none has a client's prompt."""

import json
import logging
import sys
from datetime import UTC, datetime

from diffloom.io.logs import ConsoleHandler, console_level, log, printable

_LIBRARIES = "uvicorn", "diffusers", "transformers", "py.warnings"


class _Handler(ConsoleHandler):
    def __init__(self, level: int, *, as_json: bool) -> None:
        super().__init__(level)
        self._as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        text, level = self.format(record), record.levelname.lower()
        if "input was truncated" in text:  # diffusers' warning quotes the prompt.
            text = "a prompt was longer than the text encoder reads, and was cut off"
        if self._as_json:
            stamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            text = json.dumps({"time": stamp, "level": level} | getattr(record, "fields", {"message": text}))
        else:
            text = printable(f"{level}: " * (record.levelno > logging.INFO) + "\n  ".join(text.splitlines()))
        print(text, file=sys.stderr, flush=True)


def configure(log_format: str) -> None:
    """Take over the console from the command's own handler. Call this after the libraries have added theirs."""
    handler = _Handler(console_level(), as_json=log_format == "json")
    logging.captureWarnings(capture=True)
    for logger in (log, *map(logging.getLogger, _LIBRARIES)):
        logger.handlers, logger.propagate = [handler], False
