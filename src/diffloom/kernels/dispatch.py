"""Which kernel computes each costly operation: the first in its list that takes the operands.

The last in each list is the reference, in plain torch. A C++ kernel takes whatever it can. A GPU's kernel takes
operands only after `measuring.py` has found it right and fastest on that GPU.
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

from diffloom.kernels import attention, choices, fused, narrow, products, winograd
from diffloom.kernels.cpu import attention as cpp_attention
from diffloom.kernels.cpu import products as cpp
from diffloom.runtime.stock import Network

Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Chosen:
    """Takes an operation's operands if this candidate has been chosen for their device and dtype."""

    operation: str
    name: str
    suits: Callable[..., bool] | None = None

    def __call__(self, *operands: Any) -> bool:
        first = _first_tensor(operands)
        dtype = operands[-1] if isinstance(operands[-1], torch.dtype) else first.dtype
        is_chosen = choices.winner(self.operation, first.device, dtype) == self.name
        return is_chosen and (self.suits is None or self.suits(*operands))


def _first_tensor(operands: Any) -> Tensor:
    return operands[0] if isinstance(operands[0], Tensor) else operands[0][0]


def _measured(
    operation: str, reference: Kernel, suits: Callable[..., bool] | None = None, **candidates: Kernel
) -> dict[str, list[tuple[Any, Any]]]:
    """Return the table's entry for an operation whose kernel is chosen by measurement."""
    entries: list[tuple[Any, Any]] = [(Chosen(operation, name, suits), each) for name, each in candidates.items()]
    return {operation: [*entries, (None, reference)]}


@functools.cache
def _import_launcher(name: str) -> Kernel:
    return pkgutil.resolve_name(f"diffloom.kernels.gpu.{name}")


def _launch(name: str, *operands: Any) -> Any:
    tensor = next(each for each in operands if isinstance(each, Tensor | list))
    with torch.cuda.device_of(_first_tensor([tensor])):  # Triton launches on the current GPU.
        return _import_launcher(name)(*operands)


def _triton(name: str, *fixed: str) -> Kernel:
    """Return a Triton kernel by its `module:function`. Triton is imported when the kernel first runs."""
    return functools.partial(_launch, name, *fixed)


TABLE: dict[str, list[tuple[Any, Any]]] = {
    "linear": [(cpp.takes, cpp.linear), (None, products.linear)],
    "convolution": [
        (
            lambda layer, *operands: products.is_3x3(layer) and cpp.takes(*operands),
            lambda layer, *operands: cpp.convolve(operands[0], operands[1], operands[2], layer.stride[0]),
        ),
        (products.suits_winograd, lambda layer, *operands: winograd.convolve(*operands)),
        (products.is_small, products.convolve_small),
        (None, products.convolve),
    ],
    "attention": [
        (cpp_attention.takes, cpp_attention.attend),
        (None, attention.attend_fused),
    ],
}
for _operation in ("gpu_attention", "gpu_attention_backward"):
    TABLE |= _measured(
        _operation,
        attention.Backend(),
        attention.is_like_measured,
        cudnn=functools.partial(attention.attend_preferring, SDPBackend.CUDNN_ATTENTION),
        flash=functools.partial(attention.attend_preferring, SDPBackend.FLASH_ATTENTION),
        flash_3=attention.Backend(AttentionBackendName("_flash_3")),
    )
TABLE |= _measured("normalize", fused.normalize, triton=_triton("norms:normalize"))
TABLE |= _measured("normalize_and_rotate", fused.normalize_and_rotate, triton=_triton("norms:normalize_and_rotate"))
TABLE |= _measured("activate", fused.activate, triton=_triton("activations:activate"))
TABLE |= _measured("transpose", narrow.transpose, triton=_triton("matmul:transpose"))
_MATMULS = {
    "triton": _triton("matmul:scaled_matmul", "small"),
    "triton_large": _triton("matmul:scaled_matmul", "large"),
}
TABLE |= _measured("int8_matmul", narrow.scaled_matmul, None, **_MATMULS)
TABLE |= _measured("fp8_matmul", narrow.scaled_matmul, None, **_MATMULS, rowwise=narrow.rowwise_matmul)
for _kind in narrow.CODES:
    TABLE |= _measured(
        f"{_kind}_quantize",
        functools.partial(narrow.quantize_rows, _kind),
        triton=_triton("quantizing:quantize_rows", _kind),
    )
for _kind in narrow.BLOCKS:
    TABLE |= _measured(
        f"{_kind}_quantize",
        functools.partial(narrow.quantize_blocks, _kind),
        triton=_triton("quantizing:quantize_blocks", _kind),
    )
    TABLE |= _measured(
        f"{_kind}_matmul",
        functools.partial(narrow.unpacking_matmul, _kind),
        cublas=functools.partial(narrow.block_matmul, _kind),
    )

_TRACEABLE: dict[str, Callable[..., Tensor]] = {
    "linear": F.linear,
    "convolution": lambda layer, *operands: layer._conv_forward(*operands),
    "attention": attention.attend_fused,
}


def kernels_of(operation: str) -> dict[str, Kernel]:
    """Return the kernels of a measured operation by their names, with the reference first."""
    *candidates, (_, reference) = TABLE[operation]
    return {choices.TORCH: reference} | {takes.name: kernel for takes, kernel in candidates}


def first_that_takes(operation: str, *operands: Any) -> Any:
    """Run the first of an operation's kernels that takes the operands."""
    *special, (_, general) = TABLE[operation]
    for takes, kernel in special:
        if takes(*operands):
            return kernel(*operands)
    return general(*operands)


def run(operation: str, *operands: Any) -> Tensor:
    """Compute a linear layer, a convolution or attention."""
    if torch.compiler.is_compiling():
        is_ours = operation != "convolution" and operands[0].is_cpu and not torch.is_grad_enabled()
        if is_ours and not torch.compiler.is_exporting():
            return getattr(torch.ops.diffloom, operation)(*operands)
        return _TRACEABLE[operation](*operands)
    return first_that_takes(operation, *operands)


def run_fused(operation: str, *operands: Any) -> Any:
    """Compute a fused or quantized operation, without gradients.

    The compiler gets the reference, which it fuses with its neighbours. Only a GPU's matmuls stay the measured ones.
    """
    if not _first_tensor(operands).is_cuda:
        return first_that_takes(operation, *operands)
    if torch.compiler.is_compiling() and not operation.endswith("_matmul"):
        return TABLE[operation][-1][1](*operands)
    return getattr(torch.ops.diffloom, operation)(*operands)


def _run_densely(operation: str, *operands: Any) -> Any:
    result = first_that_takes(operation, *operands)
    return result.contiguous() if isinstance(result, Tensor) else result


def _define(operation: str, schema: str, device_kind: str, blank: Kernel | None = None) -> None:
    """Make an operation an operator of torch's, which compiled graphs can call and profilers can see.

    `blank` returns an empty result of the right form. By default the reference does, as it runs on fake tensors.
    """
    name = f"diffloom::{operation}"
    torch.library.define(name, schema)
    torch.library.impl(name, device_kind, functools.partial(_run_densely, operation))
    torch.library.register_fake(name, blank or TABLE[operation][-1][1])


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
for _kind in narrow.CODES:
    _define(f"{_kind}_quantize", "(Tensor rows, Tensor? factors, Tensor? rotation) -> (Tensor, Tensor)", "cuda")
    _define(
        f"{_kind}_matmul",
        "(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scales, Tensor? bias, ScalarType dtype) -> Tensor",
        "cuda",
        lambda codes, _, weight, *rest: codes.new_empty(codes.shape[0], weight.shape[0], dtype=rest[-1]),
    )
for _kind in narrow.BLOCKS:
    _define(f"{_kind}_quantize", "(Tensor rows) -> Tensor[]", "cuda")
    _define(
        f"{_kind}_matmul",
        "(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scales, ScalarType dtype) -> Tensor",
        "cuda",
        lambda codes, _, weight, __, dtype: codes.new_empty(
            codes.shape[0], weight.shape[0], dtype=narrow.dtype_for_sums(dtype)
        ),
    )


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attention over [batch, tokens, heads, width]. Queries and keys may be more precise than values."""
    return run("attention", query, key, value, mask)


def apply(layer: Network, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The layer's output with these weights. It records no gradient."""
    if products.is_pointwise(layer):
        return products.by_position(layer, states, lambda rows: run("linear", rows, weight.flatten(1), bias))
    return run("convolution", layer, states, weight, bias)
