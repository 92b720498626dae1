"""The models that a server offers, from its command line and its `--config`. This imports no torch."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from diffloom.errors import InputError
from diffloom.generation.request import Request
from diffloom.options import LoadOptions, ModelChoice

_NAME = r"[\w][\w.+-]{0,99}"


@dataclass(frozen=True)
class ServedModel:
    name: str
    choice: ModelChoice
    options: LoadOptions
    defaults: Request
    loras: str | None
    """The folder of adapters that requests may name."""


def public_name(place: str) -> str:
    """Return a Hub id as it is, and a path without its folders."""
    return Path(place).resolve().name if os.path.exists(place) or os.path.isabs(place) else place  # noqa: PTH110, PTH117


def named(word: str) -> tuple[str, str]:
    """Divide `[NAME=]MODEL`. A path may have an equals sign too."""
    if (match := re.fullmatch(rf"({_NAME})=(.+)", word)) and not os.path.exists(word):  # noqa: PTH110
        return match[1], match[2]
    return public_name(word), word


def check_names(names: Sequence[str], configured: Mapping[str, object]) -> None:
    if not names:
        raise InputError("there is no MODEL; give a Hub id, a folder or a file, or list models in --config")
    for name in (each for each in configured if not re.fullmatch(_NAME, each)):
        raise InputError(f"{name[:100]!r} cannot name a model; use letters, digits, dots and hyphens")
    for name in (each for each in names if names.count(each) > 1):
        raise InputError(f"two models are called {name!r}; give each its own name, as in NAME=MODEL")
