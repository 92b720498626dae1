"""Language models as text encoders. Pipelines read only some layers' hidden states, so the rest need not run."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from diffloom.runtime.wrapping import wrap
from diffloom.spec import Config, Network, TensorSharder, TextEncoderSpec, Tokenizer, divide_feed_forward
from diffloom.split.tensor import divide_grouped_heads
from diffloom.weights.original_layout import prefixed_places

MAX_TOKENS = 512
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
"""The name in transformers for each word of a language model's keys in a GGUF file."""
_NAMES_IN_COMFYUI = "qwen3_06b", "qwen3_4b", "qwen3_8b", "qwen25_7b", "qwen3vl_4b", "qwen3vl_8b", "mistral3_24b"
_PREFIXES = "lora_te_", "lora_te1_", *(f"text_encoders.{name}.transformer." for name in _NAMES_IN_COMFYUI)
_BY_TOKEN = {"input_ids", "attention_mask", "position_ids", "mm_token_type_ids"}
_PIPELINE_ARGUMENTS = _BY_TOKEN | {"use_cache", "pixel_values", "image_grid_thw"}

asked_states: contextvars.ContextVar[Sequence[int] | None] = contextvars.ContextVar("asked_states", default=None)
"""The indices of the hidden states that the current call reads, if its caller has overridden the pipeline's own."""
_depth: contextvars.ContextVar[int | None] = contextvars.ContextVar("depth", default=None)
"""The number of layers that the current call runs. None means all of them."""

StatesOf = Callable[[Config], Sequence[int]]
"""A function that returns the indices of the `hidden_states` that a pipeline reads, from its `model_index.json`."""


def language_model(states_of: StatesOf, *, reads_padding: bool = False, **fields: Any) -> TextEncoderSpec:
    """Return the spec of a language model as a text encoder. `states_of` names the hidden states that are used.

    Set `reads_padding` if the denoiser has no mask, so that the states of the padding must be computed too.
    """
    return TextEncoderSpec(
        adapter_prefixes=_PREFIXES,
        file_keys=r"(text_encoders\.\w+\.transformer\.)?((model\.|language_model\.)*embed_tokens|token_embd)\.",
        places=functools.partial(prefixed_places, _PREFIXES, _IN_GGUF),
        overflows_fp16=lambda config: True,
        divide=divide_language_model,
        tune=functools.partial(_skip_unread_work, states_of, reads_padding),
        unread=functools.partial(_unread_modules, states_of),
        most_tokens=MAX_TOKENS,
        **fields,
    )


def _as_chat(tokenizer: Tokenizer, caption: str, **options: object) -> str:
    messages = [{"role": "user", "content": caption}]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


def encode_chats(
    network: Network, tokenizer: Tokenizer, captions: Sequence[str], *, thinks: bool, padding: str
) -> tuple[Sequence[Tensor], Tensor]:
    """Encode each caption as a user's message in a chat. Return the hidden states and the attention mask."""
    chats = [_as_chat(tokenizer, caption, enable_thinking=thinks) for caption in captions]
    tokens = tokenizer(chats, padding=padding, max_length=MAX_TOKENS, truncation=True, return_tensors="pt")
    mask = tokens.attention_mask.to(network.device)
    output = network(input_ids=tokens.input_ids.to(network.device), attention_mask=mask, output_hidden_states=True)
    return output.hidden_states, mask


def count_in_chat(tokenizer: Tokenizer, caption: str) -> int:
    """Count a caption's tokens, including those of the chat template around it."""
    return len(tokenizer.encode(_as_chat(tokenizer, caption), verbose=False))


def _text_model(network: Network) -> Any:
    """Return the module that holds a language model's embeddings and layers."""
    return next(module for module in network.modules() if hasattr(module, "embed_tokens"))


def _layers_needed(network: Network, states: Sequence[int]) -> int:
    """Return how many layers must run to compute these hidden states. State 0 is the embeddings."""
    count = len(_text_model(network).layers)
    return max(state % (count + 1) for state in states)


def _unread_modules(states_of: StatesOf, network: Network, index: Config) -> list[str]:
    text_model = _text_model(network)
    deep_layers = list(text_model.layers)[_layers_needed(network, states_of(index)) :]
    unread = [*deep_layers, text_model.norm] if deep_layers else []
    heads = ["lm_head"]
    if "processor" not in index:  # Only a pipeline with a processor passes images to the encoder.
        heads += ["visual", "model.visual", "model.vision_tower", "model.multi_modal_projector"]
    return [path for path, module in network.named_modules() if path in heads or module in unread]


def _skip_unread_work(states_of: StatesOf, reads_padding: bool, network: Network, index: Config) -> None:
    """Make a language model skip the layers and the padding whose results the pipeline does not read."""
    wrap(network, "forward", functools.partial(_read_states, network, states_of(index), reads_padding))
    text_model = _text_model(network)
    for number, layer in enumerate(text_model.layers):
        wrap(layer, "forward", functools.partial(_unless_too_deep, number))
    # The final norm applies only to the last layer's output, so files that omit that layer have no norm either.
    wrap(text_model.norm, "forward", functools.partial(_unless_too_deep, len(text_model.layers) - 1))


def _unless_too_deep(
    number: int, forward: Callable[..., object], /, states: Tensor, *args: object, **kwargs: object
) -> object:
    """Run the layer with this number, or pass its input through if the current call does not need it."""
    depth = _depth.get()
    return states if depth is not None and number >= depth else forward(states, *args, **kwargs)


def _read_states(
    network: Network,
    default_states: Sequence[int],
    reads_padding: bool,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Compute only the hidden states that the pipeline reads. The others are None, and masked padding is zeros.

    A call that does not look like the pipeline's runs the whole model.
    """
    other_arguments = kwargs.keys() - _PIPELINE_ARGUMENTS
    if args or other_arguments != {"output_hidden_states"} or kwargs["output_hidden_states"] is not True:
        return forward(*args, **kwargs)
    wanted = asked_states.get() or default_states
    mask = kwargs.get("attention_mask")
    used = None
    if mask is not None and not reads_padding:
        is_used = mask.cpu().bool().any(0)
        if "position_ids" not in kwargs:  # Dropping padding from the middle would then move the tokens after it.
            is_used = is_used.flip(0).cumsum(0).flip(0) > 0
        used = is_used.nonzero()[:, 0].to(mask.device)
        kwargs |= {name: kwargs[name].index_select(-1, used) for name in kwargs.keys() & _BY_TOKEN}
    backbone = network.model if hasattr(network, "lm_head") else forward
    reset = _depth.set(_layers_needed(network, wanted))
    try:  # With neither a mask nor a cache, transformers reads values, which the planner's meta tensors do not have.
        computed = backbone(**kwargs | {"use_cache": mask is None}).hidden_states
    finally:
        _depth.reset(reset)
    hidden_states: list[Any] = [None] * len(computed)
    for index in wanted:
        states = computed[index]
        if mask is not None and used is not None:
            states = torch.index_copy(states.new_zeros(*mask.shape, states.shape[-1]), 1, used, states)
        hidden_states[index] = states
    return BaseModelOutput(hidden_states=tuple(hidden_states))


def divide_language_model(network: Network, sharder: TensorSharder) -> None:
    """Apply tensor parallelism to a Llama-style language model. With fewer heads than ranks, it stays whole."""
    text_model = _text_model(network)
    if sharder.share(text_model.config.num_attention_heads) is None:
        return
    if hasattr(network, "lm_head"):  # It never runs, but its weight may be tied to the embeddings.
        sharder.keep(network.lm_head, "weight", 1, [sharder.group.share(text_model.config.hidden_size)])
    sharder.gathered(text_model.embed_tokens)
    for layer in text_model.layers:
        attn = layer.self_attn
        counts = divide_grouped_heads(sharder, [attn.q_proj], [attn.k_proj, attn.v_proj], attn.o_proj, attn.head_dim)
        assert counts
        attn.num_key_value_groups = counts[0] // counts[1]
        divide_feed_forward(sharder, [layer.mlp.gate_proj, layer.mlp.up_proj], layer.mlp.down_proj)
