"""The specs of CLIP and T5 as text encoders, and helpers for encoding captions."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import diffusers
import torch
from torch import Tensor

from diffloom.errors import InputError
from diffloom.runtime.stock import Config, Network, Tokenizer
from diffloom.runtime.wrapping import wrap
from diffloom.spec.components import Condition, TextEncoderSpec
from diffloom.split.tensor import TensorSharder, divide_feed_forward, scaled
from diffloom.weights.original_layout import prefixed_places

FIRST_PREFIXES = "lora_te1_", "lora_te_", "text_encoders.clip_l.transformer."
"""The prefixes of a model's first text encoder in kohya's and ComfyUI's files."""
SECOND_PREFIXES = "lora_te2_", "lora_te3_", "text_encoders.clip_g.transformer.", "text_encoders.t5xxl.transformer."
"""The prefixes of a model's second text encoder in kohya's and ComfyUI's files."""
T5_IN_GGUF = {
    "enc": "encoder",
    "blk": "block",
    "token_embd": "shared",
    "output_norm": "final_layer_norm",
    **{f"attn_{name}": f"layer.0.SelfAttention.{name}" for name in "qkvo"},
    "attn_norm": "layer.0.layer_norm",
    "attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
    "ffn_gate": "layer.1.DenseReluDense.wi_0",
    "ffn_up": "layer.1.DenseReluDense.wi_1",
    "ffn_down": "layer.1.DenseReluDense.wo",
    "ffn_norm": "layer.1.layer_norm",
}
"""The name in transformers for each word of a T5's keys in a GGUF file."""


def clip_encoder(prefixes: tuple[str, ...], **fields: Any) -> TextEncoderSpec:
    """Return the spec of a CLIP whose keys in LoRA files have these prefixes. `fields` must include `encode`."""
    return TextEncoderSpec(
        adapter_prefixes=prefixes,
        spellings=_clip_spellings,
        lora_targets=("q_proj", "k_proj", "v_proj", "out_proj"),
        file_keys=rf"({'|'.join(map(re.escape, prefixes))}|)(text_model\.)?embeddings\.token_embedding\.",
        places=functools.partial(prefixed_places, prefixes, {}),
        **fields,
    )


def t5_encoder(prefixes: tuple[str, ...], **fields: Any) -> TextEncoderSpec:
    """Return the spec of a T5 whose keys in LoRA files have these prefixes. `fields` must include `encode`."""
    defaults: dict[str, Any] = {
        "file_keys": r"(text_encoders\.t5xxl\.transformer\.)?(encoder\.block|enc\.blk)\.",
        "places": functools.partial(prefixed_places, prefixes, T5_IN_GGUF),
    }
    return TextEncoderSpec(adapter_prefixes=prefixes, divide=_divide_t5, **defaults | fields)


def _clip_spellings(layer: str) -> list[str]:
    """Return a CLIP layer's names in LoRA files. Those with `text_model.` come first, as every loader accepts them."""
    bare = layer.removeprefix("text_model.")
    names = bare, re.sub(r"self_attn\.(\w+)_proj$", r"self_attn.to_\1", bare)
    return [*(f"text_model.{name}" for name in names if bare.startswith("encoder.")), *names]


def tokenize(tokenizer: Tokenizer, captions: Sequence[str], length: int, device: torch.device) -> Any:
    """Tokenize captions, each padded or truncated to exactly this length."""
    tokens = tokenizer(list(captions), padding="max_length", max_length=length, truncation=True, return_tensors="pt")
    return tokens.to(device)


def encoded_from_tokens(
    from_tokens: Callable[[Network, Tensor], Condition], length: int | None = None
) -> Callable[..., Condition]:
    """Return a `TextEncoderSpec.encode` that pads captions to this length, or the tokenizer's, and uses no mask."""

    def encode(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
        tokens = tokenize(tokenizer, captions, length or tokenizer.model_max_length, network.device)
        return from_tokens(network, tokens.input_ids)

    return encode


def encoded_by_pipeline(class_name: str, *outputs: str, **arguments: object) -> Callable[..., Condition]:
    """Return a `TextEncoderSpec.encode` that calls a stock pipeline's `encode_prompt` with these further arguments.

    `outputs` are the names for its first results, such as "states" and "mask".
    """

    def encode(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
        results = encode_prompt(class_name, {"text_encoder": network, "tokenizer": tokenizer}, captions, **arguments)
        return dict(zip(outputs, results, strict=False))

    return encode


def encode_prompt(class_name: str, components: Mapping[str, Any], prompts: Sequence[str], **arguments: object) -> Any:
    """Return the results of `encode_prompt`, from a stock pipeline that is built with only these components."""
    cls = getattr(diffusers, class_name)
    pipeline = cls(**dict.fromkeys(cls._get_signature_keys(cls)[0]) | dict(components))
    return pipeline.encode_prompt(list(prompts), device=components["text_encoder"].device, **arguments)


def embeds_named(**keys: str) -> Callable[[Condition], Condition]:
    """Return a function that renames the text encoders' outputs to a pipeline's arguments, for `PipelineSpec.embeds`.

    For example, `prompt_embeds="states"` passes the output "states" as `prompt_embeds`.
    """
    return lambda condition: {argument: condition[key] for argument, key in keys.items()}


def skip_clip_layers(network: Network, number: int, *, is_normalised: bool) -> None:
    """Apply clip skip, so that a pipeline reads the output of this CLIP layer, counted from the end.

    `is_normalised` is for a pipeline that reads `last_hidden_state`, as SD does. SDXL reads `hidden_states[-2]`.
    """
    if number > network.config.num_hidden_layers:
        raise InputError.about(
            "$clip_skip is {number}, but the text encoder has only {layers} layers; give a smaller number",
            number=number,
            layers=network.config.num_hidden_layers,
        )
    wrap(network, "forward", functools.partial(_read_earlier_layer, network, number, is_normalised))


def _read_earlier_layer(
    network: Network, number: int, is_normalised: bool, forward: Any, /, *args: object, **kwargs: object
) -> Any:
    """Run CLIP, and put an earlier layer's output where the pipeline reads its hidden states."""
    output = forward(*args, **kwargs | {"output_hidden_states": True})
    states = output.hidden_states
    if is_normalised:
        output.last_hidden_state = getattr(network, "text_model", network).final_layer_norm(states[-number])
    else:
        output.hidden_states = (*states[:-2], states[-number], states[-1])
    return output


def _divide_t5(network: Network, sharder: TensorSharder) -> None:
    heads = sharder.share(network.config.num_heads)
    if heads is None:
        return
    channels = scaled(heads, network.config.d_kv)
    for block in network.encoder.block:
        attention = block.layer[0].SelfAttention
        for projection in (attention.q, attention.k, attention.v):
            sharder.column_parallel(projection, channels)
        sharder.row_parallel(attention.o, channels)
        if attention.has_relative_attention_bias:
            sharder.keep(attention.relative_attention_bias, "weight", 1, [heads])
        attention.n_heads = len(heads)
        attention.inner_dim = len(channels)
        dense = block.layer[-1].DenseReluDense
        divide_feed_forward(sharder, [dense.wi_0, dense.wi_1] if hasattr(dense, "wi_0") else [dense.wi], dense.wo)
