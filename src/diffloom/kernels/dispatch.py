"""Which kernel computes each costly operation: the first in its list that takes the operands."""

from typing import Any

from torch import Tensor

from diffloom.kernels import attention, products, winograd
from diffloom.kernels.cpu import attention as cpp_attention
from diffloom.kernels.cpu import products as cpp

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


def run(operation: str, *operands: Any) -> Tensor:
    *special, (_, general) = TABLE[operation]
    for takes, kernel in special:
        if takes(*operands):
            return kernel(*operands)
    return general(*operands)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attention over [batch, tokens, heads, width]. Queries and keys may be more precise than values."""
    return run("attention", query, key, value, mask)


def apply(layer: products.Layer, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The layer's output with these weights. It records no gradient."""
    if products.is_pointwise(layer):
        return products.by_position(layer, states, lambda rows: run("linear", rows, weight.flatten(1), bias))
    return run("convolution", layer, states, weight, bias)
