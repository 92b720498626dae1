"""Sana's text encoding, and shortcuts that skip its padding and the long instruction before every prompt."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from diffloom.runtime import calls
from diffloom.runtime.interface import map_inputs
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Condition, Config, Forward, Inputs, Network, Tokenizer
from diffloom.spec.parts.encoders import tokenize

TEXT_TOKENS = 300
"""The number of tokens that the pipeline passes to the denoiser."""
_UNSETTLED_TOKENS = 2
"""The number of tokens at the instruction's end that can merge with the prompt's first, and so are not cached."""


def usual_instruction() -> str:
    """Return the instruction that Sana's pipeline puts before every prompt, which is ten times as long as most."""
    return "\n".join(inspect.signature(diffusers.SanaPipeline.__call__).parameters["complex_human_instruction"].default)


def encode(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    """Encode captions with Sana's instruction in front of them, as its pipeline does.

    Only the hidden states of the first token and of the last `TEXT_TOKENS - 1` are kept.
    """
    # An empty caption stands for the unconditional branch, which gets no instruction.
    instruction = usual_instruction() if any(captions) else ""
    tokenizer.padding_side = "right"
    texts = [instruction + caption.lower().strip() for caption in captions]
    length = len(tokenizer.encode(instruction)) + TEXT_TOKENS - 2 if instruction else TEXT_TOKENS
    tokens = tokenize(tokenizer, texts, length, network.device)
    states = network(tokens.input_ids, attention_mask=tokens.attention_mask).last_hidden_state
    positions = [0, *range(1 - TEXT_TOKENS, 0)]
    mask = tokens.attention_mask[:, positions]
    used = int(mask.sum(1).max()) or TEXT_TOKENS
    return {"states": states[:, positions[:used]], "mask": mask[:, :used]}


def keep_instruction(network: Network, tokenizer: Tokenizer) -> None:
    """Make the encoder compute the instruction only once. It is causal, so the prompt cannot change those states."""
    known = torch.tensor([tokenizer.encode(usual_instruction())[:-_UNSETTLED_TOKENS]], device=network.device)
    cache = transformers.DynamicCache(config=network.config)
    # The cache is passed by position, since its keyword differs between versions of transformers.
    states = network(known, None, None, cache, use_cache=True).last_hidden_state
    wrap(network, "forward", functools.partial(_encode_the_rest, known, states, cache))


def _encode_the_rest(
    known: Tensor, states: Tensor, cache: Any, forward: Callable[..., Any], tokens: Tensor, attention_mask: Tensor
) -> Any:
    """Encode what follows the instruction in one prompt. The states of the padding come back as zeros."""
    start = known.shape[1]
    stop = int(attention_mask.sum())
    if not torch.equal(tokens[:, :start], known):
        return forward(tokens, attention_mask=attention_mask)
    output = forward(tokens[:, start:stop], None, None, copy.deepcopy(cache), use_cache=True)
    joined = torch.cat([states, output.last_hidden_state], 1)
    output.last_hidden_state = F.pad(joined, (0, 0, 0, tokens.shape[1] - stop))
    return output


def _used_length(mask: Tensor | None) -> int | None:
    """Return the text's length without its trailing padding, or None if cutting that off could change the result."""
    # A prompt without any token attends to all of its padding.
    if mask is None or mask.ndim != 2 or not mask.any(1).all():
        return None
    return int(mask.any(0).nonzero().max()) + 1


def skip_padding_in_denoiser(forward: Forward, inputs: Inputs) -> Tensor:
    """Cut the text's masked padding from the denoiser's arguments."""
    mask = inputs.get("encoder_attention_mask")
    call = calls.current() or calls.Call()
    length = call.get_or_compute(skip_padding_in_denoiser, mask, lambda: _used_length(mask))
    names = ("encoder_hidden_states", "encoder_attention_mask") if length else ()
    return forward(map_inputs(lambda text: text[:, :length], inputs, names))


def skip_padding_in_encoder(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the text encoder only up to the padding, whose states come back as zeros."""
    if len(args) != 1 or kwargs.keys() != {"attention_mask"}:
        return forward(*args, **kwargs)
    tokens = args[0]
    mask = kwargs["attention_mask"]
    length = _used_length(mask) or tokens.shape[1]
    output = forward(tokens[:, :length], attention_mask=mask[:, :length], use_cache=False)
    output.last_hidden_state = F.pad(output.last_hidden_state, (0, 0, 0, tokens.shape[1] - length))
    return output
