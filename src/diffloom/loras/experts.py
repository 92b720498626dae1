"""Detecting whether a file is for the high-noise or the low-noise denoiser (expert) of a model such as Wan 2.2."""

import re
from collections.abc import Mapping
from pathlib import Path

EXPERTS = "high", "low"
"""The names of the two expert denoisers, after their noise levels, in the order in which they run."""
BOTH = "both"
EXPERT_KEY = "diffloom_expert"
"""The header key in which diffloom names the one expert that a LoRA is for."""

_NOISE = re.compile(r"(?:high|low)(?=[-_. ]?noise)", re.IGNORECASE)
_NOISE_AS_A_WORD = re.compile(r"(?:high|(?-i:(?<![fgs])|(?=L))low)(?=[-_. ]?noise)", re.IGNORECASE)  # Not `glow_noise`.
_INITIALS = re.compile(
    r"(?<![A-Za-z])(?i:[hl]n)(?![A-Za-z])|(?:(?<![A-Za-z])|(?<=[a-z]))[HL]N(?=[A-Z][a-z]|[Vv]\d|[^A-Za-z]|$)"
)
_WORD_IN_VERSION_1 = re.compile(
    r"(?:(?<![A-Za-z])(?i:high|low)|(?<=[a-z0-9])(?:HIGH|LOW))(?=(?i:noise)|[^A-Za-z]|$)"
    r"|(?:High|Low)(?=(?i:noise)|[^a-z]|$)"
)
# After one of these, "high" or "low" describes the subject or the file.
_SUBJECTS = (
    "angle|contrast|def|definition|detail|fantasy|fashion|five|gravity|heel|heeled|key|kick|light|poly|quality"
    r"|rank(?![-_ ]?\d)|res|resolution|school|speed|tech|tide|vram"
)
_WORD = re.compile(
    r"(?:(?:(?<![A-Za-z])(?:high|low)|(?<=\d[vVbB])(?:high|low)|High|Low)(?=[^a-z]|v\d|lora|$)"
    r"|(?<![A-Z])(?:HIGH|LOW)(?=[^A-Za-z]|[A-Z][a-z]|[Vv]\d|(?i:lora)|$)"
    r"|(?<=\d[VB])(?:HIGH|LOW)(?![A-Za-z]))"
    rf"(?!(?i:[-_ ]?(?:{_SUBJECTS})s?)(?![a-z]))"
)
# CLIP-L, ViT-H and H.264 name no expert.
_LETTER = re.compile(r"(?<=[-_. (\[])(?<!clip.)(?<!vit.)[hl](?=[-_. )\]]|$)(?!.26\d)", re.IGNORECASE)
_HYPHENATED_LETTER = re.compile(rf"(?<=-){_LETTER.pattern}(?=-)", re.IGNORECASE)
_SPELLINGS = _NOISE_AS_A_WORD, _INITIALS, _WORD, _LETTER
"""The ways in which file names mention an expert, most reliable first. Each match starts with `h` or `l`."""

_TIMESTEP_RANGE = "modelspec.timestep_range"
_LOWEST_START_OF_HIGH = 800
_HIGHEST_END_OF_LOW = 950
"""The last timestep of a range that counts as low noise. The experts meet at 875 or 900, and people train beyond."""


def _expert_of(mention: str) -> str:
    return EXPERTS[0] if mention[0] in "hH" else EXPERTS[1]


def _mentions(name: str, spellings: tuple[re.Pattern[str], ...] = _SPELLINGS) -> list[re.Match[str]]:
    """Find the words in a file name that mean high noise or low noise, using the first pattern that matches.

    The patterns in `spellings` are ordered from the most reliable to the least.
    """
    return next(filter(None, (list(spelling.finditer(name)) for spelling in spellings)), [])


def _only_expert(mentions: list[re.Match[str]]) -> str | None:
    found = {_expert_of(mention[0]) for mention in mentions}
    return found.pop() if len(found) == 1 else None


def expert_in(name: str) -> str | None:
    """Return `high` or `low` if a file name says which expert (denoiser) it is for, or else None.

    A word such as `slow`, `highway` or `low_poly` does not count.
    """
    return _only_expert(_mentions(name))


def expert_of_adapter(path: Path, header: Mapping[str, str], version: int | None = None) -> str | None:
    """Return whether a LoRA is for the `high` or `low` noise expert, or None if neither its header nor name says.

    musubi-tuner's header gives the timesteps that were trained on. `version=1` applies the older rules of `@v1`.
    """
    if header.get(EXPERT_KEY) in EXPERTS:
        return header[EXPERT_KEY]
    if version == 1:
        return _only_expert(_mentions(path.name, (_NOISE, _WORD_IN_VERSION_1)))
    if timesteps := re.fullmatch(r"\W*(\d+)(?:\.\d*)?\s*,\s*(\d+)(?:\.\d*)?\W*", header.get(_TIMESTEP_RANGE, "")):
        if int(timesteps[1]) >= _LOWEST_START_OF_HIGH:
            return EXPERTS[0]
        if int(timesteps[2]) <= _HIGHEST_END_OF_LOW:
            return EXPERTS[1]
    if partner_of(path):
        return expert_in(path.name)
    # Without the other half of a pair, a lone letter is more often an initial, as in `anna_l`.
    return _only_expert(_mentions(path.name, (*_SPELLINGS[:-1], _HYPHENATED_LETTER)))


def _swapped(mention: str) -> str:
    """Swap high and low in a word of a file name, keeping its spelling and case: `HN` becomes `LN`."""
    other = "low" if _expert_of(mention) == "high" else "high"
    if mention.lower() not in EXPERTS:
        other = other[0] + mention[1:]
    if mention.isupper():
        return other.upper()
    return other.title() if mention.istitle() else other


def _is_named_by_folder(path: Path) -> bool:
    return path.name.startswith("diffusion_pytorch_model")


def identifying_name(path: Path) -> str:
    """Return the name that identifies a weight file: its own, or its folder's if it is `diffusion_pytorch_model*`."""
    return path.absolute().parent.name if _is_named_by_folder(path) else path.name


def partner_of(path: Path) -> Path | None:
    """Return the low-noise file that pairs with a high-noise one, or the reverse, if it exists.

    The names of a pair differ only in the word for high or low.
    """
    name = identifying_name(path)
    for mention in reversed(_mentions(name)):
        name = name[: mention.start()] + _swapped(mention[0]) + name[mention.end() :]
    other = path.absolute().parent.with_name(name) / path.name if _is_named_by_folder(path) else path.with_name(name)
    return other if name != identifying_name(path) and other.is_file() else None
