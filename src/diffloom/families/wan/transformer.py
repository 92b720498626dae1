"""Wan's transformer: its attention, a block that needs less memory, and its sequence parallelism."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor

from diffloom.families.shared import fused_blocks
from diffloom.families.shared.joint_attention import rotate
from diffloom.spec import Group, Kernel, Network, install_attention
from diffloom.spec.parts.attention import KernelProcessor, project, project_out

TEXT_TOKENS = 512


class Attention(KernelProcessor):
    """Wan's attention processor: self-attention with rope, or cross-attention to the text and to any image tokens."""

    def __call__(
        self, attn: Network, states: Tensor, context: Tensor | None, mask: Tensor | None, rope: Sequence[Tensor] | None
    ) -> Tensor:
        image = None
        if context is not None and attn.add_k_proj is not None:
            image = context[:, :-TEXT_TOKENS]
            context = context[:, -TEXT_TOKENS:]
        query, key, value = project(attn, states, context)
        if rope is not None:
            tables = rope[0][0, :, 0, ::2], rope[1][0, :, 0, ::2]
            query = rotate(query, tables)
            key = rotate(key, tables)
        attended = self.kernel(query, key, value, mask)
        if image is not None:
            key = attn.norm_added_k(attn.add_k_proj(image)).unflatten(2, (attn.heads, -1))
            value = attn.add_v_proj(image).unflatten(2, (attn.heads, -1))
            attended = attended + self.kernel(query, key, value, None)
        return project_out(attn, attended)


class LeanBlock(WanTransformerBlock):
    """A Wan block that computes each of its six modulations only when it needs it.

    With a timestep for each token, as in the 5B model, all six together would take gigabytes.
    """

    def forward(self, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any) -> Tensor:
        return _run_block(self, _modulate_in_fp32, hidden_states, encoder_hidden_states, temb, rotary_emb)


def fused_block(
    block: Network, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
) -> Tensor:
    """Run a Wan block with a fused GPU kernel for its norms and modulations."""
    return _run_block(block, fused_blocks.modulate, hidden_states, encoder_hidden_states, temb, rotary_emb)


def _modulate_in_fp32(norm: Network, states: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, norm(states.float()), scale + 1).type_as(states)


def _run_block(
    block: Network, modulate: Callable[..., Tensor], states: Tensor, text: Tensor, temb: Tensor, rope: Any
) -> Tensor:
    def modulation(index: int) -> Tensor:
        time = temb[:, :, index] if temb.ndim == 4 else temb[:, None, index]
        return block.scale_shift_table[:, index].float() + time

    attended = block.attn1(modulate(block.norm1, states, modulation(0), modulation(1)), None, None, rope)
    states = torch.addcmul(states, attended, modulation(2)).type_as(states)
    states = states + block.attn2(block.norm2(states), text, None, None)
    hidden = block.ffn(modulate(block.norm3, states, modulation(3), modulation(4)))
    return torch.addcmul(states, hidden, modulation(5)).type_as(states)


def set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    """Install Wan's attention processors, and divide the tokens among the ranks of a sequence split."""
    install_attention(denoiser, sequence, kernel, Attention, {"rotary_emb": 1})
    if sequence.size > 1:
        for block in denoiser.blocks:
            block.register_forward_pre_hook(functools.partial(_with_own_timesteps, sequence))


def _with_own_timesteps(group: Group, block: Network, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Cut a block's time embedding to this rank's tokens, if it has one for each token."""
    states, text, times, rope = arguments
    return states, text, group.own_part(times, dim=1) if times.ndim == 4 else times, rope
