"""Attention over [batch, tokens, heads, width], forward and backward."""

from typing import Any

import torch
from torch import Tensor

from diffloom.kernels.cpu import library
from diffloom.kernels.cpu.arguments import Attention, Operand

_MOST_PADDING = 64


def takes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """A mask must be a bias by key."""
    batch, keys, heads, width = key.shape
    is_by_key = mask is None or (mask.shape == (batch, 1, 1, keys) and mask.is_floating_point())
    is_even = key.shape == value.shape and query.shape == (batch, query.shape[1], heads, width) and width % 4 == 0
    return is_by_key and is_even and not (mask is not None and mask.requires_grad) and library.takes(value)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    bias = None if mask is None else mask.float().contiguous()
    return _Attention.apply(*(_dense_rows(each.to(value.dtype)) for each in (query, key, value)), bias)


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _run(kernel: str, bias: Tensor | None, log_sums: Tensor, *operands: Tensor) -> None:
    (batch, queries, heads, width), keys = operands[0].shape, operands[1].shape[1]
    described = (Operand(each, *each.stride()[:3]) for each in operands)
    library.run(kernel, operands[0].dtype, Attention(batch, heads, queries, keys, width, bias, log_sums, *described))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        batch, queries, heads, _ = query.shape
        output = query.new_empty(query.shape)
        log_sums = query.new_empty(batch, heads, queries + _MOST_PADDING, dtype=torch.float32)
        _run("attend", bias, log_sums, query, key, value, output)
        ctx.save_for_backward(bias, log_sums, query, key, value, output)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        bias, log_sums, *operands = ctx.saved_tensors
        gradients = [each.new_empty(each.shape) for each in operands[:3]]
        _run("attend_backward", bias, log_sums, *operands, _dense_rows(gradient), *gradients)
        return *gradients, None
