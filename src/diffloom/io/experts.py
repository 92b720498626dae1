"""The two denoisers of a model such as Wan 2.2, whose files tell only by their names which one they are for."""

import re
from pathlib import Path

EXPERTS = "high", "low"
"""They are named after their noise levels, and run in this order."""
EXPERT_KEY = "diffloom_expert"
"""In the header of an adapter that is for only one of them."""
_WORD = re.compile(
    r"(?:(?<![A-Za-z])(?i:high|low)|(?<=[a-z0-9])(?:HIGH|LOW))(?=(?i:noise)|[^A-Za-z]|$)"
    r"|(?:High|Low)(?=(?i:noise)|[^a-z]|$)"
)


def expert_in(name: str) -> str | None:
    """Return the expert that a file's name mentions. A word such as `slow` or `highway` is no mention."""
    said = {word.lower() for word in _WORD.findall(name)}
    with_noise = {word.lower() for word in re.findall(r"(high|low)[-_ ]?noise", name, re.IGNORECASE)}
    return found.pop() if len(found := with_noise or said) == 1 else None


def _is_named_by_folder(path: Path) -> bool:
    return path.name.startswith("diffusion_pytorch_model")


def telling_name(path: Path) -> str:
    """Return a file's name, or its folder's if the file has the name that every model's has."""
    return path.absolute().parent.name if _is_named_by_folder(path) else path.name


def partner_of(path: Path) -> Path | None:
    """Return the file beside this one whose name differs only in the expert."""

    def swapped(match: re.Match[str]) -> str:
        word = EXPERTS[match[0].lower() == EXPERTS[0]]
        return word.upper() if match[0].isupper() else word.title() if match[0].istitle() else word

    name = _WORD.sub(swapped, telling_name(path))
    other = path.absolute().parent.with_name(name) / path.name if _is_named_by_folder(path) else path.with_name(name)
    return other if name != telling_name(path) and other.is_file() else None
