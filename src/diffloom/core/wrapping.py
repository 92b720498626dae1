"""Changing the behaviour of one instance, which leaves its class and library untouched."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from diffloom.core.errors import DiffloomError


def wrap(owner: Any, method: str, around: Callable[..., Any]) -> None:
    """Route `owner.method(...)` through `around(original, ...)`. Pipelines still see its signature."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, method, wrapped)


def forbid(owner: Any, methods: tuple[str, ...], reason: str) -> None:
    """Make methods raise that would otherwise be silently wrong."""

    def refuse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> NoReturn:
        raise DiffloomError(f"{original.__name__} is not available: {reason}")

    for method in methods:
        if hasattr(owner, method):
            wrap(owner, method, refuse)
