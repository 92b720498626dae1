"""The blocks of Z-Image and Krea 2 in fused kernels. Both have RMS norms, and an MLP with a SiLU gate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffloom.families.shared.fused_blocks import modulations_of
from diffloom.families.shared.joint_attention import gain_of
from diffloom.kernels.dispatch import run_fused
from diffloom.runtime.stock import Network


def _normalize(
    norm: Network,
    states: Tensor,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    return run_fused("normalize", states, gain_of(norm), scale, shift, gate, residual, norm.eps, False)


def _mlp(gate: Network, up: Network, down: Network, states: Tensor) -> Tensor:
    return down(run_fused("activate", gate(states), up(states), None, "silu"))


def z_image(
    block: Network, x: Tensor, attn_mask: Tensor | None, freqs_cis: Tensor, adaln_input: Tensor | None = None
) -> Tensor:
    attention_scale = attention_gate = mlp_scale = mlp_gate = None
    if block.modulation:
        embedding = block.adaLN_modulation(adaln_input)
        attention_scale, _, mlp_scale, _ = modulations_of(embedding, 4)
        _, attention_gate, _, mlp_gate = modulations_of(embedding.tanh(), 4)
    normalized = _normalize(block.attention_norm1, x, scale=attention_scale)
    attended = block.attention(normalized, attention_mask=attn_mask, freqs_cis=freqs_cis)
    x = _normalize(block.attention_norm2, attended, gate=attention_gate, residual=x)
    mlp = block.feed_forward
    hidden = _mlp(mlp.w1, mlp.w3, mlp.w2, _normalize(block.ffn_norm1, x, scale=mlp_scale))
    return _normalize(block.ffn_norm2, hidden, gate=mlp_gate, residual=x)


def krea(
    block: Network,
    hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Sequence[Tensor],
    attention_mask: Tensor | None = None,
) -> Tensor:
    modulations = temb.unflatten(-1, (6, -1)) + block.scale_shift_table
    attention_scale, attention_shift, attention_gate, mlp_scale, mlp_shift, mlp_gate = modulations.unbind(-2)
    normalized = _normalize(block.norm1, hidden_states, scale=attention_scale, shift=attention_shift)
    attended = block.attn(normalized, attention_mask=attention_mask, image_rotary_emb=image_rotary_emb)
    states = torch.addcmul(hidden_states, attended, attention_gate)
    normalized = _normalize(block.norm2, states, scale=mlp_scale, shift=mlp_shift)
    return torch.addcmul(states, _mlp(block.ff.gate, block.ff.up, block.ff.down, normalized), mlp_gate)
