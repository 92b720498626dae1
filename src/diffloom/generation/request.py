"""What `generate` was asked for. Checking it needs no model."""

import math
import re
from dataclasses import dataclass, field, replace

from diffloom.errors import InputError, require_choice
from diffloom.media.encoding import FORMATS_BY_SUFFIX
from diffloom.options import MAX_FPS, MAX_FRAMES, MAX_SEED, MAX_STEPS, InputFiles, Prompt

MAX_IMAGES = 1_000_000
MAX_HIRES_SCALE, MAX_PADDING = 8, 4096
USUAL_PADDING = 32


@dataclass(frozen=True)
class Hires:
    """The high-resolution fix: the image is enlarged, and then redrawn at this strength."""

    scale: float
    strength: float = 0.5
    steps: int | None = None
    """Of the second pass, before the strength shortens it. By default they are the first's."""

    def __post_init__(self) -> None:
        if not (1 <= self.scale <= MAX_HIRES_SCALE and 0 < self.strength <= 1):
            raise InputError(
                f"--hires has the scale {self.scale:g} and the strength {self.strength:g}; "
                f"give a scale from 1 to {MAX_HIRES_SCALE}, and a strength above 0, up to 1"
            )

    @classmethod
    def parse(cls, text: str) -> "Hires":
        if not re.fullmatch(r"[\d.]{1,20}(:[\d.]{1,20}(:[1-9]\d{0,2})?)?", text) or re.search(
            r"\.\d*\.|(^|:)\.(:|$)", text
        ):
            raise InputError(f"--hires is {text[:60]!r}; write SCALE or SCALE:STRENGTH, such as 2:0.5")
        numbers = text.split(":")
        return cls(*map(float, numbers[:2]), *map(int, numbers[2:]))  # type: ignore[arg-type]


def parse_variation(text: str) -> tuple[int, float]:
    if not (match := re.fullmatch(r"(\d{1,19}):(0?\.\d{1,20}|[01](\.0*)?)", text)) or int(match[1]) > MAX_SEED:
        raise InputError(f"--variation is {text[:60]!r}; write a seed and a strength from 0 to 1, such as 7:0.1")
    return int(match[1]), float(match[2])


@dataclass(frozen=True)
class Request:
    """None leaves a setting to the model."""

    prompts: list[Prompt]
    count: int = 1
    batch_size: int | None = None
    size: str | None = None
    steps: int | None = None
    guidance: float | None = None
    true_cfg: float | None = None
    negative: str | None = None
    seed: int | None = None
    guidance_rescale: float | None = None
    inputs: InputFiles = field(default_factory=InputFiles)
    strength: float | None = None
    control_scales: tuple[float, ...] = ()
    control_modes: tuple[int, ...] = ()
    hires: Hires | None = None
    crop: tuple[int, int] | None = None
    """The size to which the result of `hires` is cut, around its centre."""
    only_masked: bool = False
    padding: int | None = None
    variation: tuple[int, float] | None = None
    keeps_switchable: bool = False
    """Whether the prompts' adapters stay beside the layers, even if all have the same."""
    reads_tags: bool = True
    """Off only to repeat an image whose record shows that `<lora:name>` was read as words."""
    frames: int | None = None
    fps: int | None = None
    guidance_2: float | None = None
    format: str | None = None
    no_metadata: bool = False
    opaque: bool = False
    """Whether all that is generated is opaque, even from a cut-out."""

    def __post_init__(self) -> None:
        if not self.prompts:
            raise InputError("there is no prompt; give one after MODEL, or a file of them with --prompts")
        limits = {"count": (1, MAX_IMAGES), "batch_size": (1, MAX_IMAGES), "steps": (1, MAX_STEPS)}
        limits |= {"frames": (1, MAX_FRAMES), "fps": (1, MAX_FPS)}
        if self.format is not None:
            require_choice("format", self.format, dict.fromkeys(FORMATS_BY_SUFFIX.values()))
        for name, (least, most) in limits.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise InputError(f"--{name.replace('_', '-')} is {value}; give a number from {least} to {most}")
        for name in ("guidance", "true_cfg", "guidance_2"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} is {value}; give a finite number, 0 or more")
        if self.guidance_rescale is not None and not 0 <= self.guidance_rescale <= 1:
            raise InputError(f"--guidance-rescale is {self.guidance_rescale}; give a number from 0 to 1")
        if not all(map(math.isfinite, self.control_scales)):
            raise InputError(f"--control-scale is {self.control_scales}; give finite numbers")
        for prompt in map(self.complete, self.prompts):
            _check_inputs(prompt)
            if self.hires and prompt.inputs != InputFiles():
                raise InputError("--hires starts from a prompt alone; to enlarge an image, give a larger --size")
        if self.only_masked and not any(self.complete(each).inputs.mask for each in self.prompts):
            raise InputError("--only-masked draws a crop around the mask; add --image and --mask")
        if self.padding is not None and not (self.only_masked and 0 <= self.padding <= MAX_PADDING):
            raise InputError(
                f"--padding is {self.padding}; it needs --only-masked, and a number from 0 to {MAX_PADDING}"
            )
        if self.strength is not None and not any(self.complete(each).inputs.image for each in self.prompts):
            raise InputError("--strength says how much of an image to redraw; add --image")
        Prompt(
            "", self.negative, self.seed, self.size, strength=self.strength
        )  # The defaults must be valid for a prompt.
        if (total := len(self.prompts) * self.count) > MAX_IMAGES:
            raise InputError(f"{total:,} images were asked for; the limit for one call is {MAX_IMAGES:,}")

    def complete(self, prompt: Prompt) -> Prompt:
        """A prompt's own settings beat the request's."""
        guidance = self.guidance if prompt.guidance is None else prompt.guidance
        negative, size, steps = prompt.negative or self.negative, prompt.size or self.size, prompt.steps or self.steps
        inputs = prompt.inputs.over(self.inputs)
        strength = prompt.strength or (self.strength if inputs.image else None)
        settings = {"negative": negative, "size": size, "steps": steps, "guidance": guidance, "strength": strength}
        return replace(prompt, inputs=inputs, **settings)  # type: ignore[arg-type]

    def images(self, first_seed: int) -> list[Prompt]:
        """One complete prompt for each image."""
        return [
            replace(
                self.complete(prompt),
                seed=(first_seed + index * self.count if prompt.seed is None else prompt.seed) + copy,
            )
            for index, prompt in enumerate(self.prompts)
            for copy in range(self.count)
        ]


def _check_inputs(prompt: Prompt) -> None:
    inputs = prompt.inputs
    for is_wrong, message in (
        (inputs.mask and not inputs.image, f"the mask {inputs.mask} needs the image that it is for; add --image"),
        (
            inputs.image and inputs.references,
            "an image is either redrawn (--image) or edited by instruction (--reference); give only one of the two",
        ),
        (inputs.last_image and not inputs.image, "--last-image needs the first frame too; add --image"),
        (prompt.strength and not inputs.image, f"the prompt {prompt.text[:30]!r} has a strength, but no image"),
    ):
        if is_wrong:
            raise InputError(message)
