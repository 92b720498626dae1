"""ReLU linear attention over [batch, tokens, heads, 32]."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffloom.kernels.cpu import library

_WIDTH = 32


def takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return library.takes(query, key, value) and query.shape == key.shape == value.shape and key.shape[-1] == _WIDTH


def attend(query: Tensor, key: Tensor, value: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    state = total(_Summary.apply(key.contiguous(), value.contiguous()))
    return _Reading.apply(query.contiguous(), state.contiguous())


class _Summary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(key, value)
        state = key.new_empty(len(key), key.shape[2], _WIDTH + 1, _WIDTH, dtype=torch.float32)
        library.run("summarise_state", *key.shape[:3], key, value, None, state)
        return state

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        key, value = ctx.saved_tensors
        gradients = torch.empty_like(key), torch.empty_like(value)
        library.run("summarise_backward_state", *key.shape[:3], key, value, gradient.contiguous(), None, *gradients)
        return gradients


class _Reading(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, state: Tensor) -> Tensor:
        ctx.save_for_backward(query, state)
        library.run("read_state", *query.shape[:3], query, None, state, None, output := torch.empty_like(query))
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        query, state = ctx.saved_tensors
        of_query, of_state = torch.empty_like(query), torch.empty_like(state)
        library.run("read_backward_state", *query.shape[:3], query, gradient.contiguous(), state, of_state, of_query)
        return of_query, of_state
