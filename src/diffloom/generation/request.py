"""What `generate` was asked for. Checking it needs no model."""

import math
from dataclasses import dataclass, replace

from diffloom.core.errors import InputError
from diffloom.core.options import MAX_STEPS, Prompt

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
        Prompt("", self.negative, self.seed, self.size)  # The defaults must be valid for a prompt.
        if (total := len(self.prompts) * self.count) > MAX_PICTURES:
            raise InputError(f"{total:,} pictures were asked for; the limit for one call is {MAX_PICTURES:,}")

    def complete(self, prompt: Prompt) -> Prompt:
        """A prompt's own settings beat the request's."""
        guidance = self.guidance if prompt.guidance is None else prompt.guidance
        negative, size, steps = prompt.negative or self.negative, prompt.size or self.size, prompt.steps or self.steps
        return replace(prompt, negative=negative, size=size, steps=steps, guidance=guidance)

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
