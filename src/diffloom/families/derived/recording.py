"""Recording a trial call: which modules ran, and which tensors each operation read and wrote."""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from diffloom.families.derived.trial import ENTRIES
from diffloom.runtime.hollow import HollowWeight, storage_of
from diffloom.spec import Network


@dataclass(frozen=True)
class Value:
    """A tensor as a module got or returned it."""

    storage: int
    """The number of the memory that it shares with its views."""
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Operation:
    """One tensor operation, with the numbers of the storages that it read and wrote."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    """It is empty if the operation gave Python a value, on which the code may then branch."""


@dataclass
class ModuleRun:
    """One run of a module."""

    network: str
    path: str
    inputs: dict[str, Value]
    """The arguments that are tensors, by their keyword or position."""
    start: int
    """The index of its first operation."""
    stop: int = 0
    outputs: Value | list[Value | None] | None = None
    """The tensor or the sequence of tensors that it returned. None means any other kind of result."""


@dataclass
class NetworkRun:
    """One call of a network's `forward`, `encode` or `decode`."""

    name: str
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    start: int
    stop: int = 0
    output: Any = None
    output_storages: list[int] = field(default_factory=list)


class Recording(TorchDispatchMode):
    """A record of everything that some hollow networks do within `with recording.watching()`."""

    def __init__(self, networks: Mapping[str, Network]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.module_runs: list[ModuleRun] = []
        self.network_runs: list[NetworkRun] = []
        self.used: dict[str, set[str]] = defaultdict(set)
        """For each network, the paths of the modules whose weights were used."""
        self.read_directly: dict[str, set[str]] = defaultdict(set)
        """For each network, the paths of the modules whose weights were used while that module was not running."""
        self.used_by: dict[tuple[str, str], set[str]] = defaultdict(set)
        """For each network and module with weights, the paths of the modules that ran while they were used."""
        self.used_outside_entries: set[str] = set()
        """The networks whose weights were used outside their `forward`, `encode` and `decode`."""
        self._networks = networks
        self._numbers: dict[int, int] = {}
        self._counter = itertools.count()
        self._owners: dict[int, tuple[str, str]] = {}
        self._modules: list[ModuleRun] = []
        self._entered: list[str] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the operations and the modules' runs within this context. Pass `watch` to the trial call too."""
        with ExitStack() as stack:
            for name, network in self._networks.items():
                for path, module in network.named_modules():
                    enter = functools.partial(self._enter_module, name, path)
                    stack.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._leave_module, always_call=True))
                    for weight in module.parameters(recurse=False):
                        if isinstance(weight, HollowWeight):
                            self._owners[self._number(weight)] = name, path
                            weight.on_read = functools.partial(self._note_use, name, path)
                            stack.callback(setattr, weight, "on_read", None)
            with self:
                yield

    def watch(self, name: str, method: str, run: Callable[[], Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        """Run a network's method, and record that."""
        record = NetworkRun(name, method, args, kwargs, len(self.operations))
        self.network_runs.append(record)
        self._entered.append(name if method in ENTRIES else "")
        record.output = run()
        self._entered.pop()
        record.stop = len(self.operations)
        record.output_storages = self._numbers_in(record.output)
        return record.output

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        reads = self._numbers_in([*args, *kwargs.values()])
        for number in reads:
            if number in self._owners:
                self._note_use(*self._owners[number])
        if not function.is_view:
            self.operations.append(Operation(tuple(reads), tuple(self._numbers_in(result))))
        return result

    def _note_use(self, name: str, path: str) -> None:
        running = self._modules[-1] if self._modules else None
        running_path = running.path if running and running.network == name else ""
        self.used[name].add(path)
        self.used_by[name, path].add(running_path)
        if running_path != path:
            self.read_directly[name].add(path)
        if name not in self._entered:
            self.used_outside_entries.add(name)

    def _number(self, tensor: Tensor) -> int:
        storage = storage_of(tensor)
        if id(storage) not in self._numbers:
            self._numbers[id(storage)] = next(self._counter)
            weakref.finalize(storage, self._numbers.pop, id(storage)).atexit = False
        return self._numbers[id(storage)]

    def _numbers_in(self, value: object) -> list[int]:
        leaves = [value] if isinstance(value, Tensor) else tree_leaves(value)
        return [self._number(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]

    def _value(self, tensor: Tensor) -> Value:
        return Value(self._number(tensor), tuple(tensor.size()))

    def _enter_module(self, name: str, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        given = arguments_by_key(args, kwargs)
        inputs = {key: self._value(value) for key, value in given.items() if isinstance(value, Tensor)}
        self._modules.append(ModuleRun(name, path, inputs, len(self.operations)))
        self.module_runs.append(self._modules[-1])

    def _leave_module(self, module: nn.Module, args: object, output: object) -> None:
        run = self._modules.pop()
        run.stop = len(self.operations)
        if isinstance(output, Tensor):
            run.outputs = self._value(output)
        elif isinstance(output, tuple | list) and all(item is None or isinstance(item, Tensor) for item in output):
            run.outputs = [None if item is None else self._value(item) for item in output]


def arguments_by_key(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by their keyword, or by their position as text."""
    return {str(position): value for position, value in enumerate(args)} | dict(kwargs)
