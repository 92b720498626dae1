"""The `plan` command: estimating the memory and time of generating or training, and recommending options."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from diffloom.commands.keywords import Devices, Given, model_choice, request_of
from diffloom.errors import InputError, as_flag, field_named
from diffloom.generation.request import GenerationRequest
from diffloom.options import InputFiles, LoadOptions, ModelChoice, ModelKeywords, Prompt
from diffloom.planning.gpus import gpus_named
from diffloom.runtime.importing import import_name
from diffloom.schema import Option, keywords_of, take

# The estimate does not depend on these options of `generate`.
_NOT_PLANNED = {
    "negative",
    "seed",
    "fps",
    "format",
    "no_metadata",
    "opaque",
    "variation",
    "guidance_rescale",
    "scheduler",
    "spacing",
    "truncate",
    "embedding",
    "clip_skip",
    "prompt_syntax",
    "loras",
    "provider",
    "graphs",
    "attention_slice",
    "timeout",
}
_ALSO_TRAINING_SETTINGS = {"device", "dtype", "max_memory", "offload", "quantize", "engine", "batch_size", "steps"}
# The recommended line leaves out what only `plan` takes, and what the planner's own choices say anyway.
_NOT_RECOMMENDED = {"model", "card", "tflops", "link", "devices", "offload"}
_Options: Any = keywords_of(GenerationRequest, InputFiles, LoadOptions, ModelChoice, without=_NOT_PLANNED)


class PlanKeywords(_Options):
    """The options of `plan`: those of `generate` that change the estimate, and the hardware to plan for."""

    model: str | None = None
    devices: Devices = None
    card: Annotated[
        str | None,
        Option(
            "Plan for these NVIDIA GPUs, such as rtx4090, in place of this machine's. `help` lists them.",
            metavar="NAME[,NAME...]",
        ),
    ] = None
    tflops: Annotated[
        float | None, Option("The TFLOP/s that one device sustains.", unset="the GPU's, or typical of its kind")
    ] = None
    link: Annotated[float | None, Option("The speed between devices.", metavar="GB/S", unset="typical")] = None


def run_plan(
    keywords: PlanKeywords, *, train: bool, config: str | None, overrides: Mapping[str, object]
) -> dict[str, Any]:
    """Return what `plan --json` prints. `config` and `overrides` are the settings of a training run."""
    given = keywords.given()
    model = model_choice(keywords.given())
    gpus = [] if keywords.card is None else gpus_named(keywords.card)
    devices = keywords.devices or (len(gpus) if len(gpus) > 1 else None)
    figures = {
        "speed": keywords.tflops and keywords.tflops * 1e12,
        "link": keywords.link and keywords.link * 1e9,
        "cards": keywords.card,
    }
    if train:
        result = _plan_training(model, given, config, overrides, devices, figures)
        words = list(_training_words(given, config, overrides, devices))
    else:
        if overrides or config:
            raise InputError.about("{word} is for a training run; add $train", word=config or next(iter(overrides)))
        if not model.name:
            raise InputError.about("there is no $model; give a Hub id, a folder or a file")
        words = list(_as_flags(given))
        options = take(LoadOptions, given)
        request = request_of([Prompt("")], given)
        result = import_name("diffloom.generation.planner:plan")(model, options, request, devices, **figures)

    # GPUs of different generations would each choose their own dtype.
    if len({gpu.capability for gpu in gpus}) > 1 and keywords.dtype is None and "dtype" not in overrides:
        dtype = result["hardware"]["dtype"]
        words.append(f"dtype={dtype}" if train else f"--dtype {dtype}")
    return result | {"options": _recommended_line(result["options"], words)}


def _plan_training(
    model: ModelChoice,
    given: Given,
    config: str | None,
    overrides: Mapping[str, object],
    devices: int | None,
    figures: Mapping[str, object],
) -> dict[str, Any]:
    from diffloom.training.request import read_train_request

    if others := given.keys() - _ALSO_TRAINING_SETTINGS - _NOT_RECOMMENDED - ModelKeywords.model_fields.keys():
        raise InputError.about(
            "{field} applies only to generating; give a run's settings as KEY=VALUE, such as resolution=512",
            field=field_named(min(others)),
        )
    settings = {name: value for name, value in given.items() if name in _ALSO_TRAINING_SETTINGS} | dict(overrides)
    request = read_train_request(None if config is None else Path(config), model, None, None, settings, devices)
    request.require("model")
    return import_name("diffloom.training.workload:plan")(request.model, request.settings, devices, **figures)


def _recommended_line(chosen: str, given: Iterable[str]) -> str:
    """Return the recommended command-line options: the planner's, and then the user's that they do not replace."""
    names = {word.partition("=")[0] for word in chosen.split()}
    kept = [option for option in given if option.lstrip("'").split()[0].partition("=")[0] not in names]
    return " ".join(filter(None, [chosen, *kept]))


def _as_flags(given: Given) -> Iterator[str]:
    """Yield each option as it is typed, such as `--steps 4`."""
    for name, value in given.items():
        if name in _NOT_RECOMMENDED or value is False:
            continue
        for item in value if isinstance(value, list) else [value]:
            text = ":".join(map(str, item)) if isinstance(item, tuple) else str(item)  # A LoRA may have a scale.
            yield as_flag(name) if item is True else f"{as_flag(name)} {shlex.quote(text)}"


def _training_words(
    given: Given, config: str | None, overrides: Mapping[str, object], devices: int | None
) -> Iterator[str]:
    """Yield the options of `plan` as arguments for `diffloom train`, which takes some of them as KEY=VALUE."""
    from diffloom.training.settings import as_typed

    if config:
        yield f"--config {shlex.quote(config)}"
    yield from _as_flags({name: value for name, value in given.items() if name not in _ALSO_TRAINING_SETTINGS})
    settings = {name: value for name, value in given.items() if name in _ALSO_TRAINING_SETTINGS - _NOT_RECOMMENDED}
    for key, value in (settings | dict(overrides)).items():
        yield shlex.quote(f"{key}={as_typed(value)}")
    if devices:
        yield f"--devices {devices}"
