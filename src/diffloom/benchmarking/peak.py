"""The best rate at which a device multiplies matrices."""

import functools
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from diffloom.device.capabilities import has_fast_matmul, synchronize

_TRIES = 4


def matmul_peak(dtype: torch.dtype, device: torch.device) -> float:
    """Return floating-point operations a second. The values are random, since a GPU runs faster on constant ones."""
    side, repeats = (2048, 1) if device.type == "cpu" else (8192, 8)
    native = dtype if has_fast_matmul(dtype, device) else torch.float32  # An emulated type is widened to that.
    matrix = torch.randn(side, side, dtype=native, device=device)
    layouts = [matrix]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():  # On AMD's CPUs, oneDNN beats torch's default.
        layouts.append(matrix.to_mkldnn())
    matmuls = [functools.partial(F.linear, each, each) for each in layouts]
    seconds = min(_seconds(matmul, repeats, device) for matmul in matmuls for _ in range(_TRIES))
    return 2 * side**3 / seconds


def _seconds(work: Callable[[], object], repeats: int, device: torch.device) -> float:
    synchronize(device)
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize(device)
    return (time.perf_counter() - started) / repeats
