"""A hint for models that know only a list of words, as `starter` does."""

import difflib
import functools
from collections.abc import Callable, Iterable

from diffloom.io.logs import log
from diffloom.runtime.stock import Pipeline, Tokenizer
from diffloom.runtime.wrapping import wrap


def _has_word_list(tokenizer: Tokenizer) -> bool:
    """Tokenizers that spell a word from its parts know every word."""
    return type(getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)).__name__ == "WordLevel"


def hint_at_unknown_words(pipeline: Pipeline, tokenizer: Tokenizer) -> None:
    if _has_word_list(tokenizer):
        wrap(pipeline, "encode_prompt", functools.partial(_with_hint, tokenizer, set()))


def _with_hint(
    tokenizer: Tokenizer, reported: set[str], encode: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    given = *args[:1], *(kwargs.get(name) for name in ("prompt", "negative_prompt"))
    warn_of_unknown_words(tokenizer, [text for each in given for text in _listed(each)], reported)
    return encode(*args, **kwargs)


def warn_of_unknown_words(tokenizer: Tokenizer, texts: Iterable[str], reported: set[str]) -> None:
    """Warn of the unknown words that are not yet in `reported`, and add them to it."""
    if new := [word for word in unknown_words(tokenizer, texts) if word not in reported]:
        listing = "" if reported else f" It knows: {', '.join(_known_words(tokenizer))}."
        log.warning("%s.%s", about_unknown_words(tokenizer, new), listing)
        reported.update(new)


def unknown_words(tokenizer: Tokenizer, texts: Iterable[str]) -> list[str]:
    if not _has_word_list(tokenizer):
        return []
    backend = tokenizer.backend_tokenizer
    numbers = backend.get_vocab()
    words = dict.fromkeys(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(" ".join(texts).lower()))
    return [word for word in words if word.isalnum() and word not in numbers]


def about_unknown_words(tokenizer: Tokenizer, words: list[str]) -> str:
    known, more = _known_words(tokenizer), f" and {len(words) - 10} more" * (len(words) > 10)
    return f"this model ignores {', '.join(_with_guess(word[:40], known) for word in words[:10])}{more}"


def _known_words(tokenizer: Tokenizer) -> list[str]:
    numbers = tokenizer.backend_tokenizer.get_vocab()
    return sorted(filter(str.isalpha, numbers), key=numbers.get)


def _listed(argument: object) -> list[str]:
    """The prompts in an argument."""
    return [each for each in (argument if isinstance(argument, list) else [argument]) if isinstance(each, str)]


def _with_guess(word: str, known: list[str]) -> str:
    guesses = difflib.get_close_matches(word, known, n=1, cutoff=0.75)
    return f"the unknown word {word!r}" + (f" (try {guesses[0]!r})" if guesses else "")
