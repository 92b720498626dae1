"""The errors that diffloom raises on purpose, and the wording that they share."""

import difflib
import signal
from collections.abc import Iterable, Sequence


class DiffloomError(Exception):
    """A failure that diffloom can explain."""

    exit_code = 1


class InputError(DiffloomError):
    """A file or value that cannot be used. The message names it and the remedy."""

    exit_code = 2


class StoppedError(DiffloomError):
    """A signal ended the job."""

    def __init__(self, number: int, detail: str = "") -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}" + (f"; {detail}" if detail else ""))
        self.exit_code = 128 + number


def nearest(word: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]


def require_choice(what: str, value: str, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise InputError(f"unknown {what} {value!r}; choose from {', '.join(choices)}")


def some_of(items: Sequence[object], shown: int = 3) -> str:
    """A list that stays short in a message."""
    more = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(map(str, items[:shown])) + more


def missing_extra(extra: str, needed_by: str) -> InputError:
    return InputError(f"{needed_by} needs the {extra} extra; in diffloom's checkout, run: pip install '.[{extra}]'")


def describe(error: BaseException) -> str:
    """An error as a user should read it: ours as it is, any other with its type."""
    return str(error) if isinstance(error, DiffloomError) else f"{type(error).__name__}: {error}".rstrip(": ")
