"""What the queue and the ranks tell each other. A job is one image."""

from dataclasses import dataclass, field
from typing import Any, Literal

from PIL.Image import Image

from diffloom.io.adapter_choice import Portion
from diffloom.serving.requests.uploads import PackedInputs
from diffloom.spec import Sampling


@dataclass(frozen=True)
class AdapterFile:
    name: str
    path: str
    version: tuple[int, ...]
    """It changes when the file is replaced, even by a copy that keeps its size and time."""
    portion: Portion = Portion()
    in_prompt: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class ImageJob:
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
    """Whether an inpainted image is returned at the size of its input."""
    model: str = ""
    key: str = ""
    """The name of the API key that asked for it."""
    has_room: bool = False
    """Whether memory allows other images to take steps while this one is half decoded."""

    @property
    def length(self) -> int:
        """Jobs of one length differ in their work by less than a factor of two."""
        return int(sum(each.work for each in self.sampling.passes)).bit_length()

    @property
    def pixels(self) -> tuple[int, int]:
        """Those of its largest pass, and those of its references or its later frames."""
        largest = self.sampling.passes[-1]
        return largest.width * largest.height, largest.further_pixels


Place = Literal["device", "host", "disk"]


@dataclass(frozen=True)
class Move:
    """Every rank gets this, whatever its replica."""

    model: str
    place: Place


@dataclass(frozen=True)
class Arrived:
    """The answer to a `Move` to the device."""

    model: str
    error: str | None = None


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
    image: Any
    """An image, or a `Clip`."""
    settings: dict[str, Any]
    batch: float
    """The mean number of images in its runs of the denoiser."""
    adapter_digests: tuple[str, ...] = ()


@dataclass(frozen=True)
class Failed:
    number: int
    status: int
    message: str


Order = ImageJob | Cancel | Move | Stop
Report = Progress | Drawn | Failed
