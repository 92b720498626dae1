"""Choosing layers by patterns: the endings of their names, in which `*` stands for anything."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from diffloom.errors import InputError, nearest

Value = TypeVar("Value")


def matches(name: str, pattern: str) -> bool:
    """Return whether a layer's dotted name ends in the pattern."""
    return fnmatchcase(f".{name}", f"*.{pattern}")


def value_for(name: str, values: Mapping[str, Value], default: Value) -> Value:
    """Return the value of the last pattern that matches a layer's name, or else the default."""
    return next((values[pattern] for pattern in reversed(list(values)) if matches(name, pattern)), default)


def require_matches(setting: str, patterns: Iterable[str], names: Collection[str]) -> None:
    """Refuse a pattern that matches none of the layers' names, and suggest a similar one."""
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            endings = {".".join(name.split(".")[-depth:]) for name in names for depth in (1, 2, 3)}
            raise InputError(
                f"{setting} has {pattern!r}, but no layer's name ends in that; try {nearest(pattern, endings)}"
            )
