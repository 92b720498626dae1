"""Wan's transformer: its attention, a block that needs less memory, and its division over devices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor

from diffloom.families.shared import fused_blocks
from diffloom.families.shared.joint_attention import rotate
from diffloom.kernels.attention import Kernel
from diffloom.runtime.stock import Config, Network
from diffloom.spec.parts.attention import divide_attention, project, project_out
from diffloom.split.group import Group
from diffloom.split.sequence import DividedTokens
from diffloom.split.tensor import TensorSharder, divide_feed_forward, scaled

TEXT_TOKENS = 512


class Attention:
    """Self-attention with rope, or cross-attention to the text and to any tokens of an image before it."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def __call__(
        self, attn: Network, states: Tensor, context: Tensor | None, mask: Tensor | None, rope: Sequence[Tensor] | None
    ) -> Tensor:
        image = None
        if context is not None and attn.add_k_proj is not None:
            image, context = context[:, :-TEXT_TOKENS], context[:, -TEXT_TOKENS:]
        query, key, value = project(attn, states, context)
        if rope is not None:
            turns = rope[0][0, :, 0, ::2], rope[1][0, :, 0, ::2]
            query, key = rotate(query, turns), rotate(key, turns)
        mixed = self.kernel(query, key, value, mask)
        if image is not None:
            key, value = attn.norm_added_k(attn.add_k_proj(image)), attn.add_v_proj(image)
            mixed = mixed + self.kernel(query, *(each.unflatten(2, (attn.heads, -1)) for each in (key, value)), None)  # type: ignore[call-arg]
        return project_out(attn, mixed)


class LeanBlock(WanTransformerBlock):
    """Makes each of the six modulations when it is needed. With a time for each token, all would take gigabytes."""

    def forward(self, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any) -> Tensor:
        return _run_block(self, _modulate_in_fp32, hidden_states, encoder_hidden_states, temb, rotary_emb)


def fused_block(
    block: Network, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
) -> Tensor:
    return _run_block(block, fused_blocks.modulate, hidden_states, encoder_hidden_states, temb, rotary_emb)


def _modulate_in_fp32(norm: Network, states: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, norm(states.float()), scale + 1).type_as(states)


def _run_block(
    block: Network, modulate: Callable[..., Tensor], states: Tensor, text: Tensor, temb: Tensor, rope: Any
) -> Tensor:
    def modulation(index: int) -> Tensor:
        time = temb[:, :, index] if temb.ndim == 4 else temb[:, None, index]
        return block.scale_shift_table[:, index].float() + time

    mixed = block.attn1(modulate(block.norm1, states, modulation(0), modulation(1)), None, None, rope)
    states = torch.addcmul(states, mixed, modulation(2)).type_as(states)
    states = states + block.attn2(block.norm2(states), text, None, None)
    hidden = block.ffn(modulate(block.norm3, states, modulation(3), modulation(4)))
    return torch.addcmul(states, hidden, modulation(5)).type_as(states)


def use_lean_blocks(denoiser: Network, index: Config) -> None:
    for block in denoiser.blocks:
        if type(block) is WanTransformerBlock:
            block.__class__ = LeanBlock


def set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    across = kernel
    if sequence.size > 1:
        across = divided = DividedTokens(sequence, kernel)
        divided.divide_at(denoiser.blocks, {"hidden_states": 1, "rotary_emb": 1}, ["hidden_states"])
        divided.gather_after(denoiser.blocks[-1])
        for block in denoiser.blocks:
            block.register_forward_pre_hook(functools.partial(_with_own_times, sequence))
    for block in denoiser.blocks:
        block.attn1.set_processor(Attention(across))
        block.attn2.set_processor(Attention(kernel))


def _with_own_times(group: Group, block: Network, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    states, text, times, rope = arguments
    return states, text, group.own_part(times, dim=1) if times.ndim == 4 else times, rope


def sequence_traffic(denoiser: Network, grid: Sequence[int], ranks: int) -> tuple[float, int]:
    """In each block, queries, keys and values go out, and the result comes back."""
    config = denoiser.config
    width = config.num_attention_heads * config.attention_head_dim
    return 4 * config.num_layers * math.prod(grid) * width * (ranks - 1) / ranks, 2 * config.num_layers


def divide(denoiser: Network, sharder: TensorSharder) -> None:
    channels = scaled(sharder.group.share(denoiser.config.num_attention_heads), denoiser.config.attention_head_dim)
    for block in denoiser.blocks:
        if block.attn2.add_k_proj is not None:
            sharder.column_parallel(block.attn2.add_k_proj, channels)
            sharder.column_parallel(block.attn2.add_v_proj, channels)
            sharder.rms_norm(block.attn2.norm_added_k, channels)
        divide_attention(sharder, block.attn1)
        divide_attention(sharder, block.attn2)
        divide_feed_forward(sharder, [block.ffn.net[0].proj], block.ffn.net[2])
