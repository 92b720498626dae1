"""Telling which denoising loop is calling a network. All that diffloom guesses about a pipeline is in this file.

The commands, the server and training open each call explicitly, with `declared`. A program calls the pipeline itself,
whose stock class has no hook around `__call__`, and `from_pipe` makes pipelines that diffloom never sees. Only then
does the network look for its caller on the stack. A loop that is not found gets no caches, and one whose rows cannot
be told apart is refused adapters that differ by prompt. Neither gets a wrong image.
"""

import functools
import inspect
import operator
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import Tensor
from tqdm import tqdm

from diffloom.errors import DiffloomError
from diffloom.runtime import calls
from diffloom.runtime.stock import Pipeline
from diffloom.runtime.wrapping import wrap, wrapped

_LAST_LOOPS: weakref.WeakKeyDictionary[Any, weakref.ref[tqdm]] = weakref.WeakKeyDictionary()
"""For each scheduler, the progress bar of the loop that used it last."""


@contextmanager
def declared(pipeline: Pipeline, call: calls.Call) -> Iterator[None]:
    """Open a call of `pipeline` that draws one image for each of the call's generators, without callbacks."""

    def open_loop(make_bar: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        call.loop, call.turn = make_bar(*args, **kwargs), 0
        _follow(call)
        return call.loop

    call.is_declared = True
    with calls.running(call), wrapped(pipeline, "progress_bar", open_loop):
        yield


@contextmanager
def denoising(latents: Tensor | list[Tensor], *, stacks_branches: bool, takes_a_turn: bool = True) -> Iterator[None]:
    """Run the denoiser once, as part of the loop that called it, or else as a call by itself.

    A ControlNet, which may share the denoiser's layers, has rows too but takes no turn.
    """
    if (call := calls.current()) and call.is_declared:
        call.count_branches = functools.partial(operator.floordiv, len(latents), len(call.generators))
    else:
        call = _guessed_call(latents, stacks_branches=stacks_branches)
    call.rows, call.all_rows = range(len(latents)), len(latents)
    try:
        with calls.continuing(call) if call.loop is not None else calls.running(call):
            yield
    finally:
        call.rows, call.turn = None, call.turn + takes_a_turn


def _guessed_call(latents: Tensor | list[Tensor], *, stacks_branches: bool) -> calls.Call:
    variables, is_stock = _calling_pipeline()
    bars = [each for each in variables.values() if isinstance(each, tqdm) and each.iterable is None]
    # Only a bar that the loop updates by itself shows where a step ends.
    call = _call_of_loop(bars[0], variables) if len(bars) == 1 else replace(calls.current() or calls.Call(), loop=None)
    is_guided = _is_guided(variables)
    count = functools.partial(_count_branches, latents, is_guided, is_stock) if stacks_branches else lambda: 1
    call.is_guided, call.count_branches = bool(is_guided), functools.cache(count)
    return call


def _calling_pipeline() -> tuple[dict[str, Any], bool]:
    """Return the variables of the nearest method that opens its pipeline's progress bar, and if it is diffusers'."""
    frame: FrameType | None = inspect.currentframe()
    while frame := frame and frame.f_back:
        if "progress_bar" in frame.f_code.co_names and hasattr(frame.f_locals.get("self"), "progress_bar"):
            module = frame.f_globals.get("__name__", "")
            # Perturbed-attention guidance and InstructPix2Pix stack a third branch.
            is_stock = module.startswith("diffusers.pipelines.") and not re.search("pag|pix2pix", module)
            return dict(frame.f_locals), is_stock
    return {}, False


def _is_guided(variables: dict[str, Any]) -> bool | None:
    name = "do_classifier_free_guidance"
    found = variables.get("do_true_cfg", variables.get(name, getattr(variables.get("self"), name, None)))
    return None if found is None else bool(found)


def _count_branches(latents: Tensor | list[Tensor], is_guided: bool | None, is_stock: bool) -> int | None:
    """Another loop is believed only if its latents agree. Comparing them waits for the device, so this is lazy."""
    rows = len(latents)
    if is_stock and is_guided is not None:
        return 2 if is_guided and rows % 2 == 0 else 1
    copies = [
        count
        for count in (2, 3)
        if rows % count == 0 and all(latents[row].equal(latents[row % (rows // count)]) for row in range(rows))
    ]
    return 1 if not copies else 2 if copies == [2] and is_guided else None


def _call_of_loop(bar: Any, variables: dict[str, Any]) -> calls.Call:
    """The state lives on the loop's progress bar, so it cannot outlast the loop, however that ends."""
    scheduler = getattr(variables["self"], "scheduler", None) or variables["self"]
    if (call := getattr(bar, "diffloom_call", None)) is None:
        has_callback = any(callable(each) for name, each in variables.items() if "callback" in name)
        call = bar.diffloom_call = replace(calls.current() or calls.Call(), loop=bar, has_callback=has_callback, turn=0)
        _follow(call)
        _LAST_LOOPS[scheduler] = weakref.ref(bar)
    if _LAST_LOOPS.setdefault(scheduler, weakref.ref(bar))() is not bar:
        raise DiffloomError(
            "another call has reset the scheduler that this one is using, from its own callback or another thread; "
            "give that call a second pipeline: from_pipe(pipeline, scheduler=copy.deepcopy(pipeline.scheduler))"
        )
    if call.prompt is not variables.get("prompt_embeds"):  # A callback may swap in another.
        call.prompt = variables.get("prompt_embeds")
        call.caches.clear()
    return call


def _follow(call: calls.Call) -> None:
    wrap(call.loop, "update", functools.partial(_end_step, call))
    wrap(call.loop, "close", functools.partial(_end_loop, call))


def _end_step(call: calls.Call, update: Callable[..., object], *args: object) -> object:
    call.turn = 0
    if call.on_step and call.loop is not None and call.loop.total:
        call.on_step(1 / call.loop.total)
    return update(*args)


def _end_loop(call: calls.Call, close: Callable[[], None]) -> None:
    """The bar and its call refer to each other, so their tensors would otherwise wait for the garbage collector."""
    call.caches.clear()
    call.loop, call.prompt, call.count_branches = None, None, calls.Call.count_branches
    close()
