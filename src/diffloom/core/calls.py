"""The state of one pipeline call. Networks keep none, so threads and pipelines can share them."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from diffloom.core.errors import DiffloomError
from diffloom.core.wrapping import wrap

T = TypeVar("T")
_running: ContextVar["Call | None"] = ContextVar("call", default=None)


@dataclass
class Call:
    generators: Sequence[torch.Generator] = ()
    adapters: Mapping[str, Sequence[float]] | None = None
    """Each switchable adapter's scale for each prompt. None leaves the choice to `set_adapters`."""
    on_step: Callable[[float], object] | None = None
    """Told after each step what share of the call that was."""
    device_scales: Mapping[str, torch.Tensor] | None = None
    """In place of `adapters`, each one's scale for each row where a replayed graph can read it."""

    loop: tqdm | None = None
    """The progress bar of the denoising loop, while that runs."""
    scheduler: Any = None
    """The loop's scheduler, or None once another call has reset it."""
    has_callback: bool = False
    """Whether the caller's code runs between steps, where it may change any weight."""
    prompt: Any = None
    caches: dict[Hashable, Any] = field(default_factory=dict, init=False)

    turn: int = 0
    """How often the denoiser has run in this step."""
    rows: range | None = None
    """While the denoiser runs: which of its `all_rows` this rank is computing."""
    all_rows: int = 0
    stacked_branches: int = 1
    """2 if those rows are one guidance branch above the other."""
    is_guided: bool = False
    """Whether the step has both guidance branches."""

    is_reusing: bool = False
    """Whether the step cache skips the deep layers for all rows."""
    owners: Sequence[tuple["Call", int]] = ()
    """If this joins the rows of several calls, each row's own call and its number there."""

    def kept(self, owner: object, source: object, compute: Callable[[], T]) -> T:
        """What `compute` gave at this turn of an earlier step, if the pipeline passed the very same `source`."""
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


@contextmanager
def denoising(rows: int, *, stacks_branches: bool, takes_a_turn: bool = True) -> Iterator[None]:
    """One run of the denoiser, as part of the loop that called it, or else as a call by itself.

    A ControlNet, which may share the denoiser's layers, has rows too but takes no turn.
    """
    with ExitStack() as alone:
        if variables := _variables_of_calling_pipeline():
            call = _join_loop(variables)
        else:
            call = alone.enter_context(running(replace(current() or Call(), loop=None)))
        call.is_guided = bool(
            variables.get("do_true_cfg", getattr(variables.get("self"), "do_classifier_free_guidance", False))
        )
        call.rows, call.all_rows = range(rows), rows
        call.stacked_branches = 2 if stacks_branches and call.is_guided and rows % 2 == 0 else 1
        try:
            yield
        finally:
            call.rows, call.turn = None, call.turn + takes_a_turn


def _variables_of_calling_pipeline() -> dict[str, Any]:
    """A stock pipeline has no hook around its call, and `from_pipe` makes ones that diffloom never sees.

    So the denoiser finds its caller on the stack. Every stock loop runs within `with ... as progress_bar`.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        variables = frame.f_locals if "progress_bar" in frame.f_code.co_varnames else {}
        # A user's own loop may have a bar of that name too, and may change its tensors in place.
        if isinstance(variables.get("progress_bar"), tqdm) and hasattr(variables.get("self"), "progress_bar"):
            return dict(variables)
    return {}


def _join_loop(variables: dict[str, Any]) -> Call:
    call, bar = current(), variables["progress_bar"]
    scheduler = getattr(variables["self"], "scheduler", variables["self"])
    if call and call.loop is not None and call.scheduler is (None if call.loop is bar else scheduler):
        call.scheduler = None  # The outer call must fail too, even if its callback catches this.
        raise DiffloomError(
            "a pipeline was called from its own callback, which resets the scheduler that the outer call is using; "
            "call a second one, made with from_pipe(pipeline, scheduler=copy.deepcopy(pipeline.scheduler))"
        )
    if call is None or call.loop is not bar:
        has_callback = any(variables.get(name) is not None for name in ("callback", "callback_on_step_end"))
        scope = ExitStack()
        call = scope.enter_context(
            running(replace(call or Call(), loop=bar, scheduler=scheduler, has_callback=has_callback, turn=0))
        )
        wrap(bar, "update", functools.partial(_end_step, call))
        scope.callback(bar.close)
        bar.close = scope.close  # The `with` calls it, however the loop ends.
    if call.prompt is not variables.get("prompt_embeds"):  # A callback may swap in another.
        call.prompt = variables.get("prompt_embeds")
        call.caches.clear()
    return call


def _end_step(call: Call, update: Callable[..., Any], *args: Any) -> Any:
    call.turn = 0
    if call.on_step and call.loop is not None and call.loop.total:
        call.on_step(1 / call.loop.total)
    return update(*args)
