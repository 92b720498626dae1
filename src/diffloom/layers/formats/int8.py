"""int8 weights with a scale for each output channel, and the kernels that multiply by them.

Trained models have a few input channels that are far larger than the rest, and one scale for a token would round the
others away. So for an int8 matmul, both the input and the weight are first rotated by the same Hadamard matrix. That
spreads the large channels out and does not change the result (QuaRot, Ashkboos et al. 2024).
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
from diffloom.kernels.cpu import matmul as cpp
from diffloom.kernels.frozen import apply_frozen, in_autocast_dtype
from diffloom.kernels.low_precision import MULTIPLE, ROTATION_SIZE, multiply_into, padded, rotated, scale_rows
from diffloom.kernels.matmul import by_position, hadamard, is_3x3, is_pointwise, is_unstrided_3x3
from diffloom.layers.formats.base import Quantization, WeightFormat, device_after
from diffloom.layers.joining import join_attribute
from diffloom.layers.layer import Layer
from diffloom.runtime.stock import Network

_TINY = 1e-12


def _encode(weight: Tensor, limit: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Quantize a weight to values between `-limit` and `limit`. Return them and each output channel's scale."""
    scales = _row_maxima(weight.flatten(1)) / limit
    codes = weight.flatten(1).div(scales)
    return (codes if dtype.is_floating_point else codes.round_()).to(dtype).view(weight.shape), scales.flatten()


def _row_maxima(rows: Tensor) -> Tensor:
    """Return each row's largest magnitude in fp32, which is never zero."""
    return torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).float().clamp_(min=_TINY)


def _rotation_for(weight: Tensor) -> Tensor | None:
    """Return the Hadamard rotation for a weight's input channels, or None if its size does not divide their number."""
    if weight.shape[1] % ROTATION_SIZE:
        return None
    return hadamard(ROTATION_SIZE).to(weight.device, torch.bfloat16)


def _onednn_output_options(states: Tensor) -> tuple[Any, ...]:
    """Return the last arguments of oneDNN's operators: an unquantized output, its dtype, and no activation."""
    is_bf16 = states.dtype == torch.bfloat16 and has_fast_matmul(states.dtype, states.device)
    return 1.0, 0, states.dtype if is_bf16 else torch.float32, "none", [], ""


class DequantizingKernel:
    """A kernel that holds a layer's 8-bit weight and dequantizes it for each matmul. It supports gradients.

    Its subclasses multiply in 8 bits instead, and each packs the codes in its own layout.
    """

    rotates = False
    """Whether the inputs and weights of a pointwise layer get the Hadamard rotation."""

    def __init__(self, layer: Network, codes: Tensor, scales: Tensor) -> None:
        self.shape = codes.shape
        self.scales = scales
        self.packed: Any = self._pack(layer, codes)

    def _pack(self, layer: Network, codes: Tensor) -> Tensor:
        return codes

    def codes(self) -> Tensor:
        """Return the quantized values (codes) as an ordinary tensor with the weight's shape."""
        return self.packed

    def multiply(self, layer: Network, states: Tensor) -> Tensor:
        scales = self.scales.view(-1, *[1] * (len(self.shape) - 1))
        if not torch.compiler.is_compiling():
            return apply_frozen(layer, states, self.packed, lambda codes, dtype: multiply_into(codes, scales, dtype))
        forward = F.linear if len(self.shape) == 2 else layer._conv_forward
        return forward(states, (self.packed * scales).to(states.dtype), layer.bias)


class PerTokenKernel(DequantizingKernel):
    """The 8-bit matmul for accelerators and compiled graphs, forward and backward. Each token has its own scale."""

    rotates = True

    def _pack(self, layer: Network, codes: Tensor) -> Tensor:
        self._rotation = _rotation_for(codes) if self.rotates else None
        padding = 0, -codes.shape[1] % MULTIPLE, 0, -len(codes) % MULTIPLE
        return padded(codes.flatten(1).view(torch.int8), padding).view(codes.dtype)

    def codes(self) -> Tensor:
        return self.packed[: self.shape[0], : self.shape[1]].reshape(self.shape)

    def multiply(self, layer: Network, states: Tensor) -> Tensor:
        return by_position(
            layer, states, lambda tokens: quantized.linear(tokens, self.packed, self.scales, layer.bias, self._rotation)
        )


class _CpuKernel(DequantizingKernel):
    """The base class of int8 kernels on a CPU.

    They shift their inputs to unsigned bytes, and undo the shift with the sum of each output channel's codes.
    """

    rotates = True

    def __init__(self, layer: Network, codes: Tensor, scales: Tensor) -> None:
        super().__init__(layer, codes, scales)
        self._sums = codes.flatten(1).sum(1, dtype=torch.int32)

    def multiply(self, layer: Network, states: Tensor) -> Tensor:
        return self.compute(layer, states, layer.bias)

    def compute(self, layer: Network, states: Tensor, bias: Tensor | None) -> Tensor:
        """Compute the layer's output with this bias, without recording gradients."""
        raise NotImplementedError


class CppKernel(_CpuKernel):
    """diffloom's C++ int8 kernel, for pointwise layers and 3×3 convolutions."""

    def _pack(self, layer: Network, codes: Tensor) -> Tensor:
        return cpp.pack_int8(codes)

    def codes(self) -> Tensor:
        return cpp.unpack_int8(self.packed, self.shape)

    def compute(self, layer: Network, states: Tensor, bias: Tensor | None) -> Tensor:
        weights = self.packed, self.scales, self._sums
        if self.shape[2:].numel() > 1:
            return cpp.multiply_int8(states, self.shape, bias, layer.stride[0], *weights)
        return by_position(layer, states, lambda tokens: cpp.multiply_int8(tokens, self.shape[:2], bias, 1, *weights))


class OneDnnLinear(_CpuKernel):
    """oneDNN's int8 matmul on a CPU. Each token has its own scale."""

    def _pack(self, layer: Network, codes: Tensor) -> Tensor:
        self._rotation = _rotation_for(codes)
        return torch.ops.onednn.qlinear_prepack(codes.flatten(1).contiguous(), None)

    def codes(self) -> Tensor:
        return self.packed.to_dense().T.contiguous().view(self.shape)

    def compute(self, layer: Network, states: Tensor, bias: Tensor | None) -> Tensor:
        return by_position(layer, states, lambda tokens: self._linear(tokens, bias))

    def _linear(self, tokens: Tensor, bias: Tensor | None) -> Tensor:
        rows = tokens.reshape(-1, tokens.shape[-1])
        if self._rotation is not None:  # It is symmetric, so it can serve as a linear layer's weight.
            blocks = rows.reshape(-1, ROTATION_SIZE)
            rows = dispatch.run("linear", blocks, self._rotation.to(rows.dtype), None).view(rows.shape)
        scales = _row_maxima(rows) / 127
        # oneDNN takes unsigned inputs, so add 128, and 0.5 because the cast rounds down.
        unsigned = torch.addcmul(torch.tensor(128.5), rows, scales.reciprocal()).to(torch.uint8)
        offsets = -128 * (self._sums * self.scales)  # Undoing the shift in the bias is faster than with a zero point.
        zero_points = torch.zeros(len(self.scales), dtype=torch.int64)
        output = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 0, self.packed, self.scales, zero_points, offsets, *_onednn_output_options(rows)
        )
        return scale_rows(output, scales, bias).to(tokens.dtype).view(*tokens.shape[:-1], -1)


class OneDnnConvolution(_CpuKernel):
    """oneDNN's int8 convolution on a CPU. Each image has its own scale and zero point, as a SiLU's range is uneven."""

    def _pack(self, layer: Network, codes: Tensor) -> Tensor:
        self._geometry = list(layer.stride), [0, 0], list(layer.dilation), 1
        return torch.ops.onednn.qconv_prepack(codes, self.scales, 1.0, 0, *self._geometry, None)

    def codes(self) -> Tensor:
        return self.packed.to_dense()

    def compute(self, layer: Network, states: Tensor, bias: Tensor | None) -> Tensor:
        return torch.cat([self._convolve(layer, image, bias) for image in states.split(1)]).to(states.dtype)

    def _convolve(self, layer: Network, image: Tensor, bias: Tensor | None) -> Tensor:
        low = min(float(image.amin()), 0.0)
        step = (max(float(image.amax()), _TINY) - low) / 253
        if not step < float("inf"):
            raise FloatingPointError("a quantized convolution got NaN or infinite values; try without quantization")
        zero = round(-low / step) + 1
        unsigned = torch.add(torch.tensor(zero + 0.5), image.float(), alpha=1 / step)
        unsigned = unsigned.to(torch.uint8, memory_format=torch.channels_last)
        rows, columns = layer.padding
        unsigned = F.pad(unsigned, (columns, columns, rows, rows), value=zero)
        offsets = (0 if bias is None else bias.float()) - step * zero * (self._sums * self.scales)
        zero_points = torch.zeros(len(self.scales), dtype=torch.int64)
        options = *self._geometry, *_onednn_output_options(image)
        return torch.ops.onednn.qconv_pointwise(
            unsigned, step, 0, self.packed, self.scales, zero_points, offsets, *options
        )


class _CpuInt8Function(torch.autograd.Function):
    """A frozen layer on a CPU whose forward and backward passes both run in int8."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, layer: Network) -> Tensor:
        ctx.layer = layer
        # Detach, since some blocks change the output in place, which autograd forbids for a custom function's view.
        return layer.stored.kernel.multiply(layer, states).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.stored.input_gradient(ctx.layer, gradient), None


class Int8(WeightFormat):
    """An int8 weight with a scale for each output channel, held by the kernel that suits the layer and the device.

    torch cannot move or copy some kernels' layouts, so the codes are unpacked for that and packed again afterwards.
    """

    scaling_bytes = 7
    moved_bytes = 25, 12
    kernel: Any = None
    transposed: Any = None
    """A second kernel with the transposed weight, which a CPU needs to run the backward pass in int8."""

    def __init__(self, layer: Layer, device: torch.device, quantization: Quantization) -> None:
        super().__init__()
        self._device = device
        self._is_compiled = quantization.is_compiled
        self._is_pointwise = is_pointwise(layer)
        self._has_cpp_kernel = self._is_pointwise or is_3x3(layer)
        self._geometry: Any = SimpleNamespace(**{name: getattr(layer, name, ()) for name in ("stride", "dilation")})
        self._multiplies = self.multiplies(layer, device.type, quantization)
        self._needs_transposed = self._multiplies and _trains_with_cpu_kernels(device.type, quantization)

    @classmethod
    def for_layer(cls, layer: Layer, device: torch.device, quantization: Quantization) -> WeightFormat:
        return cls(layer, device, quantization)

    @classmethod
    def multiplies(cls, layer: Network, device_kind: str, quantization: Quantization) -> bool:
        # Only the CPU kernels convolve in int8, and torch.compile cannot trace them.
        may_convolve = device_kind == "cpu" and not quantization.is_compiled
        if may_convolve and quantization.trains:  # The backward pass must be a convolution of the same form.
            may_convolve = is_pointwise(layer) or is_unstrided_3x3(layer)
        return quantization.multiplies and (is_pointwise(layer) or may_convolve)

    @classmethod
    def nbytes(cls, layer: Network, device_kind: str, quantization: Quantization) -> tuple[int, int]:
        rows = len(layer.weight)
        columns = layer.weight.shape[1:].numel()
        multiplies = cls.multiplies(layer, device_kind, quantization)
        if multiplies and device_kind != "cpu":
            rows += -rows % MULTIPLE
            columns += -columns % MULTIPLE
        transposed = rows * columns if multiplies and _trains_with_cpu_kernels(device_kind, quantization) else 0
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
            backward_weight = weight.transpose(0, 1).flip(list(range(2, weight.ndim)))
            self.transposed = self._make_kernel(*self._quantize(backward_weight.contiguous()))
            self.has_input_gradient = True
        self.kernel = self._make_kernel(*self._quantize(weight))
        packed = self.kernel.packed
        self.kernel.packed = None  # The caller either sets `data` or offloads the codes.
        return packed

    def _quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Quantize a weight, after a Hadamard rotation if the kernel uses one. Return the 8-bit values and scales."""
        if self._kernel_class().rotates and self._is_pointwise and (rotation := _rotation_for(weight)) is not None:
            weight = rotated(weight.float(), rotation)
        return _encode(weight, *self._code_range())

    def _code_range(self) -> tuple[int, torch.dtype]:
        """Return the largest magnitude that a quantized value may have, and the dtype of those values."""
        return int8_weight_limit(self._device) if self._multiplies else 127, torch.int8

    def _kernel_class(self) -> type[DequantizingKernel]:
        if not self._multiplies:
            return DequantizingKernel
        if self._device.type != "cpu" or self._is_compiled:
            return PerTokenKernel if self._is_pointwise else DequantizingKernel
        if self._has_cpp_kernel and library.in_use(torch.bfloat16, HOST) != "torch":
            return CppKernel
        return OneDnnLinear if self._is_pointwise else OneDnnConvolution

    def _make_kernel(self, codes: Tensor, scales: Tensor) -> DequantizingKernel:
        return self._kernel_class()(self._geometry, codes.to(self._device), scales.to(self._device))

    def multiply(self, layer: Layer, states: Tensor) -> Tensor:
        if self.transposed is None:
            return self.with_unmerged_updates(layer, functools.partial(self.kernel.multiply, layer))(states)
        states = in_autocast_dtype(states)
        with torch.autocast("cpu", enabled=False):
            return _CpuInt8Function.apply(states, layer)

    def input_gradient(self, layer: Layer, gradient: Tensor) -> Tensor:
        return self.transposed.compute(layer, gradient, None)

    def may_join(self, layer: Layer) -> bool:
        # A padded weight would put its padding between the layers' rows.
        return layer.out_features % MULTIPLE == 0 and not self.updates

    def join(self, formats: Sequence[Self]) -> WeightFormat:
        kernels = [weight.kernel for weight in formats]
        joined = copy.copy(self.kernel)
        joined.packed = join_attribute(kernels, "packed")
        joined.scales = join_attribute(kernels, "scales")
        joined.shape = torch.Size((len(joined.scales), joined.shape[1]))
        return joined

    def _tensors(self) -> dict[str, Tensor]:
        return {} if self.data is None else {"codes": self.kernel.codes(), "scales": self.kernel.scales}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (device := device_after(fn, self._device)) != self._device:
            self._device = device
            if tensors := self._tensors():
                self.kernel = self._make_kernel(**tensors)
            elif self.kernel:
                self.kernel.scales = self.kernel.scales.to(device)
        return self

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *rest: object) -> None:
        if f"{prefix}codes" in state:
            self.kernel = self._make_kernel(state[f"{prefix}codes"], state[f"{prefix}scales"])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"kernel": self._tensors() or self.kernel}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self.kernel, dict):
            self.kernel = self._make_kernel(**self.kernel)


def _trains_with_cpu_kernels(device_kind: str, quantization: Quantization) -> bool:
    return quantization.trains and device_kind == "cpu" and not quantization.is_compiled


QUANTIZED = Int8
