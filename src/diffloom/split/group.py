"""A set of ranks and what they do together. A group of one needs no process group."""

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
    """Consecutive ranges that cover `units`, the earlier ones longer by at most one."""
    size, extra = divmod(units, parts)
    starts = [part * size + min(part, extra) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(starts)]


def _pack(value: object) -> tuple[bytes, list[tuple[Tensor, bool]]]:
    """Pickled with its tensors apart, however deep in an object they are, so that none names its device."""
    tensors: list[tuple[Tensor, bool]] = []

    class Packer(pickle.Pickler):
        def persistent_id(self, each: object) -> int | None:
            if not isinstance(each, Tensor):
                return None
            tensors.append((each.detach().cpu(), each.is_cpu))
            return len(tensors) - 1

    Packer(file := io.BytesIO()).dump(value)
    return file.getvalue(), tensors


def _unpack(content: bytes, tensors: list[tuple[Tensor, bool]], device: torch.device | None) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, index: int) -> Tensor:
            tensor, was_on_cpu = tensors[index]
            return tensor if was_on_cpu else tensor.to(device)

    return Unpacker(io.BytesIO(content)).load()


@dataclass
class Group:
    members: tuple[int, ...] = (0,)
    index: int = 0
    handle: Any = None
    sent_bytes: int = 0
    """What this rank has sent through the tensor collectives, counted as ring algorithms send it."""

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
        return shares(units, self.size)[self.index]

    def lengths(self, units: int) -> list[int]:
        return [len(part) for part in shares(units, self.size)]

    def own_part(self, tensor: Tensor, dim: int) -> Tensor:
        mine = self.share(tensor.shape[dim])
        return tensor.narrow(dim, mine.start, len(mine))

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over the group, which may overwrite `tensor`."""
        if self.size > 1 and torch.compiler.is_compiling():
            return functional.all_reduce(tensor.contiguous(), "sum", self.handle)
        if self.size > 1:
            # Flattened in memory order, a channels-last tensor is reduced without a copy.
            order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
            dense = tensor.permute(order).contiguous()
            self.sum_in_place(dense)
            return dense.permute([order.index(dim) for dim in range(tensor.ndim)])
        return tensor

    def sum_in_place(self, tensor: Tensor) -> None:
        """Replace a contiguous tensor's values with their sum over the group."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
            self._count(lambda: 2 * tensor.nbytes * (self.size - 1) // self.size)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        if self.size > 1:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            dist.broadcast(tensor, self.members[source], group=self.handle)
            self._count(lambda: tensor.nbytes * (self.size - 1) * (self.index == source))
        return tensor

    def concatenate(self, tensor: Tensor, dim: int, lengths: Sequence[int]) -> Tensor:
        """Every member's tensor, joined along `dim`. They travel padded, since gloo needs equal sizes."""
        if self.size == 1:
            return tensor
        shape = list(tensor.shape)
        shape[dim] = max(lengths)
        padded = tensor.new_zeros(shape)
        padded.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded, group=self.handle)
        self._count(lambda: padded.nbytes * (self.size - 1))
        return torch.cat([part.narrow(dim, 0, n) for part, n in zip(parts, lengths, strict=True)], dim)

    def exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Sequence[int]]) -> list[Tensor]:
        """Send one tensor to each member, and receive from each a tensor of the given shape."""
        sent, expected = [tensor.numel() for tensor in outgoing], [math.prod(shape) for shape in incoming]
        packed, received = outgoing[0].new_empty(sum(sent)), outgoing[0].new_empty(sum(expected))
        for slot, tensor in zip(packed.split(sent), outgoing, strict=True):
            slot.view(tensor.shape).copy_(tensor)
        dist.all_to_all_single(received, packed, expected, sent, group=self.handle)
        self._count(lambda: packed.nbytes - outgoing[self.index].nbytes)
        return [part.view(*shape) for part, shape in zip(received.split(expected), incoming, strict=True)]

    def start_sending(self, tensor: Tensor, to: int) -> Any:
        self._count(lambda: tensor.nbytes)
        return dist.isend(tensor.contiguous(), self.members[to], group=self.handle)

    def receive(self, like: Tensor, source: int) -> Tensor:
        tensor = torch.empty_like(like, memory_format=torch.contiguous_format)
        dist.recv(tensor, self.members[source], group=self.handle)
        return tensor

    def broadcast_object(self, value: object, device: torch.device | None = None) -> Any:
        """The first member's value, on every member. Tensors that were on its device come to `device`."""
        if self.size == 1:
            return value
        box = [_pack(value) if self.index == 0 else None]
        dist.broadcast_object_list(box, self.members[0], group=self.handle)
        return value if self.index == 0 else _unpack(*box[0], device)  # type: ignore[misc, call-arg]

    def all_gather_object(self, value: object) -> list[Any]:
        """Every member's value. This is also the barrier."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    @contextmanager
    def sync_input_errors(self) -> Iterator[None]:
        """Let bad input that one member finds stop all of them, with that member's message."""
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
