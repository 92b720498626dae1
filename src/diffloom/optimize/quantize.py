"""Layers with 8-bit weights, scaled by output channel.

A quantized layer keeps its class, hooks and bias. Its `weight` is empty, and its child `quantized` has the codes.
"""

import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from diffloom.core.device import int8_weight_limit
from diffloom.core.wrapping import wrap
from diffloom.kernels import int8
from diffloom.kernels.cpu import library
from diffloom.kernels.products import Layer, is_3x3, is_pointwise


def quantizable(network: nn.Module, blocks: Iterable[str]) -> dict[str, Layer]:
    """The layers within blocks, by name. Embeddings and the output are small and sensitive, and stay."""
    return {
        name: module
        for block in blocks
        for name, module in network.get_submodule(block).named_modules(prefix=block)
        if isinstance(module, Layer) and getattr(module, "groups", 1) == 1
    }


def quantize(layer: Any, weight: Tensor, device: torch.device, *, integer_products: bool = True) -> None:
    """Without integer products, only the storage is 8-bit, and gradients pass through."""
    layer.quantized = Int8Weight(layer, weight, device, integer_products)
    wrap(layer, "forward", layer.quantized)


class Int8Weight(nn.Module):
    """Kernels hold the codes in layouts that torch cannot move or copy, so this unpacks them for that."""

    def __init__(self, layer: Any, weight: Tensor, device: torch.device, integer_products: bool) -> None:
        super().__init__()
        self._layer = types.SimpleNamespace(
            stride=getattr(layer, "stride", ()), dilation=getattr(layer, "dilation", ())
        )
        self._has_integer_products, self._is_pointwise = integer_products, is_pointwise(layer)
        self._suits_cpp = weight.dtype == torch.bfloat16 and (self._is_pointwise or is_3x3(layer))
        codes, scales = int8.encode(weight, int8_weight_limit(device) if integer_products else 127)
        self._pack(codes.to(device), scales.to(device))

    def _pack(self, codes: Tensor, scales: Tensor) -> None:
        form = int8.Dequantizing  # torch has no integer convolution on an accelerator.
        if self._has_integer_products and codes.is_cpu:
            in_torch = int8.OneDnnByToken if self._is_pointwise else int8.OneDnnConvolution
            form = int8.InCpp if self._suits_cpp and not library.why_missing() else in_torch
        elif self._has_integer_products and self._is_pointwise:
            form = int8.ByToken
        self._form = form(self._layer, codes, scales)

    def forward(self, stock: Any, states: Tensor) -> Tensor:
        return self._form(stock.args[0], states)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Int8Weight":
        """`to` changes the device, but not the codes' or the scales' dtype."""
        scales = self._form.scales
        if (device := fn(scales[:0]).device) != scales.device:
            self._pack(self._form.codes().to(device), scales.to(device))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination |= {f"{prefix}codes": self._form.codes(), f"{prefix}scales": self._form.scales}

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if f"{prefix}codes" in state:
            self._pack(*(state[prefix + name].to(self._form.scales.device) for name in ("codes", "scales")))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_form": (self._form.codes(), self._form.scales)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._pack(*state["_form"])
