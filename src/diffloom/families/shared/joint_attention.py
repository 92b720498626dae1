"""Attention over the text's and the image's tokens together, with RMS norms and rotary embeddings on Q and K."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffloom.families.shared.fused_blocks import gain_of
from diffloom.kernels import choices, fused
from diffloom.kernels.cpu import norms
from diffloom.kernels.dispatch import run_fused
from diffloom.layers.layer import may_bypass
from diffloom.optimize.projections import project_together
from diffloom.spec import Kernel, Network
from diffloom.spec.parts.attention import QKV, KernelProcessor, project_out
from diffloom.spec.structure import TEXT_QKV

Rope = tuple[Tensor, Tensor]
"""The cosines and sines of a rotary embedding, each [tokens, width / 2] or [batch, tokens, width / 2]."""


def rope_of_tables(tables: Sequence[Tensor] | None) -> Rope | None:
    """Convert diffusers' tables of cosines and sines, which hold each value twice, to a `Rope`."""
    return None if tables is None else (tables[0][:, ::2], tables[1][:, ::2])


def as_real(table: Tensor) -> Tensor:
    """Interleave a complex table's real and imaginary parts, for a device without complex numbers."""
    return torch.view_as_real(table).flatten(-2) if table.is_complex() else table


def rope_of_complex(*tables: Tensor) -> Rope:
    """Join complex rotary tables, or the results of `as_real`, along the tokens into one `Rope`."""
    pairs = _joined([as_real(table).unflatten(-1, (-1, 2)) for table in tables], -3)
    return pairs[..., 0], pairs[..., 1]


def additive_mask(is_seen: Tensor | None, like: Tensor) -> Tensor | None:
    """Convert a mask of tokens to the additive [batch, 1, 1, keys] mask that every attention kernel takes."""
    if is_seen is None:
        return None
    is_seen = is_seen.reshape(len(is_seen), 1, 1, -1)
    return like.new_zeros(is_seen.shape).masked_fill(is_seen.logical_not(), torch.finfo(like.dtype).min / 2)


class JointAttention(KernelProcessor):
    """The attention processor for FLUX-style blocks, both double-stream and single-stream."""

    def __call__(
        self,
        attn: Network,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Sequence[Tensor] | None = None,
    ) -> Any:
        rope = rope_of_tables(image_rotary_emb)
        return attend_jointly(self.kernel, attn, hidden_states, encoder_hidden_states, attention_mask, rope)


class Heads(NamedTuple):
    """The text's or the image's queries, keys and values, each [batch, tokens, heads, width], and their RMS norms."""

    query: Tensor
    key: Tensor
    value: Tensor
    query_norm: Any
    key_norm: Any

    @classmethod
    def split(cls, projections: Sequence[Tensor], query_norm: Network, key_norm: Network) -> "Heads":
        """Split the outputs of the Q, K and V layers into heads.

        A head's width is read from the norm, since tensor parallelism changes the number of heads.
        """
        (width,) = getattr(query_norm, "normalized_shape", None) or query_norm.dim
        query, key, value = (states.unflatten(-1, (states.shape[-1] // width, width)) for states in projections)
        return cls(query, key, value, query_norm, key_norm)


def attend_jointly(
    kernel: Kernel, attn: Network, image: Tensor, text: Tensor | None, mask: Tensor | None, rope: Rope | None
) -> Any:
    """Run attention over the text's tokens and then the image's, and return the image's result and the text's.

    Without `text`, return one result, to which the caller must still apply the output layer.
    """
    streams = []
    if text is not None:
        streams.append(Heads.split(project_together(attn, TEXT_QKV, text), attn.norm_added_q, attn.norm_added_k))
    streams.append(Heads.split(project_together(attn, QKV, image), attn.norm_q, attn.norm_k))
    attended = kernel(*attention_inputs(streams, rope), mask)
    if text is None:
        return attended.flatten(2)
    text_part, image_part = attended.split([text.shape[1], image.shape[1]], 1)
    return project_out(attn, image_part), attn.to_add_out(text_part.flatten(2))


def attention_inputs(streams: Sequence[Heads], rope: Rope | None) -> tuple[Tensor, Tensor, Tensor]:
    """Concatenate the text's and the image's Q, K and V, with an RMS norm and a rotary embedding on Q and K."""
    queries, keys, values, query_norms, key_norms = map(list, zip(*streams, strict=True))
    if rope is not None and _may_fuse(queries[0], [*query_norms, *key_norms]):
        gains = [*map(gain_of, query_norms)], [*map(gain_of, key_norms)]
        to_join = values if len(values) > 1 else []
        query, key, *joined = run_fused("normalize_and_rotate", queries, keys, to_join, *gains, *rope, key_norms[0].eps)
        return query, key, joined[0] if joined else values[0]
    query = normalise_and_rotate(list(zip(queries, query_norms, strict=True)), rope)
    key = normalise_and_rotate(list(zip(keys, key_norms, strict=True)), rope)
    return query, key, _joined(values)


def _may_fuse(query: Tensor, rms_norms: Sequence[Network]) -> bool:
    if not choices.fuses("normalize_and_rotate", query):
        return False
    return all(may_bypass(norm, nn.Module) and norm.eps == rms_norms[0].eps for norm in rms_norms)


def normalise_and_rotate(streams: Sequence[tuple[Tensor, Any]], rope: Rope | None) -> Tensor:
    """Apply each RMS norm to its queries or keys, concatenate their tokens, and apply the rotary embedding.

    `streams` has a [batch, tokens, heads, width] tensor and a norm for the text, the image, or both.
    """
    if rope is None:
        return _normalised(streams)
    first = streams[0][0]
    # The faster paths do not call the norms, which tracing must see, and in whose hooks DeepSpeed gathers weights.
    has_hooks = any(norm._forward_pre_hooks for _, norm in streams)
    if torch.jit.is_tracing() or torch.compiler.is_compiling() or has_hooks or not (first.is_cpu or first.is_cuda):
        return fused.rotate(_normalised(streams), *rope)
    angles = _as_complex(*rope)
    if first.is_cuda:  # With complex numbers, rotating takes three kernels and not nine.
        return _rotate_as_complex(_normalised(streams), angles).to(first.dtype)
    lengths = [tensor.shape[1] for tensor, _ in streams]
    gains = [gain_of(norm) for _, norm in streams]
    if all(lengths) and all(norms.supports(first, first.shape[-1], gain) for gain in gains):
        parts = zip(streams, gains, angles.split(lengths, -2), strict=True)
        return _joined([_in_cpp(tensor, gain, norm.eps, own_angles) for (tensor, norm), gain, own_angles in parts])
    if torch.is_grad_enabled():
        return _rotate_as_complex(_normalised(streams), angles)
    # Work in place on one fp32 buffer. The stock steps allocate such a buffer and pass over it about ten times.
    joined = torch.empty(first.shape[0], sum(lengths), *first.shape[2:], dtype=torch.float32)
    for slot, (tensor, norm), gain in zip(joined.split(lengths, 1), streams, gains, strict=True):
        length = torch.linalg.vector_norm(slot.copy_(tensor), dim=-1, keepdim=True)
        slot.mul_(length.square_().div_(slot.shape[-1]).add_(norm.eps).rsqrt_()).mul_(gain.float())
    torch.view_as_complex(joined.unflatten(-1, (-1, 2))).mul_(angles.unsqueeze(-2))
    return joined


def rotate(states: Tensor, rope: Rope) -> Tensor:
    """Apply a rotary embedding to [batch, tokens, heads, width]. On a CPU the result stays in fp32, for attention."""
    if torch.compiler.is_compiling() or not (states.is_cpu or states.is_cuda):
        return fused.rotate(states, *rope)
    rotated = _rotate_as_complex(states, _as_complex(*rope))
    return rotated if states.is_cpu else rotated.to(states.dtype)


def _as_complex(cos: Tensor, sin: Tensor) -> Tensor:
    """Return `cos + i sin`, without a copy if the two are views of one complex table."""
    are_interleaved = sin.data_ptr() == cos.data_ptr() + 4 and cos.stride(-1) == 2
    if are_interleaved and cos.dtype == torch.float32:
        return torch.view_as_complex(cos.as_strided((*cos.shape, 2), (*cos.stride(), 1)))
    return torch.complex(cos.float(), sin.float())


def _joined(tensors: list[Tensor], dim: int = 1) -> Tensor:
    """Concatenate tensors, without copying a single one."""
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


def _normalised(streams: Sequence[tuple[Tensor, Any]]) -> Tensor:
    return _joined([norm(tensor) for tensor, norm in streams])


def _rotate_as_complex(states: Tensor, angles: Tensor) -> Tensor:
    pairs = torch.view_as_complex(states.float().contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * angles.unsqueeze(-2)).flatten(3)


def _in_cpp(states: Tensor, gain: Tensor, eps: float, angles: Tensor) -> Tensor:
    """Apply an RMS norm and a rotary embedding to queries or keys, with the C++ kernel."""
    if angles.ndim == 3:  # The kernel takes one table, so a batch with a table for each entry becomes one sequence.
        return _in_cpp(states.flatten(0, 1)[None], gain, eps, angles.flatten(0, 1)).view(states.shape)
    return norms.rms_norm(states, gain, None, eps, angles)
