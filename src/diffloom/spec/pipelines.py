"""The description of a family's stock diffusers pipelines, and the settings of one call of them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import diffusers
from torch import Tensor

from diffloom.loras.choice import AdapterChoice
from diffloom.runtime.stock import Config, Network, Pipeline
from diffloom.spec.components import Condition
from diffloom.weights.few_step_settings import FewStepSettings
from diffloom.weights.source import Source

Tasks = Mapping[str, str]
"""The name of the pipeline class for each task: "text", "redraw" (img2img), "inpaint", "edit" or "animate"."""
CALL_NAMES = {"steps": "num_inference_steps", "guidance": "guidance_scale"}
"""The default of `PipelineSpec.call_names`, which a family can add to."""
READS_CONTROL = "control"
"""The key in `PipelineSpec.classes` for a variant whose denoiser takes a control image without a ControlNet."""


def usual_tasks(prefix: str) -> dict[str, str]:
    """Return the names of diffusers' text-to-image, img2img and inpainting pipelines that start with this prefix."""
    return {"text": f"{prefix}Pipeline", "redraw": f"{prefix}Img2ImgPipeline", "inpaint": f"{prefix}InpaintPipeline"}


@dataclass(frozen=True)
class Sampling:
    """The settings of one pipeline call. A setting that is None is left to the pipeline's default."""

    width: int
    height: int
    steps: Any = None
    guidance: Any = None
    true_cfg: Any = None
    """The scale of classifier-free guidance, for a model such as FLUX.1 whose `guidance` is only an embedding."""
    negative: str | None = None
    guidance_rescale: float | None = None
    task: str = "text"
    strength: float | None = None
    references: tuple[tuple[int, int], ...] = ()
    """The width and height at which the denoiser sees each reference image."""
    control_scales: tuple[float, ...] = ()
    control_modes: tuple[int, ...] = ()
    frames: int | None = None
    hires: "Sampling | None" = None
    """The settings of the hires fix's second pass, which runs img2img on the enlarged image."""
    hires_scale: float | None = None
    loras: tuple[AdapterChoice, ...] = ()
    """The LoRAs that only this pass uses."""
    padding: int | None = None
    """The margin around the mask in the input image's pixels, if only that crop of the image is inpainted."""
    variation: tuple[int, float] | None = None
    """The variation seed, and how far the initial noise is moved towards that seed's noise."""
    fps: int | None = None
    guidance_2: float | None = None
    """The guidance scale of the second denoiser, in a model with two experts."""
    has_last_frame: bool | None = None
    """Whether the video must end in a given image. None means that the inputs are not known yet."""
    preset: FewStepSettings | None = None
    """The few-step settings that the model needs with this call's LoRAs. None means the model's own preset."""
    extra: tuple[tuple[str, Any], ...] = ()
    """The request's other settings for the pipeline, as (name, value) pairs. `PipelineSpec.call_names` maps them."""

    @property
    def further_pixels(self) -> int:
        """The number of pixels that the denoiser sees beyond one image: reference images, or a video's later frames."""
        return sum(map(math.prod, self.references)) + self.width * self.height * ((self.frames or 1) - 1)

    @property
    def work(self) -> float:
        """A rough measure of this pass's cost: its pixels times the steps that it runs."""
        return self.width * self.height * (self.frames or 1) * self.steps * (self.strength or 1)

    @property
    def passes(self) -> tuple["Sampling", ...]:
        """The settings of each denoising pass: this one, and then the hires fix's if there is one."""
        return (self, self.hires) if self.hires else (self,)


@dataclass(frozen=True, kw_only=True)
class SecondStage:
    """A model's own hires fix, which enlarges the first pass's latents and refines them with the same pipeline."""

    adjust: Callable[[Source, Sampling, float], Sampling]
    """`(source, sampling, scale)`: Check the second pass's settings, and fill in its steps and its strength."""
    arguments: Callable[[Pipeline, Sampling, Any], Mapping[str, object]]
    """`(pipeline, sampling, output)`: Return the arguments that continue from the first pass's output of latents."""


@dataclass(frozen=True, kw_only=True)
class PipelineSpec:
    """The stock diffusers pipelines of a family, and how diffloom's settings become their arguments."""

    classes: Mapping[str, Tasks]
    """The names of the pipeline classes for each task, such as `{"": {"text": "FluxPipeline"}}`.

    The outer key is "" for the plain model, a ControlNet's class name, or the name of a variant for `narrow_tasks`.
    """
    find_class: Callable[[str], type[Pipeline]] = lambda name: getattr(diffusers, name)
    """`(name)`: Return the pipeline class with this name. Set it if diffusers does not export all of them."""
    narrow_tasks: Callable[[Source, Tasks], Tasks] = lambda source, tasks: tasks
    """`(source, tasks)`: Return the pipelines that one model can use, given those of its family."""
    tune: Callable[[Pipeline], None] = lambda pipeline: None
    """`(pipeline)`: Change a pipeline that diffloom has built, to speed it up or to work around a bug in it."""
    mend_stock: Callable[[Pipeline], None] = lambda pipeline: None
    """`(pipeline)`: Fix a known bug in a pipeline that diffusers has loaded, before diffloom is compared with it."""

    call_names: Mapping[str, str] = field(default_factory=CALL_NAMES.copy)
    """The pipeline's argument for each request field that the family takes, such as `{"eta": "eta"}`.

    A request that sets a field that is missing here is refused. The size, prompts and input images need no entry.
    """
    fixed_arguments: Mapping[str, object] = field(default_factory=dict)
    """The arguments that every call of the pipeline gets."""
    more_arguments: Callable[[Pipeline, Sampling, int], Mapping[str, object]] = lambda pipeline, sampling, count: {}
    """`(pipeline, sampling, batch_size)`: Return further arguments that depend on the call's settings."""
    embeds: Callable[[Condition], Mapping[str, Any]]
    """`(condition)`: Return the text encoders' outputs as the pipeline's arguments, such as `prompt_embeds`."""
    as_latents: Callable[[Tensor, int, int], Tensor] = lambda sample, height, width: sample
    """`(sample, height, width)`: Unpack the scheduler's sample into latents of this size, for a preview.

    The result has the layout that `AutoencoderSpec.encode` returns.
    """

    sample_rate: Callable[[Pipeline, Any], int] | None = None
    """`(pipeline, output)`: Return the samples per second of the output's `audio`. None means a silent model."""

    defaults: Callable[[Source], Mapping[str, float]] = lambda source: {}
    """`(source)`: Return one model's default settings, such as `steps`, where the pipeline's own do not suit it."""
    adjust: Callable[[Source, Sampling], Sampling] = lambda source, sampling: sampling
    """`(source, sampling)`: Check the settings once their defaults are filled in, and return them with any changes."""
    guidance_is_off_at: float = 1
    """The guidance scale at or below which the pipeline skips the unconditional branch."""
    without_guidance: Mapping[str, object] = field(default_factory=dict)
    """The arguments that turn off the pipeline's further kinds of guidance, for a call without guidance."""
    ignores_guidance: Callable[[Source], bool] = lambda source: False
    """`(source)`: Return whether the pipeline skips the unconditional branch for this model, at any guidance scale."""
    negative_text: Callable[[Config, str | None], str | None] = lambda index, negative: negative or ""
    """`(index, negative_prompt)`: Return the text that `encode_prompt` encodes as the negative, or None if none."""

    transparent_prompt: str = "{}"
    """The template that makes a model with an RGBA autoencoder generate a transparent background."""
    kept_per_reference_token: Callable[[Network], int] = lambda denoiser: 0
    """`(denoiser)`: Return how many values a key-value cache keeps between steps for each token of a reference."""
    further_passes: Callable[[Source, Sampling], int] = lambda source, sampling: 0
    """`(source, sampling)`: Return how many more times a step runs the denoiser, for further kinds of guidance."""
    second_stage: SecondStage | None = None
    """How the hires fix works for a model that was made to run in two stages. None means img2img."""

    most_references: int | None = 1
    """The largest number of reference images that an edit takes. None means any number."""
    reference_size: Callable[[Source, tuple[int, int]], tuple[int, int]] = lambda source, size: size
    """`(source, size)`: Return the width and height to which the pipeline resizes a reference image of this size."""
    shared_reference_size: Callable[[Source, tuple[int, int]], tuple[int, int]] | None = None
    """`(source, size)`: Replaces `reference_size` when an edit has several references, if that changes their size."""
    largest_areas: Mapping[str, int] = field(default_factory=dict)
    """For each task that has a limit, the number of pixels above which the pipeline would shrink an image."""
    unbatched_tasks: tuple[str, ...] = ()
    """The tasks whose pipelines can generate only one image or video in a call."""

    @property
    def names(self) -> set[str]:
        """The names of all of the family's pipeline classes."""
        return {name for tasks in self.classes.values() for name in tasks.values()}

    @property
    def main_class(self) -> str:
        """The name of the family's first pipeline class, which usually generates from text."""
        return next(iter(self.classes[""].values()))
