"""The test inputs on which each GPU operation's kernels are checked and timed. They have the sizes of large models."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffloom.kernels import dispatch, low_precision, quantized
from diffloom.kernels.attention import MEASURED_WIDTHS
from diffloom.kernels.choices import NATIVE, TORCH
from diffloom.kernels.dispatch import Kernel
from diffloom.kernels.matmul import hadamard

Case = tuple[Any, ...]
"""The operands for one call of a kernel."""
_EPS = 1e-6
# For each quantization format, about twice the error that quantizing both operands of a matmul causes.
_TOLERANCES = {"int8": 0.04, "fp8": 0.08, "mxfp8": 0.08, "nvfp4": 0.25}


class Operands:
    """A factory of seeded random tensors for testing kernels. Its token count leaves a partial tile, to check edges."""

    def __init__(self, device: torch.device, dtype: torch.dtype, tokens: int = 4100, width: int = 3072) -> None:
        self.device = device
        self.dtype = dtype
        self.tokens = tokens
        self.width = width
        self._generator = torch.Generator(device).manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device).to(self.dtype)

    def matrix(self, rows: int) -> Tensor:
        """Return a random matrix whose rows differ in magnitude, so that a scale on the wrong row causes an error."""
        return self.random(rows, self.width) * (1 + self.random(rows, 1).abs())

    def rotation(self) -> Tensor:
        return hadamard(low_precision.ROTATION_SIZE).to(self.device, torch.bfloat16)


@dataclass(frozen=True)
class Trial:
    """The recipe for checking and timing the kernels of one GPU operation."""

    cases: Callable[[Operands], list[Case]]
    kernels: Mapping[str, Kernel] | None = None
    """The kernels to compare by name, for an operation that is not in `dispatch.TABLE`."""
    run: Kernel = operator.call
    """The function that is timed. It is called with a kernel and its operands."""
    decode: Kernel | None = None
    """A function that dequantizes a kernel's result, so that it can be compared with the exact one."""
    exact: Kernel | None = None
    """A function that computes the exact result from the operands. By default, the reference kernel does, in fp32."""
    tolerance: float = 0
    """The relative error that a lossy kernel may have."""

    def values_of(self, result: Any) -> Any:
        """Return a kernel's result as plain values, dequantized if necessary."""
        return self.decode(*result) if self.decode else result

    def truth(self, reference: Kernel, case: Case) -> Any:
        """Compute in fp32 the result that the kernels should give for these operands."""
        return self.run(self.exact or reference, *tree_map_only(Tensor, _upcast, case))


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _attention_cases(make: Operands) -> list[Case]:
    return [(*make.random(3, 1, make.tokens, make.width // 3 // width, width), None) for width in MEASURED_WIDTHS]


def _with_gradients(inputs: int, kernel: Kernel, *operands: Any) -> list[Tensor]:
    """Run a kernel forward and backward. Return its output, and the gradients of its first `inputs` operands."""
    leaves = [operand.detach().requires_grad_() for operand in operands[:inputs]]
    with torch.enable_grad():
        output = kernel(*leaves, *operands[inputs:])
    return [output.detach(), *torch.autograd.grad(output, leaves, operands[0])]


def _norm_cases(make: Operands) -> list[Case]:
    states, residual = make.random(2, 2, make.tokens // 2, make.width) + 0.5
    scale, shift, gate = make.random(2, 1, 3 * make.width).chunk(3, -1)
    weight = make.random(make.width)
    return [
        (states, None, scale, shift, None, None, _EPS, True),
        (states, weight, scale, None, None, None, _EPS, False),
        (states, weight, None, None, gate, residual, _EPS, False),
    ]


def _rotation_cases(make: Operands) -> list[Case]:
    width = MEASURED_WIDTHS[-1]
    text = make.tokens // 8
    streams = [make.random(1, count, 3, make.width // width, width) for count in (text, make.tokens - text)]
    queries, keys, values = ([stream[:, :, kind] for stream in streams] for kind in range(3))
    query_weights, key_weights = ([*make.random(2, width)] for _ in range(2))
    angles = make.random(make.tokens, width).float()
    cos = angles.cos()[:, ::2]
    sin = angles.sin()[:, ::2]
    return [
        (queries, keys, values, query_weights, key_weights, cos, sin, _EPS),
        (queries[1:], keys[1:], [], query_weights[1:], key_weights[1:], cos[text:], sin[text:], _EPS),
    ]


def _activation_cases(make: Operands) -> list[Case]:
    states, multiplier, before = make.random(1, make.tokens, 3 * make.width).chunk(3, -1)
    return [
        (states, multiplier, None, "gelu"),
        (states, multiplier, before, "silu"),
        (states, None, before, "gelu_tanh"),
    ]


def _row_cases(kind: str, make: Operands) -> list[Case]:
    rows = make.matrix(make.tokens)
    rotated = [(rows, None, make.rotation())] if kind == "int8" else []
    return [(rows, None, None), (rows, make.random(make.width).float(), None), *rotated]


def _exact_rows(rows: Tensor, factors: Tensor | None, rotation: Tensor | None) -> Tensor:
    rows = rows if rotation is None else low_precision.rotated(rows, rotation)
    return rows if factors is None else rows * factors


def _decode_rows(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.float() * scales.view(-1, 1)


def _decode_blocks(kind: str, codes: Tensor, scales: Tensor, row_scales: Tensor | float = 1.0) -> Tensor:
    return low_precision.dequantize_blocks(kind, codes, scales) * row_scales


def _matmul_cases(kind: str, make: Operands) -> list[Case]:
    codes, scales = low_precision.quantize_rows(kind, make.matrix(make.tokens), None, None)
    weight, weight_scales = low_precision.quantize_rows(kind, make.matrix(make.width) / make.width**0.5, None, None)
    return [
        (codes, scales, weight, weight_scales.flatten(), bias, make.dtype) for bias in (make.random(make.width), None)
    ]


def _exact_matmul(
    codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return F.linear(_decode_rows(codes, scales), _decode_rows(weight, weight_scales), bias)


def _block_matmul_cases(kind: str, make: Operands) -> list[Case]:
    inputs, weight = (low_precision.quantize_blocks(kind, make.matrix(rows))[:2] for rows in (make.tokens, make.width))
    return [(*inputs, *weight, make.dtype)]


def _transposing_cases(make: Operands) -> list[Case]:
    return [(low_precision.quantize_rows("int8", make.matrix(make.tokens), None, None)[0], make.dtype)]


def _layer_cases(kinds: Sequence[str], make: Operands) -> list[Case]:
    """Build test operands for a linear layer: an input, a weight, and that weight in each quantization format."""
    weight = make.random(make.width, make.width) / make.width**0.5
    encoded: dict[str, Case] = {}
    for kind in kinds:
        if kind in low_precision.CODES:
            rotation = make.rotation() if kind == "int8" else None
            codes, scales = low_precision.quantize_rows(kind, weight, None, rotation)
            encoded[kind] = codes, scales.flatten(), None, rotation
        else:  # Give each row the same largest value, so that one row's NVFP4 scale serves the whole weight.
            weight[:, 0] = weight.abs().max()
            codes, scales, *row_scales = low_precision.quantize_blocks(kind, weight)
            encoded[kind] = codes, scales, row_scales[0][0] if row_scales else None, None
    return [(make.matrix(make.tokens), weight, encoded)]


def _plain_layer(states: Tensor, weight: Tensor, encoded: Mapping[str, Case]) -> Tensor:
    return F.linear(states, weight)


def _quantized_layer(kind: str, states: Tensor, weight: Tensor, encoded: Mapping[str, Case]) -> Tensor:
    if kind in low_precision.CODES:
        return quantized.linear(states, *encoded[kind])
    return quantized.block_linear(kind, states, *encoded[kind])


def _layer_trial(candidates: Mapping[str, str], run: Kernel = operator.call) -> Trial:
    """Build a `Trial` that compares quantized linear layers with an unquantized one.

    `candidates` maps kernel names to quantization formats.
    """
    kinds = list(candidates.values())
    kernels: dict[str, Kernel] = {name: functools.partial(_quantized_layer, kind) for name, kind in candidates.items()}
    tolerance = max(_TOLERANCES[kind] for kind in kinds)
    return Trial(functools.partial(_layer_cases, kinds), {TORCH: _plain_layer} | kernels, run, tolerance=tolerance)


TRIALS = {
    "gpu_attention": Trial(_attention_cases),
    "gpu_attention_backward": Trial(_attention_cases, run=functools.partial(_with_gradients, 3)),
    "normalize": Trial(_norm_cases),
    "normalize_and_rotate": Trial(_rotation_cases),
    "activate": Trial(_activation_cases),
    "transpose": Trial(_transposing_cases),
    "8_bits": _layer_trial({kind: kind for kind in low_precision.CODES}),
}
for _kind in low_precision.CODES:
    TRIALS[f"{_kind}_quantize"] = Trial(functools.partial(_row_cases, _kind), decode=_decode_rows, exact=_exact_rows)
    TRIALS[f"{_kind}_matmul"] = Trial(functools.partial(_matmul_cases, _kind), exact=_exact_matmul)
    TRIALS[_kind] = _layer_trial({NATIVE: _kind})
    TRIALS[f"{_kind}_backward"] = _layer_trial({NATIVE: _kind}, functools.partial(_with_gradients, 1))
for _kind in low_precision.BLOCKS:
    TRIALS[f"{_kind}_quantize"] = Trial(
        lambda make: [(make.matrix(make.tokens),)], decode=functools.partial(_decode_blocks, _kind), exact=Tensor.clone
    )
    TRIALS[f"{_kind}_matmul"] = Trial(functools.partial(_block_matmul_cases, _kind))
    TRIALS[_kind] = _layer_trial({NATIVE: _kind})


def kernels_of(operation: str) -> Mapping[str, Kernel]:
    """Return the kernels to check and time for an operation, by name, with the torch reference first."""
    return TRIALS[operation].kernels or dispatch.kernels_of(operation)


def operations_for(formats: Sequence[str], *, trains: bool) -> list[str]:
    """List the GPU operations for which a job must choose kernels, if its matmuls may use these quantization formats.

    A whole quantized layer comes after the operations that it uses, so that it is timed with their chosen kernels.
    """
    operations = ["gpu_attention", "normalize", "normalize_and_rotate", "activate"]
    for kind in formats:
        operations += [f"{kind}_quantize", f"{kind}_matmul", kind]
    if low_precision.CODES.keys() <= set(formats):
        operations.append("8_bits")
    if trains:
        operations.append("gpu_attention_backward")
        backward = [f"{kind}_backward" for kind in formats if kind in low_precision.CODES]
        operations += ["transpose", *backward] if backward else []
    return operations
