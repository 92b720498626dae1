"""Counting a network's work and activations by running it on the meta device, where nothing is computed."""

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
from diffloom.runtime.stock import Network


@dataclass
class Trace:
    """Sizes are in elements, so one trace serves every dtype."""

    peak: int = 0
    """The most activations that exist at once."""
    work: Counter[str] = field(default_factory=Counter)
    """The floating-point operations of each linear layer and convolution."""
    attention_work: int = 0
    kept: int = 0
    """The activations that are left at the end, which with gradients are those that the backward pass reads."""
    kept_by: Counter[str] = field(default_factory=Counter)
    """Each module's part in those."""
    attention_by: Counter[str] = field(default_factory=Counter)
    """Each module's part in the attention's work."""
    outputs: Counter[str] = field(default_factory=Counter)
    """The size of each module's result."""

    @property
    def total_work(self) -> int:
        return self.work.total() + self.attention_work


class _Attention(torch.autograd.Function):
    """A fused kernel never holds the scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value, output := torch.empty_like(query))
        return output


class _Counting(TorchFunctionMode):
    def __init__(self, found: Trace, weights: set[int]) -> None:
        self._found, self._known, self.alive = found, weights, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            query, key, value = args[:3] or (kwargs["query"], kwargs["key"], kwargs["value"])
            self._found.attention_work += 4 * query.numel() * key.shape[-2]
            return self.note(_Attention.apply(query, key, value))
        return self.note(function(*args, **kwargs))

    def note(self, result: object) -> Any:
        if isinstance(result, Tensor) and id(storage := result.untyped_storage()) not in self._known:
            size = self.size_of(result)
            self._known.add(id(storage))
            self.alive += size
            self._found.peak = max(self._found.peak, self.alive)
            weakref.finalize(storage, self._forget, id(storage), size)
        return result

    def size_of(self, tensor: Tensor) -> int:
        return tensor.untyped_storage().nbytes() // tensor.element_size()

    def _forget(self, storage: int, size: int) -> None:
        self._known.remove(storage)
        self.alive -= size


class _Norm(torch.autograd.Function):
    """A fused kernel keeps only its input."""

    @staticmethod
    def forward(ctx: Any, states: Tensor) -> Tensor:
        ctx.save_for_backward(states)
        return torch.empty_like(states)


class _CountingInAutocast(_Counting):
    """CUDA's autocast, which the meta device lacks. An element in fp32 counts as two."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.layer_norm, F.group_norm, F.rms_norm):
            return self.note(_Norm.apply(self.note(args[0].float())))
        if function in (F.linear, F.conv2d, F.scaled_dot_product_attention, torch.matmul):
            args, kwargs = tree_map_only(Tensor, self._halved, (args, kwargs))
        return super().__torch_function__(function, types, args, kwargs)

    def _halved(self, tensor: Tensor) -> Tensor:
        return self.note(tensor.bfloat16()) if tensor.dtype == torch.float32 else tensor

    def size_of(self, tensor: Tensor) -> int:
        return tensor.untyped_storage().nbytes() // 2


def trace(
    network: nn.Module, run: Callable[[], object], *, with_gradients: bool = False, in_autocast: bool = False
) -> Trace:
    """`in_autocast`, the network and its inputs must be in bf16."""
    found, names = Trace(), {module: name for name, module in network.named_modules()}
    use_plain_layers(nn.Module.to(network, "meta"))
    counting = (_CountingInAutocast if in_autocast else _Counting)(
        found, {id(each.untyped_storage()) for each in network.parameters()}
    )

    def enter(module: Network, args: object) -> None:
        found.kept_by[names[module]] -= counting.alive
        found.attention_by[names[module]] -= found.attention_work

    def leave(module: Network, args: object, output: object) -> None:
        found.kept_by[names[module]] += counting.alive
        found.attention_by[names[module]] += found.attention_work
        size = sum(each.numel() for each in tree_leaves(output) if isinstance(each, Tensor))
        found.outputs[names[module]] += size
        if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d):
            shape = module.weight.shape
            taps = getattr(module, "taps", None) or shape[2:].numel()
            found.work[names[module]] += 2 * size * shape[1] * taps

    def save(tensor: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            return counting.note(tensor.detach())  # Itself, it would be in a cycle with its graph.

    with ExitStack() as stack:
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave))
        stack.enter_context(torch.set_grad_enabled(with_gradients))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor))
        with counting:
            result = run()
        found.kept = counting.alive
        del result
    return found
