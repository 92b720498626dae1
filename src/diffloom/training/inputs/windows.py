"""Texts that are longer than a text encoder takes, read in several windows of tokens."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from diffloom.assembly.model import Model
from diffloom.assembly.token_windows import padded, windows_of
from diffloom.interop.a1111.parameters import escaped
from diffloom.runtime.stock import Network, Tokenizer
from diffloom.spec import Condition, TextEncoderSpec
from diffloom.training.settings import Settings


@dataclass(frozen=True)
class Windows:
    """How long texts are split into windows: chunks of tokens that each fit the text encoder.

    Without `max_tokens`, long texts are truncated, as by the diffusers pipeline.
    """

    max_tokens: int | None = None
    is_fixed: bool = False
    """Whether every text gets all the windows, as in kohya's scripts. Otherwise it gets those that a prompt would."""

    @classmethod
    def of_captions(cls, model: Model, settings: Settings) -> "Windows":
        """Return how a run's captions are split into chunks of tokens for the text encoders."""
        if settings.follows.has_fixed_windows and joins_windows(model):
            return cls(settings.data.token_limit or 1, is_fixed=True)
        return cls(settings.data.token_limit)

    @classmethod
    def for_all_of(cls, model: Model, texts: Iterable[str]) -> "Windows":
        """Return a token limit that truncates none of these texts, if the model can join chunks of tokens."""
        most = None
        distinct = set(texts)
        for encoder in model.family.text_encoders if distinct and joins_windows(model) else ():
            tokenizer = model.source.load_helper(encoder.tokenizer)
            room = tokenizer.model_max_length - 2
            long = [text for text in distinct if len(tokenizer.tokenize(text, verbose=False)) > room]
            for text in long:
                most = max(most or 0, room * len(windows_of(escaped(text), tokenizer, room, joins_chunks=True)))
        return cls(most)

    def encode(
        self,
        model: Model,
        encoder: TextEncoderSpec,
        network: Network,
        tokenizer: Tokenizer,
        texts: Sequence[str],
        **companions: object,
    ) -> Condition:
        """Encode a batch of texts with one text encoder, and join each text's windows."""
        if not self.max_tokens:
            return encoder.encode(network, tokenizer, texts, model.source.index, **companions)
        assert encoder.from_tokens
        room = tokenizer.model_max_length - 2
        most = math.ceil(self.max_tokens / room)
        if self.is_fixed:
            rows = [_fixed_windows(text, tokenizer, most) for text in texts]
        else:
            split = [windows_of(escaped(text), tokenizer, room, joins_chunks=True)[:most] for text in texts]
            rows = [[[token for token, _ in padded(window, tokenizer, room + 2)] for window in own] for own in split]
        # In one call, since sharded weights need the same number of calls on every rank.
        ids = torch.tensor([row for own in rows for row in own]).to(network.device)
        zeroes_empty = not self.is_fixed and model.family.pipelines.negative_text(model.source.index, None) is None
        condition = {}
        for name, output in encoder.from_tokens(network, ids).items():
            joined = map(self._joined, output.split([len(own) for own in rows]))
            pairs = zip(joined, texts, strict=True)
            condition[name] = stacked([states * 0 if zeroes_empty and not text else states for states, text in pairs])
        return condition

    def _joined(self, outputs: Tensor) -> Tensor:
        """Concatenate the hidden states of one text's token chunks. For a pooled output, return the first chunk's."""
        if outputs.ndim < 3:
            return outputs[0]
        if self.is_fixed:  # Only the first start token and the last end token stay.
            return torch.cat([outputs[0, :1], outputs[:, 1:-1].flatten(0, 1), outputs[-1, -1:]])
        return outputs.flatten(0, 1)

    def with_same_length(self, condition: Condition) -> Condition:
        """Repeat the text encoders' hidden states up to a common sequence length.

        The lengths differ when one tokenizer needed fewer windows for a text than another.
        """
        if not self.max_tokens:
            return condition
        length = math.lcm(*(tensor.shape[1] for tensor in condition.values() if tensor.ndim == 3))
        return {
            name: tensor.repeat(1, length // tensor.shape[1], 1) if tensor.ndim == 3 else tensor
            for name, tensor in condition.items()
        }


def joins_windows(model: Model) -> bool:
    """Return whether all of a model's text encoders can read a long text in several windows."""
    return all(encoder.joins_chunks for encoder in model.family.text_encoders)


def _fixed_windows(text: str, tokenizer: Tokenizer, count: int) -> list[list[int]]:
    """Split a text's tokens into exactly `count` windows. Each has a start and an end token, even an empty one."""
    room = tokenizer.model_max_length - 2
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    rows = []
    for start in range(0, count * room, room):
        row = [tokenizer.bos_token_id, *tokens[start : start + room], tokenizer.eos_token_id]
        rows.append(row + [tokenizer.pad_token_id] * (room + 2 - len(row)))
    return rows


def stacked(rows: Sequence[Tensor]) -> Tensor:
    """Stack text embeddings of different lengths into a batch, by repeating each up to a common length.

    Unlike padding, repeating does not change the result of attention, and so not the loss either.
    """
    length = math.lcm(*map(len, rows))
    return torch.stack([torch.cat([row] * (length // len(row))) for row in rows])
