"""The table of kernels for each costly operation, and the functions that pick and run one.

The first kernel in an operation's list that supports the operands runs, and the last is the reference in plain torch.
A C++ kernel runs whenever it can. A GPU kernel runs only if `measuring.py` has found it correct and fastest.
"""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import AttentionBackendName
from torch import Tensor
from torch.nn.attention import SDPBackend

from diffloom.kernels import attention, choices, fused, low_precision, matmul
from diffloom.kernels.cpu import attention as cpp_attention
from diffloom.kernels.cpu import matmul as cpp
from diffloom.runtime.stock import Network

Kernel = Callable[..., Any]


@dataclass(frozen=True)
class IsChosen:
    """A test of whether the GPU kernel `name` has been chosen for an operation on the operands' device and dtype."""

    operation: str
    name: str
    supports: Callable[..., bool] | None = None
    """A further test that the operands must pass."""

    def __call__(self, *operands: Any) -> bool:
        first = _first_tensor(operands)
        dtype = operands[-1] if isinstance(operands[-1], torch.dtype) else first.dtype
        is_chosen = choices.winner(self.operation, first.device, dtype) == self.name
        return is_chosen and (self.supports is None or self.supports(*operands))


def _first_tensor(operands: Any) -> Tensor:
    return operands[0] if isinstance(operands[0], Tensor) else operands[0][0]


def _measured(
    operation: str, reference: Kernel, supports: Callable[..., bool] | None = None, **candidates: Kernel
) -> dict[str, list[tuple[Any, Any]]]:
    """Build the `TABLE` entry of a GPU operation whose kernel is chosen among `candidates` by measuring them."""
    entries = [(IsChosen(operation, name, supports), kernel) for name, kernel in candidates.items()]
    return {operation: [*entries, (None, reference)]}


_import_by_name = functools.cache(pkgutil.resolve_name)


def _launch(name: str, *operands: Any) -> Any:
    tensor = next(operand for operand in operands if isinstance(operand, Tensor | list))
    with torch.cuda.device_of(_first_tensor([tensor])):  # Triton launches on the current GPU.
        return _import_by_name(name)(*operands)


def _triton(name: str, *leading_arguments: str) -> Kernel:
    """Return the Triton kernel `module:function` from the `gpu` folder. Triton is imported when it first runs."""
    return functools.partial(_launch, f"diffloom.kernels.gpu.{name}", *leading_arguments)


_TRITON_MATMULS = {
    "triton": _triton("matmul:scaled_matmul", "small"),
    "triton_large": _triton("matmul:scaled_matmul", "large"),
}
TABLE: dict[str, list[tuple[Any, Any]]] = {
    "linear": [(cpp.supports, cpp.linear), (None, matmul.linear)],
    "convolution": [
        (
            lambda layer, image, weight, bias: matmul.is_3x3(layer) and cpp.supports(image, weight, bias),
            lambda layer, image, weight, bias: cpp.convolve(image, weight, bias, layer.stride[0]),
        ),
        (matmul.is_small_image, matmul.convolve_small_image),
        (None, matmul.convolve),
    ],
    "attention": [(cpp_attention.supports, cpp_attention.attend), (None, attention.attend_fused)],
    **_measured("normalize", fused.normalize, triton=_triton("norms:normalize")),
    **_measured("normalize_and_rotate", fused.normalize_and_rotate, triton=_triton("norms:normalize_and_rotate")),
    **_measured("activate", fused.activate, triton=_triton("activations:activate")),
    **_measured("transpose", low_precision.transpose, triton=_triton("matmul:transpose")),
    **_measured("int8_matmul", low_precision.scaled_matmul, None, **_TRITON_MATMULS),
    **_measured(
        "fp8_matmul", low_precision.scaled_matmul, None, **_TRITON_MATMULS, rowwise=low_precision.rowwise_matmul
    ),
}
"""For each operation, pairs of a test of the operands and the kernel that runs if they pass it."""
for _operation in ("gpu_attention", "gpu_attention_backward"):
    TABLE |= _measured(
        _operation,
        attention.Backend(),
        attention.is_like_measured,
        cudnn=functools.partial(attention.attend_preferring, SDPBackend.CUDNN_ATTENTION),
        flash=functools.partial(attention.attend_preferring, SDPBackend.FLASH_ATTENTION),
        flash_3=attention.Backend(AttentionBackendName("_flash_3")),
    )
for _kind in low_precision.CODES:
    TABLE |= _measured(
        f"{_kind}_quantize",
        functools.partial(low_precision.quantize_rows, _kind),
        triton=_triton("quantizing:quantize_rows", _kind),
    )
for _kind in low_precision.BLOCKS:
    TABLE |= _measured(
        f"{_kind}_quantize",
        functools.partial(low_precision.quantize_blocks, _kind),
        triton=_triton("quantizing:quantize_blocks", _kind),
    )
    TABLE |= _measured(
        f"{_kind}_matmul",
        functools.partial(low_precision.dequantizing_matmul, _kind),
        cublas=functools.partial(low_precision.block_matmul, _kind),
    )

_TRACEABLE: dict[str, Callable[..., Tensor]] = {
    "linear": F.linear,
    "convolution": lambda layer, *operands: layer._conv_forward(*operands),
    "attention": attention.attend_fused,
}


def kernels_of(operation: str) -> dict[str, Kernel]:
    """Return a GPU operation's candidate kernels by name, with the plain torch reference first."""
    *candidates, (_, reference) = TABLE[operation]
    return {choices.TORCH: reference} | {is_chosen.name: kernel for is_chosen, kernel in candidates}


def run_first_supported(operation: str, *operands: Any) -> Any:
    """Run the first of an operation's kernels that supports the operands."""
    *candidates, (_, reference) = TABLE[operation]
    for supports, kernel in candidates:
        if supports(*operands):
            return kernel(*operands)
    return reference(*operands)


def run(operation: str, *operands: Any) -> Tensor:
    """Compute "linear", "convolution" or "attention" with the best kernel, in a way that `torch.compile` can trace."""
    if not torch.compiler.is_compiling():
        return run_first_supported(operation, *operands)
    has_operator = operation != "convolution" and operands[0].is_cpu and not torch.is_grad_enabled()
    if has_operator and not torch.compiler.is_exporting():
        return getattr(torch.ops.diffloom, operation)(*operands)
    return _TRACEABLE[operation](*operands)


def run_fused(operation: str, *operands: Any) -> Any:
    """Compute a fused or quantized operation with the chosen kernel, without gradients.

    On a GPU, `torch.compile` gets the reference instead, to fuse with its neighbours. Matmuls keep the chosen kernel.
    """
    if not _first_tensor(operands).is_cuda:
        return run_first_supported(operation, *operands)
    if torch.compiler.is_compiling() and not operation.endswith("_matmul"):
        return TABLE[operation][-1][1](*operands)
    return getattr(torch.ops.diffloom, operation)(*operands)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute attention over [batch, tokens, heads, width]. Queries and keys may have a wider dtype than values."""
    return run("attention", query, key, value, mask)


def apply(layer: Network, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute the output of a linear layer or convolution with this weight and bias, without recording gradients."""
    if matmul.is_pointwise(layer):
        return matmul.by_position(layer, states, lambda tokens: run("linear", tokens, weight.flatten(1), bias))
    return run("convolution", layer, states, weight, bias)


def _run_contiguous(operation: str, *operands: Any) -> Any:
    result = run_first_supported(operation, *operands)
    return result.contiguous() if isinstance(result, Tensor) else result


def _define(operation: str, schema: str, device_kind: str, fake: Kernel | None = None) -> None:
    """Register an operation as a `torch.library` operator, which compiled graphs can call and profilers can see.

    `fake` returns an empty result of the right shape and dtype. By default, the reference is run on fake tensors.
    """
    name = f"diffloom::{operation}"
    torch.library.define(name, schema)
    torch.library.impl(name, device_kind, functools.partial(_run_contiguous, operation))
    torch.library.register_fake(name, fake or TABLE[operation][-1][1])


_define(
    "linear",
    "(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    "cpu",
    lambda x, weight, _: x.new_empty(*x.shape[:-1], len(weight)),
)
_define(
    "attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? mask) -> Tensor",
    "cpu",
    lambda q, k, v, _: v.new_empty(q.shape),
)
_define(
    "normalize",
    "(Tensor states, Tensor? weight, Tensor? scale, Tensor? shift, Tensor? gate, Tensor? residual, float eps, "
    "bool is_centred) -> Tensor",
    "cuda",
)
_define(
    "normalize_and_rotate",
    "(Tensor[] queries, Tensor[] keys, Tensor[] values, Tensor[] query_weights, Tensor[] key_weights, Tensor cos, "
    "Tensor sin, float eps) -> Tensor[]",
    "cuda",
)
_define("activate", "(Tensor states, Tensor? multiplier, Tensor? before, str kind) -> Tensor", "cuda")
_define("transpose", "(Tensor codes, ScalarType dtype) -> Tensor", "cuda")
for _kind in low_precision.CODES:
    _define(f"{_kind}_quantize", "(Tensor rows, Tensor? factors, Tensor? rotation) -> (Tensor, Tensor)", "cuda")
    _define(
        f"{_kind}_matmul",
        "(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scales, Tensor? bias, ScalarType dtype) -> Tensor",
        "cuda",
        lambda codes, _, weight, *rest: codes.new_empty(codes.shape[0], weight.shape[0], dtype=rest[-1]),
    )
for _kind in low_precision.BLOCKS:
    _define(f"{_kind}_quantize", "(Tensor rows) -> Tensor[]", "cuda")
    _define(
        f"{_kind}_matmul",
        "(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scales, ScalarType dtype) -> Tensor",
        "cuda",
        lambda codes, _, weight, __, dtype: codes.new_empty(
            codes.shape[0], weight.shape[0], dtype=low_precision.dtype_for_sums(dtype)
        ),
    )
