"""The C++ kernel for softmax attention over [batch, tokens, heads, width], forward and backward."""

from typing import Any

import torch
from torch import Tensor

from diffloom.kernels.cpu import library
from diffloom.kernels.cpu.arguments import AttentionArguments, Operand

# The kernel rounds the number of queries up to a whole block, which adds fewer than this many.
_MAX_QUERY_PADDING = 64


def supports(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Return whether the C++ attention kernel can run. It takes only additive masks over the keys."""
    batch, keys, heads, width = key.shape
    is_mask_ok = mask is None or (
        mask.shape == (batch, 1, 1, keys) and mask.is_floating_point() and not mask.requires_grad
    )
    shapes_fit = key.shape == value.shape and query.shape == (batch, query.shape[1], heads, width) and width % 4 == 0
    return is_mask_ok and shapes_fit and library.supports(value)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Compute softmax attention with the C++ kernel, in the dtype of the values."""
    bias = None if mask is None else mask.float().contiguous()
    return _AttentionFunction.apply(*(_dense_rows(tensor.to(value.dtype)) for tensor in (query, key, value)), bias)


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _run(kernel: str, bias: Tensor | None, log_sums: Tensor, query: Tensor, key: Tensor, *others: Tensor) -> None:
    batch, queries, heads, width = query.shape
    operands = (Operand(tensor, *tensor.stride()[:3]) for tensor in (query, key, *others))
    arguments = AttentionArguments(batch, heads, queries, key.shape[1], width, bias, log_sums, *operands)
    library.run(kernel, query.dtype, arguments)


class _AttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        batch, queries, heads, _ = query.shape
        output = query.new_empty(query.shape)
        log_sums = query.new_empty(batch, heads, queries + _MAX_QUERY_PADDING, dtype=torch.float32)
        _run("attend", bias, log_sums, query, key, value, output)
        ctx.save_for_backward(bias, log_sums, query, key, value, output)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        bias, log_sums, query, key, value, output = ctx.saved_tensors
        gradients = [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]
        _run("attend_backward", bias, log_sums, query, key, value, output, _dense_rows(gradient), *gradients)
        return *gradients, None
