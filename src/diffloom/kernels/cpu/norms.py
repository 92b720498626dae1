"""The C++ kernels for RMS and group norms. They compute no gradients for the norm's weight and bias."""

from typing import Any

import torch
from torch import Tensor

from diffloom.kernels.cpu import library
from diffloom.kernels.cpu.arguments import GroupNormArguments, RmsNormArguments
from diffloom.runtime.stock import Network


def supports(states: Tensor, width: int, *parameters: Tensor | None) -> bool:
    """Return whether a C++ norm can run. Its weight and bias must be frozen, contiguous vectors of size `width`."""
    given = [parameter for parameter in parameters if parameter is not None]
    is_trained = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in given)
    are_vectors = (parameter.shape == (width,) and parameter.is_contiguous() for parameter in given)
    return library.supports(states, *given) and not is_trained and all(are_vectors)


def rms_norm(states: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rope: Tensor | None) -> Tensor:
    """Apply an RMS norm over the last dimension, and then an optional rotary embedding.

    `rope` is a complex tensor of shape [tokens, width / 2], and needs `states` to be [batch, tokens, heads, width].
    """
    if rope is not None and (rope.shape != (states.shape[1], states.shape[3] / 2) or rope.dtype != torch.complex64):
        raise RuntimeError(f"a rotary embedding of shape {rope.shape} does not fit tokens of shape {states.shape}")
    return _RmsNormFunction.apply(states.contiguous(), weight, bias, None if rope is None else rope.contiguous(), eps)


def rms_norm_in_place(states: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Apply an RMS norm in place, without recording gradients."""
    states = states.contiguous()
    return _run(states, weight, bias, eps, result=states)


def _run(
    states: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    rope: Tensor | None = None,
    gradient: Tensor | None = None,
    result: Tensor | None = None,
) -> Tensor:
    """Run the RMS norm kernel forward, or backward if it is given the output's `gradient`."""
    tokens, heads = (1, 1) if rope is None else states.shape[1:3]
    rows = states.shape[:-1].numel()
    result = states.new_empty(states.shape) if result is None else result
    arguments = RmsNormArguments(
        rows, tokens, heads, states.shape[-1], eps, states, weight, bias, rope, gradient, result
    )
    library.run("rms_norm", states.dtype, arguments)
    return result


class _RmsNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Any, bias: Any, rope: Any, eps: float) -> Tensor:
        ctx.save_for_backward(states, weight, rope)
        ctx.eps = eps
        return _run(states, weight, bias, eps, rope=rope)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, rope = ctx.saved_tensors
        return _run(states, weight, None, ctx.eps, rope=rope, gradient=gradient.contiguous()), None, None, None, None


def group_norm_and_silu(image: Tensor, norm: Network) -> Tensor:
    """Apply a group norm and a SiLU in one kernel, without recording gradients."""
    channels_last = image.movedim(1, -1).contiguous()
    arguments = GroupNormArguments(
        batch=len(image),
        pixels=image.shape[2:].numel(),
        channels=image.shape[1],
        groups=norm.num_groups,
        eps=norm.eps,
        input=channels_last,
        weight=norm.weight,
        bias=norm.bias,
        result=torch.empty_like(channels_last),
    )
    library.run("group_norm_and_silu", image.dtype, arguments)
    return arguments.result.movedim(-1, 1)
