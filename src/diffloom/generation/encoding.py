"""Encoding the prompts of several batches in one pass, so that an offloaded text encoder is fetched once for all.

The stock pipeline is called with all of them, and stopped before it draws. Each batch then gets its rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.prompt_lengths import excess_tokens, main_encoder
from diffloom.generation.pipeline_call import draw
from diffloom.generation.sampling import Kind, kind_of
from diffloom.options import InputFiles, Prompt
from diffloom.runtime.stock import Pipeline
from diffloom.runtime.wrapping import wrapped
from diffloom.spec import Sampling


class _EncodedError(Exception):
    pass


def _stop(*args: object, **kwargs: object) -> None:
    raise _EncodedError


class EncodedAhead:
    def __init__(self, assembly: Assembly, samplings: Mapping[Kind, Sampling]) -> None:
        self._model, self._samplings = assembly.model, samplings
        # With A1111's syntax, the length of a prompt's states depends on its neighbours.
        self._most = assembly.prompts_together if assembly.options.prompt_syntax == "plain" else 0
        self._device = assembly.world.device
        self._texts: list[str] = []
        self._results: list[Any] = []
        self._served = range(0)

    @contextmanager
    def texts_of(self, pipeline: Pipeline, batches: Sequence[Sequence[Prompt]], index: int) -> Iterator[None]:
        """Within this context, the pipeline's call for that batch encodes nothing."""
        if self._most and index not in self._served:
            self._encode(pipeline, batches, index)
        if index not in self._served:
            yield
            return
        rows = [self._texts.index(each.text) for each in batches[index]]
        results = iter(self._results)
        with wrapped(pipeline, "encode_prompt", lambda *args, **kwargs: self._rows_of(next(results), rows)):
            yield

    def _rows_of(self, result: Any, rows: list[int]) -> Any:
        def take(tensor: Tensor) -> Tensor:  # A table of positions has no row for each prompt.
            return (tensor[rows] if len(tensor) == len(self._texts) else tensor).to(self._device)

        def of_one(each: object) -> Any:
            if isinstance(each, list):  # With a tensor of its own length for each prompt, or empty.
                return [each[row].to(self._device) for row in rows] if each else each
            return tree_map_only(Tensor, take, each)

        return tuple(map(of_one, result))

    def _encode(self, pipeline: Pipeline, batches: Sequence[Sequence[Prompt]], first: int) -> None:
        kind, texts, stop = kind_of(self._model, batches[first][0]), dict[str, None](), first
        # Without input images, so that the pipeline does nothing else before it draws.
        most = self._most if batches[first][0].inputs == InputFiles() else 0
        for batch in map(batches.__getitem__, range(first, len(batches))):
            more = texts | dict.fromkeys(each.text for each in batch)
            # Each batch brings its own adapters, which may change a text encoder.
            if (
                not batch
                or kind_of(self._model, batch[0]) != kind
                or any(each.adapters for each in batch)
                or len(more) > most
            ):
                break
            if any(self._is_long(pipeline, each.text) for each in batch):  # Its neighbours' states would grow too.
                break
            texts, stop = more, stop + 1
        if stop - first < 2:
            return
        self._texts, self._results, self._served = list(texts), [], range(first, stop)
        with (
            wrapped(pipeline, "encode_prompt", self._record),
            wrapped(pipeline, "prepare_latents", _stop),
            suppress(_EncodedError),
        ):
            draw(pipeline, self._model, self._samplings[kind], range(len(texts)), prompt=self._texts)

    def _is_long(self, pipeline: Pipeline, text: str) -> bool:
        encoder = main_encoder(self._model)
        return encoder.joins_chunks and excess_tokens(encoder, getattr(pipeline, encoder.tokenizer), text) > 0

    def _record(self, encode: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        result = encode(*args, **kwargs)
        self._results.append(tree_map_only(Tensor, lambda each: each.cpu(), result))
        return result
