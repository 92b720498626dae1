"""The description of one model that a server offers. This module imports no torch."""

from dataclasses import dataclass

from diffloom.generation.request import GenerationRequest
from diffloom.options import LoadOptions, ModelChoice


@dataclass(frozen=True)
class ServedModel:
    """A model, with the name by which requests choose it and the defaults for what they leave out."""

    name: str
    choice: ModelChoice
    options: LoadOptions
    defaults: GenerationRequest
    loras: str | None
    """The folder of LoRAs that requests may name."""
