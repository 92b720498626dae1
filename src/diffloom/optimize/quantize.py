"""Layers with 8-bit weights, scaled by output channel.

A quantized layer keeps its class, hooks and bias. Its `weight` is empty, and its child `quantized` has the codes.
"""

import types
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from diffloom.device.capabilities import int8_weight_limit
from diffloom.device.memory import HOST
from diffloom.kernels import fp8, int8
from diffloom.kernels.cpu import library
from diffloom.kernels.products import Layer, is_3x3, is_pointwise
from diffloom.runtime.wrapping import wrap

Method = Literal["int8", "traceable int8", "fp8", "stored"]
"""The type of the products. `stored` only keeps int8 weights, and lets gradients pass. A compiler cannot trace
the kernels that `int8` takes on a CPU."""


def quantizable(network: nn.Module, blocks: Iterable[str]) -> dict[str, Layer]:
    """The layers within blocks, by name. Embeddings and the output are small and sensitive, and stay."""
    return {
        name: module
        for block in blocks
        for name, module in network.get_submodule(block).named_modules(prefix=block)
        if isinstance(module, Layer) and getattr(module, "groups", 1) == 1
    }


def stored_bytes(layer: Any, method: Method, device_kind: str) -> int:
    """Of a layer's codes, from its shape alone."""
    rows, columns = len(layer.weight), layer.weight.shape[1:].numel()
    if method != "stored" and is_pointwise(layer) and device_kind != "cpu":
        rows, columns = (side + -side % int8.MULTIPLE for side in (rows, columns))
    return rows * columns


def quantize(layer: Any, weight: Tensor | None, device: torch.device, method: Method = "int8") -> "QuantizedWeight":
    """Without a weight, the layer gets its codes when it is streamed."""
    layer.quantized = quantized = QuantizedWeight(layer, device, method)
    wrap(layer, "forward", quantized)
    if weight is not None:
        quantized.packed = quantized.encode(weight)
    return quantized


class QuantizedWeight(nn.Module):
    """Kernels hold the codes in layouts that torch cannot move or copy, so this unpacks them for that."""

    form: Any = None

    def __init__(self, layer: Any, device: torch.device, method: Method) -> None:
        super().__init__()
        self._layer = types.SimpleNamespace(
            stride=getattr(layer, "stride", ()), dilation=getattr(layer, "dilation", ())
        )
        self._device, self._is_pointwise, self._is_3x3 = (
            device,
            is_pointwise(layer),
            not is_pointwise(layer) and is_3x3(layer),
        )
        # Only a CPU's own kernels convolve in 8 bits.
        self._method = method if self._is_pointwise or (method == "int8" and device.type == "cpu") else "stored"

    @property
    def packed(self) -> Tensor | None:
        """None while it is offloaded."""
        return self.form and self.form.packed

    @packed.setter
    def packed(self, packed: Tensor | None) -> None:
        self.form.packed = packed

    def encode(self, weight: Tensor) -> Tensor:
        """Take a weight's scales, and return its codes on the device, as `packed` takes them."""
        self._suits_cpp = weight.dtype == torch.bfloat16 and (self._is_pointwise or self._is_3x3)
        limit = 127 if self._method == "stored" else int8_weight_limit(self._device)
        self._pack(
            *int8.encode(weight.to(self._device), *((fp8.LARGEST, fp8.DTYPE) if self._method == "fp8" else (limit,)))
        )
        packed, self.packed = self.form.packed, None
        return packed

    def _pack(self, codes: Tensor, scales: Tensor) -> None:
        form: Any = fp8.Fp8ByToken if self._method == "fp8" else int8.ByToken
        if self._method == "int8" and self._device.type == "cpu":
            in_torch = int8.OneDnnByToken if self._is_pointwise else int8.OneDnnConvolution
            form = int8.InCpp if self._suits_cpp and library.in_use(torch.bfloat16, HOST) != "torch" else in_torch
        elif self._method == "stored" or not self._is_pointwise:
            form = int8.Dequantizing
        self.form = form(self._layer, codes, scales.to(self._device))

    def forward(self, stock: Any, states: Tensor) -> Tensor:
        return self.form(stock.args[0], states)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedWeight":
        """`to` changes the device, but not the codes' or the scales' dtype."""
        if (device := fn(torch.empty(0, device=self._device)).device) != self._device:
            self._device = device
            if self.packed is not None:
                self._pack(self.form.codes().to(device), self.form.scales)
            elif self.form:
                self.form.scales = self.form.scales.to(device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination |= {f"{prefix}codes": self.form.codes(), f"{prefix}scales": self.form.scales}

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if f"{prefix}codes" in state:
            self._pack(state[f"{prefix}codes"].to(self._device), state[f"{prefix}scales"])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | ({} if self.packed is None else {"form": (self.form.codes(), self.form.scales)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self.form, tuple):
            self._pack(*self.form)
