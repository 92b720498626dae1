"""Attention processors that keep tokens in [batch, tokens, heads, width] and so avoid copies."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.embeddings import apply_rotary_emb
from torch import Tensor

from diffloom.kernels.attention import Kernel
from diffloom.kernels.cpu import linear_attention, norms

Rope = tuple[Tensor, Tensor]


def _project(attn: Any, states: Tensor, context: Tensor | None) -> list[Tensor]:
    context = states if context is None else context
    query, key, value = attn.to_q(states), attn.to_k(context), attn.to_v(context)
    if attn.norm_q is not None:
        query, key = attn.norm_q(query), attn.norm_k(key)
    return [tensor.reshape(*tensor.shape[:2], attn.heads, -1) for tensor in (query, key, value)]


def _project_out(attn: Any, mixed: Tensor) -> Tensor:
    return attn.to_out[1](attn.to_out[0](mixed.flatten(2)))


class SoftmaxAttention:
    """Self- or cross-attention in a transformer block."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        query, key, value = _project(attn, hidden_states, encoder_hidden_states)
        mask = None if attention_mask is None else attention_mask.unsqueeze(1)
        return _project_out(attn, self.kernel(query, key, value, mask))


class LinearAttention:
    """ReLU linear attention (Xie et al. 2024, Sana), in fp32. `total` sums its state over ranks."""

    def __init__(self, total: Callable[[Tensor], Tensor] = lambda state: state) -> None:
        self._total = total

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        dtype, (query, key, value) = hidden_states.dtype, _project(attn, hidden_states, encoder_hidden_states)
        if linear_attention.takes(query, key, value):
            return _project_out(attn, linear_attention.attend(query, key, value, self._total))
        query, key, value = (
            tensor.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format)
            for tensor in (query, key, value)
        )
        with torch.autocast(query.device.type, enabled=False):  # Sums over all tokens overflow fp16.
            key = key.relu().transpose(2, 3)
            # It is summed in the layout of the C++ kernel, which other ranks may be running.
            state = self._total(torch.cat([key @ value, key.sum(-1).unsqueeze(-2)], -2))
            weighted = query.relu() @ torch.cat([state[..., :-1, :], state[..., -1:, :].transpose(2, 3)], -1)
            mixed = weighted[..., :-1] / (weighted[..., -1:] + 1e-15)
        output = _project_out(attn, mixed.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format))
        return output.clip(-65504, 65504) if dtype == torch.float16 else output


class JointAttention:
    """Attention over text and image tokens together, with normalised and rotated queries and keys."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Rope | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        streams = [(hidden_states, attn.to_q, attn.to_k, attn.to_v, attn.norm_q, attn.norm_k)]
        if encoder_hidden_states is not None:
            text = attn.add_q_proj, attn.add_k_proj, attn.add_v_proj, attn.norm_added_q, attn.norm_added_k
            streams.insert(0, (encoder_hidden_states, *text))
        heads = (-1, attn.head_dim)
        queries = [(to_q(states).unflatten(-1, heads), norm) for states, to_q, _, _, norm, _ in streams]
        keys = [(to_k(states).unflatten(-1, heads), norm) for states, _, to_k, _, _, norm in streams]
        values = [to_v(states).unflatten(-1, heads) for states, _, _, to_v, _, _ in streams]
        query, key = (_normalise_and_rotate(parts, image_rotary_emb) for parts in (queries, keys))
        mixed = self.kernel(query, key, torch.cat(values, 1) if len(values) > 1 else values[0], attention_mask)
        if encoder_hidden_states is None:
            return mixed.flatten(2)
        text_part, image_part = mixed.split([part.shape[1] for part in values], 1)
        return _project_out(attn, image_part), attn.to_add_out(text_part.flatten(2))


def _normalise_and_rotate(parts: list[tuple[Tensor, Any]], rope: Rope | None) -> Tensor:
    first = parts[0][0]
    # The faster ways do not call the norms, and DeepSpeed gathers their weights in hooks.
    is_watched = torch.jit.is_tracing() or torch.compiler.is_compiling() or any(n._forward_pre_hooks for _, n in parts)
    if rope is None or not first.is_cpu or is_watched:
        joined = torch.cat([norm(tensor) for tensor, norm in parts], 1)
        return joined if rope is None else apply_rotary_emb(joined, rope, sequence_dim=1)
    rope = torch.complex(*(table[:, ::2].float() for table in rope))
    lengths = [tensor.shape[1] for tensor, _ in parts]
    if all(norms.takes(tensor, tensor.shape[-1], norm.weight) for tensor, norm in parts):
        streams = zip(parts, rope.split(lengths), strict=True)
        rotated = [norms.rms_norm(tensor, norm.weight, None, norm.eps, own) for (tensor, norm), own in streams]
        return torch.cat(rotated, 1) if len(rotated) > 1 else rotated[0]
    if torch.is_grad_enabled():
        pairs = torch.cat([norm(tensor) for tensor, norm in parts], 1).float().unflatten(-1, (-1, 2))
        return torch.view_as_real(torch.view_as_complex(pairs) * rope[:, None]).flatten(3)
    # In place on one fp32 buffer: the stock steps allocate and pass over it about ten times.
    joined = torch.empty(first.shape[0], sum(lengths), *first.shape[2:], dtype=torch.float32)
    for slot, (tensor, norm) in zip(joined.split(lengths, 1), parts, strict=True):
        length = torch.linalg.vector_norm(slot.copy_(tensor), dim=-1, keepdim=True)
        slot.mul_(length.square_().div_(slot.shape[-1]).add_(norm.eps).rsqrt_()).mul_(norm.weight.float())
    torch.view_as_complex(joined.unflatten(-1, (-1, 2))).mul_(rope[:, None])
    return joined
