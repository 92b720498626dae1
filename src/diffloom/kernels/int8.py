"""Products with 8-bit weights. Each form lays the weights out for its kernel, and can give them back."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.device.capabilities import has_fast_products
from diffloom.kernels.cpu import products as cpp
from diffloom.kernels.frozen import apply_frozen
from diffloom.kernels.products import by_position

_TINY = 1e-12
_NO_ACTIVATION: tuple[Any, ...] = "none", [], ""
# torch's integer product on accelerators takes more than 16 rows, and its fp8 one sides that 16 divides.
_FEWEST_ROWS, MULTIPLE = 32, 16


def encode(weight: Tensor, limit: int, dtype: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    """Codes up to `limit`, and each output's scale."""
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

    def __init__(self, layer: Any, codes: Tensor, scales: Tensor) -> None:
        self.shape, self.scales = codes.shape, scales
        self.packed: Any = self._pack(layer, codes)

    def _pack(self, layer: Any, codes: Tensor) -> Tensor:
        return codes

    def codes(self) -> Tensor:
        return self.packed

    def __call__(self, layer: Any, states: Tensor) -> Tensor:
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

    def __init__(self, layer: Any, codes: Tensor, scales: Tensor) -> None:
        super().__init__(layer, codes, scales)
        self._sums = codes.flatten(1).sum(1, dtype=torch.int32)


class InCpp(_Unsigned):
    def _pack(self, layer: Any, codes: Tensor) -> Tensor:
        return cpp.pack_integers(codes)

    def codes(self) -> Tensor:
        return cpp.unpack_integers(self.packed, self.shape)

    def __call__(self, layer: Any, states: Tensor) -> Tensor:
        weights = self.packed, self.scales, self._sums
        if self.shape[2:].numel() > 1:
            return cpp.integer_product(states, self.shape, layer.bias, layer.stride[0], *weights)
        return by_position(
            layer, states, lambda rows: cpp.integer_product(rows, self.shape[:2], layer.bias, 1, *weights)
        )


class ByToken(Dequantizing):
    """For pointwise layers on an accelerator. Inputs are scaled by token."""

    largest_code = 127

    def _pack(self, layer: Any, codes: Tensor) -> Tensor:
        padding = 0, -codes.shape[1] % MULTIPLE, 0, -len(codes) % MULTIPLE
        return padded(codes.flatten(1).view(torch.int8), padding).view(codes.dtype)

    def codes(self) -> Tensor:
        return self.packed[: self.shape[0], : self.shape[1]].reshape(self.shape)

    def token_scales(self, rows: Tensor) -> Tensor:
        largest = torch.linalg.vector_norm(rows, torch.inf, -1, keepdim=True, dtype=torch.float32)
        return torch.add(torch.tensor(_TINY), largest, alpha=1 / self.largest_code)

    def multiply(self, rows: Tensor, scales: Tensor) -> Tensor:
        """Return the product with the weights' scales applied, but not yet the tokens'."""
        signed = (rows / scales).round_().to(torch.int8)
        padding = 0, -self.shape[1] % MULTIPLE, 0, max(_FEWEST_ROWS - len(rows), -len(rows) % 8)
        signed = F.pad(signed, padding) if torch.compiler.is_compiling() else padded(signed, padding)
        product = torch._int_mm(signed, self.packed.T)[: len(rows), : self.shape[0]]
        return multiplied(product, self.scales, torch.bfloat16 if rows.dtype == torch.bfloat16 else torch.float32)

    def __call__(self, layer: Any, states: Tensor) -> Tensor:
        def product(tokens: Tensor) -> Tensor:
            rows = tokens.reshape(-1, tokens.shape[-1])
            output = self.multiply(rows, scales := self.token_scales(rows))
            if layer.bias is None:
                output *= scales
            else:
                output = torch.addcmul(
                    layer.bias, output, scales, out=None if torch.compiler.is_compiling() else output
                )
            return output.to(tokens.dtype).view(*tokens.shape[:-1], -1)

        return by_position(layer, states, product)


class OneDnnByToken(ByToken, _Unsigned):
    def _pack(self, layer: Any, codes: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_prepack(codes.flatten(1).contiguous(), None)

    def codes(self) -> Tensor:
        return self.packed.to_dense().T.contiguous().view(self.shape)

    def token_scales(self, rows: Tensor) -> Tensor:
        return _largest(rows) / self.largest_code

    def multiply(self, rows: Tensor, scales: Tensor) -> Tensor:
        # oneDNN takes unsigned inputs, and the cast rounds down. Undoing the shift in the bias beats its zero point.
        unsigned = torch.addcmul(torch.tensor(128.5), rows, scales.reciprocal()).to(torch.uint8)
        weights = self.packed, self.scales, torch.zeros(len(self.scales), dtype=torch.int64)
        offsets = -128 * (self._sums * self.scales)
        return torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, 0, *weights, offsets, *_output(rows))


class OneDnnConvolution(_Unsigned):
    """Each picture gets its own range. After a SiLU it is lopsided, so zero is not put in the middle."""

    def _pack(self, layer: Any, codes: Tensor) -> Tensor:
        self._geometry = list(layer.stride), [0, 0], list(layer.dilation), 1
        return torch.ops.onednn.qconv_prepack(codes, self.scales, 1.0, 0, *self._geometry, None)

    def codes(self) -> Tensor:
        return self.packed.to_dense()

    def __call__(self, layer: Any, states: Tensor) -> Tensor:
        return torch.cat([self._convolve(layer, picture) for picture in states.split(1)]).to(states.dtype)

    def _convolve(self, layer: Any, picture: Tensor) -> Tensor:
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
