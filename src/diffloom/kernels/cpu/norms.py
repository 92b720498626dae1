"""Norms whose weights do not learn."""

from typing import Any

import torch
from torch import Tensor

from diffloom.kernels.cpu import library
from diffloom.kernels.cpu.arguments import Groups, RootMeanSquare
from diffloom.runtime.stock import Network


def takes(states: Tensor, width: int, *weights: Tensor | None) -> bool:
    given = [each for each in weights if each is not None]
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in given)
    return (
        library.takes(states, *given) and not learns and all(e.shape == (width,) and e.is_contiguous() for e in given)
    )


def rms_norm(states: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rope: Tensor | None) -> Tensor:
    """`rope` is complex, [tokens, width / 2], and rotates pairs of channels in [batch, tokens, heads, width]."""
    if rope is not None and (rope.shape != (states.shape[1], states.shape[3] / 2) or rope.dtype != torch.complex64):
        raise RuntimeError(f"positions of the shape {rope.shape} do not fit tokens of the shape {states.shape}")
    return _RootMeanSquare.apply(states.contiguous(), weight, bias, None if rope is None else rope.contiguous(), eps)


def rms_norm_in_place(states: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Apply an RMS norm in place, recording no gradient."""
    return _run(dense := states.contiguous(), weight, bias, None, None, eps, dense)


def _run(
    states: Tensor, weight: Any, bias: Any, rope: Any, gradient: Tensor | None, eps: float, result: Tensor | None = None
) -> Tensor:
    tokens, heads = (1, 1) if rope is None else states.shape[1:3]
    sizes = states.shape[:-1].numel(), tokens, heads, states.shape[-1]
    result = states.new_empty(states.shape) if result is None else result
    library.run("rms_norm", states.dtype, RootMeanSquare(*sizes, eps, states, weight, bias, rope, gradient, result))
    return result


class _RootMeanSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Any, bias: Any, rope: Any, eps: float) -> Tensor:
        ctx.save_for_backward(states, weight, rope)
        ctx.eps = eps
        return _run(states, weight, bias, rope, None, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, rope = ctx.saved_tensors
        return _run(states, weight, None, rope, gradient.contiguous(), ctx.eps), None, None, None, None


def group_norm_and_silu(image: Tensor, norm: Network) -> Tensor:
    """Apply a group norm and SiLU, recording no gradient."""
    pixels = image.movedim(1, -1).contiguous()
    sizes, result = (len(image), image.shape[2:].numel(), image.shape[1]), torch.empty_like(pixels)
    arguments = Groups(*sizes, norm.num_groups, norm.eps, pixels, norm.weight, norm.bias, result)
    library.run("group_norm_and_silu", image.dtype, arguments)
    return result.movedim(-1, 1)
