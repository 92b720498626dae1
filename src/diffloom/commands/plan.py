"""`plan`: an estimate for drawing or training, with the line of options that carries it out."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from diffloom.commands.keywords import Given, ModelKeywords, model_choice, request_of, take_load_options
from diffloom.errors import InputError
from diffloom.io.adapter_choice import is_pair
from diffloom.options import Prompt, listed_adapters
from diffloom.planning.gpus import gpus_named
from diffloom.runtime.importing import import_name
from diffloom.training.settings import as_typed

_ALSO_SETTINGS = {"device", "dtype", "max_memory", "offload", "quantize", "engine", "batch_size", "steps"}
# The recommended line leaves out what only `plan` takes, and what the planner's own choices say anyway.
_NOT_REPEATED = {"model", "card", "tflops", "link", "devices", "offload"}


def plan(given: Given, *, train: bool, config: str | None, overrides: Mapping[str, object]) -> dict[str, Any]:
    """`given` has the `model` beside the options. `config` and `overrides` are a run's settings."""
    rest: Given = {"model": ""} | given
    card, tflops, link, devices = (rest.pop(name, None) for name in ("card", "tflops", "link", "devices"))
    model, figures = model_choice(rest), {"speed": tflops and tflops * 1e12, "link": link and link * 1e9, "cards": card}
    cards = [] if card is None else gpus_named(card)
    devices = devices or (len(cards) if len(cards) > 1 else None)
    is_mixed = len({each.capability for each in cards}) > 1
    if train:
        from diffloom.training.request import read_train_request

        for name in given.keys() - _ALSO_SETTINGS - _NOT_REPEATED - ModelKeywords.__optional_keys__:
            raise InputError(
                f"--{name.replace('_', '-')} applies only to drawing; "
                "give a run's settings as KEY=VALUE, such as resolution=512"
            )
        order = read_train_request(
            None if config is None else Path(config), model, None, None, rest | dict(overrides), devices
        )
        order.require("model")
        result = import_name("diffloom.training.workload:plan")(order.model, order.settings, devices, **figures)
        words = _as_settings({"config": config} | given if config else given, overrides, devices)
        return result | {"options": _line(result, words, "dtype={}" * is_mixed)}
    if overrides or config:
        raise InputError(f"{config or next(iter(overrides))} is for a training run; add --train")
    if not model.name:
        raise InputError("there is no MODEL; give a Hub id, a folder or a file")
    options, estimate = take_load_options(rest), import_name("diffloom.generation.planner:plan")
    result = estimate(model, options, request_of([Prompt("")], rest), devices, **figures)
    return result | {"options": _line(result, _as_flags(given), "--dtype {}" * is_mixed)}


def _line(result: dict[str, Any], given: Iterator[tuple[str, str]], dtype: str) -> str:
    """Join the planner's choices and the options that it was given. Each of those comes with its name."""
    chosen = {word.partition("=")[0] for word in result["options"].split()}
    kept = [(name, words) for name, words in given if name not in chosen]
    has_dtype = any(name.lstrip("-") == "dtype" for name, _ in kept)
    words = [
        result["options"],
        *(words for _, words in kept),
        dtype.format(result["hardware"]["dtype"]) * (not has_dtype),
    ]
    return " ".join(filter(None, words))


def _as_flags(given: Given) -> Iterator[tuple[str, str]]:
    for name, value in given.items():
        if name in _NOT_REPEATED or value is False:
            continue
        flag = "--" + name.replace("_", "-")
        if name == "lora":
            value = [":".join(map(str, each)) if is_pair(each) else each for each in listed_adapters(value)]
        values = [f"{key}={each}" for key, each in value.items()] if isinstance(value, Mapping) else value
        values = values if isinstance(values, list | tuple) else [values]
        for each in [",".join(values)] if name in ("split", "cuts") else values:
            yield flag, flag if each is True else f"{flag} {shlex.quote(str(each))}"


def _as_settings(given: Given, overrides: Mapping[str, object], devices: int | None) -> Iterator[tuple[str, str]]:
    """`train` takes as KEY=VALUE some of what `plan` also takes as flags."""
    yield from _as_flags({name: value for name, value in given.items() if name not in _ALSO_SETTINGS})
    settings = {name: value for name, value in given.items() if name in _ALSO_SETTINGS - _NOT_REPEATED}
    yield from ((key, shlex.quote(f"{key}={as_typed(value)}")) for key, value in (settings | dict(overrides)).items())
    if devices:
        yield "--devices", f"--devices {devices}"
