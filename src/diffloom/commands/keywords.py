"""Building a `ModelChoice` and a `GenerationRequest` from a command's validated options."""

from typing import Annotated, Any

from diffloom.generation.request import SERVER_DEFAULTS, GenerationRequest
from diffloom.options import MAX_RANKS, InputFiles, LoadOptions, ModelChoice, Prompt
from diffloom.schema import Option, keywords_of, take

Given = dict[str, Any]
"""The options that a user gave, by keyword."""
Devices = Annotated[
    int | None,
    Option(
        "How many devices to use, with a process for each. Without $split, the planner divides the work.",
        ge=1,
        le=MAX_RANKS,
    ),
]
_ServerDefaults: Any = keywords_of(GenerationRequest, only=SERVER_DEFAULTS)
_ModelOptions: Any = keywords_of(LoadOptions, ModelChoice)


class ServedKeywords(_ModelOptions, _ServerDefaults):
    """The options of one model that `serve` offers, with its defaults for requests."""

    model: str | None = None
    devices: Devices = None


def model_choice(given: Given) -> ModelChoice:
    """Build the `ModelChoice`, which names the model's files, from the options in `given`, and remove those options."""
    return take(ModelChoice, given, name=given.pop("model", ""))


def request_of(prompts: list[Prompt], given: Given, **others: Any) -> GenerationRequest:
    """Build a `GenerationRequest` from the options in `given`, and remove those options. `others` sets more fields."""
    return take(GenerationRequest, given, prompts=prompts, inputs=take(InputFiles, given), **others)
