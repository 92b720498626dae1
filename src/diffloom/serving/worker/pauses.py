"""Long work between an image's steps, done in slices so that the other images keep stepping.

A pipeline pauses between the blocks of a text encoder or decoder. The lead decides by its clock and tells the other
ranks of its replica, so that all of them still do the same things in the same order.
"""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import greenlet
import torch
from torch import nn

from diffloom.device.capabilities import synchronize
from diffloom.runtime.wrapping import wrap
from diffloom.split.group import Group
from diffloom.split.lead import Interlude

PAUSED = object()
"""What a paused greenlet hands to the engine."""
_is_pausable = ContextVar("is_pausable", default=False)


class Task(greenlet.greenlet):
    """One image's pipeline calls."""

    deadline = 0.0
    """When its present slice ends."""
    may_pause = False


def _task() -> Task | None:
    return current if isinstance(current := greenlet.getcurrent(), Task) else None


def pause() -> None:
    parent = greenlet.getcurrent().parent
    assert parent is not None
    parent.switch(PAUSED)


@dataclass
class _Decision(Interlude):
    pauses: bool

    def follow(self) -> None:
        if self.pauses:
            pause()


def wait_for(future: Future[Any], replica: Group) -> None:
    """Pause until every rank's thread has done its work."""
    task = _task()
    assert task is not None
    while not all(replica.all_gather_object(bool(wait([future], max(0, task.deadline - time.monotonic())).done))):
        pause()


def install(network: nn.Module, method: str, replica: Group, device: torch.device, *, by_size: bool) -> None:
    """Let a network's method pause. Its calls wait for each other, so that their memory does not add up.

    With `by_size`, a call may pass those whose input is at least twice as large, which at most doubles the memory.
    """
    wrap(network, method, functools.partial(_in_turn, [], by_size))
    for blocks in (each for each in network.modules() if isinstance(each, nn.ModuleList | nn.Sequential)):
        for block in blocks:
            block.register_forward_pre_hook(functools.partial(_between_blocks, replica, device))


def _in_turn(running: list[int], by_size: bool, method: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    if (task := _task()) is None:
        return method(*args, **kwargs)
    size = args[0].numel() if by_size else 1
    while running and 2 * size > min(running):
        pause()
    running.append(size)
    token = _is_pausable.set(task.may_pause)
    try:
        return method(*args, **kwargs)
    finally:
        _is_pausable.reset(token)
        running.remove(size)


def _between_blocks(replica: Group, device: torch.device, block: nn.Module, inputs: object) -> None:
    if _is_pausable.get() and (task := _task()) is not None:
        synchronize(device)  # The host would otherwise queue all blocks before the first has run.
        decision = replica.broadcast_object(_Decision(time.monotonic() > task.deadline))
        if isinstance(decision, Exception):
            raise decision
        decision.follow()
