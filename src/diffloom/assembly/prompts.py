"""Making a stock pipeline read prompts as A1111 does: at any length, with LoRA tags, and optionally with weights."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from diffusers.utils import scale_lora_layers, unscale_lora_layers

from diffloom.assembly.model import Model
from diffloom.assembly.prompt_lengths import main_encoder, require_whole
from diffloom.assembly.tags import TaggedLoras
from diffloom.assembly.token_windows import Window, encode_windows, stacked, windows_of
from diffloom.errors import InputError
from diffloom.interop.a1111.prompt_syntax import (
    has_lora_tags,
    has_weights,
    require_no_tags,
    require_one_prompt,
    without_lora_tags,
    words_of,
)
from diffloom.runtime import calls
from diffloom.runtime.pipelines import is_modular, named_arguments, wrap_call
from diffloom.runtime.stock import Network, Pipeline, Tokenizer
from diffloom.runtime.wrapping import wrap, wrap_present
from diffloom.spec import Condition, TextEncoderSpec

_TEXTS = "prompt", "prompt_2", "negative_prompt", "negative_prompt_2"


@dataclass(repr=False, eq=False)
class PromptReader:
    """A wrapper for a pipeline's `encode_prompt`, which encodes the prompts that the stock method would misread."""

    pipeline: Pipeline
    model: Model
    tags: TaggedLoras
    reads_weights: bool
    """Whether prompts are in A1111's syntax, with weights and BREAK."""
    truncates: bool
    """Whether long prompts are cut off, as in stock diffusers."""
    words: Collection[str] = ()
    """The trigger words of the textual inversions."""
    _negative: Any = None
    """The running call's negative prompt. Some pipelines encode it separately, as if it were a prompt."""
    _has_read_prompt: bool = False

    def install(self) -> None:
        """Make the pipeline encode its prompts through this reader, and reset tagged LoRAs as each call starts."""
        if is_modular(self.pipeline) or self.model.family.is_derived:
            wrap_call(self.pipeline, self._read_call)
        else:
            wrap_present(self.pipeline, ["check_inputs"], self._start_call)
            wrap(self.pipeline, "encode_prompt", self)

    def _read_call(self, call: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Read the prompts as a call starts, in a pipeline whose `encode_prompt` is unknown or missing."""
        given = named_arguments(self.pipeline, args, kwargs)
        if not calls.in_declared_call():
            self.tags.switch_to(self.pipeline, [])
            self._has_read_prompt = False
        self._read(given)
        return call(**given)

    def _start_call(self, check: Callable[..., object], *args: object, **kwargs: object) -> object:
        """Wrap `check_inputs` to switch off the LoRAs that the previous call's `<lora:...>` tags switched on.

        A call with prompt embeddings would otherwise inherit them.
        """
        if not calls.in_declared_call():
            self._negative = inspect.signature(check).bind(*args, **kwargs).arguments.get("negative_prompt")
            _require_no_tags(self._negative, "a negative prompt")
            self.tags.switch_to(self.pipeline, [])
            self._has_read_prompt = False
        return check(*args, **kwargs)

    def __call__(self, encode: Callable[..., object], *args: object, **kwargs: object) -> object:
        call = inspect.signature(self.pipeline.encode_prompt).bind(*args, **kwargs)
        self._read(call.arguments)
        return encode(*call.args, **call.kwargs)

    def _read(self, given: dict[str, Any]) -> None:
        """Follow the tags in these arguments' prompts, check the prompts, and replace them as the pipeline needs."""
        if not calls.in_declared_call():  # diffloom's own callers have already dealt with the tags.
            self._follow_tags(given)
        if self.words and not self.truncates:
            _change_texts(given, _TEXTS, self._with_exact_words)
        applies_weights = self.reads_weights and all(spec.from_tokens for spec in self.model.family.text_encoders)
        if self.reads_weights and not applies_weights:
            _change_texts(given, _TEXTS, self._unweighted)
        texts = [text for name in _TEXTS for text in _listed(given.get(name)) if isinstance(text, str) and text]
        if texts and (applies_weights or self._need_windows(texts)):
            self._replace_texts(given)
        name = main_encoder(self.model).tokenizer
        if texts and not self.truncates and (tokenizer := getattr(self.pipeline, name)) is not None:
            words = map(words_of, texts) if applies_weights else texts
            require_whole(self.model, {name: tokenizer}, words, given.get("max_sequence_length"))

    def _follow_tags(self, given: dict[str, Any]) -> None:
        """Switch to the LoRAs that the prompts name, and remove the tags from the prompts."""
        for name in ("negative_prompt", "negative_prompt_2"):
            _require_no_tags(given.get(name), "a negative prompt")
        if not _encodes_prompt(given):
            return
        prompts = _listed(given["prompt"])
        if given.get("prompt_2") != given["prompt"]:
            _require_no_tags(given.get("prompt_2"), "prompt_2")
        is_negative = self._has_read_prompt and prompts == [
            text or "" for text in _listed(self._negative, len(prompts))
        ]
        if not is_negative:
            for prompt in prompts if self.reads_weights else ():
                require_one_prompt(prompt)
            self.tags.switch_to(self.pipeline, prompts)
        self._has_read_prompt = True
        _change_texts(
            given, ("prompt", "prompt_2"), lambda text: without_lora_tags(text) if has_lora_tags(text) else text
        )

    def _with_exact_words(self, text: str) -> str:
        """Spell each textual inversion's word as the tokenizer knows it, since A1111 accepts any letter case."""
        exact = {word.lower(): word for word in self.words}

        def respell(match: re.Match[str]) -> str:
            return match[0] if match[0] in self.words else exact.get(match[0].lower(), match[0])

        return re.sub(rf"(?<!\w)(?:{'|'.join(map(re.escape, self.words))})(?!\w)", respell, text, flags=re.IGNORECASE)

    def _need_windows(self, texts: Sequence[str]) -> bool:
        """Return whether any text exceeds a text encoder's token limit and will be encoded in several chunks."""
        encoders = [spec for spec in self.model.family.text_encoders if spec.joins_chunks and not self.truncates]
        tokenizers = [getattr(self.pipeline, encoder.tokenizer) for encoder in encoders]
        return None not in tokenizers and any(
            len(self._windows(encoder, tokenizer, text, tokenizer.model_max_length)) > 1
            for encoder, tokenizer in zip(encoders, tokenizers, strict=True)
            for text in texts
        )

    def _windows(self, encoder: TextEncoderSpec, tokenizer: Tokenizer, text: str, length: int) -> list[Window]:
        room = length - (1 if tokenizer.bos_token_id is None else 2)  # Without the start and end tokens.
        return windows_of(text, tokenizer, room, joins_chunks=encoder.joins_chunks, is_plain=not self.reads_weights)

    def _unweighted(self, prompt: str) -> str:
        """Return a prompt's words without A1111's escapes. Raise if it has weights, which this model cannot apply."""
        if has_weights(prompt):
            raise InputError(
                f"{self.model.family.title} takes no weights in a prompt, such as (word:1.2); "
                r"remove them, or write literal brackets as \( and \)"
            )
        return words_of(prompt)

    def _replace_texts(self, given: dict[str, Any]) -> None:
        """Replace the prompts among the arguments of `encode_prompt` by their embeddings."""
        given_negative = given.get("negative_prompt_embeds")
        if not _encodes_prompt(given):
            if given_negative is None and self._need_windows([*filter(None, _listed(given.get("negative_prompt")))]):
                raise InputError(
                    "a negative prompt of this length cannot go with prompt_embeds; give it as negative_prompt_embeds"
                )
            return
        count = len(_listed(given["prompt"]))
        branches = {"": [_listed(given.get(name) or given["prompt"], count) for name in ("prompt", "prompt_2")]}
        negative_text = functools.partial(self.model.family.pipelines.negative_text, self.pipeline.config)
        negatives = list(map(negative_text, _listed(given.get("negative_prompt"), count)))
        if given.get("do_classifier_free_guidance", True) and given_negative is None and None not in negatives:
            branches["negative_"] = [negatives, _listed(given.get("negative_prompt_2") or negatives, count)]
        embeds = self._encode(
            branches, given.get("lora_scale"), given.get("max_sequence_length"), given.get("clip_skip")
        )
        if given_negative is not None:  # It must be as long as the prompt, which may fill several windows.
            repeats = max(1, embeds["prompt_embeds"].shape[1] // given_negative.shape[1])
            embeds["negative_prompt_embeds"] = given_negative.repeat(1, repeats, 1)
        given |= embeds | dict.fromkeys(given.keys() & {*_TEXTS})

    def _encode(
        self, branches: dict[str, list[list[str]]], scale: float | None, limit: int | None, clip_skip: int | None
    ) -> Condition:
        """Encode the texts, and return the embeddings as the pipeline's arguments.

        `branches` maps an argument's prefix, "" or "negative_", to the texts for the first and the second encoder.
        """
        pipeline = self.pipeline
        encoded: dict[str, list[Condition]] = {prefix: [{} for _ in texts[0]] for prefix, texts in branches.items()}
        for index, encoder in enumerate(self.model.family.text_encoders):
            network = getattr(pipeline, encoder.name)
            tokenizer = getattr(pipeline, encoder.tokenizer)
            length = (limit or encoder.most_tokens) if encoder.most_tokens else tokenizer.model_max_length
            with nullcontext() if scale is None else _lora_scale(network, scale):
                for prefix, texts in branches.items():
                    windows = [self._windows(encoder, tokenizer, text, length) for text in texts[min(index, 1)]]
                    # As in diffusers, a call's clip_skip does not apply to the negative prompt.
                    reader = _with_clip_skip(encoder, network, None if prefix else clip_skip)
                    outputs = encode_windows(encoder, reader, tokenizer, windows, length, pipeline._execution_device)
                    for condition, output in zip(encoded[prefix], outputs, strict=True):
                        condition |= output
        # The hidden states of all texts and encoders need one length. A pooled output has only one dimension.
        tensors = (tensor for batch in encoded.values() for condition in batch for tensor in condition.values())
        length = math.lcm(*(len(tensor) for tensor in tensors if tensor.ndim == 2))
        embeds: Condition = {}
        for prefix, batch in encoded.items():
            joined = {
                name: stacked([condition[name] for condition in batch], length if first.ndim == 2 else None)
                for name, first in batch[0].items()
            }
            embeds |= {prefix + name: value for name, value in self.model.family.pipelines.embeds(joined).items()}
        return embeds


def _encodes_prompt(given: dict[str, Any]) -> bool:
    """Return whether the arguments of `encode_prompt` give the prompt as text, and not as embeddings."""
    return given.get("prompt") is not None and given.get("prompt_embeds") is None


def _require_no_tags(texts: object, what: str) -> None:
    for text in _listed(texts):
        require_no_tags(text if isinstance(text, str) else "", what)


def _change_texts(given: dict[str, Any], names: Sequence[str], change: Callable[[str], str]) -> None:
    """Apply `change` to each text in the named arguments, which may be strings or lists."""
    for name in names:
        texts = given.get(name)
        if isinstance(texts, str):
            given[name] = change(texts)
        elif texts:
            given[name] = [text and change(text) for text in texts]


class _Proxy:
    """A stand-in for a network within one call, so that wrapping its `forward` changes nothing for other calls."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def forward(self, *args: object, **kwargs: object) -> object:
        return self._network(*args, **kwargs)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.forward(*args, **kwargs)


def _with_clip_skip(encoder: TextEncoderSpec, network: Network, clip_skip: int | None) -> Any:
    """Return the text encoder, or a proxy for it that applies one call's `clip_skip`."""
    if not (clip_skip and encoder.skip_layers):
        return network
    proxy: Any = _Proxy(network)
    encoder.skip_layers(proxy, encoder.usual_layer + clip_skip)
    return proxy


@contextmanager
def _lora_scale(network: Network, scale: float) -> Iterator[None]:
    """Apply a call's LoRA scale to a text encoder. diffusers does that only when it encodes the prompt itself."""
    scale_lora_layers(network, scale)
    try:
        yield
    finally:
        unscale_lora_layers(network, scale)


def _listed(prompts: object, count: int = 1) -> list[Any]:
    """Return a prompt argument as a list. A single value is repeated `count` times."""
    return list(prompts) if isinstance(prompts, list | tuple) else [prompts] * count
