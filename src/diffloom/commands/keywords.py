"""Turning a command's validated keywords into the model choice and the request that the code passes around."""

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
    """Remove the keywords that say which files make up the model from `given`, and return that choice."""
    return take(ModelChoice, given, name=given.pop("model", ""))


def request_of(prompts: list[Prompt], given: Given, **others: Any) -> GenerationRequest:
    """Remove the keywords of a generation request from `given`, and return the request, with its `others` fields."""
    return take(GenerationRequest, given, prompts=prompts, inputs=take(InputFiles, given), **others)
