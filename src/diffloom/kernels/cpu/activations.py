"""Activations, gated or not, over the last dimension."""

import math
from typing import Any

import torch
from torch import Tensor

from diffloom.kernels.cpu import library
from diffloom.kernels.cpu.arguments import Activation

# a, b and c of x · sigmoid(a x + b x³ + c x⁵). Those of the exact GELU are a fit, whose sigmoid is within 4e-5.
# That is for bf16 only.
_COEFFICIENTS = {
    "silu": (1.0, 0.0, 0.0),
    "gelu": (1.5952552, 0.0738511, -0.00068235),
    "gelu_tanh": (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715, 0.0),
}


def activate(states: Tensor, kind: str, *, is_gated: bool, in_place: bool) -> Tensor:
    if torch.is_grad_enabled():
        return _Activation.apply(states.contiguous(), kind, is_gated)
    states = states.contiguous()
    return _run(kind, is_gated, states, None, states if in_place else _blank_output(states, is_gated))


def _blank_output(states: Tensor, is_gated: bool) -> Tensor:
    return states.new_empty(*states.shape[:-1], states.shape[-1] // (1 + is_gated))


def _run(kind: str, is_gated: bool, states: Tensor, gradient: Tensor | None, result: Tensor) -> Tensor:
    sizes = states.shape[:-1].numel(), states.shape[-1] // (1 + is_gated)
    library.run(
        "activate",
        states.dtype,
        Activation(*sizes, is_gated, *_COEFFICIENTS[kind], kind == "gelu", states, gradient, result),
    )
    return result


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, kind: str, is_gated: bool) -> Tensor:
        ctx.save_for_backward(states)
        ctx.form = kind, is_gated
        return _run(kind, is_gated, states, None, _blank_output(states, is_gated))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (states,), (kind, is_gated) = ctx.saved_tensors, ctx.form
        return _run(kind, is_gated, states, gradient.contiguous(), torch.empty_like(states)), None, None
