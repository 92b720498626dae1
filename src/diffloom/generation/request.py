"""What `generate` was asked for. Checking it needs no model."""

import math
from dataclasses import dataclass, field, replace

from diffloom.errors import InputError
from diffloom.options import MAX_STEPS, InputFiles, Prompt

MAX_PICTURES = 1_000_000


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
    keeps_switchable: bool = False
    """Whether the prompts' adapters stay beside the layers, even if all have the same."""

    def __post_init__(self) -> None:
        if not self.prompts:
            raise InputError("there is no prompt; give one after MODEL, or a file of them with --prompts")
        limits = {"count": (1, MAX_PICTURES), "batch_size": (1, MAX_PICTURES), "steps": (1, MAX_STEPS)}
        for name, (least, most) in limits.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise InputError(f"--{name.replace('_', '-')} is {value}; give a number from {least} to {most}")
        for name in ("guidance", "true_cfg"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} is {value}; give a finite number, 0 or more")
        if self.guidance_rescale is not None and not 0 <= self.guidance_rescale <= 1:
            raise InputError(f"--guidance-rescale is {self.guidance_rescale}; give a number from 0 to 1")
        if not all(map(math.isfinite, self.control_scales)):
            raise InputError(f"--control-scale is {self.control_scales}; give finite numbers")
        for prompt in map(self.complete, self.prompts):
            _check_inputs(prompt)
        if self.strength is not None and not any(self.complete(each).inputs.image for each in self.prompts):
            raise InputError("--strength says how much of a picture to redraw; add --image")
        Prompt(
            "", self.negative, self.seed, self.size, strength=self.strength
        )  # The defaults must be valid for a prompt.
        if (total := len(self.prompts) * self.count) > MAX_PICTURES:
            raise InputError(f"{total:,} pictures were asked for; the limit for one call is {MAX_PICTURES:,}")

    def complete(self, prompt: Prompt) -> Prompt:
        """A prompt's own settings beat the request's."""
        guidance = self.guidance if prompt.guidance is None else prompt.guidance
        negative, size, steps = prompt.negative or self.negative, prompt.size or self.size, prompt.steps or self.steps
        inputs = prompt.inputs.over(self.inputs)
        strength = prompt.strength or (self.strength if inputs.image else None)
        settings = {"negative": negative, "size": size, "steps": steps, "guidance": guidance, "strength": strength}
        return replace(prompt, inputs=inputs, **settings)  # type: ignore[arg-type]

    def pictures(self, first_seed: int) -> list[Prompt]:
        """One complete prompt for each picture."""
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
        (inputs.mask and not inputs.image, f"the mask {inputs.mask} needs the picture that it is for; add --image"),
        (inputs.image and inputs.references, "--image is redrawn and --reference is edited by instruction; give one"),
        (prompt.strength and not inputs.image, f"the prompt {prompt.text[:30]!r} has a strength, but no image"),
    ):
        if is_wrong:
            raise InputError(message)
