"""Raising an error where a pipeline from `from_pipe` would give a wrong image, as it lacks diffloom's wrappers."""

import functools
from collections.abc import Callable
from typing import Any

from diffloom.assembly.preset_calls import PresetCalls
from diffloom.assembly.prompt_lengths import excess_tokens, main_encoder
from diffloom.errors import InputError
from diffloom.interop.a1111.prompt_syntax import LOOKS_WEIGHTED, has_tags
from diffloom.runtime.loops import locals_of_caller
from diffloom.runtime.stock import Pipeline
from diffloom.runtime.wrapping import is_wrapped, wrap_present


def guard_other_pipelines(presets: PresetCalls, pipeline: Pipeline) -> None:
    """Make pipelines from `from_pipe(pipeline)` raise on a prompt that they would misread, or on a missing preset."""
    tokenizer = getattr(pipeline, main_encoder(presets.model).tokenizer)
    wrap_present(tokenizer, ["_encode_plus"], functools.partial(_check_caller, presets))


def _check_caller(presets: PresetCalls, tokenize: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    """Wrap a tokenizer call, to raise if a pipeline from `from_pipe` would misread the prompt or use wrong steps."""
    # The stock `encode_prompt` sets a length limit. Calls that only count tokens, such as the one below, set none.
    pipeline = locals_of_caller("encode_prompt").get("self") if kwargs.get("max_length") else None
    if pipeline is not None and not is_wrapped(pipeline, "encode_prompt"):
        presets.refuse_stock_steps(pipeline, locals_of_caller("__call__", pipeline))
        encoder = main_encoder(presets.model)
        tokenizer = getattr(pipeline, encoder.tokenizer)
        texts = args[0] if args else kwargs["text"]
        for text in [texts] if isinstance(texts, str) else texts:
            is_cut = encoder.joins_chunks and not presets.options.truncate and excess_tokens(encoder, tokenizer, text)
            has_weights = presets.options.prompt_syntax == "a1111" and LOOKS_WEIGHTED.search(text)
            if is_cut or has_weights or has_tags(text):
                raise InputError(
                    "a pipeline from from_pipe cannot read LoRA tags, prompt weights or words past the encoder's "
                    "limit; give it embeddings from encode_prompt of the pipeline that diffloom.load returned, or "
                    "load the model with task="
                )
    return tokenize(*args, **kwargs)
