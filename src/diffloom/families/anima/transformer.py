"""Cosmos' transformer as Anima uses it: its attention, its fused block, and its sequence parallelism."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from diffloom.families.anima.padding_mask import resize_mask_with_torch
from diffloom.families.shared.fused_blocks import modulate, rms_modulate, split_modulations
from diffloom.kernels import choices
from diffloom.kernels.dispatch import run_fused
from diffloom.layers.layer import may_bypass
from diffloom.optimize.projections import project_together
from diffloom.runtime.wrapping import wrap
from diffloom.spec import (
    Group,
    Kernel,
    Network,
    install_attention,
)
from diffloom.spec.parts.attention import KernelProcessor, project_out
from diffloom.spec.structure import KV, QKV


def _rotate_halves(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply a rotary embedding that pairs each channel of a head's first half with one of its second half."""
    cos = cos.unsqueeze(-2)
    sin = sin.unsqueeze(-2)
    first, second = states.chunk(2, -1)
    halves = torch.addcmul(first * cos, second, sin, value=-1), torch.addcmul(second * cos, first, sin)
    return torch.cat(halves, -1).to(states.dtype)


def _interleaved(states: Tensor) -> Tensor:
    """Put the two channels of each rotated pair side by side, as the fused kernel wants them.

    Attention does not change if the queries' and the keys' channels are reordered alike.
    """
    return torch.stack(states.chunk(2, -1), -1).flatten(-2)


def _normalize(norm: Network, heads: Tensor) -> Tensor:
    if choices.fuses("normalize", heads) and may_bypass(norm, nn.Module):
        return rms_modulate(norm, heads.flatten(1, 2)).view(heads.shape)
    return norm(heads)


def _normalize_and_rotate(attn: Network, query: Tensor, key: Tensor, tables: Sequence[Tensor]) -> Sequence[Tensor]:
    cos, sin = (table.chunk(2, -1)[0] for table in tables)
    norms = attn.norm_q, attn.norm_k
    if choices.fuses("normalize_and_rotate", query) and all(may_bypass(norm, nn.Module) for norm in norms):
        queries, keys, *gains = ([_interleaved(each)] for each in (query, key, *(norm.weight for norm in norms)))
        return run_fused("normalize_and_rotate", queries, keys, [], *gains, cos, sin, attn.norm_q.eps)
    return _rotate_halves(attn.norm_q(query), cos, sin), _rotate_halves(attn.norm_k(key), cos, sin)


class _Attention(KernelProcessor):
    """Cosmos' attention processor: self-attention with a rotary embedding, or cross-attention to the text."""

    def __call__(
        self,
        attn: Network,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Sequence[Tensor] | None = None,
    ) -> Tensor:
        if encoder_hidden_states is None:
            projected = project_together(attn, QKV, hidden_states)
        else:
            projected = attn.to_q(hidden_states), *project_together(attn, KV, encoder_hidden_states)
        query, key, value = (states.unflatten(-1, (attn.heads, -1)) for states in projected)
        if image_rotary_emb is None:
            query = _normalize(attn.norm_q, query)
            key = _normalize(attn.norm_k, key)
        else:
            query, key = _normalize_and_rotate(attn, query, key, image_rotary_emb)
        return project_out(attn, self.kernel(query, key, value, attention_mask))


def _merge_padding(forward: Callable[..., Any], /, *args: object, **kwargs: Any) -> Any:
    """On a CPU, replace the text's padding by one token that attention weighs as much as all of them together.

    The padding is zeros and has no mask, so its keys are all alike, and so are its values.
    """
    text = kwargs.get("encoder_hidden_states")
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if is_traced or not isinstance(text, Tensor) or not text.is_cpu or text.requires_grad:
        return forward(*args, **kwargs)
    used = text.ne(0).any(2).any(0).nonzero()
    length = int(used[-1]) + 1 if len(used) else 0
    if length == text.shape[1] or kwargs.get("attention_mask") is not None:
        return forward(*args, **kwargs)
    bias = F.pad(torch.zeros(len(text), length), (0, 1), value=math.log(text.shape[1] - length))
    merged = {"encoder_hidden_states": text[:, : length + 1].contiguous(), "attention_mask": bias}
    return forward(*args, **kwargs | merged)


def keep_residual_in_fp32(denoiser: Network) -> None:
    """Keep the tokens and the gates in fp32 under fp16 autocast, since what the blocks add up overflows fp16."""
    for embedding in (denoiser.patch_embed, denoiser.time_embed):
        wrap(embedding, "forward", _widen_fp16)


def _widen_fp16(forward: Callable[..., Any], /, states: Tensor, *args: object) -> Any:
    output = forward(states, *args)
    kind = states.device.type
    is_mixed = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    is_fp16 = is_mixed and torch.get_autocast_dtype(kind) == torch.float16
    return tree_map_only(Tensor, Tensor.float, output) if is_fp16 else output


def set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    """Install the attention processors, and divide the tokens among the ranks of a sequence split."""
    install_attention(denoiser, sequence, kernel, _Attention, {"image_rotary_emb": 0, "extra_pos_emb": 1})
    resize_mask_with_torch(denoiser)
    wrap(denoiser, "forward", _merge_padding)


def fused_block(
    block: Network,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    embedded_timestep: Tensor,
    temb: Tensor,
    image_rotary_emb: Sequence[Tensor],
) -> Tensor:
    """Run a Cosmos block with a fused GPU kernel for its norms and modulations."""
    time = F.silu(embedded_timestep)

    def add(states: Tensor, norm: Network, layer: Network, **arguments: object) -> Tensor:
        shift, scale, gate = split_modulations(norm.linear_2(norm.linear_1(time)) + temb, 3)
        return torch.addcmul(states, layer(modulate(norm.norm, states, shift, scale), **arguments), gate)

    states = add(hidden_states, block.norm1, block.attn1, image_rotary_emb=image_rotary_emb)
    states = add(states, block.norm2, block.attn2, encoder_hidden_states=encoder_hidden_states)
    return add(states, block.norm3, block.ff)
