"""Encoding a prompt of any length as A1111 does: in windows of tokens, with a weight for each token."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from diffloom.interop.a1111.prompt_syntax import BREAK, Part, weighted_parts
from diffloom.runtime.stock import Network, Tokenizer
from diffloom.spec import Condition, TextEncoderSpec

_COMMA_REACH = 20
"""A full window ends at a comma within this many tokens of its end, so that a phrase stays in one window."""

Window = list[tuple[int, float]]
"""The token ids that a text encoder reads at once, each with its weight."""


def windows_of(
    prompt: str, tokenizer: Tokenizer, room: int, *, joins_chunks: bool, is_plain: bool = False
) -> list[Window]:
    """Tokenize a prompt into windows (chunks) of at most `room` tokens, each token with its weight.

    Without `joins_chunks`, there is only one window, and the rest of the prompt is cut off. If the prompt `is_plain`,
    brackets and BREAK are ordinary text.
    """
    windows: list[Window] = [[]]
    comma = tokenizer.convert_tokens_to_ids(",</w>")
    comma = None if comma == tokenizer.unk_token_id else comma
    added = tokenizer.added_tokens_encoder
    parts: list[Part] = [(prompt, 1.0)] if is_plain else weighted_parts(prompt)
    for part in parts:
        if part is BREAK:
            if joins_chunks:
                windows.append([])
            continue
        for token in tokenizer.tokenize(part[0], verbose=False):
            # A textual inversion has a token for each of its vectors, and those stay in one window.
            tokens = [token]
            while token in added and f"{token}_{len(tokens)}" in added:
                tokens.append(f"{token}_{len(tokens)}")
            ids = tokenizer.convert_tokens_to_ids(tokens)
            last = windows[-1]
            if joins_chunks and last and len(last) + len(ids) > room:
                near_end = range(max(0, room - _COMMA_REACH), len(last))
                after_commas = [index + 1 for index in near_end if last[index][0] == comma]
                cut = after_commas[-1] if after_commas and ids != [comma] else len(last)
                windows[-1:] = last[:cut], last[cut:]
            windows[-1] += [(token_id, part[1]) for token_id in ids]
    return [window[:room] for window in windows]


def padded(window: Window, tokenizer: Tokenizer, length: int) -> Window:
    """Return a window with the start and end tokens added, and padded to `length`."""
    start = [] if tokenizer.bos_token_id is None else [(tokenizer.bos_token_id, 1.0)]
    tokens = [*start, *window, (tokenizer.eos_token_id, 1.0)]
    return tokens + [(tokenizer.pad_token_id, 1.0)] * (length - len(tokens))


def encode_windows(
    encoder: TextEncoderSpec,
    network: Network,
    tokenizer: Tokenizer,
    prompts: Sequence[list[Window]],
    length: int,
    device: torch.device,
) -> list[Condition]:
    """Encode each prompt's windows. Return their hidden states concatenated, and the first window's pooled output."""
    assert encoder.from_tokens
    outputs = []
    # Each batch has one entry for each prompt, since each prompt may have LoRAs of its own.
    for index in range(max(map(len, prompts))):
        batch = [padded(windows[index] if index < len(windows) else [], tokenizer, length) for windows in prompts]
        ids = torch.tensor([[token for token, _ in window] for window in batch]).to(device)
        weights = torch.tensor([[weight for _, weight in window] for window in batch]).to(device)
        outputs.append({name: _weighted(states, weights) for name, states in encoder.from_tokens(network, ids).items()})
    return [
        {
            name: torch.cat([output[name][entry] for output in outputs[: len(windows) if first.ndim == 3 else 1]])
            for name, first in outputs[0].items()
        }
        for entry, windows in enumerate(prompts)
    ]


def stacked(states: Sequence[Tensor], length: int | None = None) -> Tensor:
    """Stack several prompts' hidden states into a batch, repeating the shorter ones so that all have one length.

    `length` defaults to the least common multiple of their lengths. Repeating a text's keys and values does not change
    the result of attention.
    """
    length = length or math.lcm(*map(len, states))
    return torch.stack([torch.cat([text] * (length // len(text))) for text in states])


def _weighted(states: Tensor, weights: Tensor) -> Tensor:
    """Multiply each token's hidden state by its weight, and then restore the mean of each window."""
    if states.ndim < 3:
        return states
    scaled = states.float() * weights[..., None]
    correction = states.float().mean((1, 2), keepdim=True) / scaled.mean((1, 2), keepdim=True)
    return (scaled * correction.nan_to_num(1, 1, 1)).to(states.dtype)
