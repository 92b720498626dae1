"""What the queue and the ranks tell each other. A job is one picture."""

from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from diffloom.families.base import Sampling
from diffloom.generation.inputs import InputPictures


@dataclass(frozen=True)
class AdapterFile:
    name: str
    path: str
    version: tuple[int, int]
    """Its size and time, so that a file which is replaced is read again."""


@dataclass(frozen=True)
class Job:
    number: int
    prompt: str
    seed: int
    sampling: Sampling
    inputs: InputPictures
    adapters: tuple[tuple[AdapterFile, float], ...]
    scheduler: str | None
    prompt_syntax: str
    max_batch: int
    """How many of its size can share a step."""
    previews: int
    reports_steps: bool
    at_own_size: bool
    """Whether an inpainted picture is returned at the size of its input."""


@dataclass(frozen=True)
class Cancel:
    number: int


class Stop:
    pass


@dataclass(frozen=True)
class Progress:
    number: int
    share: float
    preview: Image | None


@dataclass(frozen=True)
class Drawn:
    number: int
    image: Image
    settings: dict[str, Any]
    batch: float
    """The mean number of pictures in its runs of the denoiser."""
    adapter_digests: tuple[str, ...] = ()


@dataclass(frozen=True)
class Failed:
    number: int
    status: int
    message: str


Order = Job | Cancel | Stop
Report = Progress | Drawn | Failed
