"""The options of `diffloom benchmark`, and the classes of its workloads and results. This module imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from diffloom.errors import InputError
from diffloom.io.hub import local_model
from diffloom.io.storage import require_writable_folder
from diffloom.options import DTYPES, MAX_FRAMES, MAX_STEPS, ModelChoice, parse_size
from diffloom.schema import Option, Repeatable, keywords_of

SIDES = {
    "generate": ("stock", "stock-compiled", "diffloom", "diffloom-fast"),
    "train": ("peft", "diffloom", "diffloom-fast"),
    "serve": ("stock", "stock-compiled", "diffloom", "diffloom-fast"),
}
"""The implementations, or sides, that each part of the benchmark compares."""
_SIDE_NAMES = sorted({side for sides in SIDES.values() for side in sides})
_ModelOptions: Any = keywords_of(ModelChoice, only=["revision", "variant", "base"])


class BenchmarkOptions(_ModelOptions):
    """The options of `diffloom benchmark`. One that is not given is chosen to suit the device and the model."""

    model: str | None = None
    part: Annotated[Repeatable[str] | None, Option("What to benchmark.", choices=SIDES, unset="all")] = None
    side: Annotated[Repeatable[str] | None, Option("An implementation to time.", choices=_SIDE_NAMES, unset="all")] = (
        None
    )
    architecture: Annotated[
        Repeatable[str] | None,
        Option(
            "A published model to build with random weights, such as flux-full.", metavar="NAME", unset="by the device"
        ),
    ] = None
    device: Annotated[str, Option("auto, cpu, cuda, xpu, mps, npu, ...")] = "auto"
    dtype: Annotated[str, Option("The precision to compute in.", choices=DTYPES)] = "auto"
    engine: Annotated[
        str, Option("What runs the denoiser on diffloom's sides.", choices=("auto", "eager", "compile"))
    ] = "auto"
    size: Annotated[str | None, Option("The width and height.", metavar="WxH", unset="the model's")] = None
    frames: Annotated[
        int | None, Option("The length of a video.", ge=1, le=MAX_FRAMES, unset="the model's, or 33 in training")
    ] = None
    steps: Annotated[
        int | None, Option("The denoising steps of an image.", ge=1, le=MAX_STEPS, unset="the model's")
    ] = None
    guidance: Annotated[float | None, Option("The guidance scale.", ge=0, unset="the model's")] = None
    clients: Annotated[int, Option("How many requests the server gets at once.", ge=1, le=64)] = 4
    rounds: Annotated[
        int | None,
        Option(
            "How often to time each side, after warming up.",
            ge=1,
            le=1000,
            unset="2, or 10 training steps on an accelerator",
        ),
    ] = None
    profile: Annotated[Path | None, Option("Write each side's slowest kernels to this folder.", metavar="DIR")] = None

    def model_post_init(self, context: object) -> None:
        """Refuse options that contradict each other, and a bad model path, size or profile folder."""
        if self.model is None and (self.revision or self.variant or self.base):
            raise InputError.about("$revision, $variant and $base describe a MODEL; give one, or leave them out")
        if self.model is not None and self.architecture:
            raise InputError.about("$architecture builds a model with random weights; give either that or a MODEL")
        if self.model is not None:
            local_model(self.model)
        if self.size is not None:
            parse_size(self.size)
        for part in self.part or ():
            if not self.sides_of(part):
                raise InputError.about(
                    "$side names no implementation that the {part} benchmark compares; choose from {sides}",
                    part=part,
                    sides=", ".join(SIDES[part]),
                )
        if self.profile:
            require_writable_folder(self.profile)

    def sides_of(self, part: str) -> list[str]:
        """Return the names of the implementations to time for `part`, which is `generate`, `train` or `serve`."""
        return [side for side in SIDES[part] if not self.side or side in self.side]


@dataclass(frozen=True)
class Case:
    """One benchmark workload: generating, training or serving with one model.

    Every setting is fixed, so that all the compared implementations (the sides) do the same work.
    """

    part: str
    name: str
    """The name of the published architecture, or else of the model's family."""
    title: str
    model: ModelChoice
    device: str
    dtype: str
    engine: str
    width: int
    height: int
    frames: int | None
    """The length of a video, or None for a model that generates images."""
    fps: int | None
    steps: int
    guidance: float | None
    batch: int
    """The number of images in a round."""
    rounds: int
    """How many rounds are timed."""
    why_skipped: str | None = None
    """The reason why no side can do this work."""

    @property
    def size(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass
class SideResult:
    """The measurements of one implementation, such as stock diffusers, on one benchmark workload.

    Times and FLOPs are for one image or one training step.
    """

    side: str
    status: Literal["ok", "skipped", "failed"] = "ok"
    reason: str | None = None
    seconds: float | None = None
    rounds: tuple[float, ...] = ()
    first_seconds: float | None = None
    """The time until the first round ended, including loading, planning and compiling."""
    speedup: float | None = None
    peak_bytes: int | None = None
    denoiser_calls: float | None = None
    error: float | None = None
    flops: float | None = None
    share_of_peak: float | None = None
    notes: tuple[str, ...] = ()
    profile: str | None = None
