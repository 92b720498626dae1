"""Work beside an accelerator's own queue: copies that overlap it, and graphs that replay it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_SMALLEST_PIECE = 1 << 20


def _pinned(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def pin(content: Tensor) -> list[Tensor]:
    """Bytes in pinned memory. torch rounds each such allocation up to a power of two, so the pieces are those."""
    sizes, rest = [], len(content)
    while rest:
        sizes.append(1 << rest.bit_length() - 1 if rest > _SMALLEST_PIECE else rest)
        rest -= sizes[-1]
    return [_pinned(len(piece)).copy_(piece) for piece in content.split(sizes)]


@functools.cache
def _copying_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


class Transfer:
    """A copy of pinned pieces into one buffer on the device. Call `wait` before using or dropping it."""

    def __init__(self, pieces: Sequence[Tensor], device: torch.device) -> None:
        module, stream, sizes = torch.get_device_module(device), _copying_stream(device), [*map(len, pieces)]
        # The buffer belongs to the computing stream, whose queued kernels may still be using that memory.
        self._buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        stream.wait_stream(module.current_stream(device))
        with module.stream(stream):
            for target, piece in zip(self._buffer.split(sizes), pieces, strict=True):
                target.copy_(piece, non_blocking=True)
        self._done = stream.record_event()

    def wait(self) -> Tensor:
        """The device waits, and the host does not."""
        device = self._buffer.device
        torch.get_device_module(device).current_stream(device).wait_event(self._done)
        return self._buffer


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def record_graph(work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    """A function that runs the kernels of `work` on the same memory, and the tensor that they fill."""
    graph = torch.cuda.CUDAGraph()
    # A failed recording would leave its own stream current, but for the outer context.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = work()
    return graph.replay, output
