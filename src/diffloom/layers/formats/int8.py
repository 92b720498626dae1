"""Weights in 8-bit integers, scaled by output channel. Each kernel lays them out in its own way.

Trained models have a few input channels that are far larger than the rest, for which a token's scale would be too
coarse. So where a pointwise layer multiplies in 8 bits, its inputs and its weights are first turned by the same
Hadamard matrix, which spreads those channels and leaves the product as it is (QuaRot, Ashkboos et al. 2024).
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.device.capabilities import has_fast_matmul, int8_weight_limit
from diffloom.device.memory import HOST
from diffloom.kernels import dispatch, quantized
from diffloom.kernels.cpu import library
from diffloom.kernels.cpu import products as cpp
from diffloom.kernels.frozen import apply_frozen, in_autocast_dtype
from diffloom.kernels.narrow import MULTIPLE, ROTATED_TOGETHER, multiplied, padded, rotated, scale_rows
from diffloom.kernels.products import by_position, hadamard, is_3x3, is_plain, is_pointwise
from diffloom.layers.formats.base import Quantization, WeightFormat
from diffloom.layers.joining import in_one_piece
from diffloom.layers.layer import Layer
from diffloom.runtime.stock import Network

_TINY = 1e-12
_NO_ACTIVATION: tuple[Any, ...] = "none", [], ""


def _encode(weight: Tensor, limit: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return codes up to `limit`, and each output's scale."""
    scales = _largest(weight.flatten(1)) / limit
    codes = weight.flatten(1).div(scales)
    return (codes if dtype.is_floating_point else codes.round_()).to(dtype).view(weight.shape), scales.flatten()


def _largest(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).float().clamp_(min=_TINY)


def _output(states: Tensor) -> tuple[Any, ...]:
    is_half = states.dtype == torch.bfloat16 and has_fast_matmul(states.dtype, states.device)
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


class _OnCpu(Dequantizing):
    """A CPU shifts its inputs to unsigned numbers, and undoes that with the sum of each output's codes."""

    def __init__(self, layer: Network, codes: Tensor, scales: Tensor) -> None:
        super().__init__(layer, codes, scales)
        self._sums = codes.flatten(1).sum(1, dtype=torch.int32)

    def multiply(self, layer: Network, states: Tensor) -> Tensor:
        return self.compute(layer, states, layer.bias)

    def compute(self, layer: Network, states: Tensor, bias: Tensor | None) -> Tensor:
        """Return the layer's output with this bias. It records no gradient."""
        raise NotImplementedError


class _TrainingOnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, layer: Network) -> Tensor:
        ctx.layer = layer
        # Autograd forbids changing a view that a custom function returns, and some blocks do so.
        return layer.stored.kernel.multiply(layer, states).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.stored.input_gradient(ctx.layer, gradient), None


class InCpp(_OnCpu):
    turns = True

    def _pack(self, layer: Network, codes: Tensor) -> Tensor:
        return cpp.pack_integers(codes)

    def codes(self) -> Tensor:
        return cpp.unpack_integers(self.packed, self.shape)

    def compute(self, layer: Network, states: Tensor, bias: Tensor | None) -> Tensor:
        weights = self.packed, self.scales, self._sums
        if self.shape[2:].numel() > 1:
            return cpp.integer_product(states, self.shape, bias, layer.stride[0], *weights)
        return by_position(layer, states, lambda rows: cpp.integer_product(rows, self.shape[:2], bias, 1, *weights))


class ByToken(Dequantizing):
    """The matmul of a pointwise layer on an accelerator, forward and backward. Inputs are scaled by token."""

    turns = True

    def __init__(self, layer: Network, codes: Tensor, scales: Tensor) -> None:
        super().__init__(layer, codes, scales)
        self._rotation = _rotation_for(codes) if self.turns else None

    def _pack(self, layer: Network, codes: Tensor) -> Tensor:
        padding = 0, -codes.shape[1] % MULTIPLE, 0, -len(codes) % MULTIPLE
        return padded(codes.flatten(1).view(torch.int8), padding).view(codes.dtype)

    def codes(self) -> Tensor:
        return self.packed[: self.shape[0], : self.shape[1]].reshape(self.shape)

    def multiply(self, layer: Network, states: Tensor) -> Tensor:
        return by_position(
            layer, states, lambda tokens: quantized.linear(tokens, self.packed, self.scales, layer.bias, self._rotation)
        )


class OneDnnByToken(_OnCpu):
    turns = True

    def _pack(self, layer: Network, codes: Tensor) -> Tensor:
        self._rotation = _rotation_for(codes)
        return torch.ops.onednn.qlinear_prepack(codes.flatten(1).contiguous(), None)

    def codes(self) -> Tensor:
        return self.packed.to_dense().T.contiguous().view(self.shape)

    def compute(self, layer: Network, states: Tensor, bias: Tensor | None) -> Tensor:
        return by_position(layer, states, lambda tokens: self._linear(tokens, bias))

    def _linear(self, tokens: Tensor, bias: Tensor | None) -> Tensor:
        rows = tokens.reshape(-1, tokens.shape[-1])
        if self._rotation is not None:
            blocks = rows.reshape(-1, ROTATED_TOGETHER)  # The rotation is symmetric, so it serves as a layer's weight.
            rows = dispatch.run("linear", blocks, self._rotation.to(rows.dtype), None).view(rows.shape)
        scales = _largest(rows) / 127
        # oneDNN takes unsigned inputs, and the cast rounds down. Undoing the shift in the bias beats its zero point.
        unsigned = torch.addcmul(torch.tensor(128.5), rows, scales.reciprocal()).to(torch.uint8)
        weights = self.packed, self.scales, torch.zeros(len(self.scales), dtype=torch.int64)
        offsets = -128 * (self._sums * self.scales)
        output = torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, 0, *weights, offsets, *_output(rows))
        return scale_rows(output, scales, bias).to(tokens.dtype).view(*tokens.shape[:-1], -1)


class OneDnnConvolution(_OnCpu):
    """Each image gets its own range. After a SiLU it is lopsided, so zero is not put in the middle."""

    def _pack(self, layer: Network, codes: Tensor) -> Tensor:
        self._geometry = list(layer.stride), [0, 0], list(layer.dilation), 1
        return torch.ops.onednn.qconv_prepack(codes, self.scales, 1.0, 0, *self._geometry, None)

    def codes(self) -> Tensor:
        return self.packed.to_dense()

    def compute(self, layer: Network, states: Tensor, bias: Tensor | None) -> Tensor:
        return torch.cat([self._convolve(layer, image, bias) for image in states.split(1)]).to(states.dtype)

    def _convolve(self, layer: Network, image: Tensor, bias: Tensor | None) -> Tensor:
        low, high = min(float(image.amin()), 0.0), max(float(image.amax()), _TINY)
        step, (rows, columns) = (high - low) / 253, layer.padding
        if not step < float("inf"):
            raise FloatingPointError("a quantized convolution was given values that are not finite")
        zero = round(-low / step) + 1
        unsigned = torch.add(torch.tensor(zero + 0.5), image.float(), alpha=1 / step)
        unsigned = unsigned.to(torch.uint8, memory_format=torch.channels_last)
        unsigned = F.pad(unsigned, (columns, columns, rows, rows), value=zero)
        offsets = (0 if bias is None else bias.float()) - step * zero * (self._sums * self.scales)
        weights = self.packed, self.scales, torch.zeros(len(self.scales), dtype=torch.int64)
        return torch.ops.onednn.qconv_pointwise(unsigned, step, 0, *weights, offsets, *self._geometry, *_output(image))


def _rotation_for(codes: Tensor) -> Tensor | None:
    """Return the rotation for a pointwise layer's inputs. A layer whose width its side does not divide has none."""
    if codes.shape[1] % ROTATED_TOGETHER:
        return None
    return hadamard(ROTATED_TOGETHER).to(codes.device, torch.bfloat16)


class Int8(WeightFormat):
    """Some kernels hold the codes in layouts that torch cannot move or copy, so they are unpacked for that."""

    scaling_bytes, moved_bytes = 7, (25, 12)
    kernel: Any = None
    transposed: Any = None
    """A second kernel, with the transposed weight in the layout that a CPU needs to train in 8 bits."""

    def __init__(self, layer: Layer, device: torch.device, quantization: Quantization) -> None:
        super().__init__()
        self._device, self._is_pointwise, self._is_compiled = device, is_pointwise(layer), quantization.is_compiled
        self._has_cpp_kernel = self._is_pointwise or is_3x3(layer)
        self._geometry: Any = SimpleNamespace(**{name: getattr(layer, name, ()) for name in ("stride", "dilation")})
        self._multiplies = self.multiplies(layer, device.type, quantization)
        self._needs_transposed = self._multiplies and _trains_in_own_layout(device.type, quantization)

    @classmethod
    def for_layer(cls, layer: Layer, device: torch.device, quantization: Quantization) -> Self:
        return cls(layer, device, quantization)

    @classmethod
    def multiplies(cls, layer: Network, device_kind: str, quantization: Quantization) -> bool:
        """Only a CPU's own kernels convolve in 8 bits, and a compiler cannot trace those."""
        may_convolve = device_kind == "cpu" and not quantization.is_compiled
        if may_convolve and quantization.trains:  # Only then is the backward pass a convolution of the same form.
            may_convolve = is_pointwise(layer) or is_plain(layer)
        return quantization.multiplies and (is_pointwise(layer) or may_convolve)

    @classmethod
    def nbytes(cls, layer: Network, device_kind: str, quantization: Quantization) -> tuple[int, int]:
        rows, columns = len(layer.weight), layer.weight.shape[1:].numel()
        multiplies = cls.multiplies(layer, device_kind, quantization)
        if multiplies and device_kind != "cpu":
            rows, columns = (side + -side % MULTIPLE for side in (rows, columns))
        transposed = rows * columns if multiplies and _trains_in_own_layout(device_kind, quantization) else 0
        return rows * columns, 4 * len(layer.weight) + transposed

    @property
    def data(self) -> Tensor:
        return self.kernel and self.kernel.packed

    @data.setter
    def data(self, packed: Tensor) -> None:
        self.kernel.packed = packed

    def encode(self, weight: Tensor) -> Tensor:
        self._has_cpp_kernel &= weight.dtype == torch.bfloat16
        if self._needs_transposed and self.transposed is None:
            reversed_taps = weight.transpose(0, 1).flip(list(range(2, weight.ndim)))
            self.transposed = self._make_kernel(*self._codes_of(reversed_taps.contiguous()))
        self._pack(*self._codes_of(weight))
        packed, self.kernel.packed = self.kernel.packed, None
        return packed

    def _codes_of(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        if self._kernel_class().turns and self._is_pointwise and (rotation := _rotation_for(weight)) is not None:
            weight = rotated(weight.float(), rotation)
        return _encode(weight, *self._code_range())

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

    def _make_kernel(self, codes: Tensor, scales: Tensor) -> Dequantizing:
        return self._kernel_class()(self._geometry, codes.to(self._device), scales.to(self._device))

    def _pack(self, codes: Tensor, scales: Tensor) -> None:
        self.kernel = self._make_kernel(codes, scales)

    def multiply(self, layer: Layer, states: Tensor) -> Tensor:
        if self.transposed is None:
            return self.with_updates_beside(layer, functools.partial(self.kernel.multiply, layer))(states)
        states = in_autocast_dtype(states)
        with torch.autocast("cpu", enabled=False):
            return _TrainingOnCpu.apply(states, layer)

    @property
    def has_input_gradient(self) -> bool:
        return self.transposed is not None

    def input_gradient(self, layer: Layer, gradient: Tensor) -> Tensor:
        return self.transposed.compute(layer, gradient, None)

    def may_join(self, layer: Layer) -> bool:
        # Padding would come between the layers' rows.
        return layer.out_features % MULTIPLE == 0 and not self.updates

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


def _trains_in_own_layout(device_kind: str, quantization: Quantization) -> bool:
    return quantization.trains and device_kind == "cpu" and not quantization.is_compiled


QUANTIZED = Int8
