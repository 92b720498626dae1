"""The C++ kernels for ReLU linear attention over [batch, tokens, heads, 32], forward and backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffloom.kernels.cpu import library
from diffloom.kernels.cpu.arguments import LinearAttentionArguments

_WIDTH = 32


def supports(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether the C++ linear attention can run. It needs equal shapes, and heads of width 32."""
    return library.supports(query, key, value) and query.shape == key.shape == value.shape and key.shape[-1] == _WIDTH


def attend(query: Tensor, key: Tensor, value: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    """Compute ReLU linear attention. `total` sums the key-value state over the ranks that hold other tokens."""
    state = total(_SummarizeFunction.apply(key.contiguous(), value.contiguous()))
    return _ReadFunction.apply(query.contiguous(), state.contiguous())


def _run(kernel: str, first: Tensor, **others: Tensor) -> None:
    batch, tokens, heads, _ = first.shape
    library.run(f"{kernel}_state", first.dtype, LinearAttentionArguments(batch, tokens, heads, first, **others))


class _SummarizeFunction(torch.autograd.Function):
    """The first half of linear attention, which sums the keys and values into one small state for each head."""

    @staticmethod
    def forward(ctx: Any, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(key, value)
        state = key.new_empty(len(key), key.shape[2], _WIDTH + 1, _WIDTH, dtype=torch.float32)
        _run("summarise", key, second=value, state_result=state)
        return state

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        key, value = ctx.saved_tensors
        key_gradient = torch.empty_like(key)
        value_gradient = torch.empty_like(value)
        _run(
            "summarise_backward",
            key,
            second=value,
            state=gradient.contiguous(),
            first_result=key_gradient,
            second_result=value_gradient,
        )
        return key_gradient, value_gradient


class _ReadFunction(torch.autograd.Function):
    """The second half of linear attention, which computes each query's output from the key-value state."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, state: Tensor) -> Tensor:
        ctx.save_for_backward(query, state)
        output = torch.empty_like(query)
        _run("read", query, state=state, first_result=output)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        query, state = ctx.saved_tensors
        query_gradient = torch.empty_like(query)
        state_gradient = torch.empty_like(state)
        _run(
            "read_backward",
            query,
            second=gradient.contiguous(),
            state=state,
            state_result=state_gradient,
            first_result=query_gradient,
        )
        return query_gradient, state_gradient
