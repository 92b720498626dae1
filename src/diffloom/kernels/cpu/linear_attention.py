"""ReLU linear attention over [batch, tokens, heads, 32]."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffloom.kernels.cpu import library
from diffloom.kernels.cpu.arguments import LinearAttention

_WIDTH = 32


def takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return library.takes(query, key, value) and query.shape == key.shape == value.shape and key.shape[-1] == _WIDTH


def attend(query: Tensor, key: Tensor, value: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    state = total(_Summary.apply(key.contiguous(), value.contiguous()))
    return _Reading.apply(query.contiguous(), state.contiguous())


def _run(kernel: str, first: Tensor, **others: Tensor) -> None:
    batch, tokens, heads, _ = first.shape
    library.run(f"{kernel}_state", first.dtype, LinearAttention(batch, tokens, heads, first, **others))


class _Summary(torch.autograd.Function):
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
        of_key, of_value = torch.empty_like(key), torch.empty_like(value)
        _run(
            "summarise_backward",
            key,
            second=value,
            state=gradient.contiguous(),
            first_result=of_key,
            second_result=of_value,
        )
        return of_key, of_value


class _Reading(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, state: Tensor) -> Tensor:
        ctx.save_for_backward(query, state)
        _run("read", query, state=state, first_result=(output := torch.empty_like(query)))
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        query, state = ctx.saved_tensors
        of_query, of_state = torch.empty_like(query), torch.empty_like(state)
        _run(
            "read_backward",
            query,
            second=gradient.contiguous(),
            state=state,
            state_result=of_state,
            first_result=of_query,
        )
        return of_query, of_state
