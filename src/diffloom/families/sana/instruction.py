"""The instruction that the pipeline puts before every prompt, which is ten times as long as most."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor

from diffloom.runtime.stock import Network, Tokenizer
from diffloom.runtime.wrapping import wrap

# The last tokens can merge with the prompt's first.
_UNSETTLED_TOKENS = 2


def usual_instruction() -> str:
    return "\n".join(inspect.signature(diffusers.SanaPipeline.__call__).parameters["complex_human_instruction"].default)


def keep_instruction(network: Network, tokenizer: Tokenizer) -> None:
    """No token sees a later one, so the instruction's keys and values are the same for all prompts."""
    known = torch.tensor([tokenizer.encode(usual_instruction())[:-_UNSETTLED_TOKENS]], device=network.device)
    cache = transformers.DynamicCache(config=network.config)
    # The cache goes by position, since its name differs between versions of transformers.
    states = network(known, None, None, cache, use_cache=True).last_hidden_state
    wrap(network, "forward", functools.partial(_encode_the_rest, known, states, cache))


def _encode_the_rest(
    known: Tensor, states: Tensor, cache: Any, forward: Callable[..., Any], tokens: Tensor, attention_mask: Tensor
) -> Any:
    """Encode what follows the instruction in one prompt. The states of the padding come back as zeros."""
    start, stop = known.shape[1], int(attention_mask.sum())
    if not torch.equal(tokens[:, :start], known):
        return forward(tokens, attention_mask=attention_mask)
    output = forward(tokens[:, start:stop], None, None, copy.deepcopy(cache), use_cache=True)
    joined = torch.cat([states, output.last_hidden_state], 1)
    output.last_hidden_state = torch.nn.functional.pad(joined, (0, 0, 0, tokens.shape[1] - stop))
    return output
