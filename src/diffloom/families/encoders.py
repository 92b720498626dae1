"""The text encoders and the autoencoder that several families share."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffloom.families.base import TextEncoder
from diffloom.split.tensor import TensorSharder, divide_feed_forward, scaled

FIRST_PREFIXES = "lora_te1_", "lora_te_", "text_encoders.clip_l.transformer."
SECOND_PREFIXES = "lora_te2_", "lora_te3_", "text_encoders.clip_g.transformer.", "text_encoders.t5xxl.transformer."


def clip_encoder(name: str, tokenizer: str, encode: Any, prefixes: tuple[str, ...]) -> TextEncoder:
    return TextEncoder(name, tokenizer, encode, prefixes, _clip_spellings, ("q_proj", "k_proj", "v_proj", "out_proj"))


def _clip_spellings(layer: str) -> list[str]:
    """Its layers have had a prefix in most versions of transformers, and every loader accepts that."""
    bare = layer.removeprefix("text_model.")
    names = bare, re.sub(r"self_attn\.(\w+)_proj$", r"self_attn.to_\1", bare)
    return [*(f"text_model.{name}" for name in names if bare.startswith("encoder.")), *names]


def tokenize(tokenizer: Any, captions: Sequence[str], length: int, device: torch.device) -> Any:
    options = {"padding": "max_length", "max_length": length, "truncation": True, "return_tensors": "pt"}
    return tokenizer(list(captions), **options).to(device)


def run_clip(network: Any, tokenizer: Any, captions: Sequence[str], *, masked: bool = False, **options: Any) -> Any:
    tokens = tokenize(tokenizer, captions, tokenizer.model_max_length, network.device)
    return network(tokens.input_ids, attention_mask=tokens.attention_mask if masked else None, **options)


def posterior(vae: Any, pixels: Tensor, shift: Tensor | float, scale: Tensor | float) -> tuple[Tensor, Tensor]:
    distribution = vae.encode(pixels).latent_dist
    return (distribution.mean.float() - shift) * scale, distribution.std.float() * scale


def divide_t5(network: Any, sharder: TensorSharder) -> None:
    heads = sharder.share(network.config.num_heads)
    if heads is None:
        return
    channels = scaled(heads, network.config.d_kv)
    for block in network.encoder.block:
        attention, dense = block.layer[0].SelfAttention, block.layer[-1].DenseReluDense
        for projection in (attention.q, attention.k, attention.v):
            sharder.column_parallel(projection, channels)
        sharder.row_parallel(attention.o, channels)
        if attention.has_relative_attention_bias:
            sharder.keep(attention.relative_attention_bias, "weight", 1, [heads])
        attention.n_heads, attention.inner_dim = len(heads), len(channels)
        expanding = [dense.wi_0, dense.wi_1] if hasattr(dense, "wi_0") else [dense.wi]
        divide_feed_forward(sharder, expanding, dense.wo)


def divide_gemma(network: Any, sharder: TensorSharder) -> None:
    heads = sharder.share(network.config.num_attention_heads)
    if heads is None:
        return
    per_key = network.config.num_attention_heads // network.config.num_key_value_heads
    needed = [head // per_key for head in heads]
    # Attention wants equally many query heads on each key head. Failing that, each gets its own copy.
    is_even = len({needed.count(head) for head in needed}) == 1
    key_heads = sorted(set(needed)) if is_even else needed
    sharder.gathered(network.embed_tokens)
    for layer in network.layers:
        attention, width = layer.self_attn, layer.self_attn.head_dim
        sharder.column_parallel(attention.q_proj, scaled(heads, width))
        for projection in (attention.k_proj, attention.v_proj):
            sharder.column_parallel(projection, *(scaled(range(head, head + 1), width) for head in key_heads))
        sharder.row_parallel(attention.o_proj, scaled(heads, width))
        attention.num_key_value_groups = len(heads) // len(key_heads)
        divide_feed_forward(sharder, [layer.mlp.gate_proj, layer.mlp.up_proj], layer.mlp.down_proj)
