"""Wrapping a method of one instance, which leaves its class and its library untouched."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from diffloom.errors import DiffloomError

_GLOBAL_LOCK = threading.RLock()


class Wrapped:
    """A method of one instance, together with its wrappers.

    It is an object and not a closure, so that a deep copy or a pickle of the owner gets wrappers of its own.
    """

    def __init__(self, owner: object, name: str) -> None:
        self._owner = owner
        self.__name__ = name
        self._replaced = vars(owner).get(name)
        self._takes_owner = not isinstance(inspect.getattr_static(type(owner), name, None), staticmethod | classmethod)
        self.wrappers: list[Callable[..., Any]] = []
        """The wrappers, outermost first. Each is called with the next one, and then with the method's arguments."""

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original method, bound to its owner. `inspect.signature` reports its signature."""
        if self._replaced:
            return self._replaced
        method = getattr(type(self._owner), self.__name__)
        return functools.partial(method, self._owner) if self._takes_owner else method

    def __call__(self, *args: object, **kwargs: object) -> object:
        call = self.__wrapped__
        for wrapper in reversed(self.wrappers):
            call = functools.partial(wrapper, call)
        return call(*args, **kwargs)


def is_wrapped(owner: object, method: str) -> bool:
    return isinstance(vars(owner).get(method), Wrapped)


def wrap(owner: object, method: str, *wrappers: Callable[..., object]) -> None:
    """Put wrappers around a method of one instance, outside any that it has already.

    A wrapper must keep its state in attributes or in `functools.partial` arguments, so that it can be copied.
    """
    if not is_wrapped(owner, method):
        setattr(owner, method, Wrapped(owner, method))
    getattr(owner, method).wrappers[:0] = wrappers


def wrap_present(owner: object, methods: Iterable[str], wrapper: Callable[..., object]) -> None:
    """Put a wrapper around each of these methods, and skip those that the owner does not have."""
    for method in methods:
        if hasattr(owner, method):
            wrap(owner, method, wrapper)


@contextmanager
def wrapped(owner: object, method: str, wrapper: Callable[..., object]) -> Iterator[None]:
    """Wrap a method of one instance for the duration of this context."""
    wrap(owner, method, wrapper)
    try:
        yield
    finally:
        getattr(owner, method).wrappers.remove(wrapper)


def call_locked(method: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    """Call a method while holding one process-wide lock. Use it to wrap short methods that are not thread-safe."""
    with _GLOBAL_LOCK:
        return method(*args, **kwargs)


class Lock:
    """A reentrant lock that a model can hold as an attribute. A copy or a pickle of the model gets a new lock."""

    def __init__(self) -> None:
        self.held = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Lock, ()


def forbid(owner: object, methods: Iterable[str], reason: str) -> None:
    """Make these methods raise an error with `reason`, where they would otherwise give a wrong result silently."""
    for method in methods:
        wrap_present(owner, [method], functools.partial(_refuse, f"{method} is not available: {reason}"))


def _refuse(message: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise DiffloomError(message)
