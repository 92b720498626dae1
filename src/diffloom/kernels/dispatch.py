"""Which kernel computes each costly operation: the first in its list that takes the operands."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.kernels import attention, products, winograd
from diffloom.kernels.cpu import attention as cpp_attention
from diffloom.kernels.cpu import products as cpp
from diffloom.runtime.stock import Network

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
_TRACEABLE: dict[str, Callable[..., Tensor]] = {
    "linear": F.linear,
    "convolution": lambda layer, *operands: layer._conv_forward(*operands),
    "attention": attention.attend_fused,
}


def run(operation: str, *operands: Any) -> Tensor:
    if torch.compiler.is_compiling():
        is_ours = operation != "convolution" and operands[0].is_cpu and not torch.is_grad_enabled()
        if is_ours and not torch.compiler.is_exporting():
            return getattr(torch.ops.diffloom, operation)(*operands)
        return _TRACEABLE[operation](*operands)
    *special, (_, general) = TABLE[operation]
    for takes, kernel in special:
        if takes(*operands):
            return kernel(*operands)
    return general(*operands)


def _run_densely(operation: str, *operands: Tensor | None) -> Tensor:
    return run(operation, *operands).contiguous()


# As operators of torch's, the CPU's kernels can be called from a compiled graph, which cannot trace into them.
for _name, _schema, _blank in (
    ("linear", "Tensor x, Tensor weight, Tensor? bias", lambda x, weight, _: x.new_empty(*x.shape[:-1], len(weight))),
    ("attention", "Tensor q, Tensor k, Tensor v, Tensor? mask", lambda q, k, v, _: v.new_empty(q.shape)),
):
    torch.library.define(f"diffloom::{_name}", f"({_schema}) -> Tensor")
    torch.library.impl(f"diffloom::{_name}", "cpu", functools.partial(_run_densely, _name))
    torch.library.register_fake(f"diffloom::{_name}", _blank)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attention over [batch, tokens, heads, width]. Queries and keys may be more precise than values."""
    return run("attention", query, key, value, mask)


def apply(layer: Network, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The layer's output with these weights. It records no gradient."""
    if products.is_pointwise(layer):
        return products.by_position(layer, states, lambda rows: run("linear", rows, weight.flatten(1), bias))
    return run("convolution", layer, states, weight, bias)
