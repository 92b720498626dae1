"""Weights in 8-bit integers, scaled by output channel. Each kernel lays them out in its own way.

Trained models have a few input channels that are far larger than the rest, for which a token's scale would be too
coarse. So where a pointwise layer multiplies in 8 bits, its inputs and its weights are first turned by the same
Hadamard matrix, which spreads those channels and leaves the product as it is (QuaRot, Ashkboos et al. 2024).
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.device.capabilities import has_fast_products, int8_weight_limit
from diffloom.device.memory import HOST
from diffloom.kernels.cpu import library
from diffloom.kernels.cpu import products as cpp
from diffloom.kernels.frozen import apply_frozen
from diffloom.kernels.products import by_position, hadamard, is_3x3, is_pointwise
from diffloom.layers.formats.base import Quantization, WeightFormat
from diffloom.layers.joining import in_one_piece
from diffloom.layers.layer import Layer
from diffloom.runtime.stock import Network

_TINY = 1e-12
_NO_ACTIVATION: tuple[Any, ...] = "none", [], ""
# torch's integer product on accelerators takes more than 16 rows, and its fp8 one sides that 16 divides.
_FEWEST_ROWS, MULTIPLE = 32, 16
_TURNED_TOGETHER = 64
"""The channels in each block of the rotation, as in integers.h. A layer whose width it does not divide has none."""


def _turned(rows: Tensor, rotation: Tensor) -> Tensor:
    return (rows.reshape(-1, _TURNED_TOGETHER) @ rotation.to(rows.dtype)).view(rows.shape)


def _encode(weight: Tensor, limit: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return codes up to `limit`, and each output's scale."""
    scales = _largest(weight.flatten(1)) / limit
    codes = weight.flatten(1).div(scales)
    return (codes if dtype.is_floating_point else codes.round_()).to(dtype).view(weight.shape), scales.flatten()


def multiplied(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the product in `dtype`. An accelerator rounds as it writes, which saves a pass over a wider result."""
    if torch.compiler.is_compiling():
        return (left * right).to(dtype)
    return torch.mul(left, right, out=torch.empty_like(left, dtype=dtype, memory_format=torch.contiguous_format))


def _largest(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).float().clamp_(min=_TINY)


def padded(tensor: Tensor, padding: tuple[int, ...]) -> Tensor:
    """torch would copy a tensor that needs no padding."""
    return F.pad(tensor, padding) if any(padding) else tensor


def _output(states: Tensor) -> tuple[Any, ...]:
    is_half = states.dtype == torch.bfloat16 and has_fast_products(states.dtype, states.device)
    return 1.0, 0, states.dtype if is_half else torch.float32, *_NO_ACTIVATION


class Dequantizing:
    """Restores the weights for each product. Gradients pass through."""

    turns = False
    """Whether the inputs of a pointwise layer are turned."""

    def __init__(self, layer: Network, codes: Tensor, scales: Tensor) -> None:
        self.shape, self.scales = codes.shape, scales
        self.packed: Any = self._pack(layer, codes)

    def _pack(self, layer: Network, codes: Tensor) -> Tensor:
        return codes

    def codes(self) -> Tensor:
        return self.packed

    def multiply(self, layer: Network, states: Tensor) -> Tensor:
        scales = self.scales.view(-1, *[1] * (len(self.shape) - 1))
        if not torch.compiler.is_compiling():
            return apply_frozen(layer, states, self.packed, lambda codes, dtype: multiplied(codes, scales, dtype))
        weight = (self.packed * scales).to(states.dtype)
        return (
            F.linear(states, weight, layer.bias)
            if weight.ndim == 2
            else layer._conv_forward(states, weight, layer.bias)
        )


class _Unsigned(Dequantizing):
    """A CPU shifts its inputs to unsigned numbers, and undoes that with the sum of each output's codes."""

    def __init__(self, layer: Network, codes: Tensor, scales: Tensor) -> None:
        super().__init__(layer, codes, scales)
        self._sums = codes.flatten(1).sum(1, dtype=torch.int32)


class InCpp(_Unsigned):
    turns = True

    def _pack(self, layer: Network, codes: Tensor) -> Tensor:
        return cpp.pack_integers(codes)

    def codes(self) -> Tensor:
        return cpp.unpack_integers(self.packed, self.shape)

    def multiply(self, layer: Network, states: Tensor) -> Tensor:
        weights = self.packed, self.scales, self._sums
        if self.shape[2:].numel() > 1:
            return cpp.integer_product(states, self.shape, layer.bias, layer.stride[0], *weights)
        return by_position(
            layer, states, lambda rows: cpp.integer_product(rows, self.shape[:2], layer.bias, 1, *weights)
        )


class ByToken(Dequantizing):
    """The product of a pointwise layer on an accelerator. Inputs are scaled by token."""

    largest_code, turns = 127, True

    def __init__(self, layer: Network, codes: Tensor, scales: Tensor) -> None:
        super().__init__(layer, codes, scales)
        is_turned = self.turns and codes.shape[1] % _TURNED_TOGETHER == 0
        self._rotation = hadamard(_TURNED_TOGETHER).to(codes.device, torch.bfloat16) if is_turned else None

    def _pack(self, layer: Network, codes: Tensor) -> Tensor:
        padding = 0, -codes.shape[1] % MULTIPLE, 0, -len(codes) % MULTIPLE
        return padded(codes.flatten(1).view(torch.int8), padding).view(codes.dtype)

    def codes(self) -> Tensor:
        return self.packed[: self.shape[0], : self.shape[1]].reshape(self.shape)

    def token_scales(self, rows: Tensor) -> Tensor:
        largest = torch.linalg.vector_norm(rows, torch.inf, -1, keepdim=True, dtype=torch.float32)
        return torch.add(torch.tensor(_TINY), largest, alpha=1 / self.largest_code)

    def _product(self, rows: Tensor, scales: Tensor) -> Tensor:
        """Return the product with the weights' scales applied, but not yet the tokens'."""
        signed = (rows / scales).round_().to(torch.int8)
        padding = 0, -self.shape[1] % MULTIPLE, 0, max(_FEWEST_ROWS - len(rows), -len(rows) % 8)
        signed = F.pad(signed, padding) if torch.compiler.is_compiling() else padded(signed, padding)
        product = torch._int_mm(signed, self.packed.T)[: len(rows), : self.shape[0]]
        return multiplied(product, self.scales, torch.bfloat16 if rows.dtype == torch.bfloat16 else torch.float32)

    def multiply(self, layer: Network, states: Tensor) -> Tensor:
        def product(tokens: Tensor) -> Tensor:
            rows = tokens.reshape(-1, tokens.shape[-1])
            rows = rows if self._rotation is None else _turned(rows, self._rotation)
            output = self._product(rows, scales := self.token_scales(rows))
            if layer.bias is None:
                output *= scales
            else:
                output = torch.addcmul(
                    layer.bias, output, scales, out=None if torch.compiler.is_compiling() else output
                )
            return output.to(tokens.dtype).view(*tokens.shape[:-1], -1)

        return by_position(layer, states, product)


class OneDnnByToken(ByToken, _Unsigned):
    def _pack(self, layer: Network, codes: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_prepack(codes.flatten(1).contiguous(), None)

    def codes(self) -> Tensor:
        return self.packed.to_dense().T.contiguous().view(self.shape)

    def token_scales(self, rows: Tensor) -> Tensor:
        return _largest(rows) / self.largest_code

    def _product(self, rows: Tensor, scales: Tensor) -> Tensor:
        # oneDNN takes unsigned inputs, and the cast rounds down. Undoing the shift in the bias beats its zero point.
        unsigned = torch.addcmul(torch.tensor(128.5), rows, scales.reciprocal()).to(torch.uint8)
        weights = self.packed, self.scales, torch.zeros(len(self.scales), dtype=torch.int64)
        offsets = -128 * (self._sums * self.scales)
        return torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, 0, *weights, offsets, *_output(rows))


class OneDnnConvolution(_Unsigned):
    """Each picture gets its own range. After a SiLU it is lopsided, so zero is not put in the middle."""

    def _pack(self, layer: Network, codes: Tensor) -> Tensor:
        self._geometry = list(layer.stride), [0, 0], list(layer.dilation), 1
        return torch.ops.onednn.qconv_prepack(codes, self.scales, 1.0, 0, *self._geometry, None)

    def codes(self) -> Tensor:
        return self.packed.to_dense()

    def multiply(self, layer: Network, states: Tensor) -> Tensor:
        return torch.cat([self._convolve(layer, picture) for picture in states.split(1)]).to(states.dtype)

    def _convolve(self, layer: Network, picture: Tensor) -> Tensor:
        low, high = min(float(picture.amin()), 0.0), max(float(picture.amax()), _TINY)
        step, (rows, columns) = (high - low) / 253, layer.padding
        if not step < float("inf"):
            raise FloatingPointError("a quantized convolution was given values that are not finite")
        zero = round(-low / step) + 1
        unsigned = torch.add(torch.tensor(zero + 0.5), picture.float(), alpha=1 / step)
        unsigned = unsigned.to(torch.uint8, memory_format=torch.channels_last)
        unsigned = F.pad(unsigned, (columns, columns, rows, rows), value=zero)
        bias = (0 if layer.bias is None else layer.bias.float()) - step * zero * (self._sums * self.scales)
        weights = self.packed, self.scales, torch.zeros(len(self.scales), dtype=torch.int64)
        return torch.ops.onednn.qconv_pointwise(unsigned, step, 0, *weights, bias, *self._geometry, *_output(picture))


class Int8(WeightFormat):
    """Some kernels hold the codes in layouts that torch cannot move or copy, so they are unpacked for that."""

    scaling_bytes, moved_bytes = 7, (25, 12)
    kernel: Any = None

    def __init__(self, layer: Layer, device: torch.device, quantization: Quantization) -> None:
        super().__init__()
        self._device, self._is_pointwise, self._is_compiled = device, is_pointwise(layer), quantization.is_compiled
        self._has_cpp_kernel = self._is_pointwise or is_3x3(layer)
        self._geometry: Any = SimpleNamespace(**{name: getattr(layer, name, ()) for name in ("stride", "dilation")})
        self._multiplies = self.multiplies(layer, device.type, quantization)

    @classmethod
    def for_layer(cls, layer: Layer, device: torch.device, quantization: Quantization) -> Self:
        return cls(layer, device, quantization)

    @classmethod
    def multiplies(cls, layer: Network, device_kind: str, quantization: Quantization) -> bool:
        """Only a CPU's own kernels convolve in 8 bits, and a compiler cannot trace those."""
        may_convolve = device_kind == "cpu" and not quantization.is_compiled
        return quantization.multiplies and (is_pointwise(layer) or may_convolve)

    @classmethod
    def nbytes(cls, layer: Network, device_kind: str, quantization: Quantization) -> tuple[int, int]:
        rows, columns = len(layer.weight), layer.weight.shape[1:].numel()
        if device_kind != "cpu" and cls.multiplies(layer, device_kind, quantization):
            rows, columns = (side + -side % MULTIPLE for side in (rows, columns))
        return rows * columns, 4 * len(layer.weight)

    @property
    def data(self) -> Tensor:
        return self.kernel and self.kernel.packed

    @data.setter
    def data(self, packed: Tensor) -> None:
        self.kernel.packed = packed

    def encode(self, weight: Tensor) -> Tensor:
        self._has_cpp_kernel &= weight.dtype == torch.bfloat16
        if self._kernel_class().turns and self._is_pointwise and weight.shape[1] % _TURNED_TOGETHER == 0:
            weight = _turned(weight.float(), hadamard(_TURNED_TOGETHER).to(weight.device))
        self._pack(*_encode(weight, *self._code_range()))
        packed, self.kernel.packed = self.kernel.packed, None
        return packed

    def _code_range(self) -> tuple[int, torch.dtype]:
        return int8_weight_limit(self._device) if self._multiplies else 127, torch.int8

    def _kernel_class(self) -> type[Dequantizing]:
        if not self._multiplies:
            return Dequantizing
        if self._device.type != "cpu" or self._is_compiled:
            return ByToken if self._is_pointwise else Dequantizing
        if self._has_cpp_kernel and library.in_use(torch.bfloat16, HOST) != "torch":
            return InCpp
        return OneDnnByToken if self._is_pointwise else OneDnnConvolution

    def _pack(self, codes: Tensor, scales: Tensor) -> None:
        self.kernel = self._kernel_class()(self._geometry, codes.to(self._device), scales.to(self._device))

    def multiply(self, layer: Layer, states: Tensor) -> Tensor:
        return self.kernel.multiply(layer, states)

    def may_join(self, layer: Layer) -> bool:
        return layer.out_features % MULTIPLE == 0  # Padding would come between the layers' rows.

    def join(self, formats: Sequence[Self]) -> WeightFormat:
        kernels, joined = [each.kernel for each in formats], copy.copy(self.kernel)
        joined.packed, joined.scales = in_one_piece(kernels, "packed"), in_one_piece(kernels, "scales")
        joined.shape = torch.Size((len(joined.scales), joined.shape[1]))
        return joined

    def _tensors(self) -> dict[str, Tensor]:
        return {} if self.data is None else {"codes": self.kernel.codes(), "scales": self.kernel.scales}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (device := fn(torch.empty(0, device=self._device)).device) != self._device:
            self._device = device
            if tensors := self._tensors():
                self._pack(**tensors)
            elif self.kernel:
                self.kernel.scales = self.kernel.scales.to(device)
        return self

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *rest: object) -> None:
        if f"{prefix}codes" in state:
            self._pack(state[f"{prefix}codes"], state[f"{prefix}scales"])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | ({"kernel": tensors} if (tensors := self._tensors()) else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self.kernel, dict):
            self._pack(**self.kernel)


QUANTIZED = Int8
