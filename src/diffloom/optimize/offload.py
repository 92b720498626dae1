"""Offloading: keeping weights on the device only while they are needed.

For a GPU they wait in CPU memory, and each block's weights are prefetched together. For a CPU they are read from disk.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from diffloom.device.memory import has_own_memory, release_memory, spare_host_memory
from diffloom.device.streams import Transfer, host_buffers
from diffloom.io.amounts import format_amount
from diffloom.io.logs import log
from diffloom.layers.layer import Layer, is_layer
from diffloom.runtime.wrapping import Lock, wrap

WINDOW = 2
"""The number of offloaded blocks that are on the device at once: the running one, and the next."""
_ALIGNMENT = 256
_CPU_MEMORY_RESERVE = 3 << 30


def offloadable(network: nn.Module) -> dict[str, Any]:
    """Return the layers that can be offloaded, by path. They hold nearly all of the weights.

    Norms and position tables are left out, since other modules read their weights directly.
    """
    return {
        name: module
        for name, module in network.named_modules()
        if is_layer(module)
        or isinstance(module, nn.Conv3d)
        or (isinstance(module, nn.Embedding) and "position" not in name)
    }


def enclosing(path: str, blocks: Collection[str]) -> str | None:
    """Return the path of the block that contains a module, or None if none of `blocks` does."""
    while path and path not in blocks:
        path = path.rpartition(".")[0]
    return path or None


def aligned(size: int) -> int:
    """Round a number of bytes up to the alignment that tensors have within a shared buffer."""
    return size + -size % _ALIGNMENT


@dataclass
class Slot:
    """One offloaded tensor: the layer attribute that holds it, and the function that reads it from disk."""

    owner: Any
    name: str
    read: Callable[[], Tensor]

    def put(self, tensor: Tensor | None, *, converts: bool = True) -> None:
        """Assign a tensor to the layer's attribute, or free the attribute's tensor if given None.

        A dropped parameter stays as an empty one. That follows `module.to`, and so tells the dtype and device to which
        the next tensor is converted.
        """
        old = getattr(self.owner, self.name)
        if isinstance(old, nn.Parameter):
            tensor = old.new_empty((0,) * old.ndim) if tensor is None else tensor
            tensor = nn.Parameter(tensor.to(old) if converts else tensor, requires_grad=False)
        setattr(self.owner, self.name, tensor)


def _write(buffers: Sequence[Tensor], start: int, tensor: Tensor) -> None:
    """Copy a dense tensor's bytes to an offset in the buffers, which count as one long buffer."""
    content = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    for buffer in buffers:
        first = max(start, 0)
        last = min(start + len(content), len(buffer))
        if first < last:
            buffer[first:last].copy_(content[first - start : last - start])
        start -= len(buffer)


@dataclass(repr=False, eq=False)
class _Group:
    """Weights that move to the device and leave it together. They are read from disk unless `cache` was called."""

    slots: Sequence[Slot]
    device: torch.device
    is_kept_between_steps: bool
    is_on_device: bool = False
    is_pinned: bool = False
    buffers: list[Tensor] = field(default_factory=list)
    """The weights' bytes in CPU memory."""
    _transfer: Transfer | None = None

    def cache(self, *, may_pin: bool) -> None:
        """Read the weights into CPU memory, and pin that memory if the system allows it."""
        tensors = [slot.read() for slot in self.slots]
        *starts, size = itertools.accumulate((aligned(tensor.nbytes) for tensor in tensors), initial=0)
        self._layout = [
            (slice(start, start + tensor.nbytes), tensor.dtype, tensor.shape, tensor.stride())
            for start, tensor in zip(starts, tensors, strict=True)
        ]
        self.buffers, self.is_pinned = host_buffers(size, may_pin=may_pin)
        for start, tensor in zip(starts, tensors, strict=True):
            _write(self.buffers, start, tensor)

    def _views(self, content: Tensor) -> list[Tensor]:
        return [content[span].view(dtype).as_strided(shape, strides) for span, dtype, shape, strides in self._layout]

    def prefetch(self) -> Transfer:
        """Start to copy the weights to the device, unless that copy is already under way."""
        self._transfer = self._transfer or Transfer(self.buffers, self.device, is_pinned=self.is_pinned)
        return self._transfer

    def take_transfer(self) -> Transfer | None:
        """Return the pending copy of these weights to the device, if any, and stop tracking it.

        The caller must wait for that copy.
        """
        transfer = self._transfer
        self._transfer = None
        return transfer

    def load(self) -> None:
        """Put the weights on the device and into their layers."""
        if self.buffers:
            tensors = self._views(self.prefetch().wait())
            self._transfer = None
        else:
            tensors = [slot.read().to(self.device) for slot in self.slots]
        for slot, tensor in zip(self.slots, tensors, strict=True):
            slot.put(tensor)
        self.is_on_device = True

    @contextmanager
    def loaded_on_cpu(self) -> Iterator[None]:
        """Put the weights into their layers as CPU tensors, for the duration of this context."""
        tensors = self._views(torch.cat(self.buffers)) if self.buffers else [slot.read().cpu() for slot in self.slots]
        with ExitStack() as afterwards:
            for slot, tensor in zip(self.slots, tensors, strict=True):
                afterwards.callback(setattr, slot.owner, slot.name, getattr(slot.owner, slot.name))
                slot.put(tensor, converts=False)
            yield

    def unload(self) -> None:
        for slot in self.slots:
            slot.put(None)
        self.is_on_device = False


def _cancel_prefetches(groups: Iterable[_Group]) -> None:
    """Wait for the groups' prefetches, and drop their results.

    All are forgotten first, since waiting raises in a failed graph capture, whose copies never ran and must not stay.
    """
    transfers = [group.take_transfer() for group in groups]
    for transfer in filter(None, transfers):
        transfer.wait()


class Streamer:
    """Move one network's offloaded weights to the device as its layers run, and drop them afterwards.

    Args:
        slots: The offloaded weights, by the path of their layer.
        blocks: The paths of the blocks whose weights are prefetched together, in the order in which they run.
        kept_between_steps: The layers that stay on the device once they are there, until `evict` is called.
        stays_on_disk: Whether the weights are unlikely to be used, and so are not worth keeping in CPU memory.
    """

    def __init__(
        self,
        network: nn.Module,
        slots: Mapping[str, Slot],
        blocks: Sequence[str],
        kept_between_steps: Collection[str],
        device: torch.device,
        *,
        stays_on_disk: bool = False,
    ) -> None:
        self._network = network
        self._name = type(network).__name__
        self._device = device
        self._lock = Lock()
        self._uses_cpu_memory = has_own_memory(device.type) and not stays_on_disk
        self._blocks = list(blocks) if self._uses_cpu_memory else []
        together = defaultdict(list)
        for path, slot in slots.items():
            together[enclosing(path, blocks) or path, path in kept_between_steps].append(slot)
        self._groups: dict[str, list[_Group]] = {}
        """The groups of weights, by the path of the block or layer that uses them."""
        for (path, is_kept), members in together.items():
            self._groups.setdefault(path, []).append(_Group(members, device, is_kept))
        self.evictions = 0
        """How many groups `evict` has dropped. A CUDA graph from before an eviction would read freed memory."""
        if not self._cache(kept_between_steps=False):
            log.warning(
                "the %s fits neither on the device nor in CPU memory, so some of it is read from disk at each use, "
                "which is slow; free some memory, or quantize the model",
                self._name,
            )

    def cache_remaining(self) -> None:
        """Read the weights that stay on the device between steps into CPU memory, as far as it has room.

        Call this once every network is loaded. These weights move only once a call, so they come last.
        """
        if not self._cache(kept_between_steps=True):
            log.info("CPU memory is full, so some of the %s is read from disk once for each batch", self._name)

    def _cache(self, *, kept_between_steps: bool) -> bool:
        """Read offloaded weights into CPU memory, and return whether there was room for all of them.

        `kept_between_steps` selects either the weights that stay on the device between steps, or the others.
        """
        if not self._uses_cpu_memory:
            return True
        groups = [group for group in self._all_groups() if group.is_kept_between_steps == kept_between_steps]
        may_pin = True
        for group in groups:
            if spare_host_memory() <= _CPU_MEMORY_RESERVE:
                break
            group.cache(may_pin=may_pin)
            may_pin = group.is_pinned
            release_memory(self._device)  # Merging LoRAs and quantizing run on the device.
        if not may_pin:
            unpinned = sum(len(group.buffers[0]) for group in groups if group.buffers and not group.is_pinned)
            log.warning(
                "the system refuses to pin more memory, as Windows and WSL2 do; %s of the %s is offloaded to "
                "unpinned memory, which works, but makes copies to the device slower",
                format_amount(unpinned),
                self._name,
            )
        return all(group.buffers for group in groups)

    def _all_groups(self) -> Iterator[_Group]:
        return itertools.chain.from_iterable(self._groups.values())

    def _absent(self, path: str) -> list[_Group]:
        """Return the weight groups of a block or layer that are not on the device."""
        return [group for group in self._groups.get(path, ()) if not group.is_on_device]

    @property
    def is_recordable(self) -> bool:
        """Whether a CUDA graph can capture a step's weight transfers, which must all come from pinned memory."""
        return all(group.is_pinned or group.is_kept_between_steps for group in self._all_groups())

    def finish_transfers(self) -> None:
        """Make the compute stream wait for the blocks that were prefetched, and drop them."""
        with self._lock.held:
            _cancel_prefetches(self._all_groups())

    def install(self) -> None:
        """Wrap the network's blocks so that each loads its offloaded weights when it runs.

        Call this after compiling, and before adding any wrapper that skips blocks.
        """
        for path in dict.fromkeys((*self._blocks, *self._groups)):
            module = self._network.get_submodule(path)
            if isinstance(module, Layer):
                module.fetch = functools.partial(self._loaded, path)
            else:
                wrap(module, "forward", functools.partial(self._run, path))
            if path in self._groups:
                wrap(module, "state_dict", functools.partial(self._state_dict, path))

    def _run(self, path: str, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        with self._loaded(path):
            return forward(*args, **kwargs)

    @contextmanager
    def _loaded(self, path: str) -> Iterator[None]:
        """Keep the weights of a block or layer on the device for the duration of this context."""
        with self._lock.held, ExitStack() as afterwards:
            if path in self._blocks:
                self._prefetch(self._blocks.index(path))
            for group in self._absent(path):
                group.load()
                if not group.is_kept_between_steps:
                    afterwards.callback(group.unload)
            yield

    def _prefetch(self, position: int) -> None:
        """Start to copy the block at this position and the next offloaded one, and cancel any other copy."""
        # Within a backward pass, checkpointing runs the blocks again, from the last to the first.
        is_backward = torch._C._current_graph_task_id() >= 0
        coming = filter(None, map(self._absent, self._blocks[position::-1] if is_backward else self._blocks[position:]))
        wanted = [group for groups in itertools.islice(coming, WINDOW) for group in groups if group.buffers]
        _cancel_prefetches(group for group in self._all_groups() if group not in wanted)
        for group in wanted:
            group.prefetch()

    def _state_dict(self, path: str, state_dict: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        with self._lock.held, ExitStack() as afterwards:
            for group in self._absent(path):
                afterwards.enter_context(group.loaded_on_cpu())
            return state_dict(*args, **kwargs)

    def evict(self) -> None:
        """Drop all offloaded weights from the device, including those that are kept between steps."""
        with self._lock.held:
            self.finish_transfers()
            for group in self._all_groups():
                if group.is_on_device:
                    group.unload()
                    self.evictions += 1

    def evict_before(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Offload this network's weights, and then call `method`. Use it to wrap another network's method."""
        self.evict()
        return method(*args, **kwargs)

    def load_all_before(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Wrap a method that needs all weights: load them onto the device permanently, and then call the method."""
        with self._lock.held:
            if self._groups:
                log.warning(
                    "this method needs all of the %s on the device, so its offloading ends; "
                    "if it does not fit, free some of the device's memory or use a larger device",
                    self._name,
                )
            for path in list(self._groups):
                for group in self._absent(path):
                    group.load()
                del self._groups[path]
        return method(*args, **kwargs)

    def close(self) -> None:
        """Free the weights' copies in CPU memory. The network cannot run afterwards."""
        with self._lock.held:
            self.finish_transfers()
            self._groups.clear()
