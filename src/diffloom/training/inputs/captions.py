"""The texts that one image is trained with: its caption's lines, the trigger word, and orders of its tags."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from diffloom.assembly.model import Model
from diffloom.assembly.prompt_lengths import excess_tokens, main_encoder
from diffloom.assembly.vocabulary import warn_of_unknown_words
from diffloom.data.dataset import Sample
from diffloom.errors import InputError, some_of
from diffloom.interop.a1111.prompt_syntax import has_tags
from diffloom.io.logs import log
from diffloom.io.storage import key_of
from diffloom.training.inputs.windows import joins_windows
from diffloom.training.sections import Data
from diffloom.training.settings import Settings


def lines_of(sample: Sample, settings: Settings, trigger: str | None) -> list[str]:
    """Return an image's alternative captions, with the trigger word added and before any tag shuffling."""
    lines = sample.lines if settings.data.captions == "lines" and sample.lines else (sample.caption,)
    if settings.follows.has_plain_trigger:
        return [_with_plain_trigger(line, settings.data.trigger or "", adds=bool(trigger)) for line in lines]
    return [_with_trigger(line, trigger) if trigger else line for line in lines]


def _with_plain_trigger(caption: str, trigger: str, *, adds: bool) -> str:
    """Add the trigger word to a caption, and a space after each comma, exactly as ai-toolkit does.

    The extra spaces matter to text encoders that are language models.
    """
    caption = caption.replace(",", ", ").replace("[trigger]", trigger).replace("[name]", trigger)
    return f"{trigger} {caption}" if adds and trigger not in caption else caption


def _with_trigger(caption: str, trigger: str) -> str:
    """Put the trigger before a caption that lacks it."""
    caption = caption.replace("[trigger]", trigger)  # As ai-toolkit's datasets have it.
    if re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption, re.IGNORECASE):
        return caption
    return f"{trigger}, {caption}" if caption else trigger


def varied(caption: str, variant: int, data: Data, seed: int, trigger: str | None) -> str:
    """Return one variant of a caption, with its comma-separated tags shuffled or dropped.

    Existing runs only resume identically if the random numbers used here stay the same.
    """
    tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
    kept = data.keep_tags + 1 if tags[:1] == [trigger] else data.keep_tags
    if not (data.tag_dropout or (data.shuffle_tags and len(tags) - kept > 1)):
        return caption
    random = np.random.RandomState(int(key_of(seed, caption, variant)[:8], 16))
    free = tags[kept:]
    if data.shuffle_tags:
        free = [free[index] for index in random.permutation(len(free))]
    return ", ".join(tags[:kept] + [tag for tag in free if random.random_sample() >= data.tag_dropout])


def _refuse_tags(texts: Sequence[Sample], settings: Settings) -> None:
    """Refuse the tags that other programs replace, and that would be learnt as words here."""
    named = [(sample.name, sample.caption) for sample in texts]
    trigger = settings.data.trigger or "[trigger]"
    named += [("sample.prompts", prompt.replace("[trigger]", trigger)) for prompt in settings.sample.prompts]
    if names := [name for name, text in named if "[trigger]" in text]:
        raise InputError(f"[trigger] appears in {some_of(names)}; set data.trigger to the word that replaces it")
    if names := [name for name, text in named if has_tags(text)]:
        raise InputError(
            f"a tag such as <lora:…> appears in {some_of(names)}; remove it, and give a LoRA to build on as "
            f"{settings.lora_key}, or set data.literal=true to train on the tag as words"
        )


def _too_long(model: Model, texts: Sequence[tuple[str, str]]) -> list[str]:
    """Return the names of the texts that are longer than the model's main text encoder reads."""
    encoder = main_encoder(model)
    tokenizer = model.source.load_helper(encoder.tokenizer)
    return list(dict.fromkeys(name for name, text in texts if excess_tokens(encoder, tokenizer, text)))


def check_lengths(model: Model, samples: Sequence[Sample], settings: Settings, trigger: str | None) -> None:
    """Refuse captions that are too long for the text encoder, or only warn if the user changed `data.max_tokens`."""
    limit = settings.data.max_tokens
    if not samples or (limit == "all" and joins_windows(model)):
        return
    texts = [replace(sample, caption=line) for sample in samples for line in lines_of(sample, settings, trigger)]
    if joins_windows(model):
        names = max(model.cut_off(texts, settings.data.token_limit).values(), key=len)
    else:
        names = _too_long(model, [(sample.name, sample.caption) for sample in texts])
    if names and limit == "all":
        raise InputError(
            f"the captions of {len(names)} image(s) are longer than {model.family.title} reads: {some_of(names)}; "
            "shorten them, or set data.max_tokens=null to train without their ends"
        )
    if names:
        log.warning(
            "data.max_tokens cuts off the captions of %d image(s): %s; raise it to train on their ends",
            len(names),
            some_of(names),
        )


def check_captions(model: Model, samples: Sequence[Sample], settings: Settings) -> None:
    """Refuse captions and sample prompts that are too long or hold tags, and warn of unknown words."""
    data = settings.data
    check_lengths(model, samples, settings, data.trigger)
    texts = [replace(sample, caption=line) for sample in samples for line in lines_of(sample, settings, data.trigger)]
    prompts = [("sample.prompts", prompt) for prompt in settings.sample.prompts]
    if prompts and data.max_tokens == "all" and not joins_windows(model) and _too_long(model, prompts):
        raise InputError(f"one of sample.prompts is longer than {model.family.title} reads; shorten it")
    if not data.literal:
        _refuse_tags(texts, settings)
    words = [*(sample.caption for sample in texts), *settings.sample.prompts]
    warn_of_unknown_words(model.source.load_helper(model.family.text_encoders[0].tokenizer), words, set())
