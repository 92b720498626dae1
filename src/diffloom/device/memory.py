"""How much memory a device has, and giving some back."""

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

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP = -1, -3, 32 << 20
HOST = torch.device("cpu")
CUDA_MARGIN = 0.05
"""This share of a card stays free. Windows would spill a full card's memory to RAM, which is many times slower."""


def has_own_memory(kind: str) -> bool:
    """Return whether a device has its own memory. If not, a weight that waits on the host frees nothing."""
    return kind not in ("cpu", "mps")


def total_memory(device: torch.device) -> int:
    if device.type == "cpu":
        total = psutil.virtual_memory().total
        with suppress(OSError, ValueError):  # A container's limit, if it has one.
            return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return total
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return torch.get_device_module(device).get_device_properties(device).total_memory


def free_memory(device: torch.device, sharing: int = 1) -> int:
    """Return what a model may take. On a CPU that is the whole process, of which `sharing` divide the machine."""
    if device.type == "cpu":
        return min(total_memory(device) // sharing, spare_host_memory() // sharing + psutil.Process().memory_info().rss)
    if device.type == "mps":
        return total_memory(device) - torch.mps.current_allocated_memory()
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    margin = math.ceil(CUDA_MARGIN * total) if device.type == "cuda" else 0
    return max(1, free - margin + module.memory_reserved(device) - module.memory_allocated(device))


def is_nearly_full(device: torch.device) -> bool:
    """Return whether half of a GPU's margin is gone, to memory that torch's allocator does not count or limit."""
    if device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(device)
    return free < CUDA_MARGIN * total / 2


def limit_cache(device: torch.device, budget: int | None) -> None:
    """Make torch give back its cached blocks rather than take a card's margin, unless the user's budget includes that.

    The allocator of a program that calls diffloom stays as it is.
    """
    if device.type == "cuda" and is_own_process() and (budget or 0) <= (free := free_memory(device)):
        allowed = free + torch.cuda.memory_allocated(device)
        torch.cuda.set_per_process_memory_fraction(allowed / total_memory(device), device)


def spare_host_memory() -> int:
    return min(psutil.virtual_memory().available, total_memory(HOST) - psutil.Process().memory_info().rss)


def is_out_of_memory(error: BaseException) -> bool:
    """Only some allocators raise torch's own class."""
    wording = "out of memory|can't allocate memory|cannot allocate memory|not enough memory|bad_alloc"
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError | OSError) and bool(re.search(wording, str(error), re.IGNORECASE))


def release_memory(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()  # A plug-in's allocator may be unknown to `torch.accelerator`.
    elif sys.platform == "linux" and (trim := getattr(_c_library(), "malloc_trim", None)):
        trim(0)


@contextmanager
def between_phases(device: torch.device) -> Iterator[None]:
    """Give CUDA's cached blocks back before and after work of other sizes, which would reserve its own beside them."""
    if device.type == "cuda":
        release_memory(device)
    yield
    if device.type == "cuda":
        release_memory(device)


def as_own_phase(device: torch.device, method: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    """A wrapper for a method that runs `between_phases`."""
    with between_phases(device):
        return method(*args, **kwargs)


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """glibc would give a step's activations back to the system, and the next step would pay to touch them anew."""
    set_option = getattr(_c_library(), "mallopt", None) if device.type == "cpu" and sys.platform == "linux" else None
    if set_option:
        set_option(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
        set_option(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        if set_option:  # Its own rule ends at these values too.
            set_option(_M_TRIM_THRESHOLD, 2 * _LARGEST_FROM_HEAP)


@cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)
