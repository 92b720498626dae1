"""What the Python API returns. Each `details` is the whole of what the command prints with `--json`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Picture:
    """One generated image or video: its file, prompt, seed and size."""

    path: Path
    prompt: str
    seed: int
    width: int
    height: int


@dataclass(frozen=True)
class Generated:
    """The result of `generate`."""

    pictures: list[Picture]
    grid: Path | None
    """The contact sheet that `vary` makes."""
    seconds: float
    details: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Planned:
    """The result of `plan`: the recommended plan, with its estimated memory and time."""

    options: str
    """The options that give `generate` or `train` this plan, as they are typed."""
    split: dict[str, int]
    peak_bytes: list[int]
    """The most memory that each device needs."""
    host_bytes: int
    """The size of the weights that are offloaded to CPU memory."""
    seconds: float
    details: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Exported:
    """The result of `export`."""

    path: Path
    details: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Captioned:
    """The result of `caption`."""

    captions: dict[Path, str]
    """The files that were written, with their text."""
    kept: int
    """How many images and videos had a caption already."""
    problems: list[str]
    """A sentence for each file that could not be captioned."""
