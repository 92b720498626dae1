"""CLIP and T5 as text encoders."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch

from diffloom.errors import InputError
from diffloom.runtime.stock import Network, Tokenizer
from diffloom.runtime.wrapping import wrap
from diffloom.spec.components import TextEncoderSpec
from diffloom.split.tensor import TensorSharder, divide_feed_forward, scaled
from diffloom.weights.loose import Place
from diffloom.weights.original_layout import prefixed_places

FIRST_PREFIXES = "lora_te1_", "lora_te_", "text_encoders.clip_l.transformer."
SECOND_PREFIXES = "lora_te2_", "lora_te3_", "text_encoders.clip_g.transformer.", "text_encoders.t5xxl.transformer."


_T5_IN_GGUF = {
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


def clip_encoder(prefixes: tuple[str, ...], **fields: Any) -> TextEncoderSpec:
    return TextEncoderSpec(
        adapter_prefixes=prefixes,
        spellings=_clip_spellings,
        lora_targets=("q_proj", "k_proj", "v_proj", "out_proj"),
        file_keys=rf"({'|'.join(map(re.escape, prefixes))}|)(text_model\.)?embeddings\.token_embedding\.",
        places=functools.partial(prefixed_places, prefixes, {}),
        **fields,
    )


def t5_encoder(prefixes: tuple[str, ...], **fields: Any) -> TextEncoderSpec:
    """Return the spec of a T5 whose keys in adapters start with these prefixes. `fields` must have `encode`."""
    usual: dict[str, Any] = {
        "file_keys": r"(text_encoders\.t5xxl\.transformer\.)?(encoder\.block|enc\.blk)\.",
        "places": functools.partial(t5_places, prefixes),
    }
    return TextEncoderSpec(adapter_prefixes=prefixes, divide=_divide_t5, **usual | fields)


def t5_places(prefixes: tuple[str, ...], network: Network, keys: Collection[str]) -> dict[str, Place]:
    return prefixed_places(prefixes, _T5_IN_GGUF, network, keys)


def _clip_spellings(layer: str) -> list[str]:
    """CLIP's layers have had a prefix in most versions of transformers, and every loader accepts that."""
    bare = layer.removeprefix("text_model.")
    names = bare, re.sub(r"self_attn\.(\w+)_proj$", r"self_attn.to_\1", bare)
    return [*(f"text_model.{name}" for name in names if bare.startswith("encoder.")), *names]


def tokenize(tokenizer: Tokenizer, captions: Sequence[str], length: int, device: torch.device) -> Any:
    options = {"padding": "max_length", "max_length": length, "truncation": True, "return_tensors": "pt"}
    return tokenizer(list(captions), **options).to(device)


def run_clip(
    network: Network, tokenizer: Tokenizer, captions: Sequence[str], *, masked: bool = False, **options: object
) -> Any:
    tokens = tokenize(tokenizer, captions, tokenizer.model_max_length, network.device)
    return network(tokens.input_ids, attention_mask=tokens.attention_mask if masked else None, **options)


def skip_clip_layers(network: Network, number: int, *, is_normalised: bool) -> None:
    if number > network.config.num_hidden_layers:
        raise InputError(
            f"--clip-skip is {number}, but the text encoder has only {network.config.num_hidden_layers} layers; "
            "give a smaller number"
        )
    wrap(network, "forward", functools.partial(_read_earlier_layer, network, number, is_normalised))


def _read_earlier_layer(
    network: Network, number: int, is_normalised: bool, forward: Any, /, *args: object, **kwargs: object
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


def _divide_t5(network: Network, sharder: TensorSharder) -> None:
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
