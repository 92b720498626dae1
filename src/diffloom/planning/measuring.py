"""Timing this machine's GPU with a few large matmuls and copies."""

import functools
from typing import NamedTuple

import torch

from diffloom.device.memory import release_memory
from diffloom.device.streams import host_buffers
from diffloom.device.timing import gpu_seconds

_SIDE = 4096


class Rates(NamedTuple):
    """The measured speeds of a GPU's matmuls, its memory, and uploads to it."""

    matmul: float
    """Floating-point operations per second."""
    memory: float
    """Bytes per second that it reads or writes in its own memory."""
    upload: float
    """Bytes per second from pinned CPU memory."""


@functools.cache
def measure(device: torch.device, dtype: torch.dtype) -> Rates | None:
    """Measure a GPU's speeds to two digits, so that noise seldom changes a plan. Return None if its timer is stuck."""
    amounts, seconds = _time_work(device, dtype)
    release_memory(device)
    if min(seconds) <= 0:
        return None
    return Rates(*(float(f"{amount / time:.2g}") for amount, time in zip(amounts, seconds, strict=True)))


def _time_work(device: torch.device, dtype: torch.dtype) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """Run a matmul, a copy and an upload. Return the operations or bytes of each, and the seconds of each."""
    # Constant operands would use little power, and so let the GPU run at a higher clock than real work does.
    generator = torch.Generator(device).manual_seed(0)
    left = torch.randn(_SIDE, _SIDE, generator=generator, dtype=dtype, device=device)
    result = torch.empty_like(left)
    size = left.nbytes // 4
    (source,), _ = host_buffers(size)
    seconds = (
        gpu_seconds(lambda: torch.mm(left, left, out=result), device),
        gpu_seconds(lambda: result.copy_(left), device),
        gpu_seconds(lambda: result.view(-1).view(torch.uint8)[:size].copy_(source, non_blocking=True), device),
    )
    return (2 * _SIDE**3, 2 * left.nbytes, size), seconds
