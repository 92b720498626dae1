"""A family's stock pipelines, and how they are called."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import diffusers
from torch import Tensor

from diffloom.runtime.stock import Config, Pipeline
from diffloom.spec.components import Condition
from diffloom.weights.few_step_settings import FewStepSettings
from diffloom.weights.source import Source

Tasks = Mapping[str, str]
"""The name of the pipeline class for each task."""
CALL_NAMES = {"steps": "num_inference_steps", "guidance": "guidance_scale"}
READS_CONTROL = "control"
"""The key in `PipelineSpec.classes` for a variant whose denoiser reads a control image itself."""


@dataclass(frozen=True)
class Sampling:
    """The settings of one pipeline call. None leaves a setting to the pipeline."""

    width: int
    height: int
    steps: Any = None
    guidance: Any = None
    true_cfg: Any = None
    negative: str | None = None
    guidance_rescale: float | None = None
    task: str = "text"
    strength: float | None = None
    references: tuple[tuple[int, int], ...] = ()
    """The sizes at which the denoiser sees the reference images."""
    control_scales: tuple[float, ...] = ()
    control_modes: tuple[int, ...] = ()
    frames: int | None = None
    hires: "Sampling | None" = None
    """The second pass, which redraws the enlarged image."""
    hires_scale: float | None = None
    padding: int | None = None
    """If set, only a crop around the mask is drawn, with this margin in the input image's pixels."""
    variation: tuple[int, float] | None = None
    """A second seed, and how far the first noise is turned towards that seed's."""
    fps: int | None = None
    guidance_2: float | None = None
    """The guidance of the second of two experts."""
    has_last_frame: bool | None = None
    """Whether a clip must end in a given image. None means that the inputs are not known yet."""
    preset: FewStepSettings | None = None
    """What the model needs with this call's LoRAs. None means the model's own preset."""

    @property
    def further_pixels(self) -> int:
        """What the denoiser sees beside one image: the references, or a clip's later frames."""
        return sum(map(math.prod, self.references)) + self.width * self.height * ((self.frames or 1) - 1)

    @property
    def work(self) -> float:
        """Roughly what this pass costs."""
        return self.width * self.height * (self.frames or 1) * self.steps * (self.strength or 1)

    @property
    def passes(self) -> tuple["Sampling", ...]:
        return (self, self.hires) if self.hires else (self,)


@dataclass(frozen=True, kw_only=True)
class PipelineSpec:
    classes: Mapping[str, Tasks]
    """The pipelines: under "" without control, by the class of the ControlNet, or by the name of a variant."""
    find_class: Callable[[str], type[Pipeline]] = lambda name: getattr(diffusers, name)
    narrow_tasks: Callable[[Source, Tasks], Tasks] = lambda source, tasks: tasks
    """Returns the pipelines that this model can use, given those of its family."""
    tune: Callable[[Pipeline], None] = lambda pipeline: None
    mend_stock: Callable[[Pipeline], None] = lambda pipeline: None
    """Corrects a known error in a stock pipeline that diffloom has not loaded, before the doctor compares with it."""

    call_names: Mapping[str, str] = field(default_factory=CALL_NAMES.copy)
    """The pipeline's name for each number of a `Sampling`."""
    fixed_arguments: Mapping[str, object] = field(default_factory=dict)
    more_arguments: Callable[[Pipeline, Sampling, int], Mapping[str, object]] = lambda pipeline, sampling, rows: {}
    embeds: Callable[[Condition], Mapping[str, Any]]
    """Returns the text encoders' outputs under the names by which the pipeline takes them."""
    as_latents: Callable[[Tensor, int, int], Tensor] = lambda sample, rows, columns: sample
    """Lays out what the pipeline hands to its scheduler as the autoencoder's `encode` returns it."""

    defaults: Callable[[Source], Mapping[str, float]] = lambda source: {}
    """Returns the settings for which the model's files show that the pipeline's own defaults are wrong."""
    adjust: Callable[[Source, Sampling], Sampling] = lambda source, sampling: sampling
    """Checks and changes the settings once the defaults are filled in."""
    guidance_is_off_at: float = 1
    ignores_guidance: Callable[[Source], bool] = lambda source: False
    """Tells whether the pipeline runs only one branch for this model, whatever the guidance."""
    negative_text: Callable[[Config, str | None], str | None] = lambda index, negative: negative or ""
    """Returns the text that `encode_prompt` encodes for the unconditional branch, or None if it encodes none."""

    most_references: int | None = 1
    reference_size: Callable[[Source, tuple[int, int]], tuple[int, int]] = lambda source, size: size
    """Returns the size at which the pipeline shows a reference of this size to the denoiser."""
    largest_areas: Mapping[str, int] = field(default_factory=dict)
    """For a task, the number of pixels above which the pipeline would shrink an image."""
    unbatched_tasks: tuple[str, ...] = ()

    @property
    def names(self) -> set[str]:
        """The names of all of the family's pipeline classes."""
        return {name for tasks in self.classes.values() for name in tasks.values()}

    @property
    def main_class(self) -> str:
        return next(iter(self.classes[""].values()))
