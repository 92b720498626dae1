"""The schema of a generation request. Checking a request needs no model.

The flags of `generate`, `plan` and `serve`, the Python keywords, the HTTP fields, the image's record and `like` are all
derived from `GenerationRequest`. To add an input that the stock pipeline takes, declare it there with a
`PipelineOption`, and name the pipeline's argument in the `call_names` of each family that uses it.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import AfterValidator

from diffloom.errors import InputError
from diffloom.loras.choice import AdapterChoice
from diffloom.media.encoding import FORMATS_BY_SUFFIX
from diffloom.options import (
    MAX_FPS,
    MAX_FRAMES,
    MAX_SEED,
    AsText,
    Guidance,
    InputFiles,
    LoadOptions,
    Negative,
    Prompt,
    Recorded,
    Seed,
    Size,
    Steps,
    Strength,
    lora_option,
)
from diffloom.schema import Option, Repeatable, check_values, options_of

MAX_IMAGES = 1_000_000
MAX_HIRES_SCALE = 8
MAX_PADDING = 4096
DEFAULT_PADDING = 32
_DECIMAL = r"\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}"
_INHERITED = options_of(Prompt).keys() - {"seed"}
"""The settings that a prompt takes from its request, unless it has its own."""


@dataclass(frozen=True, eq=False)
class PipelineOption(Recorded):
    """Marks a request's option as one that is passed straight to the stock diffusers pipeline.

    The family's `call_names` give the pipeline's name for it.

    Its default must be None. A family that does not list it refuses it.
    """

    off_at: float | None = None
    """Values up to this have no effect, so they are left out where another task's pipeline may not take the field."""
    is_video: bool = False
    """Whether only video models have it."""

    def is_on(self, value: Any) -> bool:
        return value is not None and (self.off_at is None or value > self.off_at)


@dataclass(frozen=True)
class Hires:
    """The high-resolution fix: the image is enlarged by `scale`, and then refined by img2img at `strength`."""

    scale: float
    strength: float = 0.5
    steps: int | None = None
    """The steps of the second pass, before the strength shortens it. By default they are the first pass's."""
    has_own_strength: bool = field(default=True, compare=False)
    """Whether the user gave the strength. If not, a model with a second stage of its own may set another."""

    def __post_init__(self) -> None:
        if not (1 <= self.scale <= MAX_HIRES_SCALE and 0 < self.strength <= 1):
            raise InputError.about(
                "$hires has the scale {hires.scale:g} and the strength {hires.strength:g}; "
                "give a scale from 1 to {most}, and a strength above 0, up to 1",
                hires=self,
                most=MAX_HIRES_SCALE,
            )

    @classmethod
    def parse(cls, text: str) -> "Hires":
        """Parse `SCALE[:STRENGTH[:STEPS]]`."""
        match = re.fullmatch(rf"({_DECIMAL})(?::({_DECIMAL})(?::([1-9]\d?\d?))?)?", text)
        if not match:
            raise InputError.about("$hires is {text!r}; write SCALE or SCALE:STRENGTH, such as 2:0.5", text=text[:60])
        scale, strength, steps = match.groups()
        return cls(float(scale), float(strength or cls.strength), int(steps) if steps else None, bool(strength))


def _parse_variation(text: str) -> tuple[int, float]:
    match = re.fullmatch(r"(\d{1,19}):(0?\.\d{1,20}|[01](\.0*)?)", text)
    if not match or int(match[1]) > MAX_SEED:
        raise InputError.about(
            "$variation is {text!r}; write a seed and a strength from 0 to 1, such as 7:0.1", text=text[:60]
        )
    return int(match[1]), float(match[2])


def _format_named(name: str) -> str:
    """Return the file format for a spelling such as jpg or PNG."""
    return FORMATS_BY_SUFFIX.get(f".{name.lower()}", name)


@dataclass(frozen=True)
class GenerationRequest:
    """The images or videos to generate, and their settings. None leaves a setting to the model."""

    prompts: list[Prompt] = field(default_factory=lambda: [Prompt("")])
    count: Annotated[int, Option("Images for each prompt.", ge=1, le=MAX_IMAGES, http_name="n")] = 1
    batch_size: Annotated[
        int | None, Option("Images generated at once.", ge=1, le=MAX_IMAGES, unset="1, or 4 for each stage")
    ] = None
    negative: Negative = None
    seed: Seed = None
    size: Size = None
    steps: Steps = None
    guidance: Guidance = None
    true_cfg: Annotated[
        float | None,
        PipelineOption(
            "Classifier-free guidance, for a model whose $guidance is distilled into it. "
            "It must be above 1 for $negative to work.",
            ge=0,
            off_at=1,
            http_name="true_cfg_scale",
        ),
    ] = None
    guidance_rescale: Annotated[
        float | None,
        PipelineOption("Reduce overexposure in v-prediction models; try 0.7.", ge=0, le=1, off_at=0, metavar="R"),
    ] = None
    guidance_2: Annotated[
        float | None,
        PipelineOption(
            "The guidance of the second of two experts.", ge=0, is_video=True, metavar="G", http_name="guidance_scale_2"
        ),
    ] = None
    audio_guidance: Annotated[
        float | None,
        PipelineOption(
            "The guidance of a video's sound.", ge=1, is_video=True, metavar="G", http_name="audio_guidance_scale"
        ),
    ] = None
    modality_guidance: Annotated[
        float | None,
        PipelineOption(
            "How strongly a video and its sound are guided to match. 1 is off, and faster.",
            ge=1,
            is_video=True,
            metavar="G",
            http_name="modality_scale",
        ),
    ] = None
    stg: Annotated[
        float | None,
        PipelineOption(
            "Spatio-temporal guidance, for more coherent motion. 0 is off, and faster.",
            ge=0,
            is_video=True,
            metavar="G",
            http_name="stg_scale",
        ),
    ] = None
    frames: Annotated[
        int | None,
        Recorded(
            "The length of a video, such as 33.",
            ge=1,
            le=MAX_FRAMES,
            metavar="N",
            unset="the model's",
            http_name="num_frames",
        ),
    ] = None
    fps: Annotated[
        int | None, Recorded("The rate at which a video plays.", ge=1, le=MAX_FPS, metavar="N", unset="the model's")
    ] = None
    hires: Annotated[
        Hires | None,
        Option(
            "Enlarge each image, and refine it by img2img at that strength, or 0.5. Some video models take only 2.",
            given_as=AsText,
            parse=Hires.parse,
            metavar="SCALE[:STRENGTH]",
            http_name="hires_scale",
        ),
    ] = None
    hires_loras: Annotated[
        tuple[AdapterChoice, ...],
        lora_option(
            "A LoRA for only the second stage of a video's $hires, such as the model's distilled one.",
            keyword="hires_lora",
        ),
    ] = ()
    variation: Annotated[
        tuple[int, float] | None,
        Option(
            "Blend the first noise with another seed's; try 7:0.1.",
            given_as=str,
            parse=_parse_variation,
            metavar="SEED:STRENGTH",
        ),
    ] = None
    format: Annotated[
        str | None,
        Option(
            "The file format. For a video, png makes a folder of frames.",
            given_as=Annotated[str, AfterValidator(_format_named)],
            choices=("png", "jpeg", "webp", "mp4"),
            unset="png for images, mp4 for videos",
        ),
    ] = None
    no_metadata: Annotated[bool, Option("Write only pixels, without the prompt and the settings that $like reads.")] = (
        False
    )
    inputs: InputFiles = InputFiles()
    strength: Strength = None
    opaque: Annotated[
        bool, Recorded("Put the result on white, in place of keeping the model's or $image's transparency.")
    ] = False
    only_masked: Annotated[bool, Option("Inpaint a crop around $mask, at the model's own size or $size.")] = False
    padding: Annotated[
        int | None,
        Recorded(
            "The pixels around the mask in the crop of $only_masked.",
            ge=0,
            le=MAX_PADDING,
            metavar="N",
            unset=str(DEFAULT_PADDING),
        ),
    ] = None
    control_scales: Annotated[
        tuple[float, ...],
        Option(
            "How strongly each ControlNet acts.",
            keyword="control_scale",
            given_as=Repeatable[float],
            parse=tuple,
            metavar="S",
            unset="the pipeline's",
        ),
    ] = ()
    control_modes: Annotated[
        tuple[int, ...],
        Option(
            "For a union ControlNet, the number of the control image's kind.",
            keyword="control_mode",
            given_as=Repeatable[int],
            parse=tuple,
            ge=0,
            metavar="N",
        ),
    ] = ()

    # Users do not give the rest, which `like` sets to repeat an image exactly.
    crop: tuple[int, int] | None = None
    """The size to which the result of `hires` is cropped, around its centre."""
    keeps_switchable: bool = False
    """Whether the prompts' LoRAs stay unmerged, even if all prompts have the same ones."""
    is_prompt_recorded: bool = False
    """Whether the prompt comes from a record that lists all its LoRAs, so that its tags are not looked up again."""

    def __post_init__(self) -> None:
        if not self.prompts:
            raise InputError.about("there is no prompt; give one, or a file of them with $prompt_file")
        check_values(self)
        Prompt("", self.negative, size=self.size)  # A prompt checks the text and the size that it inherits.
        inputs = {self._checked_inputs(prompt) for prompt in self.prompts}
        if self.hires_loras and not self.hires:
            raise InputError.about("$hires_lora is for the second stage of $hires; add $hires 2")
        if self.hires and any(files != InputFiles(files.image) for files in inputs):
            raise InputError.about("$hires starts from a prompt alone; to enlarge an image, give a larger $size")
        if self.only_masked and not any(files.mask for files in inputs):
            raise InputError.about("$only_masked inpaints a crop around the mask; add $image and $mask")
        if self.padding is not None and not self.only_masked:
            raise InputError.about("$padding is the margin of the crop around a mask; add $only_masked")
        if self.strength is not None and not any(files.image for files in inputs):
            raise InputError.about("$strength says how much img2img changes an input image; add $image")
        total = len(self.prompts) * self.count
        if total > MAX_IMAGES:
            raise InputError(
                f"{total:,} images were asked for; the limit for one call is {MAX_IMAGES:,}, so split them over several"
            )

    def _checked_inputs(self, prompt: Prompt) -> InputFiles:
        """Return the input files of a prompt, or refuse those that do not go together."""
        inputs = prompt.inputs.over(self.inputs)
        if inputs.mask and not inputs.image:
            raise InputError.about("the mask {mask} needs the image that it is for; add $image", mask=inputs.mask)
        if inputs.image and inputs.references:
            raise InputError.about(
                "$image is for img2img, and $reference for editing by instruction; give only one of the two"
            )
        if inputs.last_image and not inputs.image:
            raise InputError.about("$last_image needs the first frame too; add $image")
        if prompt.strength and not inputs.image:
            raise InputError(f"the prompt {prompt.text[:30]!r} has a strength, but no image; give it an input image")
        return inputs

    @property
    def pipeline_settings(self) -> dict[str, Any]:
        """The options that are set and that are passed straight to the diffusers pipeline, by name."""
        return {name: getattr(self, name) for name in PIPELINE_OPTIONS if getattr(self, name) is not None}

    def complete(self, prompt: Prompt) -> Prompt:
        """Return a prompt with the request's settings and input files wherever it has none of its own."""
        inputs = prompt.inputs.over(self.inputs)
        inherited = {name: getattr(self, name) for name in _INHERITED if getattr(prompt, name) in (None, "")}
        if not inputs.image:
            inherited.pop("strength", None)
        return replace(prompt, inputs=inputs, **inherited)

    def images(self, first_seed: int) -> list[Prompt]:
        """Return one `Prompt` for each image to generate, with its seed and the request's settings filled in."""
        images = []
        for index, prompt in enumerate(map(self.complete, self.prompts)):
            seed = first_seed + index * self.count if prompt.seed is None else prompt.seed
            images += [replace(prompt, seed=seed + copy) for copy in range(self.count)]
        return images


PIPELINE_OPTIONS = {
    name: option for name, option in options_of(GenerationRequest).items() if isinstance(option, PipelineOption)
}
VIDEO_FIELDS = {"frames", "fps", "last_image", *(name for name in PIPELINE_OPTIONS if PIPELINE_OPTIONS[name].is_video)}
SERVER_DEFAULTS = {"negative", "size", "steps", "guidance", "frames", *PIPELINE_OPTIONS}
"""The fields for which `serve` takes a default."""
_OPTIONS = {
    str(option.keyword): option
    for request_class in (GenerationRequest, InputFiles, LoadOptions)
    for option in options_of(request_class).values()
}


def as_http_field(keyword: str) -> str:
    """Spell a field as the server's HTTP API does, such as `num_inference_steps` for `steps`."""
    option = _OPTIONS.get(keyword)
    return (option and option.http_name) or keyword
