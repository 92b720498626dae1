"""Parsing A1111's prompt syntax: `(word:1.3)`, `(word)`, `[word]`, `BREAK` and `<lora:name:0.8>`."""

import math
import re

from diffloom.errors import InputError
from diffloom.interop.a1111.parameters import escaped
from diffloom.loras.choice import AdapterChoice, Portion

BREAK = None
_BRACKET_WEIGHT = 1.1
_TOKEN = re.compile(
    r"\\([\\()\[\]])|([(\[])|:\s*([+-]?(?:\d+\.?\d*|\.\d+))\s*\)|([)\]])|(\s*\bBREAK\b\s*)|([^\\()\[\]:B\s]+|.)",
    re.DOTALL,
)
_LORA_KINDS = "lora", "lyco", "lycoris", "locon"
_OTHER_KINDS = "hypernet", "hypernetwork", "embedding", "embed", "ti", "wildcard", "segment", "loha", "lokr", "dora"
_LORA_TAG = re.compile(rf"<\s*({'|'.join(_LORA_KINDS)})\s*:([^<>]+)>", re.IGNORECASE)
_TAG = re.compile(rf"<\s*({'|'.join(_LORA_KINDS + _OTHER_KINDS)})\s*:[^<>]*>?", re.IGNORECASE)
"""Matches the tags that other programs act on, even unfinished ones. Other text in <...> may be meant as words."""
_ARGUMENTS = "te", "unet", "dyn"
LOOKS_WEIGHTED = re.compile(r"\([^()]+:\s*[\d.]+\s*\)|\(\([^()]+\)\)|\bBREAK\b")
"""Matches weights and BREAK, which are hardly ever meant as plain text."""
_UNSUPPORTED = re.compile(r"(?<!\\)\[[^\[\]]*(?::\s*[\d.]+\s*|\|[^\[\]]*)\]")

Part = tuple[str, float] | None
"""A run of text with its weight, or BREAK."""


def weighted_parts(prompt: str) -> list[Part]:
    """Split a prompt into runs of text with their weights, and BREAKs. An unclosed bracket holds to the end."""
    if match := _UNSUPPORTED.search(prompt):
        raise InputError(
            f"{match[0]!r} changes the prompt between steps, which diffloom does not do; write one of its texts"
        )
    texts: list[str | None] = []
    weights: list[float] = []
    opened: dict[str, list[int]] = {"(": [], "[": []}

    def close(bracket: str, factor: float) -> None:
        start = opened[bracket].pop()
        weights[start:] = [weight * factor for weight in weights[start:]]

    for match in _TOKEN.finditer(_LORA_TAG.sub("", prompt)):
        literal, opening, number, closing, is_break, _ = match.groups()
        if opening:
            opened[opening].append(len(texts))
        elif (number or closing == ")") and opened["("]:
            close("(", float(number) if number else _BRACKET_WEIGHT)
        elif closing == "]" and opened["["]:
            close("[", 1 / _BRACKET_WEIGHT)
        else:
            texts.append(BREAK if is_break else literal or match[0])
            weights.append(1.0)
    for bracket, factor in (("(", _BRACKET_WEIGHT), ("[", 1 / _BRACKET_WEIGHT)):
        while opened[bracket]:
            close(bracket, factor)
    parts: list[Part] = []
    for text, weight in zip(texts, weights, strict=True):
        last = parts[-1] if parts else None
        if text is not None and last and last[1] == weight:
            parts[-1] = last[0] + text, weight
        else:
            parts.append(BREAK if text is None else (text, weight))
    return parts


def without_weights(prompt: str) -> str:
    """Return a prompt in A1111's syntax without its weights, but with its words and LoRA tags."""
    return escaped(words_of(prompt)) + "".join(match[0] for match in _LORA_TAG.finditer(prompt))


def words_of(prompt: str) -> str:
    """Return the plain text of a prompt in A1111's syntax, without weights and tags."""
    return "".join(part[0] if part else " " for part in weighted_parts(prompt))


def has_weights(prompt: str) -> bool:
    return any(part and part[1] != 1 for part in weighted_parts(prompt))


def lora_tags(prompt: str) -> list[AdapterChoice]:
    """List the LoRAs that a prompt's `<lora:…>` tags ask for, and refuse any other tag.

    Each choice's `path` is the name in its tag. A tag with two different scales gives two choices.
    """
    if tag := _TAG.search(_LORA_TAG.sub("", prompt)):
        kind = tag[1].lower()
        if kind.startswith("hypernet"):
            template = "{tag} names a hypernetwork, which diffloom cannot load; take it out of the prompt"
        elif kind in ("embedding", "embed", "ti"):
            template = "{tag} names a textual inversion; load it with $embedding, and write only its word"
        else:
            template = "{tag} is not a tag that diffloom reads; write <lora:name:0.8>, or take it out of the prompt"
        raise InputError.about(template, tag=tag[0][:100])
    return [choice for match in _LORA_TAG.finditer(prompt) for choice in _choices_of(match)]


def _choices_of(tag: re.Match[str]) -> list[AdapterChoice]:
    """Parse one LoRA tag.

    After the name come the text encoders' scale, the denoiser's and a rank, in order or as `te=`, `unet=` and `dyn=`.
    """
    name, *words = map(str.strip, tag[2].split(":"))
    positional = [word for word in words if "=" not in word]
    given = dict(zip(_ARGUMENTS, positional, strict=False)) | {
        key.strip(): value for key, equals, value in (word.partition("=") for word in words) if equals
    }
    if unknown := [f"{key}=" for key in given if key not in _ARGUMENTS] + positional[len(_ARGUMENTS) :]:
        raise InputError(
            f"{tag[0][:100]} has {unknown[0][:30]}, which only an extension of A1111 reads; use te, unet and dyn"
        )
    try:
        text = float(given.get("te") or 1)
        denoiser = float(given.get("unet") or text)
        rank = int(given["dyn"]) if given.get("dyn") else None
        if not math.isfinite(text + denoiser) or (rank is not None and rank < 1):
            raise ValueError
    except ValueError:
        raise InputError(
            f"{tag[0][:100]} should have numbers after its name, as in <lora:ink:0.8> or <lora:ink:te=0.5:unet=1>"
        ) from None
    if text == denoiser:
        has_own_scale = bool(given.get("te") or given.get("unet"))
        return [AdapterChoice(name, text, Portion(None, rank), in_prompt=True, has_own_scale=has_own_scale)]
    return [
        AdapterChoice(name, text, Portion("text", rank), in_prompt=True),
        AdapterChoice(name, denoiser, Portion("denoiser", rank), in_prompt=True),
    ]


def without_lora_tags(prompt: str) -> str:
    """Return a prompt without its LoRA tags."""
    return _LORA_TAG.sub("", prompt).strip()


def has_lora_tags(prompt: str) -> bool:
    """Return whether a prompt has a LoRA tag."""
    return bool(_LORA_TAG.search(prompt))


def require_one_prompt(text: str) -> None:
    """Refuse A1111's AND, which combines the guidance of several prompts."""
    if re.search(r"\sAND\s", text):
        raise InputError(
            "AND combines several prompts, which diffloom does not do; write it in lower case, or use BREAK"
        )


def has_tags(text: str) -> bool:
    """Return whether a text has a tag that another program would act on, such as `<lora:…>` or `<hypernet:…>`."""
    return bool(_TAG.search(text))


def require_no_tags(text: str, place: str) -> None:
    """Refuse a tag in a place, such as a negative prompt, where it chooses nothing and would be read as words."""
    if tag := _TAG.search(text):
        raise InputError(f"{tag[0][:100]} has no meaning in {place}; take it out")
