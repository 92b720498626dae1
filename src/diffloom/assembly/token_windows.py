"""Encoding a prompt as A1111 does: in windows of tokens, each token with its weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffloom.interop.a1111.prompt_syntax import (
    BREAK,
    Part,
    weighted_parts,
)
from diffloom.runtime.stock import Network, Tokenizer
from diffloom.spec import Condition, TextEncoderSpec

# A full window ends at a comma if there is one this near, so that a phrase stays whole.
_COMMA_REACH = 20

Window = list[tuple[int, float]]
"""Token ids with their weights."""


def windows_of(
    prompt: str, tokenizer: Tokenizer, room: int, *, joins_chunks: bool, is_plain: bool = False
) -> list[Window]:
    """Divide a prompt's tokens into windows of at most `room`. In a plain prompt, brackets and BREAK are words."""
    windows: list[Window] = [[]]
    comma = tokenizer.convert_tokens_to_ids(",</w>")
    comma = None if comma == tokenizer.unk_token_id else comma
    added = tokenizer.added_tokens_encoder
    parts: list[Part] = [(prompt, 1.0)] if is_plain else weighted_parts(prompt)
    for part in parts:
        if part is BREAK:
            windows += [[]] * joins_chunks
            continue
        for token in tokenizer.tokenize(part[0], verbose=False):
            # An embedding has a token for each of its vectors, which stay in one window.
            spelt = [token]
            while token in added and f"{token}_{len(spelt)}" in added:
                spelt.append(f"{token}_{len(spelt)}")
            ids = tokenizer.convert_tokens_to_ids(spelt)
            if len(last := windows[-1]) + len(ids) > room and last and joins_chunks:
                commas = [
                    index + 1 for index, (each, _) in enumerate(last) if each == comma and room - index <= _COMMA_REACH
                ]
                cut = commas[-1] if commas and ids != [comma] else len(last)
                windows[-1:] = last[:cut], last[cut:]
            windows[-1] += [(each, part[1]) for each in ids]
    return [window[:room] for window in windows]


def padded(window: Window, tokenizer: Tokenizer, length: int) -> Window:
    """Add the tokens for the start and the end."""
    row = [(tokenizer.bos_token_id, 1.0)] * (tokenizer.bos_token_id is not None) + [
        *window,
        (tokenizer.eos_token_id, 1.0),
    ]
    return row + [(tokenizer.pad_token_id, 1.0)] * (length - len(row))


def encode_windows(
    encoder: TextEncoderSpec,
    network: Network,
    tokenizer: Tokenizer,
    windows: Sequence[list[Window]],
    length: int,
    device: torch.device,
) -> list[Condition]:
    """Return each prompt's windows' states one after the other, and its first window's pooled output."""
    assert encoder.from_tokens
    outputs = []
    for index in range(max(map(len, windows))):  # With a row for each prompt, since each may have its own adapters.
        rows = [padded(own[index] if index < len(own) else [], tokenizer, length) for own in windows]
        ids, weights = (torch.tensor([[pair[side] for pair in row] for row in rows]).to(device) for side in (0, 1))
        outputs.append({name: _weighted(each, weights) for name, each in encoder.from_tokens(network, ids).items()})
    return [
        {
            name: torch.cat([output[name][row] for output in outputs[: len(own) if first.ndim == 3 else 1]])
            for name, first in outputs[0].items()
        }
        for row, own in enumerate(windows)
    ]


def _weighted(states: Tensor, weights: Tensor) -> Tensor:
    """Each token's state is multiplied by its weight, and the window then gets its mean back."""
    if states.ndim < 3:
        return states
    scaled = states.float() * weights[..., None]
    restored = scaled * (states.float().mean((1, 2), keepdim=True) / scaled.mean((1, 2), keepdim=True)).nan_to_num(
        1, 1, 1
    )
    return restored.to(states.dtype)
