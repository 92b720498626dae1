"""Textual inversions (Gal et al. 2022): new words for a text encoder, whose vectors are kept beside its own table."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AddedToken

from diffloom.assembly.model import Model
from diffloom.errors import InputError, Message
from diffloom.families.file_kinds import describe_file
from diffloom.runtime.stock import Network
from diffloom.runtime.wrapping import wrap
from diffloom.weights.files import read_header


class AddedVectors(nn.Module):
    """The embedding vectors that textual inversions add to one text encoder.

    The encoder's own embedding table stays unchanged, since it may be sharded, offloaded or quantized.
    """

    vectors: Tensor

    def __init__(self, first_id: int, end_id: int, words: Sequence[tuple[str, Tensor]]) -> None:
        super().__init__()
        self._first_id = first_id
        self._end_id = end_id
        self.words = {word: len(vectors) for word, vectors in words}
        self.register_buffer("vectors", torch.cat([vectors for _, vectors in words]), persistent=False)

    def add_to(self, network: Network) -> None:
        """Make a text encoder look the new words up in these vectors."""
        table = network.get_input_embeddings()
        table.added_vectors = self.to(table.weight.device)
        wrap(table, "forward", self._hide_new_ids)
        table.register_forward_hook(self._insert_vectors)  # After any hook that gathers a sharded table.
        # With an old config, CLIP takes the largest id for the end token, and that id is now a new word's.
        for module in network.modules():
            if getattr(module, "eos_token_id", None) == 2:
                module.eos_token_id = self._end_id

    def _hide_new_ids(self, look_up: Any, ids: Tensor) -> Tensor:
        return look_up(ids.where(ids < self._first_id, 0))

    def _insert_vectors(self, table: Network, args: tuple[Tensor], states: Tensor) -> Tensor:
        ids = args[0] - self._first_id
        return self.vectors[ids.clamp(min=0)].to(states.dtype).where((ids >= 0)[..., None], states)


def read_embeddings(
    model: Model, choices: Sequence[tuple[str, str]], tokenizers: Mapping[str, Any], networks: Mapping[str, Network]
) -> list[tuple[str, AddedVectors]]:
    """Read textual inversions, add their words to the tokenizers, and return each text encoder's name and vectors."""
    files = [_read_file(model, Path(path), word, networks) for path, word in choices]
    found = []
    for encoder in model.family.text_encoders:
        if words := [(word, vectors[encoder.name]) for word, vectors in files if encoder.name in vectors]:
            tokenizer = tokenizers[encoder.tokenizer]
            found.append((encoder.name, AddedVectors(len(tokenizer), tokenizer.eos_token_id, words)))
            for word, vectors in words:
                # diffusers' pipelines expand a word with several vectors into these tokens.
                tokens = [word, *(f"{word}_{index}" for index in range(1, len(vectors)))]
                if tokenizer.get_vocab().keys() & tokens:
                    raise InputError(
                        f"the word {word!r} is taken by the tokenizer or another embedding; "
                        "give this embedding another word, as FILE:WORD"
                    )
                tokenizer.add_tokens([AddedToken(token, single_word=True, normalized=False) for token in tokens])
    return found


def _read_file(model: Model, path: Path, word: str, networks: Mapping[str, Network]) -> tuple[str, dict[str, Tensor]]:
    """Return a textual inversion's trigger word, and its vectors by the name of their text encoder."""
    shapes = read_header(path).shapes
    encoders = [encoder for encoder in model.family.text_encoders if encoder.embedding_keys]
    keys = {
        encoder.name: key
        for encoder in encoders
        for key in encoder.embedding_keys
        if key in shapes and encoder.name in networks
    }
    if not keys and len(shapes) == len(encoders) == 1:
        (key,) = shapes  # diffusers' trainer names the vectors after their word.
        keys = {encoders[0].name: key}
        word = word or key
    widths = {name: networks[name].config.hidden_size for name in keys}
    if not keys or any(len(shapes[key]) > 2 or shapes[key][-1:] != (widths[name],) for name, key in keys.items()):
        kind = describe_file(shapes)
        is_inversion = kind is None or str(kind).startswith("a textual")
        raise InputError.about(
            "the embedding {path} does not fit this {title} model; {cause}; give a textual inversion for {title}",
            path=path,
            title=model.family.title,
            cause="it is for another model" if is_inversion else Message("it seems to be {kind}", kind=kind),
        )
    tensors = load_file(path)
    return word or path.stem, {name: torch.atleast_2d(tensors[key]).float() for name, key in keys.items()}
