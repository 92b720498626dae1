"""How a few-step checkpoint or LoRA is recognised, and the settings that it needs."""

from collections.abc import Callable
from dataclasses import dataclass

from diffloom.weights.few_step_settings import FewStepSettings
from diffloom.weights.source import Source


@dataclass(frozen=True, kw_only=True)
class Preset:
    """One row of a family's table. The first row that matches a file applies.

    `checkpoints` and `loras` list phrases of the files' names, in any letter case and with any separators. `...` stands
    for any further words. A phrase that ends in `+ Nstep` also needs a number of steps anywhere in the name, and one
    that ends in `+ 4step` needs that number. A number of steps in the name replaces the one in `settings`.
    """

    name: str
    """What `--preset` calls it."""
    settings: FewStepSettings
    checkpoints: tuple[str, ...] = ()
    loras: tuple[str, ...] = ()
    shows_in_configs: Callable[[Source], bool] | None = None
    """Tells whether a model's configs show it to be of this kind, whatever its name."""
    lora_scale: float | None = None
    """The scale that such a LoRA gets if the user gives none."""
