"""Counting a network's work and activations by running it on the meta device, where nothing is computed."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from diffloom.optimize.portable import use_plain_layers


@dataclass
class Trace:
    """Sizes are in elements, so one trace serves every dtype."""

    peak: int = 0
    """The most activations that exist at once."""
    work: Counter[str] = field(default_factory=Counter)
    """The floating-point operations of each linear layer and convolution."""
    attention_work: int = 0
    outputs: Counter[str] = field(default_factory=Counter)
    """The size of each module's result."""

    @property
    def total_work(self) -> int:
        return self.work.total() + self.attention_work


class _Counting(TorchFunctionMode):
    def __init__(self, found: Trace, weights: set[int]) -> None:
        self._found, self._known, self._alive = found, weights, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:  # A fused kernel never holds the scores.
            query, key = args[:2] or (kwargs["query"], kwargs["key"])
            self._found.attention_work += 4 * query.numel() * key.shape[-2]
            result = torch.empty_like(query)
        else:
            result = function(*args, **kwargs)
        if isinstance(result, Tensor) and id(storage := result.untyped_storage()) not in self._known:
            size = storage.nbytes() // result.element_size()
            self._known.add(id(storage))
            self._alive += size
            self._found.peak = max(self._found.peak, self._alive)
            weakref.finalize(storage, self._forget, id(storage), size)
        return result

    def _forget(self, storage: int, size: int) -> None:
        self._known.remove(storage)
        self._alive -= size


def trace(network: nn.Module, run: Callable[[], object]) -> Trace:
    found, names = Trace(), {module: name for name, module in network.named_modules()}

    def note(module: Any, args: Any, output: Any) -> None:
        size = sum(each.numel() for each in tree_leaves(output) if isinstance(each, Tensor))
        found.outputs[names[module]] += size
        if isinstance(module, nn.Linear | nn.Conv2d):
            found.work[names[module]] += 2 * size * module.weight.shape[1:].numel()

    use_plain_layers(nn.Module.to(network, "meta"))
    hooks = [module.register_forward_hook(note) for module in names]
    with torch.no_grad(), _Counting(found, {id(each.untyped_storage()) for each in network.parameters()}):
        run()
    for hook in hooks:
        hook.remove()
    return found
