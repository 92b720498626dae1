"""The blocks of FLUX.1 and Chroma with fused GPU kernels. Chroma's get their modulations from outside."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffloom.families.shared.fused_blocks import BlockHalf, double_block, modulate, split_modulations, within_fp16
from diffloom.kernels.dispatch import run_fused
from diffloom.layers.joining import as_one
from diffloom.spec import Network

TextAndImage = tuple[Tensor, Tensor]
"""A tensor for the text's tokens, and one for the image's."""


def _double(
    block: Network, text: Tensor, image: Tensor, embeddings: TextAndImage, **attention_arguments: object
) -> TextAndImage:
    """Run a double block, given the embeddings that modulate the text and the image."""
    text_modulation, image_modulation = (split_modulations(embedding, 6) for embedding in embeddings)
    return double_block(
        block.attn,
        BlockHalf(text, text_modulation, block.norm1_context.norm, block.norm2_context, block.ff_context),
        BlockHalf(image, image_modulation, block.norm1.norm, block.norm2, block.ff),
        **attention_arguments,
    )


def _single(block: Network, states: Tensor, embedding: Tensor, **attention_arguments: object) -> Tensor:
    """Run a single block on the joined tokens, given the embedding that modulates them."""
    shift, scale, gate = split_modulations(embedding, 3)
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
) -> TextAndImage:
    """Run a `FluxTransformerBlock` with fused kernels."""
    activated = block.norm1.silu(temb)
    embeddings = block.norm1_context.linear(activated), block.norm1.linear(activated)
    return _double(block, encoder_hidden_states, hidden_states, embeddings, image_rotary_emb=image_rotary_emb)


def single(
    block: Network,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Sequence[Tensor] | None = None,
) -> TextAndImage:
    """Run a `FluxSingleTransformerBlock` with fused kernels."""
    embedding = block.norm.linear(block.norm.silu(temb))
    states = as_one([encoder_hidden_states, hidden_states], 1)  # This avoids a copy if the last block just split them.
    if states is None:
        states = torch.cat([encoder_hidden_states, hidden_states], 1)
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
) -> TextAndImage:
    """Run a `ChromaTransformerBlock` with fused kernels."""
    image_modulation, text_modulation = temb.chunk(2, 1)
    arguments = {"image_rotary_emb": image_rotary_emb, "attention_mask": _as_pair_mask(attention_mask)}
    return _double(block, encoder_hidden_states, hidden_states, (text_modulation, image_modulation), **arguments)


def chroma_single(
    block: Network,
    hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Sequence[Tensor] | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """Run a `ChromaSingleTransformerBlock` with fused kernels."""
    return _single(
        block, hidden_states, temb, image_rotary_emb=image_rotary_emb, attention_mask=_as_pair_mask(attention_mask)
    )


def _as_pair_mask(mask: Tensor | None) -> Tensor | None:
    """Reshape a token mask to [batch, 1, 1, keys], for Chroma's attention to use as its [queries, keys] mask."""
    return None if mask is None else mask[:, None, None]
