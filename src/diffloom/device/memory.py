"""Measuring a device's memory, and releasing cached memory."""

import ctypes
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from diffloom.runtime.importing import is_own_process

# Two options of glibc's `mallopt`, and the largest block that glibc would ever take from its heap.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_FROM_HEAP = 32 << 20
HOST = torch.device("cpu")
CUDA_MARGIN = 0.05
"""The share of a GPU's memory that is kept free. On Windows, a full GPU spills into much slower CPU memory."""


def has_own_memory(kind: str) -> bool:
    """Return whether a kind of device has separate memory, so that offloading weights to CPU memory frees some."""
    return kind not in ("cpu", "mps")


def total_memory(device: torch.device) -> int:
    """Return a device's memory in bytes. On a CPU, a container's limit counts if it is lower."""
    if device.type == "cpu":
        total = psutil.virtual_memory().total
        with suppress(OSError, ValueError):
            return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return total
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return torch.get_device_module(device).get_device_properties(device).total_memory


def free_memory(device: torch.device, sharing: int = 1) -> int:
    """Return the bytes of memory that a model may use on a device.

    On a CPU, this includes what the process already uses, and `sharing` processes get equal parts of the machine.
    """
    if device.type == "cpu":
        return min(total_memory(device) // sharing, spare_host_memory() // sharing + psutil.Process().memory_info().rss)
    if device.type == "mps":
        return total_memory(device) - torch.mps.current_allocated_memory()
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    margin = math.ceil(CUDA_MARGIN * total) if device.type == "cuda" else 0
    return max(1, free - margin + module.memory_reserved(device) - module.memory_allocated(device))


def is_nearly_full(device: torch.device) -> bool:
    """Return whether a CUDA GPU is almost out of memory, with less than half of `CUDA_MARGIN` free.

    That happens when memory is taken outside torch's allocator.
    """
    if device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(device)
    return free < CUDA_MARGIN * total / 2


def limit_cache(device: torch.device, budget: int | None) -> None:
    """Cap torch's CUDA allocator, so that it frees its cached blocks instead of using the GPU's safety margin.

    Nothing is capped if the user's memory `budget` includes that margin, or if diffloom runs in the user's program.
    """
    if device.type != "cuda" or not is_own_process():
        return
    free = free_memory(device)
    if (budget or 0) <= free:
        allowed = free + torch.cuda.memory_allocated(device)
        torch.cuda.set_per_process_memory_fraction(allowed / total_memory(device), device)


def spare_host_memory() -> int:
    """Return how many more bytes of CPU memory this process can allocate."""
    return min(psutil.virtual_memory().available, total_memory(HOST) - psutil.Process().memory_info().rss)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that memory ran out. Its text is checked too, since error classes vary."""
    wording = "out of memory|can't allocate memory|cannot allocate memory|not enough memory|bad_alloc"
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError | OSError) and bool(re.search(wording, str(error), re.IGNORECASE))


def release_memory(device: torch.device) -> None:
    """Return the memory that a device's allocator has cached to the system."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()  # A plug-in's allocator may be unknown to `torch.accelerator`.
    elif trim := _glibc_function("malloc_trim"):
        trim(0)


@contextmanager
def between_phases(device: torch.device) -> Iterator[None]:
    """Empty CUDA's memory cache on entering and leaving this context.

    It is for work whose tensors have other sizes than the cached blocks, and so could not reuse them.
    """
    if device.type == "cuda":
        release_memory(device)
    yield
    if device.type == "cuda":
        release_memory(device)


def as_own_phase(device: torch.device, method: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    """Call a method, and empty CUDA's memory cache before and after it."""
    with between_phases(device):
        return method(*args, **kwargs)


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """Stop glibc from returning freed CPU memory to the system within this block.

    Otherwise, each training step would pay again for the first touch of its activations' pages.
    """
    set_option = _glibc_function("mallopt") if device.type == "cpu" else None
    if set_option:
        set_option(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
        set_option(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        if set_option:  # glibc's own dynamic thresholds would end up at these values too.
            set_option(_M_TRIM_THRESHOLD, 2 * _LARGEST_FROM_HEAP)


@cache
def _glibc_function(name: str) -> Any:
    """Return a function of Linux's C library, or None if this system lacks it."""
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
