"""Checking whether a prompt is longer than the text encoder can read."""

from collections.abc import Iterable, Mapping

from diffloom.assembly.model import Model
from diffloom.errors import InputError
from diffloom.runtime.stock import Tokenizer
from diffloom.spec import TextEncoderSpec
from diffloom.weights.processors import tokenizer_in


def main_encoder(model: Model) -> TextEncoderSpec:
    """Return the text encoder that reads the most tokens. Only its limit decides whether a prompt is too long."""
    return max(model.family.text_encoders, key=lambda encoder: encoder.most_tokens or 0)


def excess_tokens(encoder: TextEncoderSpec, tokenizer: Tokenizer, text: str, limit: int | None = None) -> int:
    """Count the tokens of a text that the stock pipeline would cut off. `limit` is a call's `max_sequence_length`."""
    tokenizer = tokenizer_in(tokenizer)
    most = max(limit or 0, encoder.most_tokens or tokenizer.model_max_length)
    return max(0, encoder.count_tokens(tokenizer, text) - most)


def require_whole(
    model: Model,
    tokenizers: Mapping[str, Tokenizer],
    texts: Iterable[str],
    limit: int | None = None,
    *,
    is_onnx: bool = False,
) -> None:
    """Raise if a prompt is so long that the model would never see its end.

    A model that joins windows of tokens reads any length, except through ONNX stages, whose shapes are fixed.
    """
    encoder = main_encoder(model)
    if encoder.joins_chunks and not is_onnx:
        return
    for text in texts:
        if excess := excess_tokens(encoder, tokenizers[encoder.tokenizer], text, limit):
            raise InputError.about(
                "the prompt {start!r} is {excess} token(s) longer than {reader} reads; "
                "shorten it, or load the model with $truncate to leave out its end",
                start=text[:30] + "...",
                excess=excess,
                reader="an ONNX graph" if is_onnx else model.family.title,
            )
