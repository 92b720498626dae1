"""The server's log format: one line of text or JSON for each record, with any further lines of text indented."""

import json
import logging
import sys
from datetime import UTC, datetime

from diffloom.io.logs import ConsoleHandler, console_level, log, printable

_LIBRARIES = "uvicorn", "diffusers", "transformers", "py.warnings"


class _Handler(ConsoleHandler):
    as_json = False

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        level = record.levelname.lower()
        if "input was truncated" in text:  # diffusers' warning quotes the prompt, which must stay out of the log.
            text = "a prompt was longer than the text encoder's limit, and was truncated"
        if self.as_json:
            stamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            text = json.dumps({"time": stamp, "level": level} | getattr(record, "fields", {"message": text}))
        else:
            prefix = f"{level}: " if record.levelno > logging.INFO else ""
            text = printable(prefix + "\n  ".join(text.splitlines()))
        print(text, file=sys.stderr, flush=True)


def configure(log_format: str) -> None:
    """Replace diffloom's and the libraries' log handlers by the server's. Call this after importing the libraries."""
    handler = _Handler(console_level())
    handler.as_json = log_format == "json"
    logging.captureWarnings(capture=True)
    for logger in (log, *map(logging.getLogger, _LIBRARIES)):
        logger.handlers = [handler]
        logger.propagate = False
