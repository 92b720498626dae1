"""The marks of A1111's prompts: `(word:1.3)`, `(word)`, `[word]`, `BREAK` and `<lora:name:0.8>`."""

import math
import re
from pathlib import Path

from diffloom.core.errors import InputError, nearest
from diffloom.core.options import AdapterChoice
from diffloom.core.parameters import escaped

BREAK = None
_STEP = 1.1
_MARK = re.compile(
    r"\\([\\()\[\]])|([(\[])|:\s*([+-]?(?:\d+\.?\d*|\.\d+))\s*\)|([)\]])|(\s*\bBREAK\b\s*)|([^\\()\[\]:B\s]+|.)",
    re.DOTALL,
)
_ADAPTER = re.compile(r"<(?:lora|lyco):([^:<>]+)(?::([^<>]*))?>")
LOOKS_MARKED = re.compile(rf"\([^()]+:\s*[\d.]+\s*\)|\(\([^()]+\)\)|\bBREAK\b|{_ADAPTER.pattern}")
"""What is hardly ever meant as plain text."""
_UNSUPPORTED = re.compile(r"(?<!\\)\[[^\[\]]*(?::\s*[\d.]+\s*|\|[^\[\]]*)\]")


def weighted_parts(prompt: str) -> list[tuple[str, float] | None]:
    """Runs of text with their weights, and BREAK. A bracket that is never closed holds to the end."""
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

    for match in _MARK.finditer(_ADAPTER.sub("", prompt)):
        literal, opening, number, closing, is_break, _ = match.groups()
        if opening:
            opened[opening].append(len(texts))
        elif (number or closing == ")") and opened["("]:
            close("(", float(number) if number else _STEP)
        elif closing == "]" and opened["["]:
            close("[", 1 / _STEP)
        else:
            texts.append(BREAK if is_break else literal or match[0])
            weights.append(1.0)
    for bracket, factor in (("(", _STEP), ("[", 1 / _STEP)):
        while opened[bracket]:
            close(bracket, factor)
    parts: list[tuple[str, float] | None] = []
    for text, weight in zip(texts, weights, strict=True):
        if text is not None and parts and (last := parts[-1]) and last[1] == weight:
            parts[-1] = last[0] + text, weight
        else:
            parts.append(BREAK if text is None else (text, weight))
    return parts


def without_weights(prompt: str) -> str:
    """The same words and adapters, still in this syntax."""
    words = "".join(escaped(part[0]) if part else " " for part in weighted_parts(prompt))
    return words + "".join(match[0] for match in _ADAPTER.finditer(prompt))


def has_weights(prompt: str) -> bool:
    return any(part and part[1] != 1 for part in weighted_parts(prompt))


def adapters_in(folder: str) -> dict[str, Path]:
    """A name is that of a file, without its extension, or of a run, anywhere in the folder."""
    files = sorted(Path(folder).rglob("*.safetensors"), key=lambda path: (len(path.parts), path), reverse=True)
    runs = {path.parent.name: path.parent for path in Path(folder).glob("*/run.json")}
    return runs | {path.stem: path for path in files}


def adapter_marks(prompt: str) -> list[tuple[str, float]]:
    """The name and scale in each."""
    found = []
    for match in _ADAPTER.finditer(prompt):
        try:
            name, scale = match[1].strip(), float(match[2] or 1)
        except ValueError:
            scale = math.nan
        if not math.isfinite(scale):
            raise InputError(f"{match[0]} should have one scale, as in <lora:{match[1].strip()}:0.8>")
        found.append((name, scale))
    return found


def named_adapters(prompt: str, folder: str | None) -> tuple[AdapterChoice, ...]:
    if not (marks := adapter_marks(prompt)):
        return ()
    if folder is None:
        raise InputError(f"the prompt has <lora:{marks[0][0]}>; give the folder of adapters with --loras")
    known = adapters_in(folder)
    for name in (name for name, _ in marks if name not in known):
        raise InputError(f"{folder} has no adapter {name!r}" + (f"; try {nearest(name, known)}" if known else ""))
    return tuple(AdapterChoice(str(known[name]), scale) for name, scale in marks)


def has_adapters(prompt: str) -> bool:
    return bool(_ADAPTER.search(prompt))
