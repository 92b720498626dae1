"""Encoding the prompts of several batches in one pass, so that an offloaded text encoder is fetched once for all.

The stock pipeline is called with all of those prompts, and stopped before it denoises. Each batch then gets its own
entries of the result.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.prompt_lengths import excess_tokens, main_encoder
from diffloom.generation.pipeline_call import call_pipeline
from diffloom.generation.sampling import BatchKey
from diffloom.options import InputFiles, Prompt
from diffloom.runtime.pipelines import is_modular
from diffloom.runtime.stock import Pipeline
from diffloom.runtime.wrapping import wrapped
from diffloom.spec import Sampling


class _EncodedError(Exception):
    """Raised to stop a pipeline call once its prompts are encoded."""


def _stop(*args: object, **kwargs: object) -> None:
    raise _EncodedError


class EncodedAhead:
    """The text encoders' outputs for the next few batches of a job, kept in CPU memory."""

    def __init__(
        self, assembly: Assembly, samplings: Mapping[BatchKey, Sampling], batches: Sequence[Sequence[Prompt]]
    ) -> None:
        self._model = assembly.model
        self._samplings = samplings
        self._batches = batches
        # With A1111's syntax, the length of a prompt's embeddings depends on the other prompts of the call.
        is_plain = assembly.options.prompt_syntax == "plain"
        self._max_prompts = assembly.prompts_together if is_plain and not assembly.model.family.is_derived else 0
        self._device = assembly.world.device
        self._texts: list[str] = []
        self._results: list[Any] = []
        """What each call of `encode_prompt` returned for all those texts."""
        self._encoded_batches = range(0)

    def reused(self, pipeline: Pipeline, index: int) -> AbstractContextManager[object]:
        """Return a context in which the pipeline reuses the prompt embeddings that were computed ahead for this batch.

        The context does nothing if the batch cannot be encoded ahead.
        """
        if self._max_prompts and not is_modular(pipeline) and index not in self._encoded_batches:
            self._encode(pipeline, index)
        if index not in self._encoded_batches:
            return nullcontext()
        entries = [self._texts.index(prompt.text) for prompt in self._batches[index]]
        results = iter(self._results)
        return wrapped(pipeline, "encode_prompt", lambda *args, **kwargs: self._select(next(results), entries))

    def _select(self, result: Any, entries: list[int]) -> Any:
        """Return some batch entries of what `encode_prompt` returned, on the device."""

        def of_tensor(tensor: Tensor) -> Tensor:  # A table of positions has no entry for each prompt.
            return (tensor[entries] if len(tensor) == len(self._texts) else tensor).to(self._device)

        def of_output(output: object) -> Any:
            if isinstance(output, list):  # It has a tensor of its own length for each prompt, or is empty.
                return [output[entry].to(self._device) for entry in entries] if output else output
            return tree_map_only(Tensor, of_tensor, output)

        return tuple(map(of_output, result))

    def _encode(self, pipeline: Pipeline, first: int) -> None:
        """Encode in one pass the prompts of as many consecutive batches as are compatible, from batch `first` on."""
        key = BatchKey.of(self._model, self._batches[first][0])
        if key.inputs != InputFiles():  # The pipeline would encode the input images too, before it is stopped.
            return
        texts: dict[str, None] = {}
        stop = first
        while stop < len(self._batches):
            batch = self._batches[stop]
            with_batch = texts | dict.fromkeys(prompt.text for prompt in batch)
            if len(with_batch) > self._max_prompts or BatchKey.of(self._model, batch[0]) != key:
                break
            # A prompt's own LoRAs may change a text encoder, and a long prompt would lengthen the others' embeddings.
            if any(prompt.adapters or self._is_long(pipeline, prompt.text) for prompt in batch):
                break
            texts = with_batch
            stop += 1
        if stop - first < 2:
            return
        self._texts = list(texts)
        self._results = []
        self._encoded_batches = range(first, stop)
        with (
            wrapped(pipeline, "encode_prompt", self._record),
            wrapped(pipeline, "prepare_latents", _stop),
            suppress(_EncodedError),
        ):
            call_pipeline(pipeline, self._model, self._samplings[key], range(len(texts)), prompt=self._texts)

    def _is_long(self, pipeline: Pipeline, text: str) -> bool:
        encoder = main_encoder(self._model)
        return encoder.joins_chunks and excess_tokens(encoder, getattr(pipeline, encoder.tokenizer), text) > 0

    def _record(self, encode: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        result = encode(*args, **kwargs)
        self._results.append(tree_map_only(Tensor, lambda tensor: tensor.cpu(), result))
        return result
