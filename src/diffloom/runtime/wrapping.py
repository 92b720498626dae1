"""Changing a method of one instance, which leaves its class and library untouched."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from diffloom.errors import DiffloomError

_TURN = threading.RLock()


class Wrapped:
    """Stands in for a method. It is an object, not a closure, so a copy of the owner gets its own."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self.__name__, self._replaced = owner, name, vars(owner).get(name)
        self.wrappers: list[Callable[..., Any]] = []
        """Outermost first. Each is called with the next, and then the arguments."""

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method itself, whose signature `inspect` reports. Its first argument is the owner."""
        return self._replaced or functools.partial(getattr(type(self._owner), self.__name__), self._owner)

    def __call__(self, *args: object, **kwargs: object) -> object:
        call = self.__wrapped__
        for wrapper in reversed(self.wrappers):
            call = functools.partial(wrapper, call)
        return call(*args, **kwargs)


def is_wrapped(owner: object, method: str) -> bool:
    return isinstance(vars(owner).get(method), Wrapped)


def wrap(owner: object, method: str, *wrappers: Callable[..., object]) -> None:
    """Put wrappers around a method. They must hold their state as attributes or partial arguments."""
    if not is_wrapped(owner, method):
        setattr(owner, method, Wrapped(owner, method))
    getattr(owner, method).wrappers[:0] = wrappers


@contextmanager
def wrapped(owner: object, method: str, wrapper: Callable[..., object]) -> Iterator[None]:
    wrap(owner, method, wrapper)
    try:
        yield
    finally:
        getattr(owner, method).wrappers.remove(wrapper)


def in_turn(method: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    """A wrapper for a short method that only one thread at a time may run."""
    with _TURN:
        return method(*args, **kwargs)


class Lock:
    """A reentrant lock that a model may hold as an attribute. A copy of the model gets a new one."""

    def __init__(self) -> None:
        self.held = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Lock, ()


def forbid(owner: object, methods: Iterable[str], reason: str) -> None:
    """Make methods raise that would otherwise be silently wrong."""
    for method in methods:
        if hasattr(owner, method):
            wrap(owner, method, functools.partial(_refuse, f"{method} is not available: {reason}"))


def _refuse(message: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise DiffloomError(message)
