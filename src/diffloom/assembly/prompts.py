"""Reading prompts as A1111 does: in windows of tokens for any length, with tags, and if asked with weights."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.utils import scale_lora_layers, unscale_lora_layers

from diffloom.assembly.model import Model
from diffloom.assembly.prompt_lengths import main_encoder, require_whole
from diffloom.assembly.tags import TaggedLoras
from diffloom.assembly.token_windows import Window, encode_windows, windows_of
from diffloom.errors import InputError
from diffloom.interop.a1111.prompt_syntax import (
    has_adapters,
    has_weights,
    require_no_tags,
    require_one_prompt,
    without_adapters,
    words_of,
)
from diffloom.runtime import calls
from diffloom.runtime.stock import Network, Pipeline, Tokenizer
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Condition, TextEncoderSpec

_TEXTS = "prompt", "prompt_2", "negative_prompt", "negative_prompt_2"


@dataclass(repr=False, eq=False)
class PromptReader:
    """Wraps a pipeline's `encode_prompt`. It encodes the prompts that the stock method would not read in full."""

    pipeline: Pipeline
    model: Model
    tags: TaggedLoras
    reads_weights: bool
    """Whether prompts are in A1111's syntax."""
    truncates: bool
    words: Collection[str] = ()
    """Those of the textual inversions."""
    _negative: Any = None
    """The running call's negative prompt. Some pipelines encode it by itself, as if it were a prompt."""
    _has_read_prompt: bool = False

    def install(self) -> None:
        if hasattr(self.pipeline, "check_inputs"):
            wrap(self.pipeline, "check_inputs", self._start_call)
        wrap(self.pipeline, "encode_prompt", self)

    def _start_call(self, check: Callable[..., object], *args: object, **kwargs: object) -> object:
        """A call that gives embeddings must not inherit the adapters of the last prompt."""
        if not _is_own_call():
            self._negative = inspect.signature(check).bind(*args, **kwargs).arguments.get("negative_prompt")
            for negative in _listed(self._negative, 1):
                require_no_tags(negative if isinstance(negative, str) else "", "a negative prompt")
            self.tags.switch_to(self.pipeline, [])
            self._has_read_prompt = False
        return check(*args, **kwargs)

    def __call__(self, encode: Callable[..., object], *args: object, **kwargs: object) -> object:
        call = inspect.signature(self.pipeline.encode_prompt).bind(*args, **kwargs)
        given = call.arguments
        if not _is_own_call():  # diffloom's own callers have dealt with the tags.
            self._follow_tags(given)
        if self.words and not self.truncates:
            _change_texts(given, _TEXTS, self._with_exact_words)
        weighs = self.reads_weights and all(encoder.from_tokens for encoder in self.model.family.text_encoders)
        if self.reads_weights and not weighs:
            _change_texts(given, _TEXTS, self._unweighted)
        texts = [text for name in _TEXTS for text in _listed(given.get(name), 1) if isinstance(text, str) and text]
        if texts and (weighs or self._need_windows(texts)):
            self._replace_texts(given)
        if texts and not self.truncates:
            self._require_whole(texts, given.get("max_sequence_length"), has_marks=weighs)
        return encode(*call.args, **call.kwargs)

    def _follow_tags(self, given: dict[str, Any]) -> None:
        """Switch to the LoRAs that the prompts name, and take the tags out of the text."""
        for name in ("negative_prompt", "negative_prompt_2"):
            for negative in _listed(given.get(name), 1):
                require_no_tags(negative or "", "a negative prompt")
        if given.get("prompt") is None or given.get("prompt_embeds") is not None:
            return
        prompts = _listed(given["prompt"], 1)
        if given.get("prompt_2") not in (None, given["prompt"]):
            for second in _listed(given["prompt_2"], 1):
                require_no_tags(second, "prompt_2")
        if not (self._has_read_prompt and prompts == [each or "" for each in _listed(self._negative, len(prompts))]):
            for prompt in prompts if self.reads_weights else ():
                require_one_prompt(prompt)
            self.tags.switch_to(self.pipeline, prompts)
        self._has_read_prompt = True
        _change_texts(
            given, ("prompt", "prompt_2"), lambda text: without_adapters(text) if has_adapters(text) else text
        )

    def _with_exact_words(self, text: str) -> str:
        """Spell each textual inversion's word as the tokenizer knows it. A1111 takes it in any letter case."""
        exact = {word.lower(): word for word in self.words}

        def respelt(match: re.Match[str]) -> str:
            return match[0] if match[0] in self.words else exact.get(match[0].lower(), match[0])

        return re.sub(rf"(?<!\w)(?:{'|'.join(map(re.escape, self.words))})(?!\w)", respelt, text, flags=re.IGNORECASE)

    def _need_windows(self, texts: Sequence[str]) -> bool:
        encoders = [each for each in self.model.family.text_encoders if each.joins_chunks and not self.truncates]
        tokenizers = [getattr(self.pipeline, each.tokenizer) for each in encoders]
        if None in tokenizers:
            return False
        return any(
            len(self._windows(encoder, tokenizer, text, tokenizer.model_max_length)) > 1
            for encoder, tokenizer in zip(encoders, tokenizers, strict=True)
            for text in texts
        )

    def _windows(self, encoder: TextEncoderSpec, tokenizer: Tokenizer, text: str, length: int) -> list[Window]:
        room = length - 1 - (tokenizer.bos_token_id is not None)
        return windows_of(text, tokenizer, room, joins_chunks=encoder.joins_chunks, is_plain=not self.reads_weights)

    def _require_whole(self, texts: Sequence[str], limit: int | None, *, has_marks: bool) -> None:
        name = main_encoder(self.model).tokenizer
        if (tokenizer := getattr(self.pipeline, name)) is not None:
            require_whole(self.model, {name: tokenizer}, map(words_of, texts) if has_marks else texts, limit)

    def _unweighted(self, prompt: str) -> str:
        if has_weights(prompt):
            raise InputError(rf"{self.model.family.title} takes no weights in a prompt; write brackets as \( and \)")
        return words_of(prompt)

    def _replace_texts(self, given: dict[str, Any]) -> None:
        """Put finished embeddings in the place of a call's prompts."""
        if given.get("prompt") is None or given.get("prompt_embeds") is not None:
            negatives = [text for text in _listed(given.get("negative_prompt"), 1) if text]
            if given.get("negative_prompt_embeds") is None and self._need_windows(negatives):
                raise InputError(
                    "a negative prompt of this length cannot go with prompt_embeds; give it as negative_prompt_embeds"
                )
            return
        count = len(_listed(given["prompt"], 1))
        sides = {"": [_listed(given.get(name) or given["prompt"], count) for name in ("prompt", "prompt_2")]}
        negative_text = functools.partial(self.model.family.pipelines.negative_text, self.pipeline.config)
        negatives = list(map(negative_text, _listed(given.get("negative_prompt"), count)))
        is_guided = given.get("do_classifier_free_guidance", True) and given.get("negative_prompt_embeds") is None
        if is_guided and None not in negatives:
            sides["negative_"] = [negatives, _listed(given.get("negative_prompt_2") or negatives, count)]
        embeds = self._embeds(sides, given.get("lora_scale"), given.get("max_sequence_length"), given.get("clip_skip"))
        if (
            ready := given.get("negative_prompt_embeds")
        ) is not None:  # A long prompt's states are several of its length.
            embeds["negative_prompt_embeds"] = ready.repeat(
                1, max(1, embeds["prompt_embeds"].shape[1] // ready.shape[1]), 1
            )
        given |= embeds | dict.fromkeys(given.keys() & {*_TEXTS})

    def _embeds(
        self, sides: dict[str, list[list[str]]], scale: float | None, limit: int | None, clip_skip: int | None
    ) -> Condition:
        """Encode the prompts and the negative prompts. Each side lists the texts for the first and second encoder."""
        pipeline, family = self.pipeline, self.model.family
        rows: dict[str, list[Condition]] = {side: [{} for _ in texts[0]] for side, texts in sides.items()}
        for index, encoder in enumerate(family.text_encoders):
            network, tokenizer = getattr(pipeline, encoder.name), getattr(pipeline, encoder.tokenizer)
            length = (encoder.most_tokens and (limit or encoder.most_tokens)) or tokenizer.model_max_length
            with _scaled(network, scale):
                for side, texts in sides.items():
                    windows = [self._windows(encoder, tokenizer, each, length) for each in texts[min(index, 1)]]
                    # As in diffusers, a call's clip_skip does not reach the negative prompt.
                    reader = _skipping(encoder, network, None if side else clip_skip)
                    encoded = encode_windows(encoder, reader, tokenizer, windows, length, pipeline._execution_device)
                    for row, own in zip(rows[side], encoded, strict=True):
                        row |= own
        # Repeating a prompt's keys leaves attention as it is, so prompts of any lengths can share a batch.
        length = math.lcm(
            *(len(each) for side in rows.values() for row in side for each in row.values() if each.ndim == 2)
        )
        embeds: Condition = {}
        for side, conditions in rows.items():
            stacked = {
                name: torch.stack(
                    [
                        row[name].repeat(length // len(row[name]), 1) if first.ndim == 2 else row[name]
                        for row in conditions
                    ]
                )
                for name, first in conditions[0].items()
            }
            embeds |= {side + name: each for name, each in family.pipelines.embeds(stacked).items()}
        return embeds


def _is_own_call() -> bool:
    call = calls.current()
    return call is not None and call.is_declared


def _change_texts(given: dict[str, Any], names: Sequence[str], change: Callable[[str], str]) -> None:
    for name in names:
        if isinstance(texts := given.get(name), str):
            given[name] = change(texts)
        elif texts:
            given[name] = [each and change(each) for each in texts]


class _View:
    """Stands for a network within one call, so that wrapping it changes nothing for other calls."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def forward(self, *args: object, **kwargs: object) -> object:
        return self._network(*args, **kwargs)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.forward(*args, **kwargs)


def _skipping(encoder: TextEncoderSpec, network: Network, clip_skip: int | None) -> Any:
    """Return the network as it is read with a call's `clip_skip`."""
    if not (clip_skip and encoder.skip_layers):
        return network
    view: Any = _View(network)
    encoder.skip_layers(view, encoder.usual_layer + clip_skip)
    return view


@contextmanager
def _scaled(network: Network, scale: float | None) -> Iterator[None]:
    """Apply a call's `scale` for adapters, which stock applies only while it encodes a prompt itself."""
    if scale is not None:
        scale_lora_layers(network, scale)
    try:
        yield
    finally:
        if scale is not None:
            unscale_lora_layers(network, scale)


def _listed(prompts: object, count: int) -> list[Any]:
    return list(prompts) if isinstance(prompts, list | tuple) else [prompts] * count
