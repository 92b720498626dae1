"""Pausing one image's text encoding or VAE decoding between blocks, so that other images can keep denoising.

The lead rank decides by its clock when to pause, and tells the other ranks of its replica. All of them therefore run
the same operations in the same order.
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

_is_pausable = ContextVar("is_pausable", default=False)


class Task(greenlet.greenlet):
    """The greenlet in which one image's pipeline runs."""

    deadline = 0.0
    """The `time.monotonic()` at which its time slice ends."""
    may_pause = False


def pause() -> None:
    """Return control to the engine, which resumes this image in its next round."""
    greenlet.getcurrent().parent.switch(None)


@dataclass
class _PauseDecision(Interlude):
    """The message in which a replica's first rank tells the others whether to pause before the next network block."""

    should_pause: bool

    def follow(self) -> None:
        if self.should_pause:
            pause()


def wait_for(future: Future[Any], replica: Group) -> None:
    """Pause repeatedly until the future is done on every rank of the replica."""
    while True:
        wait([future], timeout=max(0, greenlet.getcurrent().deadline - time.monotonic()))
        if all(replica.all_gather_object(future.done())):
            return
        pause()


def install(network: nn.Module, method: str, replica: Group, device: torch.device, *, by_size: bool) -> None:
    """Add hooks that let a text encoder or VAE pause between its blocks, so that other images can keep denoising.

    Calls of `method` run one at a time, so that their memory does not add up.
    With `by_size`, a call may overtake those whose input is at least twice as large, which at most doubles the memory.
    """
    wrap(network, method, functools.partial(_one_at_a_time, [], by_size))
    for module in network.modules():
        for block in module if isinstance(module, nn.ModuleList | nn.Sequential) else ():
            block.register_forward_pre_hook(functools.partial(_pause_if_due, replica, device))


def _one_at_a_time(
    running_sizes: list[int], by_size: bool, method: Callable[..., object], /, *args: Any, **kwargs: Any
) -> object:
    task = greenlet.getcurrent()
    if not isinstance(task, Task):
        return method(*args, **kwargs)
    size = args[0].numel() if by_size else 1
    while running_sizes and 2 * size > min(running_sizes):
        pause()
    running_sizes.append(size)
    token = _is_pausable.set(task.may_pause)
    try:
        return method(*args, **kwargs)
    finally:
        _is_pausable.reset(token)
        running_sizes.remove(size)


def _pause_if_due(replica: Group, device: torch.device, block: nn.Module, inputs: object) -> None:
    if _is_pausable.get():
        synchronize(device)  # Otherwise the CPU would queue all blocks before the GPU has run the first.
        decision = replica.broadcast_object(_PauseDecision(time.monotonic() > greenlet.getcurrent().deadline))
        if isinstance(decision, Exception):
            raise decision
        decision.follow()
