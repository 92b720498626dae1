"""The errors that diffloom raises on purpose, and the wording that they share."""

import difflib
import re
import signal
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Self

Spelling = Callable[[str], str]
"""Returns a field's name as one front end shows it, such as `--batch-size` for `batch_size`."""


def as_keyword(field: str) -> str:
    """Return an option's name as an error message shows it to a Python caller, in backticks."""
    return f"`{field}`"


def as_flag(field: str) -> str:
    """Return an option's name as a command-line flag, such as `--batch-size` for `batch_size`."""
    return "--" + field.replace("_", "-")


class Message:
    """Message text that mentions options, whose names are shown as CLI flags, Python keywords or HTTP fields.

    In `Message("$steps is {value}; lower $count", value=0)`, `$name` is a field and `{name}` is a value. The template
    must be a constant, so that users' text stays text. A value may be another message or a `DiffloomError`.
    """

    def __init__(self, template: str = "", /, **values: object) -> None:
        self.parts: list[tuple[str, bool]] = []
        """Each piece of the text, and whether it is a field's name."""
        formatter = string.Formatter()
        for literal, name, style, conversion in formatter.parse(template):
            pieces = re.split(r"\$(\w+)", literal)
            self.parts += [(piece, index % 2 == 1) for index, piece in enumerate(pieces)]
            if name is None:
                continue
            value = formatter.get_field(name, (), values)[0]
            if isinstance(value, DiffloomError):
                value = value.message
            if isinstance(value, Message):
                self.parts += value.parts
            else:
                self.parts.append((format(formatter.convert_field(value, conversion), style or ""), False))

    @classmethod
    def from_parts(cls, parts: Iterable[tuple[str, bool]]) -> "Message":
        """Build a message from `(text, is_field)` pairs, which lets it mention an option that is chosen at run time."""
        message = cls()
        message.parts = list(parts)
        return message

    @classmethod
    def join(cls, separator: str, messages: Iterable["Message | str"]) -> "Message":
        """Join messages, as `str.join` joins text."""
        parts = [part for message in messages for part in [(separator, False), *cls("{text}", text=message).parts]]
        return cls.from_parts(parts[1:])

    def spelled(self, spell: Spelling) -> str:
        """Return the message as a string, with each option's name formatted by `spell`, such as `as_flag`."""
        return "".join(spell(text) if is_field else text for text, is_field in self.parts)

    def __str__(self) -> str:
        return self.spelled(as_keyword)

    def __repr__(self) -> str:
        return repr(str(self))


def field_named(name: str) -> Message:
    """Wrap an option's name in a `Message`, so that it is shown as a flag or a keyword, as `$name` would be."""
    return Message.from_parts([(name, True)])


class DiffloomError(Exception):
    """A failure that diffloom can explain."""

    exit_code = 1

    @classmethod
    def about(cls, template: str, /, **values: object) -> Self:
        """Build an error from a `Message`'s template and values."""
        return cls(Message(template, **values))

    @property
    def message(self) -> Message:
        """The error's text as a `Message`, whose option names are not yet formatted as flags or keywords."""
        return self.args[0] if self.args and isinstance(self.args[0], Message) else Message("{text}", text=str(self))


class InputError(DiffloomError):
    """A file or value that cannot be used. The message names it and the remedy."""

    exit_code = 2

    @property
    def field(self) -> str | None:
        """The field that is at fault, which is the first that the message names."""
        return next((text for text, is_field in self.message.parts if is_field), None)


class StoppedError(DiffloomError):
    """The error raised when a signal, such as Ctrl-C, ends a job."""

    def __init__(self, number: int, detail: str = "") -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}" + (f"; {detail}" if detail else ""))
        self.exit_code = 128 + number


def nearest(word: str, known: Iterable[str]) -> str:
    """Return the known word that is most like a misspelled one."""
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]


def require_choice(what: str, value: str, choices: Iterable[str]) -> None:
    """Refuse a value that is not one of the choices, and list those."""
    choices = list(choices)
    if value not in choices:
        raise InputError(f"unknown {what} {value!r}; choose from {', '.join(choices)}")


def some_of(items: Sequence[object], shown: int = 3) -> str:
    """Join the first few items for a message, and say how many more there are."""
    more = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(map(str, items[:shown])) + more


def missing_extra(extra: str, needed_by: str) -> InputError:
    """Return the error that says how to install a missing optional dependency."""
    return InputError(f"{needed_by} needs the {extra} extra; in diffloom's checkout, run: pip install '.[{extra}]'")


def describe(error: BaseException, spell: Spelling = as_keyword) -> str:
    """Return an error's text for a user. An error that diffloom did not raise is prefixed with its type."""
    if isinstance(error, DiffloomError):
        return error.message.spelled(spell)
    return f"{type(error).__name__}: {error}".rstrip(": ")
