"""Language models as text encoders. Pipelines read some of their layers' states, and never the next word."""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from diffloom.runtime.stock import Config, Network, Tokenizer
from diffloom.runtime.wrapping import wrap
from diffloom.spec import TextEncoderSpec
from diffloom.split.tensor import TensorSharder, divide_feed_forward, divide_grouped_heads
from diffloom.weights.original_layout import prefixed_places

_IN_GGUF = {
    "blk": "model.layers",
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_IN_CHECKPOINTS = [
    f"text_encoders.{name}.transformer." for name in ("qwen3_4b", "qwen3_8b", "qwen25_7b", "qwen3vl_4b", "mistral3_24b")
]
_ARGUMENTS = {"input_ids", "attention_mask", "position_ids", "use_cache", "pixel_values", "image_grid_thw"}

asked_states: contextvars.ContextVar[Sequence[int] | None] = contextvars.ContextVar("asked_states", default=None)
"""The states that this call reads, if a pipeline lets its caller choose others."""
_depth: contextvars.ContextVar[int | None] = contextvars.ContextVar("depth", default=None)

StatesOf = Callable[[Mapping[str, Any]], Sequence[int]]
"""From a model's index, which of `hidden_states` its pipeline reads."""


def language_model(states_of: StatesOf, *, reads_padding: bool = False, **fields: Any) -> TextEncoderSpec:
    prefixes = "lora_te_", "lora_te1_", *_IN_CHECKPOINTS
    return TextEncoderSpec(
        adapter_prefixes=prefixes,
        file_keys=r"(text_encoders\.\w+\.transformer\.)?((model\.|language_model\.)*embed_tokens|token_embd)\.",
        places=functools.partial(prefixed_places, prefixes, _IN_GGUF),
        overflows_fp16=lambda config: True,
        divide=divide_language_model,
        tune=functools.partial(_compute_what_is_read, states_of, reads_padding),
        unread=functools.partial(_unread, states_of),
        most_tokens=512,
        **fields,
    )


def chat_tokens(tokenizer: Tokenizer, captions: Sequence[str], *, thinks: bool, **options: object) -> Any:
    chat = functools.partial(
        tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True, enable_thinking=thinks
    )
    texts = [chat([{"role": "user", "content": caption}]) for caption in captions]
    return tokenizer(texts, max_length=512, truncation=True, return_tensors="pt", **options)


def count_in_chat(tokenizer: Tokenizer, caption: str) -> int:
    """Count a caption's tokens with those of the chat around it."""
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": caption}], tokenize=False, add_generation_prompt=True
    )
    return len(tokenizer.encode(chat, verbose=False))


def _text_model(network: Network) -> tuple[str, Any]:
    return next((path, each) for path, each in network.named_modules() if hasattr(each, "embed_tokens"))


def _depth_of(network: Network, states: Sequence[int]) -> int:
    """Return how many layers must run. The first state is the embeddings'."""
    count = len(_text_model(network)[1].layers)
    return max(state % (count + 1) for state in states)


def _unread(states_of: StatesOf, network: Network, index: Config) -> list[str]:
    path, text_model = _text_model(network)
    deep = range(_depth_of(network, states_of(index)), len(text_model.layers))
    skipped = [*(f"layers.{number}" for number in deep), *["norm"] * bool(deep)]
    names = ["lm_head", *(f"{path}.{name}".lstrip(".") for name in skipped)]
    # Only a model with a processor is shown images.
    names += ["visual", "model.visual", "model.vision_tower", "model.multi_modal_projector"] * (
        "processor" not in index
    )
    modules = dict(network.named_modules())
    return [name for name in names if name in modules]


def _compute_what_is_read(states_of: StatesOf, reads_padding: bool, network: Network, index: Config) -> None:
    wrap(network, "forward", functools.partial(_read_states, network, states_of(index), reads_padding))
    text_model = _text_model(network)[1]
    for number, layer in enumerate(text_model.layers):
        wrap(layer, "forward", functools.partial(_unless_too_deep, number))
    # Only the last state is normalised, so files that are cut short have no norm.
    wrap(text_model.norm, "forward", functools.partial(_unless_too_deep, len(text_model.layers) - 1))


def _unless_too_deep(
    number: int, forward: Callable[..., object], /, states: Tensor, *args: object, **kwargs: object
) -> object:
    depth = _depth.get()
    return states if depth is not None and number >= depth else forward(states, *args, **kwargs)


def _read_states(
    network: Network,
    usual: Sequence[int],
    reads_padding: bool,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """For a call as the pipeline makes it, the other states are None, and those of masked padding are zeros."""
    if args or kwargs.keys() - _ARGUMENTS != {"output_hidden_states"} or kwargs["output_hidden_states"] is not True:
        return forward(*args, **kwargs)
    states, mask, used = asked_states.get() or usual, kwargs.get("attention_mask"), None
    if mask is not None and not reads_padding:
        is_used = mask.cpu().bool().any(0)
        if "position_ids" not in kwargs:  # Then a gap would move the tokens after it.
            is_used = is_used.flip(0).cumsum(0).flip(0) > 0
        used = is_used.nonzero()[:, 0].to(mask.device)
        by_token = kwargs.keys() & {"input_ids", "attention_mask", "position_ids"}
        kwargs |= {name: kwargs[name].index_select(-1, used) for name in by_token}
    backbone, reset = network.model if hasattr(network, "lm_head") else forward, _depth.set(_depth_of(network, states))
    try:  # With neither a mask nor a cache it would read values, which the planner's empty network does not have.
        computed = backbone(**kwargs | {"use_cache": mask is None}).hidden_states
    finally:
        _depth.reset(reset)
    found: list[Any] = [None] * len(computed)
    for state in states:
        found[state] = each = computed[state]
        if mask is not None and used is not None:
            found[state] = torch.index_copy(each.new_zeros(*mask.shape, each.shape[-1]), 1, used, each)
    return BaseModelOutput(hidden_states=tuple(found))


def divide_language_model(network: Network, sharder: TensorSharder) -> None:
    text_model = _text_model(network)[1]
    if sharder.share(text_model.config.num_attention_heads) is None:
        return
    if hasattr(network, "lm_head"):  # It never runs, but its file may hold it and the embeddings as one.
        sharder.keep(network.lm_head, "weight", 1, [sharder.group.share(text_model.config.hidden_size)])
    sharder.gathered(text_model.embed_tokens)
    for layer in text_model.layers:
        own = layer.self_attn
        counts = divide_grouped_heads(sharder, [own.q_proj], [own.k_proj, own.v_proj], own.o_proj, own.head_dim)
        assert counts
        own.num_key_value_groups = counts[0] // counts[1]
        divide_feed_forward(sharder, [layer.mlp.gate_proj, layer.mlp.up_proj], layer.mlp.down_proj)
