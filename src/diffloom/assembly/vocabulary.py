"""Warning of the words in a prompt that a model ignores, for models with a fixed list of words such as `starter`."""

import difflib
import functools
from collections.abc import Callable, Iterable

from diffloom.errors import some_of
from diffloom.io.logs import log
from diffloom.runtime.stock import Pipeline, Tokenizer
from diffloom.runtime.wrapping import wrap_present

_MOST_SHOWN = 10


def _has_word_list(tokenizer: Tokenizer) -> bool:
    """Return whether a tokenizer knows only whole words. Any other can spell every word from its pieces."""
    return type(getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)).__name__ == "WordLevel"


def install_unknown_word_warning(pipeline: Pipeline, tokenizer: Tokenizer) -> None:
    """Make a pipeline warn, once for each word, of the words in its prompts that the tokenizer does not know."""
    if _has_word_list(tokenizer):
        wrap_present(pipeline, ["encode_prompt"], functools.partial(_warn_and_encode, tokenizer, set()))


def _warn_and_encode(
    tokenizer: Tokenizer, reported: set[str], encode: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    given = *args[:1], kwargs.get("prompt"), kwargs.get("negative_prompt")
    texts = [text for argument in given for text in (argument if isinstance(argument, list) else [argument])]
    warn_of_unknown_words(tokenizer, [text for text in texts if isinstance(text, str)], reported)
    return encode(*args, **kwargs)


def warn_of_unknown_words(tokenizer: Tokenizer, texts: Iterable[str], reported: set[str]) -> None:
    """Warn of the unknown words that are not yet in `reported`, and add them to it."""
    if new := [word for word in unknown_words(tokenizer, texts) if word not in reported]:
        listing = "" if reported else f" It knows: {', '.join(_known_words(tokenizer))}."
        log.warning("%s.%s", about_unknown_words(tokenizer, new), listing)
        reported.update(new)


def unknown_words(tokenizer: Tokenizer, texts: Iterable[str]) -> list[str]:
    """Return the distinct words in these texts that the tokenizer does not know."""
    if not _has_word_list(tokenizer):
        return []
    backend = tokenizer.backend_tokenizer
    vocabulary = backend.get_vocab()
    words = dict.fromkeys(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(" ".join(texts).lower()))
    return [word for word in words if word.isalnum() and word not in vocabulary]


def about_unknown_words(tokenizer: Tokenizer, words: list[str]) -> str:
    """Return a message that names the ignored words, and suggests a similar known word for each."""
    known = _known_words(tokenizer)
    described = [_with_suggestion(word[:40], known) for word in words[:_MOST_SHOWN]]
    return f"this model ignores {some_of(described + words[_MOST_SHOWN:], _MOST_SHOWN)}"


def _known_words(tokenizer: Tokenizer) -> list[str]:
    vocabulary = tokenizer.backend_tokenizer.get_vocab()
    return sorted(filter(str.isalpha, vocabulary), key=vocabulary.get)


def _with_suggestion(word: str, known: list[str]) -> str:
    guesses = difflib.get_close_matches(word, known, n=1, cutoff=0.75)
    return f"the unknown word {word!r}" + (f" (try {guesses[0]!r})" if guesses else "")
