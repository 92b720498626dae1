"""What the Python API returns. Each `details` is the whole of what the command prints with `--json`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Picture:
    path: Path
    prompt: str
    seed: int
    width: int
    height: int


@dataclass(frozen=True)
class Generated:
    pictures: list[Picture]
    grid: Path | None
    """The sheet that `vary` draws."""
    seconds: float
    details: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Planned:
    options: str
    """The options that give `generate` or `train` this plan, as they are typed."""
    split: dict[str, int]
    peak_bytes: list[int]
    """The most memory that each device needs."""
    host_bytes: int
    """The weights that are offloaded."""
    seconds: float
    details: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Exported:
    path: Path
    details: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Captioned:
    captions: dict[Path, str]
    """The files that were written, with their text."""
    kept: int
    """How many pictures and clips had a caption already."""
    problems: list[str]
    """A sentence for each file that could not be captioned."""
