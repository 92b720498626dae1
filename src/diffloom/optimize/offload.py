"""Weights that are on the device only while they are needed.

For a device with memory of its own they wait on the host, and a block's are copied together, ahead of need.
For any other they are read from disk.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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
"""How many streamed blocks are on the device at once: the one at work, and the next."""
_ALIGNMENT = 256
_HOST_RESERVE = 3 << 30


def offloadable(network: nn.Module) -> dict[str, Any]:
    """The layers that hold nearly all the weights, by name. Other modules read norms and small tables directly."""
    return {
        name: module
        for name, module in network.named_modules()
        if is_layer(module)
        or isinstance(module, nn.Conv3d)
        or (isinstance(module, nn.Embedding) and "position" not in name)
    }


def enclosing(path: str, blocks: Collection[str]) -> str | None:
    while path and path not in blocks:
        path = path.rpartition(".")[0]
    return path or None


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


@dataclass
class Slot:
    """The attribute that holds a layer's large tensor, be it plain, quantized or as its file packed it."""

    owner: Any
    name: str
    read: Callable[[], Tensor]

    def put(self, tensor: Tensor | None, *, as_it_is: bool = False) -> None:
        old = getattr(self.owner, self.name)
        if isinstance(old, nn.Parameter):  # An empty one follows `to`, and so says how the weight is wanted.
            tensor = old.new_empty((0,) * old.ndim) if tensor is None else tensor if as_it_is else tensor.to(old)
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(self.owner, self.name, tensor)


def _write(pieces: Sequence[Tensor], start: int, tensor: Tensor) -> None:
    """Copy a dense tensor's bytes to a position in the pieces, as if those were one."""
    content = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    for piece in pieces:
        if (first := max(start, 0)) < (last := min(start + len(content), len(piece))):
            piece[first:last].copy_(content[first - start : last - start])
        start -= len(piece)


class _Unit:
    """Weights that come and go together. They are read from disk at each use, unless they are kept on the host."""

    def __init__(self, slots: Sequence[Slot], device: torch.device, *, is_visiting: bool) -> None:
        self.is_visiting, self.is_pinned = is_visiting, False
        self._slots, self._device, self.is_present = slots, device, False
        self._transfer: Transfer | None = None
        self.pieces: list[Tensor] = []

    def keep_on_host(self, *, may_pin: bool) -> None:
        tensors = [slot.read() for slot in self._slots]
        *starts, size = itertools.accumulate((aligned(each.nbytes) for each in tensors), initial=0)
        self._layout = [
            (slice(start, start + each.nbytes), each.dtype, each.shape, each.stride())
            for start, each in zip(starts, tensors, strict=True)
        ]
        self.pieces, self.is_pinned = host_buffers(size, may_pin=may_pin)
        for start, tensor in zip(starts, tensors, strict=True):
            _write(self.pieces, start, tensor)

    def _views(self, content: Tensor) -> list[Tensor]:
        return [content[span].view(dtype).as_strided(shape, strides) for span, dtype, shape, strides in self._layout]

    def start(self) -> Transfer:
        self._transfer = self._transfer or Transfer(self.pieces, self._device, is_pinned=self.is_pinned)
        return self._transfer

    def take_transfer(self) -> Transfer | None:
        """Forget any copy that was started, and return it. The caller must wait for it."""
        transfer = self._transfer
        self._transfer = None
        return transfer

    def arrive(self) -> None:
        if self.pieces:
            tensors, self._transfer = self._views(self.start().wait()), None
        else:
            tensors = [slot.read().to(self._device) for slot in self._slots]
        for slot, tensor in zip(self._slots, tensors, strict=True):
            slot.put(tensor)
        self.is_present = True

    @contextmanager
    def shown_on_host(self) -> Iterator[None]:
        tensors = self._views(torch.cat(self.pieces)) if self.pieces else [slot.read().cpu() for slot in self._slots]
        with ExitStack() as afterwards:
            for slot, tensor in zip(self._slots, tensors, strict=True):
                afterwards.callback(setattr, slot.owner, slot.name, getattr(slot.owner, slot.name))
                slot.put(tensor, as_it_is=True)
            yield

    def leave(self) -> None:
        for slot in self._slots:
            slot.put(None)
        self.is_present = False


def _cancel(units: Iterable[_Unit]) -> None:
    """Drop the units' copies. Waiting raises in a capture that has failed, whose copies never ran and must not stay."""
    transfers = [unit.take_transfer() for unit in units]
    for transfer in filter(None, transfers):
        transfer.wait()


class Streamer:
    """Moves one network's offloaded weights. `blocks` are in the order in which they run.

    Weights that are not `expected` to be used stay on disk.
    """

    def __init__(
        self,
        network: nn.Module,
        slots: Mapping[str, Slot],
        blocks: Sequence[str],
        visiting: Collection[str],
        device: torch.device,
        *,
        expected: bool = True,
    ) -> None:
        self._network, self._lock, uses_host = network, Lock(), expected and has_own_memory(device.type)
        self._blocks = list(blocks) if uses_host else []
        together = defaultdict(list)
        for path, slot in slots.items():
            together[enclosing(path, blocks) or path, path in visiting].append(slot)
        self._units: dict[str, list[_Unit]] = {}
        """By the block or layer that uses them."""
        for (path, is_visiting), own in together.items():
            self._units.setdefault(path, []).append(_Unit(own, device, is_visiting=is_visiting))
        self._device, self._uses_host, self._name = device, uses_host, type(network).__name__
        self.evictions = 0
        """How often weights have left that stay between steps. A graph from before would read their old memory."""
        if not self._keep_on_host(visitors=False):
            log.warning("the host's memory is full too, so some of the %s is read from disk at each use", self._name)

    def keep_visitors_on_host(self) -> None:
        """Call this once every network is loaded. Visitors come only once a call, so they get what memory is left."""
        if not self._keep_on_host(visitors=True):
            log.info("the host's memory is full, so some of the %s is read from disk when its turn comes", self._name)

    def _keep_on_host(self, *, visitors: bool) -> bool:
        """Return whether there was room for all that should wait there."""
        units, may_pin = [unit for unit in self._all_units() if self._uses_host and unit.is_visiting == visitors], True
        for unit in units:
            if spare_host_memory() <= _HOST_RESERVE:
                break
            unit.keep_on_host(may_pin=may_pin)
            may_pin = unit.is_pinned
            release_memory(self._device)  # Folding and quantizing pass through the device.
        if not may_pin:
            unpinned = sum(len(unit.pieces[0]) for unit in units if unit.pieces and not unit.is_pinned)
            log.warning(
                "the system refuses to pin more memory, as Windows and WSL2 do; %s of the %s waits in ordinary "
                "memory, from which copies are slower",
                *(format_amount(unpinned), self._name),
            )
        return all(unit.pieces for unit in units)

    def _all_units(self) -> Iterator[_Unit]:
        return itertools.chain.from_iterable(self._units.values())

    def _absent(self, path: str) -> list[_Unit]:
        return [unit for unit in self._units.get(path, ()) if not unit.is_present]

    @property
    def is_recordable(self) -> bool:
        """Return whether a CUDA graph can repeat a step's copies, for which they must come from pinned memory."""
        return all(unit.is_pinned or unit.is_visiting for unit in self._all_units())

    def finish_transfers(self) -> None:
        """Make the computing stream wait for the blocks that were fetched ahead, and drop them."""
        with self._lock.held:
            _cancel(self._all_units())

    def install(self) -> None:
        """Wrap the blocks, outside their compiled graphs and inside whatever may skip or repeat a block."""
        for path in dict.fromkeys((*self._blocks, *self._units)):
            if isinstance(module := self._network.get_submodule(path), Layer):
                module.fetch = functools.partial(self._holding, path)
            else:
                wrap(module, "forward", functools.partial(self._run, path))
        for path in self._units:
            wrap(self._network.get_submodule(path), "state_dict", functools.partial(self._state_dict, path))

    def _run(self, path: str, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        with self._holding(path):
            return forward(*args, **kwargs)

    @contextmanager
    def _holding(self, path: str) -> Iterator[None]:
        with self._lock.held, ExitStack() as afterwards:
            if path in self._blocks:
                self._fetch_ahead(self._blocks.index(path))
            for unit in self._absent(path):
                unit.arrive()
                if not unit.is_visiting:
                    afterwards.callback(unit.leave)
            yield

    def _fetch_ahead(self, position: int) -> None:
        # Within a backward pass, checkpointing runs the blocks again, from the last to the first.
        is_backward = torch._C._current_graph_task_id() >= 0
        coming = filter(None, map(self._absent, self._blocks[position::-1] if is_backward else self._blocks[position:]))
        wanted = [unit for units in itertools.islice(coming, WINDOW) for unit in units if unit.pieces]
        _cancel(unit for unit in self._all_units() if unit not in wanted)
        for unit in wanted:
            unit.start()

    def _state_dict(self, path: str, state_dict: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        with self._lock.held, ExitStack() as afterwards:
            for unit in self._absent(path):
                afterwards.enter_context(unit.shown_on_host())
            return state_dict(*args, **kwargs)

    def make_way(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
        """A wrapper for another network's method."""
        with self._lock.held:
            self.finish_transfers()
            for unit in self._all_units():
                if unit.is_present:
                    unit.leave()
                    self.evictions += 1
        return method(*args, **kwargs)

    def close(self) -> None:
        """Give back the host's copies. The network cannot run afterwards."""
        with self._lock.held:
            self.finish_transfers()
            self._units.clear()

    def stop(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
        """A wrapper for a method that needs all weights at once."""
        with self._lock.held:
            if self._units:
                name = type(self._network).__name__
                log.warning("this call needs all of the %s on the device, where it may not fit", name)
            for path in list(self._units):
                for unit in self._absent(path):
                    unit.arrive()
                del self._units[path]
        return method(*args, **kwargs)
