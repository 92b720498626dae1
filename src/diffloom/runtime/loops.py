"""Following a pipeline's denoising loop: which call a denoiser run belongs to, and when each step ends.

A loop begins at the first denoiser run after `set_timesteps`, and a step ends when the scheduler steps.

The commands, the server and training open each call explicitly, with `declared`. A user's program calls the stock
pipeline directly, which has no hook around `__call__`, and `from_pipe` makes pipelines that diffloom never sees. In
those cases the denoiser looks for the pipeline on the stack. All of diffloom's stack inspection is in this file.

No guess can give a wrong image. A loop that is not found runs without caches, and per-prompt LoRA scales raise an
error if the batch entries cannot be matched with their prompts.
"""

import functools
import inspect
import operator
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from torch import Tensor

from diffloom.errors import DiffloomError
from diffloom.runtime import calls
from diffloom.runtime.pipelines import is_modular
from diffloom.runtime.stock import Pipeline, Scheduler
from diffloom.runtime.wrapping import wrap

_FOUND_LOOP = "__diffloom_loop__"
_LATEST_CALLS: weakref.WeakValueDictionary[int, calls.Call] = weakref.WeakValueDictionary()
"""The call that most recently began a loop with each scheduler, by the scheduler's id."""


@contextmanager
def declared(pipeline: Pipeline, call: calls.Call) -> Iterator[None]:
    """Track a call of `pipeline` that diffloom itself makes, with `call` as its state within this context.

    The pipeline must generate one image for each of `call.generators`, without a user's callback.
    """
    call.pipeline = pipeline
    with calls.running(call):
        yield


@contextmanager
def denoising(latents: Tensor | list[Tensor], *, stacks_branches: bool, takes_a_turn: bool = True) -> Iterator[None]:
    """Make the running pipeline call's state available as `calls.current()` during one run of the denoiser.

    Outside a denoising loop, the run gets a new state.
    A ControlNet needs the state too, since it may share the denoiser's layers, but `call.turn` ignores its run.
    """
    call = calls.current()
    if call and call.is_declared:
        call.count_branches = functools.partial(operator.floordiv, len(latents), len(call.generators))
        if call.loop is None:
            _begin_loop(call, call.pipeline)
    else:
        call = _find_call(latents, stacks_branches=stacks_branches)
    call.rows = range(len(latents))
    call.all_rows = len(latents)
    try:
        with calls.continuing(call) if call.loop else calls.running(call):
            yield
    finally:
        call.rows = None
        if takes_a_turn:
            call.turn += 1


def _begin_loop(call: calls.Call, pipeline: Pipeline) -> None:
    """Start to count the steps of the pipeline's scheduler, which may be one that the user has swapped in."""
    scheduler = pipeline.scheduler
    # img2img runs only part of the scheduler's timesteps. A classic pipeline says how many, and a modular one's
    # scheduler where they begin.
    skipped = (getattr(scheduler, "begin_index", None) or 0) if is_modular(pipeline) else 0
    timesteps = getattr(scheduler, "timesteps", [0])  # A pipeline that is made of others may never use its own.
    call.loop = calls.Loop(getattr(pipeline, "num_timesteps", None) or len(timesteps) - skipped)
    _LATEST_CALLS[id(scheduler)] = call
    wrappers = getattr(scheduler.step, "wrappers", ())
    if not any(getattr(wrapper, "func", None) is _step_scheduler for wrapper in wrappers):
        wrap(scheduler, "step", functools.partial(_step_scheduler, scheduler))


def _step_scheduler(scheduler: Scheduler, step: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Run `scheduler.step`, and end the step of its loop. The wrapper holds no call, so the scheduler can be copied."""
    result = step(*args, **kwargs)
    if call := _LATEST_CALLS.get(id(scheduler)):
        _end_step(call)
    return result


def _end_step(call: calls.Call) -> None:
    """Report a finished step. After the last one, free the caches, whose memory decoding may need."""
    if call.loop is None:
        return
    call.turn = 0
    call.loop.done += 1
    if call.on_step:
        call.on_step(1 / call.loop.total)
    if call.loop.done >= call.loop.total:
        call.caches.clear()
        call.loop = None


@dataclass
class _FoundLoop:
    """The state of a denoising loop that was found on the Python stack, for a pipeline that a user called directly.

    It is stored in the loop's frame, so it ends however that frame does.
    """

    call: calls.Call
    scheduler: Scheduler
    timesteps: Tensor
    """The scheduler's timesteps when the loop began. `set_timesteps` replaces them."""

    def __del__(self) -> None:
        self.call.caches.clear()  # Some caches refer back to the call, and would wait for the garbage collector.


def _find_call(latents: Tensor | list[Tensor], *, stacks_branches: bool) -> calls.Call:
    """Return the state of the pipeline call whose denoising loop is on the stack, or a new state if there is none."""
    frame = next(filter(_is_denoising_loop, _callers()), None)
    call = _call_of_loop(frame.f_locals) if frame else _new_call()
    is_guided = _is_guided(frame.f_locals) if frame else None
    call.is_guided = bool(is_guided)
    if stacks_branches:
        is_trusted = frame is not None and _has_two_branches_at_most(frame)
        call.count_branches = functools.cache(functools.partial(_count_branches, latents, is_guided, is_trusted))
    return call


def _new_call() -> calls.Call:
    """Return the state for a new pipeline call, which inherits the LoRA scales of any enclosing call."""
    return replace(calls.current() or calls.Call(), loop=None, turn=0)


def _call_of_loop(variables: dict[str, Any]) -> calls.Call:
    """Return the pipeline call's state, which is stored among its denoising loop's local variables.

    A new state is stored there if the loop is just beginning.
    """
    pipeline = _pipeline_in(variables)
    found = variables.get(_FOUND_LOOP)
    is_running = found is not None and found.call.loop is not None
    if found and is_running and _LATEST_CALLS.get(id(found.scheduler)) is not found.call:
        raise DiffloomError(
            "another call has reset the scheduler that this one is using, from its own callback or another thread; "
            "give that call a second pipeline: from_pipe(pipeline, scheduler=copy.deepcopy(pipeline.scheduler))"
        )
    if not (found and is_running and found.timesteps is pipeline.scheduler.timesteps):
        found = _FoundLoop(_new_call(), pipeline.scheduler, pipeline.scheduler.timesteps)
        found.call.has_callback = any(callable(value) for name, value in variables.items() if "callback" in name)
        _begin_loop(found.call, pipeline)
        variables[_FOUND_LOOP] = found
    if found.call.prompt is not variables.get("prompt_embeds"):  # A callback may swap in another prompt.
        found.call.prompt = variables.get("prompt_embeds")
        found.call.caches.clear()
    return found.call


def _callers() -> Iterator[FrameType]:
    """Yield the frames on the stack, from the innermost outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _is_denoising_loop(frame: FrameType) -> bool:
    """Return whether a frame steps a diffusers pipeline's scheduler, or is the loop of a modular pipeline's block."""
    names = frame.f_code.co_names
    if not ("loop_step" in names or ("scheduler" in names and "step" in names)):
        return False
    pipeline = _pipeline_in(frame.f_locals)
    timesteps = getattr(getattr(pipeline, "scheduler", None), "timesteps", None)
    is_loop = is_modular(pipeline) if "loop_step" in names else hasattr(pipeline, "from_pipe")
    return is_loop and isinstance(timesteps, Tensor)


def _pipeline_in(variables: dict[str, Any]) -> Pipeline:
    """Return the pipeline among a loop's local variables. A modular pipeline's blocks get it as `components`."""
    components = variables.get("components")
    return components if is_modular(components) else variables.get("self")


def _has_two_branches_at_most(frame: FrameType) -> bool:
    """Return whether a denoising loop is known to batch at most two guidance branches.

    That holds for diffusers' own pipelines, except PAG and InstructPix2Pix, which stack a third branch.
    """
    module = frame.f_globals.get("__name__", "")
    return module.startswith("diffusers.pipelines.") and not re.search("pag|pix2pix", module)


def _is_guided(variables: dict[str, Any]) -> bool | None:
    """Return whether a loop says that it runs both guidance branches, or None if it does not say."""
    if guider := getattr(_pipeline_in(variables), "guider", None):
        return True if guider.num_conditions == 2 else None
    name = "do_classifier_free_guidance"
    said = variables.get("do_true_cfg", variables.get(name, getattr(variables["self"], name, None)))
    return None if said is None else bool(said)


def _count_branches(latents: Tensor | list[Tensor], is_guided: bool | None, is_trusted: bool) -> int | None:
    """Return how many guidance branches a batch stacks, or None if that cannot be told.

    A loop that is not trusted is believed only if its latents repeat as it says. Comparing them waits for the device,
    so this runs only when the answer is needed.
    """
    size = len(latents)
    if is_trusted and is_guided is not None:
        return 2 if is_guided and size % 2 == 0 else 1
    repeats = [
        count
        for count in (2, 3)
        if size % count == 0 and all(latents[entry].equal(latents[entry % (size // count)]) for entry in range(size))
    ]
    if not repeats:
        return 1
    return 2 if repeats == [2] and is_guided else None


def locals_of_caller(method: str, owner: object = None) -> dict[str, Any]:
    """Return the local variables of the nearest running method with this name, or {} if none is on the stack.

    With `owner`, only a method of that object counts.
    """
    for frame in _callers():
        if frame.f_code.co_name == method and (owner is None or frame.f_locals.get("self") is owner):
            return frame.f_locals
    return {}
