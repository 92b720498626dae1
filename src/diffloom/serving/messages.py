"""What the queue and the ranks tell each other. A job is one picture."""

from dataclasses import dataclass, field
from typing import Any

from PIL.Image import Image

from diffloom.families.base import Sampling
from diffloom.io.adapter_choice import Portion
from diffloom.serving.uploads import PackedInputs


@dataclass(frozen=True)
class AdapterFile:
    name: str
    path: str
    version: tuple[int, ...]
    """It changes when the file is replaced, even by a copy that keeps its size and time."""
    portion: Portion = Portion()
    in_prompt: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Job:
    number: int
    prompt: str
    seed: int
    sampling: Sampling
    inputs: PackedInputs
    adapters: tuple[tuple[AdapterFile, float], ...]
    scheduler: str | None
    shift: float | None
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
