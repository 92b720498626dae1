"""The state of one pipeline call. Networks keep no such state, so threads and pipelines can share them."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from diffloom.runtime.stock import Pipeline

T = TypeVar("T")
_running: ContextVar["Call | None"] = ContextVar("call", default=None)


@dataclass
class Loop:
    """The progress of a denoising loop, in scheduler steps. A second-order sampler takes two for each of its steps."""

    total: int
    done: int = 0


@dataclass
class Call:
    """Everything that belongs to one call of a pipeline: its generators, LoRA scales, progress and caches."""

    generators: Sequence[torch.Generator] = ()
    adapters: Mapping[str, Sequence[float]] | None = None
    """The scale of each switchable LoRA for each prompt. None leaves the choice to `set_adapters`."""
    on_step: Callable[[float], object] | None = None
    """A callback that gets, after each step, the fraction of the call that the step made up."""
    device_scales: Mapping[str, torch.Tensor] | None = None
    """The scale of each LoRA for each batch entry, on the device where a CUDA graph reads it. Overrides `adapters`."""

    pipeline: Pipeline = None
    """The pipeline that diffloom itself is calling. None if a user's program made the call."""
    loop: Loop | None = None
    """The denoising loop that is running, if there is one."""
    has_callback: bool = False
    """Whether the user's code runs between steps, where it may change any weight."""
    is_replayed: bool = False
    """Whether CUDA graphs may replay the steps. Tensors that are kept between steps must then keep their addresses."""
    prompt: Any = None
    """The prompt embeddings that the cached values were computed from."""
    caches: dict[Hashable, Any] = field(default_factory=dict, init=False)
    """Values that are reused between steps. They are dropped when the loop ends."""

    turn: int = 0
    """How many times the denoiser has already run in this step."""
    rows: range | None = None
    """The batch entries that this rank is computing, while the denoiser runs."""
    all_rows: int = 0
    """The number of batch entries that the pipeline gave to the denoiser."""
    count_branches: Callable[[], int | None] = lambda: 1
    """Returns 2 if the batch stacks both guidance branches, 1 if it has only one, and None if that is unknown."""
    is_guided: bool = False
    """Whether each step runs both guidance branches."""

    reused: tuple[bool, ...] = ()
    """For each batch entry, whether the step cache reuses its deep features in this step."""
    owners: Sequence[tuple["Call", int]] = ()
    """For a batch that a server has joined from several calls, each entry's own call and its index there."""

    @property
    def is_declared(self) -> bool:
        """Whether diffloom itself made the call, and so knows its arguments without inspecting the pipeline."""
        return self.pipeline is not None

    @property
    def is_reusing(self) -> bool:
        """Whether the step cache skips the deep layers for the whole batch."""
        return bool(self.reused) and all(self.reused)

    def get_or_compute(self, owner: object, source: object, compute: Callable[[], T]) -> T:
        """Return `compute()`, cached from step to step for as long as `source` is the very same object.

        Each run of the denoiser within a step, such as each guidance branch, has its own entry.
        """
        key = owner, self.turn
        if key not in self.caches or self.caches[key][0] is not source:
            self.caches[key] = source, compute()
        return self.caches[key][1]


def current() -> Call | None:
    """Return the running call. There is none outside a pipeline call, or while `torch.compile` traces."""
    return None if torch.compiler.is_compiling() else _running.get()


def in_declared_call() -> bool:
    """Return whether diffloom itself, and not a user's program, made the running pipeline call."""
    call = current()
    return call is not None and call.is_declared


@contextmanager
def continuing(call: Call) -> Iterator[None]:
    """Make `call` the current call within this context, and keep its caches afterwards."""
    outer = current()
    _running.set(call)
    try:
        yield
    finally:
        _running.set(outer)


@contextmanager
def running(call: Call) -> Iterator[Call]:
    """Make `call` the current call within this context, and drop its caches afterwards."""
    try:
        with continuing(call):
            yield call
    finally:
        call.caches.clear()
