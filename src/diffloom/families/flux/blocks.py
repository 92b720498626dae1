"""FLUX.1's blocks in fused kernels. Chroma's are the same, but are handed their modulations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffloom.families.shared.fused_blocks import (
    Stream,
    double_block,
    join_tokens,
    modulate,
    modulations_of,
    within_fp16,
)
from diffloom.kernels.dispatch import run_fused
from diffloom.runtime.stock import Network

Streams = tuple[Tensor, Tensor]
"""The text's states and the image's."""


def _double(block: Network, text: Tensor, image: Tensor, embeddings: Streams, **attention_arguments: object) -> Streams:
    """Run a double block, given the embeddings that modulate the text and the image."""
    of_text, of_image = (modulations_of(each, 6) for each in embeddings)
    return double_block(
        block.attn,
        Stream(text, of_text, block.norm1_context.norm, block.norm2_context, block.ff_context),
        Stream(image, of_image, block.norm1.norm, block.norm2, block.ff),
        **attention_arguments,
    )


def _single(block: Network, states: Tensor, embedding: Tensor, **attention_arguments: object) -> Tensor:
    """Run a single block on the joined tokens, given the embedding that modulates them."""
    shift, scale, gate = modulations_of(embedding, 3)
    normalized = modulate(block.norm.norm, states, shift, scale)
    attended = block.attn(hidden_states=normalized, **attention_arguments)
    both = run_fused("activate", block.proj_mlp(normalized), None, attended, "gelu_tanh")
    return within_fp16(torch.addcmul(states, block.proj_out(both), gate))


def double(
    block: Network,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Sequence[Tensor] | None = None,
) -> Streams:
    activated = block.norm1.silu(temb)
    embeddings = block.norm1_context.linear(activated), block.norm1.linear(activated)
    return _double(block, encoder_hidden_states, hidden_states, embeddings, image_rotary_emb=image_rotary_emb)


def single(
    block: Network,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Sequence[Tensor] | None = None,
) -> Streams:
    embedding = block.norm.linear(block.norm.silu(temb))
    states = join_tokens(encoder_hidden_states, hidden_states)
    states = _single(block, states, embedding, image_rotary_emb=image_rotary_emb)
    text_tokens = encoder_hidden_states.shape[1]
    return states[:, :text_tokens], states[:, text_tokens:]


def chroma_double(
    block: Network,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Sequence[Tensor] | None = None,
    attention_mask: Tensor | None = None,
) -> Streams:
    of_image, of_text = temb.chunk(2, 1)
    arguments = {"image_rotary_emb": image_rotary_emb, "attention_mask": _by_key(attention_mask)}
    return _double(block, encoder_hidden_states, hidden_states, (of_text, of_image), **arguments)


def chroma_single(
    block: Network,
    hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Sequence[Tensor] | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    return _single(
        block, hidden_states, temb, image_rotary_emb=image_rotary_emb, attention_mask=_by_key(attention_mask)
    )


def _by_key(mask: Tensor | None) -> Tensor | None:
    """Give a mask of tokens the dimensions of one of pairs. Chroma's attention reads only which keys are seen."""
    return None if mask is None else mask[:, None, None]
