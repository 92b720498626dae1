"""A hint for models that know only a list of words, as `starter` does."""

import difflib
import functools
from collections.abc import Callable, Iterable
from typing import Any

from diffloom.errors import some_of
from diffloom.io.logs import log
from diffloom.runtime.wrapping import wrap


def _has_word_list(tokenizer: Any) -> bool:
    """Tokenizers that spell a word from its parts know every word."""
    return type(getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)).__name__ == "WordLevel"


def hint_at_unknown_words(pipeline: Any) -> None:
    if _has_word_list(pipeline.tokenizer):
        wrap(pipeline, "encode_prompt", functools.partial(_with_hint, pipeline.tokenizer, set()))


def _with_hint(tokenizer: Any, reported: set[str], encode: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = *args[:1], *(kwargs.get(name) for name in ("prompt", "negative_prompt"))
    warn_of_unknown_words(tokenizer, [text for each in given for text in _listed(each)], reported)
    return encode(*args, **kwargs)


def warn_of_unknown_words(tokenizer: Any, texts: Iterable[str], reported: set[str]) -> None:
    """Of those that are not yet in `reported`, to which they are added."""
    if not _has_word_list(tokenizer):
        return
    backend = tokenizer.backend_tokenizer
    numbers = backend.get_vocab()
    words = dict.fromkeys(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(" ".join(texts).lower()))
    if new := [word for word in words if word.isalnum() and word not in numbers and word not in reported]:
        known = sorted(filter(str.isalpha, numbers), key=numbers.get)
        listing = "" if reported else f" It knows: {', '.join(known)}."
        log.warning("this model ignores %s.%s", some_of([_with_guess(word, known) for word in new], 10), listing)
        reported.update(new)


def _listed(argument: Any) -> list[str]:
    """The prompts in an argument."""
    return [each for each in (argument if isinstance(argument, list) else [argument]) if isinstance(each, str)]


def _with_guess(word: str, known: list[str]) -> str:
    guesses = difflib.get_close_matches(word, known, n=1, cutoff=0.75)
    return f"the unknown word {word!r}" + (f" (try {guesses[0]!r})" if guesses else "")
