"""Attention over text and image tokens together, with normalised and rotated queries and keys."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffloom.kernels import choices, fused
from diffloom.kernels.attention import Kernel
from diffloom.kernels.cpu import norms
from diffloom.kernels.dispatch import run_fused
from diffloom.layers.layer import may_bypass
from diffloom.optimize.projections import project_together
from diffloom.runtime.stock import Network
from diffloom.spec.parts.attention import QKV, project_out

Rope = tuple[Tensor, Tensor]
"""The cosines and sines that turn each pair of channels: [tokens, width / 2], or with rows before that."""
TEXT_QKV = "add_q_proj", "add_k_proj", "add_v_proj"


def rope_of_tables(tables: Sequence[Tensor] | None) -> Rope | None:
    """Make the rope from diffusers' real tables, which hold each value twice."""
    return None if tables is None else (tables[0][:, ::2], tables[1][:, ::2])


def as_real(table: Tensor) -> Tensor:
    """Return each real part and then its imaginary one, for a device without complex numbers."""
    return torch.view_as_real(table).flatten(-2) if table.is_complex() else table


def rope_of_complex(*streams: Tensor) -> Rope:
    """Make the rope from complex tables, or from those of `as_real`."""
    tables = [as_real(each).unflatten(-1, (-1, 2)) for each in streams]
    turns = torch.cat(tables, -3) if len(tables) > 1 else tables[0]
    return turns[..., 0], turns[..., 1]


def bias_by_key(is_seen: Tensor | None, like: Tensor) -> Tensor | None:
    """A mask of tokens in the form that every kernel takes."""
    if is_seen is None:
        return None
    is_seen = is_seen.reshape(len(is_seen), 1, 1, -1)
    return like.new_zeros(is_seen.shape).masked_fill(is_seen.logical_not(), torch.finfo(like.dtype).min / 2)


class JointAttention:
    """The processor of a block in which text and image have layers of their own, or come joined."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def __call__(
        self,
        attn: Network,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Sequence[Tensor] | None = None,
    ) -> Any:
        return self.attend(attn, hidden_states, encoder_hidden_states, attention_mask, rope_of_tables(image_rotary_emb))

    def attend(self, attn: Network, image: Tensor, text: Tensor | None, mask: Tensor | None, rope: Rope | None) -> Any:
        streams = [(image, QKV, attn.norm_q, attn.norm_k)]
        if text is not None:
            streams.insert(0, (text, TEXT_QKV, attn.norm_added_q, attn.norm_added_k))
        heads = [
            Heads(*(in_heads(each, norm_q) for each in project_together(attn, names, states)), norm_q, norm_k)  # type: ignore[call-arg]
            for states, names, norm_q, norm_k in streams
        ]
        mixed = self.kernel(*attention_inputs(heads, rope), mask)
        if text is None:
            return mixed.flatten(2)
        text_part, image_part = mixed.split([text.shape[1], image.shape[1]], 1)
        return project_out(attn, image_part), attn.to_add_out(text_part.flatten(2))


class Heads(NamedTuple):
    """One stream's projections, each [batch, tokens, heads, width], and the RMS norms of the first two."""

    query: Tensor
    key: Tensor
    value: Tensor
    query_norm: Any
    key_norm: Any


def attention_inputs(streams: Sequence[Heads], rope: Rope | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries, keys and values of all streams' tokens, with the queries and keys normalized and rotated."""
    queries, keys, values, query_norms, key_norms = (list(each) for each in zip(*streams, strict=True))
    if rope is not None and _may_fuse(queries[0], [*query_norms, *key_norms]):
        gains = [*map(gain_of, query_norms)], [*map(gain_of, key_norms)]
        to_join = values if len(values) > 1 else []
        query, key, *joined = run_fused("normalize_and_rotate", queries, keys, to_join, *gains, *rope, key_norms[0].eps)
        return query, key, joined[0] if joined else values[0]
    query = normalise_and_rotate(list(zip(queries, query_norms, strict=True)), rope)
    key = normalise_and_rotate(list(zip(keys, key_norms, strict=True)), rope)
    return query, key, torch.cat(values, 1) if len(values) > 1 else values[0]


def _may_fuse(query: Tensor, rms_norms: Sequence[Network]) -> bool:
    if not choices.fuses("normalize_and_rotate", query):
        return False
    return all(may_bypass(norm, nn.Module) and norm.eps == rms_norms[0].eps for norm in rms_norms)


def gain_of(norm: Network) -> Tensor:
    """Return what an RMS norm multiplies by, which for some is 1 more than their weight."""
    return getattr(norm, "gain", norm.weight)


def in_heads(states: Tensor, norm: Network) -> Tensor:
    """The heads' norm knows their width, which a tensor split leaves as it is."""
    (width,) = getattr(norm, "normalized_shape", None) or norm.dim
    return states.unflatten(-1, (states.shape[-1] // width, width))


def normalise_and_rotate(parts: Sequence[tuple[Tensor, Any]], rope: Rope | None) -> Tensor:
    """Joins streams of [batch, tokens, heads, width], each with its RMS norm."""
    first = parts[0][0]
    # The faster ways do not call the norms, and DeepSpeed gathers their weights in hooks.
    is_watched = torch.jit.is_tracing() or torch.compiler.is_compiling() or any(n._forward_pre_hooks for _, n in parts)
    if rope is None or not (first.is_cpu or first.is_cuda) or is_watched:
        return _normalised(parts) if rope is None else fused.rotate(_normalised(parts), *rope)
    angles = _as_complex(*rope)
    if first.is_cuda:  # As complex numbers, rotating takes three kernels and not nine.
        return _rotate_as_complex(_normalised(parts), angles).to(first.dtype)
    lengths, gains = [tensor.shape[1] for tensor, _ in parts], [gain_of(norm) for _, norm in parts]
    if all(lengths) and all(norms.takes(first, first.shape[-1], gain) for gain in gains):
        streams = zip(parts, gains, angles.split(lengths, -2), strict=True)
        rotated = [_in_cpp(tensor, gain, norm.eps, own) for (tensor, norm), gain, own in streams]
        return torch.cat(rotated, 1) if len(rotated) > 1 else rotated[0]
    if torch.is_grad_enabled():
        return _rotate_as_complex(_normalised(parts), angles)
    # In place on one fp32 buffer: the stock steps allocate and pass over it about ten times.
    joined = torch.empty(first.shape[0], sum(lengths), *first.shape[2:], dtype=torch.float32)
    for slot, (tensor, norm), gain in zip(joined.split(lengths, 1), parts, gains, strict=True):
        length = torch.linalg.vector_norm(slot.copy_(tensor), dim=-1, keepdim=True)
        slot.mul_(length.square_().div_(slot.shape[-1]).add_(norm.eps).rsqrt_()).mul_(gain.float())
    torch.view_as_complex(joined.unflatten(-1, (-1, 2))).mul_(angles.unsqueeze(-2))
    return joined


def rotate(states: Tensor, rope: Rope) -> Tensor:
    """Rotate [batch, tokens, heads, width] in fp32. A CPU's attention takes the result in that precision."""
    if torch.compiler.is_compiling() or not (states.is_cpu or states.is_cuda):
        return fused.rotate(states, *rope)
    rotated = _rotate_as_complex(states, _as_complex(*rope))
    return rotated if states.is_cpu else rotated.to(states.dtype)


def _as_complex(cos: Tensor, sin: Tensor) -> Tensor:
    """Tables that came from a complex one are still that in memory."""
    are_pairs = sin.data_ptr() == cos.data_ptr() + 4 and cos.stride(-1) == 2
    if are_pairs and cos.dtype == torch.float32:
        return torch.view_as_complex(cos.as_strided((*cos.shape, 2), (*cos.stride(), 1)))
    return torch.complex(cos.float(), sin.float())


def _normalised(parts: Sequence[tuple[Tensor, Any]]) -> Tensor:
    streams = [norm(tensor) for tensor, norm in parts]
    return torch.cat(streams, 1) if len(streams) > 1 else streams[0]


def _rotate_as_complex(states: Tensor, angles: Tensor) -> Tensor:
    pairs = torch.view_as_complex(states.float().contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * angles.unsqueeze(-2)).flatten(3)


def _in_cpp(states: Tensor, gain: Tensor, eps: float, angles: Tensor) -> Tensor:
    if angles.ndim == 3:  # The kernel has one table for all rows, so rows with their own become one.
        return _in_cpp(states.flatten(0, 1)[None], gain, eps, angles.flatten(0, 1)).view(states.shape)
    return norms.rms_norm(states, gain, None, eps, angles)
