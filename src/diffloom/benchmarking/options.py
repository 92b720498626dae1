"""What `diffloom benchmark` was asked for, and the cases and sides that this comes to. It imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from diffloom.errors import InputError
from diffloom.io.hub import local_model
from diffloom.io.storage import require_writable_folder
from diffloom.options import ModelChoice, Prompt

SIDES = {
    "generate": ("stock", "stock-compiled", "diffloom", "diffloom-fast"),
    "train": ("peft", "diffloom", "diffloom-fast"),
    "serve": ("stock", "stock-compiled", "diffloom", "diffloom-fast"),
}
"""What each part compares."""
SIDE_NAMES = tuple(sorted({side for sides in SIDES.values() for side in sides}))


@dataclass(frozen=True)
class BenchmarkOptions:
    """None, or an empty tuple, leaves a choice to the device and the model."""

    model: ModelChoice | None = None
    architectures: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    sides: tuple[str, ...] = ()
    device: str = "auto"
    dtype: str = "auto"
    engine: str = "auto"
    size: str | None = None
    steps: int | None = None
    guidance: float | None = None
    clients: int = 4
    rounds: int | None = None
    profile: Path | None = None

    def __post_init__(self) -> None:
        if self.model and self.architectures:
            raise InputError("--architecture builds a model with seeded weights; give either that or a MODEL")
        if self.model:
            local_model(self.model.name)
        Prompt("", size=self.size, steps=self.steps, guidance=self.guidance)  # It checks these values.
        for part in self.parts:
            if not self.sides_of(part):
                raise InputError(f"--side names nothing that {part} compares; choose from {', '.join(SIDES[part])}")
        if self.profile:
            require_writable_folder(self.profile)

    def sides_of(self, part: str) -> list[str]:
        return [side for side in SIDES[part] if side in (self.sides or SIDE_NAMES)]

    @property
    def chosen_parts(self) -> list[str]:
        return [part for part in SIDES if part in (self.parts or SIDES) and self.sides_of(part)]


@dataclass(frozen=True)
class Case:
    """One part on one model, with every setting settled, so that all sides do the same work."""

    part: str
    name: str
    """The architecture's name, or else the family's."""
    title: str
    model: ModelChoice
    device: str
    dtype: str
    engine: str
    width: int
    height: int
    steps: int
    guidance: float
    batch: int
    """The images in a round."""
    rounds: int
    """How many rounds are timed."""

    @property
    def size(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass
class SideResult:
    """What one side of a case came to. Times and work are for an image, or for a training step."""

    side: str
    status: Literal["ok", "skipped", "failed"] = "ok"
    reason: str | None = None
    seconds: float | None = None
    rounds: tuple[float, ...] = ()
    first_seconds: float | None = None
    """Until the first round had ended, with loading, planning and compiling."""
    speedup: float | None = None
    peak_bytes: int | None = None
    denoiser_calls: float | None = None
    error: float | None = None
    flops: float | None = None
    share_of_peak: float | None = None
    notes: tuple[str, ...] = ()
    profile: str | None = None
