"""Groups of ranks, and their collective operations."""

import io
import itertools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import Tensor

from diffloom.errors import DiffloomError, InputError


def shares(units: int, parts: int) -> list[range]:
    """Divide `range(units)` into `parts` consecutive ranges. The earlier ones may be longer by one."""
    size, extra = divmod(units, parts)
    starts = [part * size + min(part, extra) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(starts)]


def _pack(value: object) -> tuple[bytes, list[tuple[Tensor, bool]]]:
    """Pickle a value, and return its tensors separately on the CPU, so that none is tied to the sender's device."""
    tensors: list[tuple[Tensor, bool]] = []

    class Packer(pickle.Pickler):
        def persistent_id(self, item: object) -> int | None:
            if not isinstance(item, Tensor):
                return None
            tensors.append((item.detach().cpu(), item.is_cpu))
            return len(tensors) - 1

    file = io.BytesIO()
    Packer(file).dump(value)
    return file.getvalue(), tensors


def _unpack(content: bytes, tensors: list[tuple[Tensor, bool]], device: torch.device | None) -> Any:
    """Rebuild a value from `_pack`. Tensors that were on an accelerator move to `device`."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, index: int) -> Tensor:
            tensor, was_on_cpu = tensors[index]
            return tensor if was_on_cpu else tensor.to(device)

    return Unpacker(io.BytesIO(content)).load()


@dataclass
class Group:
    """A set of ranks with their collective operations. The default is a group of one, which needs no process group."""

    members: tuple[int, ...] = (0,)
    index: int = 0
    """This rank's position in `members`."""
    handle: Any = None
    """torch's process group."""
    sent_bytes: int = 0
    """The bytes that this rank has sent in tensor collectives, counted as ring algorithms would send them."""

    def __deepcopy__(self, memo: object) -> "Group":
        return self  # A copied model talks to the same ranks.

    def __getstate__(self) -> dict[str, Any]:
        if self.size > 1:
            raise DiffloomError(
                "a split model cannot be pickled, as it is tied to this job's processes; load it again instead"
            )
        return vars(self)

    @property
    def size(self) -> int:
        return len(self.members)

    def _count(self, sent: Callable[[], int]) -> None:
        if not torch.compiler.is_compiling():  # A graph would be compiled again for each new total.
            self.sent_bytes += sent()

    def share(self, units: int) -> range:
        """Return the range that this rank gets when `units` items are divided among the group."""
        return shares(units, self.size)[self.index]

    def lengths(self, units: int) -> list[int]:
        """Return how many of `units` items each rank of the group gets."""
        return [len(part) for part in shares(units, self.size)]

    def own_part(self, tensor: Tensor, dim: int) -> Tensor:
        """Return this rank's share of a tensor along `dim`, as a view."""
        mine = self.share(tensor.shape[dim])
        return tensor.narrow(dim, mine.start, len(mine))

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of a tensor over the group's ranks (an all-reduce). `tensor` may be overwritten."""
        if self.size == 1:
            return tensor
        if torch.compiler.is_compiling():
            return functional.all_reduce(tensor.contiguous(), "sum", self.handle)
        # Permuted into memory order, a channels-last tensor is reduced without a copy.
        order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        dense = tensor.permute(order).contiguous()
        self.sum_in_place(dense)
        return dense.permute([order.index(dim) for dim in range(tensor.ndim)])

    def sum_in_place(self, tensor: Tensor) -> None:
        """Replace a contiguous tensor's values with their sum over the group."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
            self._count(lambda: 2 * tensor.nbytes * (self.size - 1) // self.size)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Return the tensor of the member at index `source`, on every rank."""
        if self.size > 1:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            dist.broadcast(tensor, self.members[source], group=self.handle)
            self._count(lambda: tensor.nbytes * (self.size - 1) if self.index == source else 0)
        return tensor

    def concatenate(self, tensor: Tensor, dim: int, lengths: Sequence[int]) -> Tensor:
        """Gather every rank's tensor, and concatenate them along `dim`, in which they have these `lengths`."""
        if self.size == 1:
            return tensor
        shape = list(tensor.shape)
        shape[dim] = max(lengths)
        padded = tensor.new_zeros(shape)  # gloo needs equal sizes.
        padded.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded, group=self.handle)
        self._count(lambda: padded.nbytes * (self.size - 1))
        return torch.cat([part.narrow(dim, 0, n) for part, n in zip(parts, lengths, strict=True)], dim)

    def exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Sequence[int]]) -> list[Tensor]:
        """Send one tensor to each rank, and receive one of the given shape from each (an all-to-all)."""
        sent = [tensor.numel() for tensor in outgoing]
        expected = [math.prod(shape) for shape in incoming]
        packed = outgoing[0].new_empty(sum(sent))
        received = outgoing[0].new_empty(sum(expected))
        for slot, tensor in zip(packed.split(sent), outgoing, strict=True):
            slot.view(tensor.shape).copy_(tensor)
        dist.all_to_all_single(received, packed, expected, sent, group=self.handle)
        self._count(lambda: packed.nbytes - outgoing[self.index].nbytes)
        return [part.view(*shape) for part, shape in zip(received.split(expected), incoming, strict=True)]

    def start_sending(self, tensor: Tensor, to: int) -> Any:
        """Start sending a tensor to one member, and return the request to wait on."""
        self._count(lambda: tensor.nbytes)
        return dist.isend(tensor.contiguous(), self.members[to], group=self.handle)

    def receive(self, like: Tensor, source: int) -> Tensor:
        """Wait for a tensor from one member, with the shape and dtype of `like`."""
        tensor = torch.empty_like(like, memory_format=torch.contiguous_format)
        dist.recv(tensor, self.members[source], group=self.handle)
        return tensor

    def broadcast_object(self, value: object, device: torch.device | None = None) -> Any:
        """Return the first member's Python value on every rank. Its tensors on an accelerator arrive on `device`."""
        if self.size == 1:
            return value
        box = [_pack(value) if self.index == 0 else None]
        dist.broadcast_object_list(box, self.members[0], group=self.handle)
        return value if self.index == 0 else _unpack(*box[0], device)  # type: ignore[misc, call-arg]

    def all_gather_object(self, value: object) -> list[Any]:
        """Return a list of every rank's Python value. This also serves as a barrier."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    @contextmanager
    def sync_input_errors(self) -> Iterator[None]:
        """Raise an `InputError` on every rank if any rank raises one within this context."""
        refusal = None
        try:
            yield
        except InputError as error:
            if self.size == 1:
                raise
            refusal = error.message
        for message in self.all_gather_object(refusal):
            if message is not None:
                raise InputError(message)
