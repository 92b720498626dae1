"""Plain torch references of the fused norms and activations.

They define what the Triton kernels compute, and run wherever those have not been chosen.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def normalize(
    states: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    gate: Tensor | None,
    residual: Tensor | None,
    eps: float,
    is_centred: bool,
) -> Tensor:
    """Return `residual + gate * (norm(states) * weight * (1 + scale) + shift)`, without the terms that are None.

    The norm is a layer norm if `is_centred`, and otherwise an RMS norm. `states` has the shape [batch, tokens, width].
    """
    norm = F.layer_norm if is_centred else F.rms_norm
    output = norm(states, states.shape[-1:], None if weight is None else weight.to(states.dtype), eps=eps)
    if scale is not None:
        output = output * (1 + scale)
    if shift is not None:
        output = output + shift
    if gate is not None:
        output = output * gate
    if residual is not None:
        output = output + residual
    return output.to(states.dtype)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply a rotary embedding to [batch, tokens, heads, width]. `cos` and `sin` end in [tokens, width / 2]."""
    cos = cos.unsqueeze(-2)
    sin = sin.unsqueeze(-2)
    real, imaginary = states.float().reshape(*states.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], -1).flatten(3).to(states.dtype)


def normalize_and_rotate(
    queries: Sequence[Tensor],
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    query_weights: Sequence[Tensor],
    key_weights: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    eps: float,
) -> list[Tensor]:
    """Concatenate the tokens of several streams, and apply an RMS norm and a rotary embedding to queries and keys.

    Each stream, such as text or image, is [batch, tokens, heads, width]. Empty `values` are left out of the result.
    """
    outputs = []
    for streams, weights in ((queries, query_weights), (keys, key_weights)):
        normalized = [
            F.rms_norm(stream, stream.shape[-1:], weight.to(stream.dtype), eps).to(stream.dtype)
            for stream, weight in zip(streams, weights, strict=True)
        ]
        outputs.append(rotate(torch.cat(normalized, 1), cos, sin))
    return [*outputs, torch.cat(list(values), 1)] if values else outputs


def activate(states: Tensor, multiplier: Tensor | None, before: Tensor | None, kind: str) -> Tensor:
    """Return `cat([before, activation(states) * multiplier], -1)`, without the terms that are None."""
    output = ACTIVATIONS[kind](states)
    if multiplier is not None:
        output = output * multiplier
    return output if before is None else torch.cat([before, output], -1)
