"""A hint for models that know only a list of words, as `starter` does."""

import difflib
import functools
from collections.abc import Callable
from typing import Any

from diffloom.core.errors import some_of
from diffloom.core.logs import log
from diffloom.core.wrapping import wrap


def hint_at_unknown_words(pipeline: Any) -> None:
    """Tokenizers that spell a word from its parts know every word, and are left alone."""
    backend: Any = getattr(pipeline.tokenizer, "backend_tokenizer", None)
    if type(getattr(backend, "model", None)).__name__ != "WordLevel":
        return
    wrap(pipeline, "encode_prompt", functools.partial(_with_hint, backend, set()))


def _with_hint(backend: Any, reported: set[str], encode: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    numbers = backend.get_vocab()
    texts = [
        text
        for each in (*args[:1], *(kwargs.get(name) for name in ("prompt", "negative_prompt")))
        for text in _listed(each)
    ]
    words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(" ".join(texts).lower())]
    if new := [
        word for word in dict.fromkeys(words) if word.isalnum() and word not in numbers and word not in reported
    ]:
        known = sorted(filter(str.isalpha, numbers), key=numbers.get)
        listing = "" if reported else f" It knows: {', '.join(known)}."
        log.warning("this model ignores %s.%s", some_of([_with_guess(word, known) for word in new], 10), listing)
        reported.update(new)
    return encode(*args, **kwargs)


def _listed(argument: Any) -> list[str]:
    """The prompts in an argument."""
    return [each for each in (argument if isinstance(argument, list) else [argument]) if isinstance(each, str)]


def _with_guess(word: str, known: list[str]) -> str:
    guesses = difflib.get_close_matches(word, known, n=1, cutoff=0.75)
    return f"the unknown word {word!r}" + (f" (try {guesses[0]!r})" if guesses else "")
