"""Work beside an accelerator's own queue: copies that overlap it, and graphs that replay it."""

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
"""From memory that is not pinned, CUDA's driver may wait for the GPU before it makes a larger copy."""


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device without waiting for the device's queue. Only CUDA is known to do that safely."""
    if device.type != "cuda":
        return tensor.to(device)
    # A graph would go on reading a pinned copy that is long gone, whereas torch refuses to record any other.
    if tensor.is_cpu and tensor.nbytes > _LARGEST_QUEUED_COPY and not torch.cuda.is_current_stream_capturing():
        with suppress(RuntimeError):  # Where the system refuses, the copy is only slower.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


def start_download(tensor: Tensor) -> Tensor:
    """Return a copy on the host, which may be read once the host has next waited for the device."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


def _pinned(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


@functools.cache
def _keep_pinned_scraps() -> None:
    """torch pins a few bytes to read any number from a device. Its cache keeps these, should weights take the rest."""
    _ = [_pinned(1 << power) for power in range(10) for _ in range(4)]


def release_pinned_memory(device: torch.device) -> None:
    """torch keeps the pinned memory that was freed, for its own next use. Older versions cannot be told otherwise."""
    if device.type == "cuda" and hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()


def host_buffers(size: int, *, may_pin: bool = True) -> tuple[list[Tensor], bool]:
    """Return `size` bytes on the host, in pieces, and whether they are pinned. Windows and WSL2 limit that.

    torch rounds each pinned allocation up to a power of two, so the pieces are those.
    """
    sizes, rest = [], size
    while rest:
        sizes.append(1 << rest.bit_length() - 1 if rest > _SMALLEST_PIECE else rest)
        rest -= sizes[-1]
    if may_pin:
        with suppress(RuntimeError):
            _keep_pinned_scraps()
            return list(map(_pinned, sizes)), True
    return [torch.empty(size, dtype=torch.uint8)], False


@functools.cache
def _side_stream(device: torch.device, purpose: str) -> Any:
    return torch.get_device_module(device).Stream(device)


class Transfer:
    """A copy of pieces on the host into one buffer on the device. Call `wait` before using or dropping it.

    Pinned pieces start at once. Any others hold up the host, and so start in `wait`, when the device has work queued.
    """

    def __init__(self, pieces: Sequence[Tensor], device: torch.device, *, is_pinned: bool) -> None:
        self._pieces, self._module = pieces, torch.get_device_module(device)
        # The buffer belongs to the computing stream, whose queued kernels may still be using that memory.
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
        """The device waits, and the host does not."""
        self._module.current_stream(self._buffer.device).wait_event(self._done or self._copy())
        return self._buffer


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def record_graph(
    work: Callable[[], Result], device: torch.device, sibling: Graph | None = None
) -> tuple[Graph, Result]:
    """Record the kernels of `work` without running them. Return the graph, and the result that its `replay` fills.

    It shares its memory with a `sibling` graph, so each one's result must be read before the other runs.
    """
    graph = torch.cuda.CUDAGraph()
    release_memory(device)  # A graph cannot use what the allocator has cached.
    with _collector_paused(), _own_cublas_workspaces(), _on_recording_stream(device):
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
    """CUDA cannot capture its default stream. This one takes that stream's place in the order of the GPU's work."""
    computing = torch.cuda.current_stream(device)
    recording = _side_stream(device, "recording")
    recording.wait_stream(computing)
    with torch.cuda.stream(recording):
        yield
    computing.wait_stream(recording)


@contextmanager
def _own_cublas_workspaces() -> Iterator[None]:
    """Make a capture allocate cuBLAS's workspaces in its own pool, which lasts as long as its graph.

    torch keeps a workspace for each stream, and frees it when any graph that was recorded on that stream ends,
    although others may still use it. A stream for each graph would not help, since torch has only 32 to hand out.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Keep the garbage collector from destroying an old graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
