"""The text encoders and the autoencoder that several families share."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffloom.errors import InputError
from diffloom.families.base import TextEncoder
from diffloom.runtime.wrapping import wrap
from diffloom.split.tensor import TensorSharder, divide_feed_forward, scaled

FIRST_PREFIXES = "lora_te1_", "lora_te_", "text_encoders.clip_l.transformer."
SECOND_PREFIXES = "lora_te2_", "lora_te3_", "text_encoders.clip_g.transformer.", "text_encoders.t5xxl.transformer."


T5_KEYS = r"(text_encoders\.t5xxl\.transformer\.)?(encoder\.block|enc\.blk)\."
T5_IN_GGUF = {
    "enc": "encoder",
    "blk": "block",
    "token_embd": "shared",
    "output_norm": "final_layer_norm",
    **{f"attn_{name}": f"layer.0.SelfAttention.{name}" for name in "qkvo"},
    "attn_norm": "layer.0.layer_norm",
    "attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
    **{
        f"ffn_{name}": f"layer.1.DenseReluDense.{own}"
        for name, own in (("gate", "wi_0"), ("up", "wi_1"), ("down", "wo"))
    },
    "ffn_norm": "layer.1.layer_norm",
}


def clip_encoder(name: str, tokenizer: str, encode: Any, prefixes: tuple[str, ...], **more: Any) -> TextEncoder:
    targets, own = ("q_proj", "k_proj", "v_proj", "out_proj"), "|".join(map(re.escape, prefixes))
    return TextEncoder(
        name,
        tokenizer,
        encode,
        prefixes,
        _clip_spellings,
        targets,
        rf"({own}|)(text_model\.)?embeddings\.token_embedding\.",
        **more,
    )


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


def skip_clip_layers(network: Any, number: int, *, is_normalised: bool) -> None:
    if number > network.config.num_hidden_layers:
        raise InputError(
            f"--clip-skip is {number}, but the text encoder has only {network.config.num_hidden_layers} layers"
        )
    wrap(network, "forward", functools.partial(_read_earlier_layer, network, number, is_normalised))


def _read_earlier_layer(
    network: Any, number: int, is_normalised: bool, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """SD reads the last state, after the final norm. SDXL reads the last but one, before it."""
    output = forward(*args, **kwargs | {"output_hidden_states": True})
    if is_normalised:
        output.last_hidden_state = getattr(network, "text_model", network).final_layer_norm(
            output.hidden_states[-number]
        )
    else:
        output.hidden_states = (*output.hidden_states[:-2], output.hidden_states[-number], output.hidden_states[-1])
    return output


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
