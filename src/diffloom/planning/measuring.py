"""Timing the card that is in this machine, with a few large products and copies."""

import functools
from typing import NamedTuple

import torch

from diffloom.device.memory import release_memory
from diffloom.device.streams import host_buffers
from diffloom.device.timing import gpu_seconds

_SIDE = 4096


class Rates(NamedTuple):
    products: float
    """Floating-point operations a second."""
    memory: float
    """Bytes a second, read or written."""
    upload: float


@functools.cache
def measure(device: torch.device, dtype: torch.dtype) -> Rates | None:
    """Return the rates to two digits, so that noise seldom changes a plan. None if the card's clock does not run."""
    amounts, seconds = _time_work(device, dtype)
    release_memory(device)
    if min(seconds) <= 0:
        return None
    return Rates(*(float(f"{amount / each:.2g}") for amount, each in zip(amounts, seconds, strict=True)))


def _time_work(device: torch.device, dtype: torch.dtype) -> tuple[tuple[int, ...], tuple[float, ...]]:
    # Constant operands would draw little power, and so keep the GPU at a clock that real work does not.
    generator = torch.Generator(device).manual_seed(0)
    left = torch.randn(_SIDE, _SIDE, generator=generator, dtype=dtype, device=device)
    result = torch.empty_like(left)
    (source,), _ = host_buffers(size := left.nbytes // 4)
    seconds = (
        gpu_seconds(lambda: torch.mm(left, left, out=result), device),
        gpu_seconds(lambda: result.copy_(left), device),
        gpu_seconds(lambda: result.view(-1).view(torch.uint8)[:size].copy_(source, non_blocking=True), device),
    )
    return (2 * _SIDE**3, 2 * left.nbytes, size), seconds
