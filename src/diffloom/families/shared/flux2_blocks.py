"""The blocks of FLUX.2 and klein in fused kernels."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from diffloom.families.shared.fused_blocks import Stream, double_block, modulate, modulations_of, within_fp16
from diffloom.kernels.dispatch import run_fused
from diffloom.runtime.stock import Network


def gated(hidden: Tensor, before: Tensor | None = None) -> Tensor:
    """Return the SiLU of the first half of the channels times the second half, after any channels `before` them."""
    gate, value = hidden.chunk(2, -1)
    return run_fused("activate", gate, value, before, "silu")


def _mlp(feed_forward: Network, states: Tensor) -> Tensor:
    return feed_forward.linear_out(gated(feed_forward.linear_in(states)))


def double(
    block: Network,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    text_mlp = functools.partial(_mlp, block.ff_context)
    image_mlp = functools.partial(_mlp, block.ff)
    return double_block(
        block.attn,
        Stream(
            encoder_hidden_states, modulations_of(temb_mod_txt, 6), block.norm1_context, block.norm2_context, text_mlp
        ),
        Stream(hidden_states, modulations_of(temb_mod_img, 6), block.norm1, block.norm2, image_mlp),
        image_rotary_emb=image_rotary_emb,
    )


def single(
    block: Network, hidden_states: Tensor, temb_mod: Tensor, image_rotary_emb: Sequence[Tensor] | None = None
) -> Tensor:
    shift, scale, gate = modulations_of(temb_mod, 3)
    normalized = modulate(block.norm, hidden_states, shift, scale)
    attended = block.attn(hidden_states=normalized, image_rotary_emb=image_rotary_emb)
    return within_fp16(torch.addcmul(hidden_states, attended, gate))
