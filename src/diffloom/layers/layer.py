"""The `Layer` class, which runs a linear layer or convolution with offloading, quantization, adapters and splitting."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffloom.kernels import dispatch
from diffloom.kernels.frozen import apply_frozen
from diffloom.kernels.matmul import by_position, is_pointwise
from diffloom.runtime.stock import Network

Product = Callable[[Tensor], Tensor]
"""A function from one tensor to another, such as a layer's matmul."""
Adapter = Callable[["Layer", Product, Tensor], Tensor]
"""A function that computes a layer's output with one more adapter.

Its arguments are the layer, a function that computes the output without this adapter, and the input.
"""


class StoredWeight(Protocol):
    """The interface through which a layer uses a quantized weight. `WeightFormat` implements and documents it."""

    data: Any
    has_input_gradient: bool

    def rows(self, rows: slice | Tensor = ..., dtype: torch.dtype = ...) -> Tensor: ...
    def multiply(self, layer: "Layer", states: Tensor) -> Tensor: ...
    def input_gradient(self, layer: "Layer", gradient: Tensor) -> Tensor: ...
    def may_join(self, layer: "Layer") -> bool: ...
    def join(self, formats: Sequence[Any]) -> "StoredWeight": ...


class Layer(Network):
    """A linear layer, convolution or embedding that supports offloading, quantization, adapters and tensor parallelism.

    Each of those features sets one attribute, and never wraps or hooks the layer. Parameters keep their stock names.
    """

    fetch: Callable[[], AbstractContextManager[object]] | None
    """A context manager that keeps an offloaded weight on the device while the layer runs."""
    stored: StoredWeight | None
    """The quantized weight, if there is one. `weight` is then empty, and only gives the dtype and the device."""
    adapters: Network | None
    """The adapters of a training run, in a `ModuleDict`."""
    reduce: Product | None
    """A function that combines the outputs of the ranks across which the layer is split."""
    headroom: int
    """The factor by which the input and the bias are scaled down during the matmul, so that fp16 cannot overflow."""

    def forward(self, input: Tensor, switched: Sequence[Adapter] = ()) -> Tensor:
        """Fetch the weight, multiply, apply the adapters, and combine the ranks' outputs.

        `input` has torch's name, which some models give. `switched` holds extra adapters for this call only.
        """
        trained = () if self.adapters is None else [lora for lora in self.adapters.values() if lora.switch.is_on]
        with nullcontext() if self.fetch is None else self.fetch():
            states = input if self.headroom == 1 else input / self.headroom
            output = self._with_adapters((*trained, *switched), states)
        output = output if self.reduce is None else self.reduce(output)
        return output if self.headroom == 1 else output * self.headroom

    def _with_adapters(self, adapters: Sequence[Adapter], states: Tensor) -> Tensor:
        """Compute the layer's output with the adapters applied in order.

        As in merging, a DoRA also rescales the changes of the adapters before it.
        """
        if not adapters:
            return self.multiply(states)
        earlier = functools.partial(self._with_adapters, adapters[:-1]) if len(adapters) > 1 else self.multiply
        return adapters[-1](self, earlier, states)

    def multiply(self, states: Tensor) -> Tensor:
        """Compute the output from the layer's own weight and bias, without adapters."""
        if self.stored is not None:
            return self.stored.multiply(self, states)
        weight = self.weight
        bias = self.bias
        if states.is_cpu and not torch.compiler.is_compiling() and not _is_plain_inference():
            is_trained = weight.requires_grad or (bias is not None and bias.requires_grad)
            if not is_trained and getattr(self, "padding_mode", "zeros") == "zeros":
                return apply_frozen(self, states, weight)
        return self.multiply_by(states, weight, bias)

    def multiply_by(self, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Compute the output that the layer would give with this weight and bias."""
        if states.is_cpu and _is_plain_inference():
            return dispatch.apply(self, states, weight, bias)
        if weight.ndim == 2:
            return F.linear(states, weight, bias)
        if states.is_cpu and is_pointwise(self):
            return by_position(self, states, lambda pixels: F.linear(pixels, weight.flatten(1), bias))
        return self._conv_forward(states, weight, bias)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of this rank's part of the weight, even while `weight` is empty."""
        raise NotImplementedError


class Linear(Layer, nn.Linear):
    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_features, self.in_features


class Conv2d(Layer, nn.Conv2d):
    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size


class Embedding(Layer, nn.Embedding):
    """An embedding table with a quantized weight. Other embedding tables stay plain `nn.Embedding` modules."""

    def multiply(self, states: Tensor) -> Tensor:
        if self.stored is None:
            return nn.Embedding.forward(self, states)
        return self.stored.rows(states.flatten(), self.weight.dtype).view(*states.shape, -1)


_CLASSES: dict[type, type[Layer]] = {nn.Linear: Linear, nn.Conv2d: Conv2d, nn.Embedding: Embedding}


def is_layer(module: nn.Module) -> bool:
    """Return whether a module is exactly an `nn.Linear` or `nn.Conv2d`, or one that was converted to a `Layer`."""
    return type(module) in (nn.Linear, nn.Conv2d, Linear, Conv2d)


def as_layer(module: nn.Module) -> Layer:
    """Convert a stock torch module to a `Layer` in place, and return it."""
    if not isinstance(module, Layer):
        module.__class__ = _CLASSES[type(module)]
        vars(module).update(fetch=None, stored=None, adapters=None, reduce=None, headroom=1)
    assert isinstance(module, Layer)
    return module


def may_bypass(module: object, kind: type[nn.Module]) -> bool:
    """Return whether a fused kernel may replace a call to this module.

    The module must be a `kind` without hooks or wrappers, which the kernel would skip, and gradients must be off.
    """
    if not isinstance(module, kind) or "forward" in vars(module):
        return False
    return not (module._forward_hooks or module._forward_pre_hooks or torch.is_grad_enabled())


def is_plain(module: object) -> bool:
    """Return whether a fused kernel may read a module's `weight` and `bias` instead of calling the module."""
    if not isinstance(module, Layer):  # It may be peft's wrapper around a layer.
        return False
    features = module.fetch, module.stored, module.adapters, module.reduce
    return all(feature is None for feature in features) and may_bypass(module, Layer)


def _is_plain_inference() -> bool:
    return not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
