"""The C++ kernel for SiLU and GELU, optionally gated, forward and backward."""

import math
from typing import Any

import torch
from torch import Tensor

from diffloom.kernels.cpu import library
from diffloom.kernels.cpu.arguments import ActivationArguments

# Each activation is computed as x · sigmoid(a x + b x³ + c x⁵), with these values of a, b and c.
# For the exact GELU they are a fit, whose sigmoid is within 4e-5, and only the bf16 kernel uses them.
_COEFFICIENTS = {
    "silu": (1.0, 0.0, 0.0),
    "gelu": (1.5952552, 0.0738511, -0.00068235),
    "gelu_tanh": (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715, 0.0),
}


def activate(states: Tensor, kind: str, *, is_gated: bool, in_place: bool) -> Tensor:
    """Apply an activation. If `is_gated`, return the first half of the channels times the activated second half."""
    states = states.contiguous()
    if torch.is_grad_enabled():
        return _ActivationFunction.apply(states, kind, is_gated)
    return _run(kind, is_gated, states, result=states if in_place else None)


def _run(
    kind: str, is_gated: bool, states: Tensor, gradient: Tensor | None = None, result: Tensor | None = None
) -> Tensor:
    """Run the activation kernel forward, or backward if it is given the output's `gradient`."""
    width = states.shape[-1] // 2 if is_gated else states.shape[-1]
    if result is None:
        result = states.new_empty(*states.shape[:-1], width)
    arguments = ActivationArguments(
        states.shape[:-1].numel(),
        width,
        is_gated,
        *_COEFFICIENTS[kind],
        is_exact_gelu=kind == "gelu",
        input=states,
        gradient=gradient,
        result=result,
    )
    library.run("activate", states.dtype, arguments)
    return result


class _ActivationFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, kind: str, is_gated: bool) -> Tensor:
        ctx.save_for_backward(states)
        ctx.kind = kind
        ctx.is_gated = is_gated
        return _run(kind, is_gated, states)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (states,) = ctx.saved_tensors
        return _run(ctx.kind, ctx.is_gated, states, gradient.contiguous(), torch.empty_like(states)), None, None
