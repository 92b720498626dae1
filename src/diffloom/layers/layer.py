"""The one layer through which every product with a weight runs, whatever its format, adapters and split."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffloom.kernels import dispatch
from diffloom.kernels.frozen import apply_frozen
from diffloom.kernels.products import by_position, is_pointwise
from diffloom.runtime.stock import Network

if TYPE_CHECKING:
    from diffloom.layers.formats.base import WeightFormat

Product = Callable[[Tensor], Tensor]
Adapter = Callable[["Layer", Product, Tensor], Tensor]
"""Computes a layer's output with one more adapter, given the layer, its product without that adapter, and the input."""


class Layer(Network):
    """Features set these attributes, and never wrap or hook the layer. Parameters keep their stock names."""

    fetch: Callable[[], AbstractContextManager[object]] | None
    """Brings an offloaded weight to the device for as long as it is needed."""
    stored: "WeightFormat | None"
    """The weight in another number format. `weight` is then empty, and only shows the dtype and the device."""
    adapters: Network | None
    """The adapters of a training run, in a `ModuleDict`."""
    reduce: Product | None
    """Joins the results of the ranks among which the layer is divided."""
    headroom: int
    """The layer computes with an input and a bias that are this many times smaller, so that fp16 cannot overflow."""

    def forward(self, states: Tensor, switched: Sequence[Adapter] = ()) -> Tensor:
        """Fetch the weight, multiply, apply the adapters, and reduce. `switched` are those of this call alone."""
        own = () if self.adapters is None else [each for each in self.adapters.values() if each.switch.is_on]
        with nullcontext() if self.fetch is None else self.fetch():
            output = self._adapted((*own, *switched), states if self.headroom == 1 else states / self.headroom)
        output = output if self.reduce is None else self.reduce(output)
        return output if self.headroom == 1 else output * self.headroom

    def _adapted(self, adapters: Sequence[Adapter], states: Tensor) -> Tensor:
        """Adapters stack as they do when folded: a DoRA rescales all that came before it."""
        if not adapters:
            return self.multiply(states)
        earlier = functools.partial(self._adapted, adapters[:-1]) if len(adapters) > 1 else self.multiply
        return adapters[-1](self, earlier, states)

    def multiply(self, states: Tensor) -> Tensor:
        """Return the product with the layer's own weight and bias."""
        if self.stored is not None:
            return self.stored.multiply(self, states)
        weight, bias = self.weight, self.bias
        if states.is_cpu and not torch.compiler.is_compiling() and not _only_infers():
            learns = weight.requires_grad or (bias is not None and bias.requires_grad)
            if not learns and getattr(self, "padding_mode", "zeros") == "zeros":
                return apply_frozen(self, states, weight)
        return self.product(states, weight, bias)

    def product(self, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return what the layer would give with another weight and bias."""
        if states.is_cpu and _only_infers():
            return dispatch.apply(self, states, weight, bias)
        if weight.ndim == 2:
            return F.linear(states, weight, bias)
        if states.is_cpu and is_pointwise(self):
            return by_position(self, states, lambda rows: F.linear(rows, weight.flatten(1), bias))
        return self._conv_forward(states, weight, bias)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of this rank's part of the weight, even while `weight` is empty."""
        raise NotImplementedError

    @property
    def is_plain(self) -> bool:
        """Return whether a fused kernel may read `weight` and `bias` instead of calling the layer."""
        is_changed = any(each is not None for each in (self.fetch, self.stored, self.adapters, self.reduce))
        return not is_changed and may_bypass(self, Layer)


class Linear(Layer, nn.Linear):
    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_features, self.in_features


class Conv2d(Layer, nn.Conv2d):
    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size


class Embedding(Layer, nn.Embedding):
    """A table whose weight is in another number format. Any other table stays as it is."""

    def multiply(self, states: Tensor) -> Tensor:
        if self.stored is None:
            return nn.Embedding.forward(self, states)
        return self.stored.rows(states.flatten(), self.weight.dtype).view(*states.shape, -1)


_CLASSES: dict[type, type[Layer]] = {nn.Linear: Linear, nn.Conv2d: Conv2d, nn.Embedding: Embedding}


def is_layer(module: nn.Module) -> bool:
    """Return whether a module is one of torch's own linear layers or 2-D convolutions, or has been made a `Layer`."""
    return type(module) in (nn.Linear, nn.Conv2d, Linear, Conv2d)


def as_layer(module: nn.Module) -> Layer:
    """Make a stock module a `Layer`, in place."""
    if not isinstance(module, Layer):
        module.__class__ = _CLASSES[type(module)]
        vars(module).update(fetch=None, stored=None, adapters=None, reduce=None, headroom=1)
    assert isinstance(module, Layer)
    return module


def may_bypass(module: object, kind: type[nn.Module]) -> bool:
    """Return whether a module of this kind has no hook or wrapper, which a kernel that stands in for it would miss."""
    if not isinstance(module, kind) or "forward" in vars(module):
        return False
    return not (module._forward_hooks or module._forward_pre_hooks or torch.is_grad_enabled())


def is_plain(module: object) -> bool:
    """Return `Layer.is_plain` for a module that may also be peft's wrapper around a layer."""
    return isinstance(module, Layer) and module.is_plain


def _only_infers() -> bool:
    return not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
