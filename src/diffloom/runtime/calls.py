"""The state of one pipeline call. Networks keep none, so threads and pipelines can share them."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from tqdm import tqdm

T = TypeVar("T")
_running: ContextVar["Call | None"] = ContextVar("call", default=None)


def _one() -> int:
    return 1


@dataclass
class Call:
    generators: Sequence[torch.Generator] = ()
    adapters: Mapping[str, Sequence[float]] | None = None
    """Each switchable adapter's scale for each prompt. None leaves the choice to `set_adapters`."""
    on_step: Callable[[float], object] | None = None
    """Told after each step what share of the call that was."""
    device_scales: Mapping[str, torch.Tensor] | None = None
    """In place of `adapters`, each one's scale for each row where a replayed graph can read it."""

    is_declared: bool = False
    """Whether diffloom itself has made the call, and so need not find anything out from the pipeline."""
    loop: tqdm | None = None
    """The progress bar of the denoising loop, while that runs."""
    has_callback: bool = False
    """Whether the caller's code runs between steps, where it may change any weight."""
    is_replayed: bool = False
    """Whether graphs may replay its steps, so that tensors which last from step to step must stay where they are."""
    prompt: Any = None
    caches: dict[Hashable, Any] = field(default_factory=dict, init=False)

    turn: int = 0
    """How often the denoiser has run in this step."""
    rows: range | None = None
    """While the denoiser runs: which of its `all_rows` this rank is computing."""
    all_rows: int = 0
    count_branches: Callable[[], int | None] = _one
    """Returns 2 if those rows are one guidance branch above the other, 1 if not, and None if that is not known."""
    is_guided: bool = False
    """Whether the step has both guidance branches."""

    reused: tuple[bool, ...] = ()
    """For each row, whether the step cache reuses its deep features in this step."""
    owners: Sequence[tuple["Call", int]] = ()
    """If this joins the rows of several calls, each row's own call and its number there."""

    @property
    def is_reusing(self) -> bool:
        """Return whether the step cache skips the deep layers for all rows."""
        return bool(self.reused) and all(self.reused)

    def get_or_compute(self, owner: object, source: object, compute: Callable[[], T]) -> T:
        """Return what `compute` gave at this turn of an earlier step, if `source` is the very same object."""
        key = owner, self.turn
        if key not in self.caches or self.caches[key][0] is not source:
            self.caches[key] = source, compute()
        return self.caches[key][1]


def current() -> Call | None:
    return None if torch.compiler.is_compiling() else _running.get()


@contextmanager
def continuing(call: Call) -> Iterator[None]:
    outer = current()
    _running.set(call)
    try:
        yield
    finally:
        _running.set(outer)


@contextmanager
def running(call: Call) -> Iterator[Call]:
    try:
        with continuing(call):
            yield call
    finally:
        call.caches.clear()
