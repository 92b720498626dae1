"""Graphs for the simulated accelerator, with the traits of CUDA's that can make a result silently wrong.

A capture changes no tensor, and leaves its results undefined. A graph freezes every host value, and knows only the
addresses of tensors: it keeps none alive. Graphs in one pool overwrite each other's freed tensors.
All tensors here are the CPU tensors behind the device's.
"""

import weakref
from collections import defaultdict

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

GARBAGE = 255  # As a float, not a number.


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class Pool:
    """Takes as much of the device's memory as its tensors have ever held at once, until its last graph ends."""

    def __init__(self, reserve, release):
        self._reserve, self._free, self._held, self._reserved = reserve, defaultdict(list), 0, [0]
        self.blocks = {}
        """For the storage of each live tensor, the memory behind it."""
        weakref.finalize(self, lambda reserved: release(reserved[0]), self._reserved)

    def adopt(self, tensor):
        """Return the tensor as it would have been allocated in the pool."""
        size = tensor.untyped_storage().nbytes()
        if not size:
            return tensor
        if (more := self._held + size - self._reserved[0]) > 0:
            self._reserve(more)
            self._reserved[0] += more
        self._held += size
        block = self._free[size].pop() if self._free[size] else torch.empty(size, dtype=torch.uint8)
        storage = torch.from_numpy(block.copy_(_bytes_of(tensor.untyped_storage())).numpy()).untyped_storage()
        self.blocks[id(storage)] = block
        weakref.finalize(storage, self._give_back, id(storage))
        return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _give_back(self, storage):
        block = self.blocks.pop(storage)
        self._held -= len(block)
        self._free[len(block)].append(block)


class _Address:
    def __init__(self, tensor, pool):
        storage = tensor.untyped_storage()
        block = pool.blocks.get(id(storage))
        self._storage = weakref.ref(storage if block is None else block.untyped_storage())
        self._dtype, self._layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        if 0 in self._layout[1]:
            return torch.empty(self._layout[1], dtype=self._dtype)
        storage = self._storage()
        assert storage is not None and storage.nbytes(), "a graph uses memory that was freed"
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class Frozen:
    """A number in a tensor on the host, which a kernel takes by value."""

    def __init__(self, tensor):
        self._value = tensor.clone()

    def tensor(self):
        return self._value


class Graph:
    def __init__(self, pool, on_replay):
        self.pool, self._on_replay, self._kernels = pool, on_replay, []
        self._before, self._made = {}, []

    def record(self, kernel, args, kwargs, written=()):
        """Add a kernel. It is also run, for the shapes of its results, and `end` undoes that."""
        for storage in (each.untyped_storage() for each in written):
            if id(storage) not in self._before and id(storage) not in self.pool.blocks:
                self._before[id(storage)] = storage, _bytes_of(storage).clone()
        given = {id(each.untyped_storage()) for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        operands = tree_map_only(torch.Tensor, lambda each: _Address(each, self.pool), (args, kwargs))
        args, kwargs = tree_map_only(Frozen, Frozen.tensor, (args, kwargs))
        targets = []

        def place(tensor):
            if id(tensor.untyped_storage()) in given:
                targets.append(None)
                return tensor
            tensor = self.pool.adopt(tensor)
            self._made.append(weakref.ref(tensor.untyped_storage()))
            targets.append(_Address(tensor, self.pool))
            return tensor

        result = tree_map_only(torch.Tensor, place, kernel(*args, **kwargs))
        self._kernels.append((kernel, operands, targets))
        return result

    def end(self):
        for storage, content in self._before.values():
            _bytes_of(storage).copy_(content)
        for storage in (each() for each in self._made):
            if storage is not None:
                _bytes_of(storage).fill_(GARBAGE)
        self._before, self._made = {}, []

    @torch.no_grad()
    def replay(self):
        self._on_replay()
        for kernel, operands, targets in self._kernels:
            args, kwargs = tree_map_only((_Address, Frozen), lambda each: each.tensor(), operands)
            results = [each for each in tree_leaves(kernel(*args, **kwargs)) if torch.is_tensor(each)]
            for target, result in zip(targets, results, strict=True):
                if target:
                    target.tensor().copy_(result)
