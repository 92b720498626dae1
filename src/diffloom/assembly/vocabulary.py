"""A hint for models that know only a list of words, as `starter` does."""

import difflib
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
    numbers = backend.get_vocab()
    known = sorted(filter(str.isalpha, numbers), key=numbers.get)
    reported: set[str] = set()

    def with_hint(encode: Callable[..., Any], prompt: Any, *args: Any, **kwargs: Any) -> Any:
        texts = [text for each in (prompt, kwargs.get("negative_prompt")) for text in _listed(each)]
        words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(" ".join(texts).lower())]
        if new := [word for word in dict.fromkeys(words) if word.isalnum() and word not in {*numbers, *reported}]:
            listing = "" if reported else f" It knows: {', '.join(known)}."
            log.warning("this model ignores %s.%s", some_of([_with_guess(word, known) for word in new], 10), listing)
            reported.update(new)
        return encode(prompt, *args, **kwargs)

    wrap(pipeline, "encode_prompt", with_hint)


def _listed(prompts: str | list[str] | None) -> list[str]:
    return [prompts] if isinstance(prompts, str) else list(prompts or ())


def _with_guess(word: str, known: list[str]) -> str:
    guesses = difflib.get_close_matches(word, known, n=1, cutoff=0.75)
    return f"the unknown word {word!r}" + (f" (try {guesses[0]!r})" if guesses else "")
