"""Counting a network's operations and activations by running it on the meta device, where nothing is computed."""

import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from diffloom.optimize.portable import use_plain_layers
from diffloom.runtime.hollow import storage_of
from diffloom.runtime.stock import Network


@dataclass
class Trace:
    """The operations and activations of one run of a network. Sizes are in elements, so they hold for every dtype."""

    peak: int = 0
    """The most activations that exist at once."""
    work: Counter[str] = field(default_factory=Counter)
    """The floating-point operations of each linear layer and convolution."""
    attention_work: int = 0
    """The floating-point operations of attention."""
    kept: int = 0
    """The activations that are still alive at the end. With gradients, the backward pass reads these."""
    kept_by: Counter[str] = field(default_factory=Counter)
    """Each module's share of `kept`."""
    attention_by: Counter[str] = field(default_factory=Counter)
    """Each module's share of `attention_work`."""
    outputs: Counter[str] = field(default_factory=Counter)
    """The size of each module's output."""

    @property
    def total_work(self) -> int:
        return self.work.total() + self.attention_work


class _Attention(torch.autograd.Function):
    """A stand-in for attention that allocates what a fused kernel does, which excludes the matrix of scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = (
            torch.empty_like(query)
            if query.shape[-1] == value.shape[-1]
            else query.new_empty(*query.shape[:-1], value.shape[-1])
        )
        ctx.save_for_backward(query, key, value, output)
        return output


class _Counting(TorchFunctionMode):
    """A torch mode that counts the elements of all live tensors, and the operations of attention."""

    def __init__(self, found: Trace, weights: set[int]) -> None:
        self._found = found
        self._known = weights
        """The ids of the storages that are already counted, or that are weights."""
        self.alive = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
            query, key, value = given["query"], given["key"], given["value"]
            self._found.attention_work += 4 * query.numel() * key.shape[-2]
            return self.count(_Attention.apply(query, key, value))
        return self.count(function(*args, **kwargs))

    def count(self, result: object) -> Any:
        """Count a new tensor for as long as its storage lives, and return it."""
        if isinstance(result, Tensor) and id(storage_of(result)) not in self._known:
            storage = storage_of(result)
            size = self.size_of(result)
            self._known.add(id(storage))
            self.alive += size
            self._found.peak = max(self._found.peak, self.alive)
            weakref.finalize(storage, self._forget, id(storage), size)
        return result

    def size_of(self, tensor: Tensor) -> int:
        return storage_of(tensor).nbytes() // tensor.element_size()

    def _forget(self, storage: int, size: int) -> None:
        self._known.remove(storage)
        self.alive -= size


class _Norm(torch.autograd.Function):
    """A stand-in for a norm that allocates what a fused kernel does, which saves only its input."""

    @staticmethod
    def forward(ctx: Any, states: Tensor) -> Tensor:
        ctx.save_for_backward(states)
        return torch.empty_like(states)


class _CountingInAutocast(_Counting):
    """A counting mode that also imitates CUDA's autocast, which the meta device lacks. An fp32 element counts twice."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.layer_norm, F.group_norm, F.rms_norm):
            return self.count(_Norm.apply(self.count(args[0].float())))
        if function in (F.linear, F.conv2d, F.scaled_dot_product_attention, torch.matmul):
            args, kwargs = tree_map_only(Tensor, self._halved, (args, kwargs))
        return super().__torch_function__(function, types, args, kwargs)

    def _halved(self, tensor: Tensor) -> Tensor:
        return self.count(tensor.bfloat16()) if tensor.dtype == torch.float32 else tensor

    def size_of(self, tensor: Tensor) -> int:
        return tensor.untyped_storage().nbytes() // 2


def trace(
    network: nn.Module, run: Callable[[], object], *, with_gradients: bool = False, in_autocast: bool = False
) -> Trace:
    """Run a network on the meta device, and return the operations and activations that were counted.

    `run` makes the call. The network is moved to the meta device for good. With autocast, the network and its inputs
    must be in bf16.
    """
    use_plain_layers(nn.Module.to(network, "meta"))
    return count(network, run, with_gradients=with_gradients, in_autocast=in_autocast)[0]


def count(
    network: nn.Module, run: Callable[[], object], *, with_gradients: bool = False, in_autocast: bool = False
) -> tuple[Trace, Any]:
    """Run a network whose weights are hollow or on the meta device, and return what was counted and its result."""
    found = Trace()
    names = {module: name for name, module in network.named_modules()}
    weights = {id(storage_of(parameter)) for parameter in network.parameters()}
    counting = _CountingInAutocast(found, weights) if in_autocast else _Counting(found, weights)

    def enter(module: Network, args: object) -> None:
        found.kept_by[names[module]] -= counting.alive
        found.attention_by[names[module]] -= found.attention_work

    def leave(module: Network, args: object, output: object) -> None:
        found.kept_by[names[module]] += counting.alive
        found.attention_by[names[module]] += found.attention_work
        size = sum(leaf.numel() for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
        found.outputs[names[module]] += size
        if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d):
            shape = module.weight.shape
            taps = getattr(module, "taps", None) or shape[2:].numel()
            found.work[names[module]] += 2 * size * shape[1] * taps

    def save(tensor: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            return counting.count(tensor.detach())  # Undetached, it would form a cycle with its graph.

    with ExitStack() as stack:
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave))
        stack.enter_context(torch.set_grad_enabled(with_gradients))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor))
        with counting:
            result = run()
        found.kept = counting.alive
    return found, result
