"""Choosing a null card, and reading what it has counted. The process must have been started by `run`."""

import ctypes
import os
from dataclasses import astuple, dataclass, fields

import torch

# By the planner's name for a card like it: its GiB and its compute capability.
GPUS = {
    "t4": (16, 75),
    "rtx3070": (8, 86),
    "rtx3060": (12, 86),
    "rtx4090": (24, 89),
    "rtx5080": (16, 120),
    "h100": (80, 90),
}
CONTEXT_BYTES = (1 << 30) * 45 // 100


def environment_of(name):
    gib, capability = GPUS[name]
    return {"NULL_CUDA_GIB": str(gib), "NULL_CUDA_SM": str(capability)}


def insert(name, **settings):
    """Before the process first uses CUDA. The settings are those that `run` lists, such as `pin_gib`.

    Several names with commas give each rank its own.
    """
    name = (names := name.split(","))[int(os.environ.get("RANK", 0)) % len(names)]
    os.environ.update(environment_of(name) | {f"NULL_CUDA_{key.upper()}": str(each) for key, each in settings.items()})


@dataclass
class Counts:
    launches: int
    waits: int
    uploaded: int
    reserved: int
    peak: int
    """The most that was reserved."""
    pinned: int
    refused: int
    """Allocations on the device that failed."""
    replays: int
    pins_refused: int

    def __sub__(self, other):
        return Counts(*(ours - theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))


def allocator_statistics():
    """The most bytes that tensors held, and how often torch gave up its cache to make room."""
    found = torch.cuda.memory_stats()
    return found.get("allocated_bytes.all.peak", 0), found.get("num_alloc_retries", 0)


def counts():
    return Counts(*(ctypes.c_long * len(fields(Counts))).in_dll(ctypes.CDLL(None), "null_cuda_counters"))
