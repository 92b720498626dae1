"""Measuring a device's peak matmul throughput."""

import time

import torch
import torch.nn.functional as F

from diffloom.device.capabilities import has_fast_matmul, synchronize

_TRIES = 4


def matmul_peak(dtype: torch.dtype, device: torch.device) -> float:
    """Return the device's best matmul rate in FLOP/s. It uses random values, since a GPU is faster on constant ones."""
    side = 2048 if device.type == "cpu" else 8192
    native = dtype if has_fast_matmul(dtype, device) else torch.float32  # An emulated type is widened to that.
    matrix = torch.randn(side, side, dtype=native, device=device)
    layouts = [matrix]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():  # On AMD's CPUs, oneDNN beats torch's default.
        layouts.append(matrix.to_mkldnn())
    return 2 * side**3 / min(_matmul_seconds(layout, device) for layout in layouts for _ in range(_TRIES))


def _matmul_seconds(matrix: torch.Tensor, device: torch.device) -> float:
    repeats = 1 if device.type == "cpu" else 8
    synchronize(device)
    started = time.perf_counter()
    for _ in range(repeats):
        F.linear(matrix, matrix)
    synchronize(device)
    return (time.perf_counter() - started) / repeats
