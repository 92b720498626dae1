"""Joining the distributed job that a launcher has started: diffloom's own, torchrun or accelerate."""

import atexit
import os
import time
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from diffloom.device.capabilities import choose_device, collective_backend, loopback_environment
from diffloom.split.group import Group

RENDEZVOUS_VARIABLE = "DIFFLOOM_RENDEZVOUS"


@dataclass(frozen=True)
class World:
    """The ranks of a distributed job, with this process's device and local rank."""

    ranks: Group
    device: torch.device
    timeout: timedelta
    local_rank: int = 0
    local_ranks: int = 1

    @property
    def is_main(self) -> bool:
        return self.ranks.index == 0


def launched_ranks() -> int | None:
    """Return the number of ranks in the distributed job that this process belongs to, or None outside one."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def join(device_name: str, timeout: float, *, alone: bool = False, index_is_own: bool = False) -> World:
    """Choose this process's device, and join its job's process group. With `alone`, join no group.

    An index in `device_name` is the first local rank's, unless `index_is_own`.
    """
    size = launched_ranks() or 1
    patience = timedelta(seconds=timeout)
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if size > 1 else 0
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)) if size > 1 else 1
    is_exact = index_is_own and ":" in device_name
    device = choose_device(device_name) if is_exact else choose_device(device_name, local_rank, local_ranks)
    if size == 1 or alone:
        return World(Group(), device, patience)
    if not dist.is_initialized():
        dist.init_process_group(
            collective_backend(device),
            init_method=os.environ.get(RENDEZVOUS_VARIABLE, "env://"),
            rank=int(os.environ["RANK"]),
            world_size=size,
            timeout=patience,
        )
        atexit.register(_leave)
    ranks = Group(tuple(range(size)), dist.get_rank(), dist.group.WORLD)
    return World(ranks, device, patience, local_rank, local_ranks)


def process_group(world: World) -> dist.ProcessGroup:
    """Return the job's process group, creating one on a single rank, for libraries that always need one."""
    if not dist.is_initialized():
        os.environ.update(loopback_environment())
        dist.init_process_group(collective_backend(world.device), store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(_leave)
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # gloo's threads need the GIL to free the last collective's tensors, and cannot be joined. One that is still
    # waiting for it when Python shuts down aborts the process.
    time.sleep(0.1)
