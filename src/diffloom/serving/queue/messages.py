"""The commands that the queue sends to the workers, and the reports that the workers send back."""

from dataclasses import dataclass, field
from typing import Any, Literal

from PIL.Image import Image

from diffloom.errors import Message
from diffloom.loras.choice import Portion
from diffloom.serving.requests.uploads import PackedInputs
from diffloom.spec import Sampling


@dataclass(frozen=True)
class AdapterFile:
    """One version of a LoRA file in the server's `--loras` folder, with the name by which clients ask for it."""

    name: str
    path: str
    version: tuple[int, ...]
    """The file's size, times and inode. They change when it is replaced, even by a copy of the same size and time."""
    portion: Portion = Portion()
    in_prompt: bool = field(default=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class ImageJob:
    """The command to generate one image or video, with all its settings resolved."""

    number: int
    model: str
    key: str
    """The name of the API key that asked for the image."""
    prompt: str
    seed: int
    sampling: Sampling
    inputs: PackedInputs
    adapters: tuple[tuple[AdapterFile, float], ...]
    scheduler: str | None = None
    shift: float | None = None
    prompt_syntax: str = "plain"
    max_batch: int
    """The largest batch in which this image may run."""
    may_pause: bool = False
    """Whether there is enough memory for other images to run while this one is partly decoded."""
    previews: int = 0
    reports_steps: bool = False
    at_own_size: bool = False
    """Whether an inpainted image is returned at the size of its input."""

    @property
    def cost_class(self) -> int:
        """A number that groups jobs of similar compute cost: those in one class differ by less than a factor of two.

        It is the base-2 logarithm of the job's work.
        """
        return int(sum(sampling.work for sampling in self.sampling.passes)).bit_length()


Place = Literal["device", "host", "disk"]
"""Where a model's weights are: on the device, in CPU memory, or not loaded."""


@dataclass(frozen=True)
class MoveModel:
    """The command to load, offload or unload a model. It goes to every rank of every replica."""

    model: str
    place: Place


@dataclass(frozen=True)
class Cancel:
    """The command to abandon a job."""

    number: int


class Stop:
    """The command that ends a worker's loop."""


@dataclass(frozen=True)
class ModelLoaded:
    """The report that a model has been moved to the device, or the reason why that failed."""

    model: str
    error: str | None = None


@dataclass(frozen=True)
class Progress:
    """The report that a job has finished a denoising step."""

    number: int
    fraction: float
    preview: Image | None


@dataclass(frozen=True)
class Finished:
    """The report that a job has succeeded, with its result."""

    number: int
    image: Any
    """A PIL image or a `Video`."""
    settings: dict[str, Any]
    mean_batch_size: float
    adapter_digests: tuple[str, ...] = ()


@dataclass(frozen=True)
class Failed:
    """The report that a job has failed, with the HTTP status and the message for the client."""

    number: int
    status: int
    message: Message


Command = ImageJob | Cancel | MoveModel | Stop
Report = Progress | Finished | Failed
