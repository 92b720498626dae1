"""Timing GPU work with CUDA events."""

from collections.abc import Callable

import torch

_RUNS = 10
_HEAD_START_CYCLES = 10_000_000


def gpu_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Return how long the GPU takes for one run of `work`, without the time that Python needs to launch it.

    A first round of runs warms the GPU up. The GPU then sleeps for a few milliseconds while the timed runs are queued.
    """
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(device):
        for _ in range(_RUNS):
            work()
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        for _ in range(_RUNS):
            work()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / _RUNS
