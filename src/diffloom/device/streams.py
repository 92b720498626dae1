"""Asynchronous copies between CPU memory and an accelerator, and the recording of CUDA graphs."""

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from diffloom.device.memory import release_memory

Graph: TypeAlias = torch.cuda.CUDAGraph
Result = TypeVar("Result")

_SMALLEST_PIECE = 1 << 20
_LARGEST_QUEUED_COPY = 1 << 16
"""The most bytes that CUDA's driver copies from unpinned memory without possibly waiting for the GPU."""


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. On CUDA, the only backend where it is known to be safe, the copy is asynchronous."""
    if device.type != "cuda":
        return tensor.to(device)
    # Never pin while a graph is recorded. It would replay a copy from freed memory, whereas an unpinned copy raises.
    if tensor.is_cpu and tensor.nbytes > _LARGEST_QUEUED_COPY and not torch.cuda.is_current_stream_capturing():
        with suppress(RuntimeError):  # If the system refuses to pin it, the copy is just slower.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


def start_download(tensor: Tensor) -> Tensor:
    """Start copying a tensor to CPU memory. The returned copy is valid after the next wait for the device."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


def _pinned(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


@functools.cache
def _reserve_small_pinned_blocks() -> None:
    """Put a few small pinned blocks into torch's cache, before weights use up all memory that can be pinned.

    torch needs such a block whenever it reads a number from a GPU.
    """
    _ = [_pinned(1 << power) for power in range(10) for _ in range(4)]


def release_pinned_memory(device: torch.device) -> None:
    """Return the pinned CPU memory that torch has cached to the system, if this version of torch can."""
    if device.type == "cuda" and hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()


def host_buffers(size: int, *, may_pin: bool = True) -> tuple[list[Tensor], bool]:
    """Allocate `size` bytes of CPU memory, pinned if possible. Return its pieces, and whether they are pinned.

    The pieces' sizes are powers of two, to which torch rounds pinned allocations up. Windows and WSL2 limit pinning.
    """
    sizes = []
    rest = size
    while rest:
        sizes.append(1 << (rest.bit_length() - 1) if rest > _SMALLEST_PIECE else rest)
        rest -= sizes[-1]
    if may_pin:
        with suppress(RuntimeError):
            _reserve_small_pinned_blocks()
            return list(map(_pinned, sizes)), True
    return [torch.empty(size, dtype=torch.uint8)], False


@functools.cache
def _side_stream(device: torch.device, purpose: str) -> Any:
    return torch.get_device_module(device).Stream(device)


class Transfer:
    """A background copy of pieces of CPU memory into one buffer on a device. Call `wait` before using or dropping it.

    Pinned pieces start at once. Unpinned ones block the CPU, so they start in `wait`, when the device has work queued.
    """

    def __init__(self, pieces: Sequence[Tensor], device: torch.device, *, is_pinned: bool) -> None:
        self._pieces = pieces
        self._module = torch.get_device_module(device)
        # The buffer comes from the compute stream, whose queued kernels may still be using that memory.
        self._buffer = torch.empty(sum(map(len, pieces)), dtype=torch.uint8, device=device)
        self._is_free = self._module.current_stream(device).record_event()
        self._done = self._copy() if is_pinned else None

    def _copy(self) -> Any:
        stream = _side_stream(self._buffer.device, "copying")
        stream.wait_event(self._is_free)
        with self._module.stream(stream):
            for target, piece in zip(self._buffer.split([*map(len, self._pieces)]), self._pieces, strict=True):
                target.copy_(piece, non_blocking=True)
        return stream.record_event()

    def wait(self) -> Tensor:
        """Make the device's compute stream wait for the copy, and return the buffer. The CPU does not wait for it."""
        self._module.current_stream(self._buffer.device).wait_event(self._done or self._copy())
        return self._buffer


def has_graphs(device: torch.device) -> bool:
    """Return whether diffloom records and replays CUDA graphs on a device."""
    return device.type == "cuda" and not torch.version.hip


def record_graph(
    work: Callable[[], Result], device: torch.device, sibling: Graph | None = None
) -> tuple[Graph, Result]:
    """Record `work` as a CUDA graph without running it. Return the graph, and the result that each replay fills.

    The graph shares its memory with any `sibling`, so each one's result must be read before the other runs.
    """
    graph = torch.cuda.CUDAGraph()
    release_memory(device)  # A graph cannot use what the allocator has cached.
    with _gc_paused(), _own_cublas_workspaces(), _on_recording_stream(device):
        graph.capture_begin(sibling.pool() if sibling else None, capture_error_mode="thread_local")
        try:
            result = work()
        except BaseException:
            with suppress(RuntimeError):  # This error would only say that there was an earlier one.
                graph.capture_end()
            raise
        graph.capture_end()
    return graph, result


@contextmanager
def _on_recording_stream(device: torch.device) -> Iterator[None]:
    """Run this context on a side CUDA stream, since CUDA cannot capture a graph on its default one.

    The work stays in order with that of the current stream.
    """
    computing = torch.cuda.current_stream(device)
    recording = _side_stream(device, "recording")
    recording.wait_stream(computing)
    with torch.cuda.stream(recording):
        yield
    computing.wait_stream(recording)


@contextmanager
def _own_cublas_workspaces() -> Iterator[None]:
    """Make a graph capture allocate cuBLAS's workspaces in its own pool, which lasts as long as its graph.

    torch keeps a workspace for each stream, and frees it when any graph that was recorded on that stream ends,
    although others may still use it. A stream for each graph would not help, since torch has only 32 to hand out.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause the garbage collector, which could destroy an old CUDA graph during a capture. CUDA forbids that."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
