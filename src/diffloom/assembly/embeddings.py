"""Textual inversions (Gal et al. 2022): new words, whose vectors stand beside a text encoder's own table."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AddedToken

from diffloom.assembly.model import Model
from diffloom.errors import InputError
from diffloom.families.file_kinds import describe_file
from diffloom.runtime.stock import Network
from diffloom.runtime.wrapping import wrap
from diffloom.weights.files import read_header


class AddedVectors(nn.Module):
    """The table itself stays as it is, since it may be divided, offloaded or quantized."""

    vectors: Tensor

    def __init__(self, first_id: int, end_id: int, vectors: Sequence[tuple[str, Tensor]]) -> None:
        super().__init__()
        self._first_id, self._end_id = first_id, end_id
        self.words = {word: len(each) for word, each in vectors}
        self.register_buffer("vectors", torch.cat([each for _, each in vectors]), persistent=False)

    def add_to(self, network: Network) -> None:
        table = network.get_input_embeddings()
        table.added_vectors = self.to(table.weight.device)
        wrap(table, "forward", self._known_ids)
        table.register_forward_hook(self._replace)  # After any hook that gathers a divided table.
        for module in network.modules():  # An old config takes the largest id for the end, which a new word now is.
            if getattr(module, "eos_token_id", None) == 2:
                module.eos_token_id = self._end_id

    def _known_ids(self, look_up: Any, ids: Tensor) -> Tensor:
        return look_up(ids.where(ids < self._first_id, 0))

    def _replace(self, table: Network, args: tuple[Tensor], states: Tensor) -> Tensor:
        ids = args[0] - self._first_id
        return self.vectors[ids.clamp(min=0)].to(states.dtype).where((ids >= 0)[..., None], states)


def read_embeddings(
    model: Model, choices: Sequence[tuple[str, str]], tokenizers: Mapping[str, Any], networks: Mapping[str, Network]
) -> list[tuple[str, AddedVectors]]:
    """Add the words to the tokenizers, and return the vectors for each text encoder."""
    files, found = [_read(model, Path(path), word, networks) for path, word in choices], []
    for encoder in model.family.text_encoders:
        if own := [(word, vectors[encoder.name]) for word, vectors in files if encoder.name in vectors]:
            tokenizer = tokenizers[encoder.tokenizer]
            first_id = len(tokenizer)
            for word, vectors in own:
                # diffusers' pipelines spell a word with several vectors out in this way.
                tokens = [word, *(f"{word}_{index}" for index in range(1, len(vectors)))]
                if tokenizer.get_vocab().keys() & tokens:
                    raise InputError(
                        f"the word {word!r} is taken by the tokenizer or another embedding; "
                        "give this embedding another word, as FILE:WORD"
                    )
                tokenizer.add_tokens([AddedToken(token, single_word=True, normalized=False) for token in tokens])
            found.append((encoder.name, AddedVectors(first_id, tokenizer.eos_token_id, own)))
    return found


def _read(model: Model, path: Path, word: str, networks: Mapping[str, Network]) -> tuple[str, dict[str, Tensor]]:
    shapes, encoders = read_header(path).shapes, [each for each in model.family.text_encoders if each.embedding_keys]
    keys = {
        each.name: key for each in encoders for key in each.embedding_keys if key in shapes and each.name in networks
    }
    if not keys and len(shapes) == len(encoders) == 1:
        (key,) = shapes  # diffusers' trainer names the vectors after their word.
        keys, word = {encoders[0].name: key}, word or key
    widths = {name: networks[name].config.hidden_size for name in keys}
    if not keys or any(len(shapes[key]) > 2 or shapes[key][-1:] != (widths[name],) for name, key in keys.items()):
        kind = describe_file(shapes) or "a textual inversion"
        origin = "it is for another model" if kind.startswith("a textual") else f"it seems to be {kind}"
        raise InputError(f"the embedding {path} does not fit this {model.family.title} model; {origin}")
    tensors = load_file(path)
    return word or path.stem, {name: torch.atleast_2d(tensors[key]).float() for name, key in keys.items()}
