"""Anima's text networks: Qwen3, and the conditioner in which the prompt's T5 tokens attend to Qwen3's states."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from diffloom.families.anima.names import CONDITIONER_PREFIXES
from diffloom.families.shared.language_models import MAX_TOKENS, language_model
from diffloom.spec import AdaptedSpec, Condition, Config, Network, Source, Tokenizer
from diffloom.weights.original_layout import prefixed_places

_T5_TOKENIZER = "t5_tokenizer"


@dataclass(frozen=True, kw_only=True, eq=False)
class _ConditionerSpec(AdaptedSpec):
    """The description of the text conditioner, which runs once for each prompt, as a text encoder does."""

    on_lead = ("forward",)

    def streamed_blocks(self, network: Network) -> list[str]:
        return [f"blocks.{number}" for number in range(len(network.blocks))]


CONDITIONER = _ConditionerSpec(
    name="text_conditioner",
    checkpoint_prefixes=CONDITIONER_PREFIXES,
    file_keys=r"(\w+\.)*llm_adapter\.embed\.",
    places=functools.partial(prefixed_places, CONDITIONER_PREFIXES, {}),
    adapter_prefixes=("lora_unet_llm_adapter_", "llm_adapter.", "llm_adapter_", "transformer.llm_adapter."),
    spellings=lambda layer: [layer],
)


def _encode(
    network: Network,
    tokenizer: Tokenizer,
    captions: Sequence[str],
    index: Config,
    *,
    text_conditioner: Network,
    t5_tokenizer: Tokenizer,
) -> Condition:
    """Encode captions with the pipeline's own block, and then the conditioner, which pads them with zeros."""
    from diffusers.modular_pipelines.anima.encoders import AnimaTextEncoderStep

    components: Any = SimpleNamespace(text_encoder=network, tokenizer=tokenizer, t5_tokenizer=t5_tokenizer)
    encoded = AnimaTextEncoderStep.encode_prompt(
        components,
        list(captions),
        prepare_unconditional_embeds=False,
        max_sequence_length=MAX_TOKENS,
        device=network.device,
    )
    states = text_conditioner(
        source_hidden_states=encoded["qwen_prompt_embeds"].to(text_conditioner.dtype),
        source_attention_mask=encoded["qwen_attention_mask"],
        target_input_ids=encoded["t5_input_ids"],
        target_attention_mask=encoded["t5_attention_mask"],
    )
    return {"states": states}


def _load_tokenizer(source: Source) -> Tokenizer:
    """Load Qwen3's tokenizer, with T5's as an attribute for `_count_tokens`."""
    tokenizer = source.load_helper("tokenizer")
    setattr(tokenizer, _T5_TOKENIZER, source.load_helper(_T5_TOKENIZER))
    return tokenizer


def _count_tokens(tokenizer: Tokenizer, text: str) -> int:
    """Count a prompt's tokens by the tokenizer that needs more, since the pipeline truncates both at one limit."""
    tokenizers = tokenizer, vars(tokenizer).get(_T5_TOKENIZER, tokenizer)
    return max(len(each.encode(text, verbose=False)) for each in tokenizers)


TOKENIZERS = {"tokenizer": _load_tokenizer, _T5_TOKENIZER: lambda source: source.load_helper(_T5_TOKENIZER)}
"""The loader of each tokenizer, for `ModelSpec.helpers`."""
TEXT_ENCODER = language_model(
    lambda index: (-1,), encode=_encode, companions=(CONDITIONER.name, _T5_TOKENIZER), count_tokens=_count_tokens
)
