"""The commands' options as keywords. Only those that were given are passed on, so the defaults live in one place."""

import os
import typing
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from diffloom.errors import InputError, nearest
from diffloom.generation.request import Hires, Request, parse_variation
from diffloom.media.encoding import FORMATS_BY_SUFFIX
from diffloom.options import OPTION_NAMES, InputFiles, LoadOptions, ModelChoice, Prompt, parse_parts, plain_name

PathLike = str | os.PathLike[str]
Given = dict[str, Any]
_REPEATABLE = "prompts", "reference", "control", "controlnet", "control_scale", "control_mode", "vary"


class ModelKeywords(TypedDict, total=False):
    revision: str
    variant: str
    vae: PathLike
    base: PathLike
    part: Mapping[str, PathLike]


class _Placement(ModelKeywords, total=False):
    """What both `generate` and `plan` take."""

    count: int
    batch_size: int
    size: str
    steps: int
    guidance: float
    true_cfg: float
    frames: int
    guidance_2: float
    last_image: PathLike
    hires: str | float
    only_masked: bool
    padding: int
    image: PathLike
    strength: float
    mask: PathLike
    reference: PathLike | Sequence[PathLike]
    controlnet: PathLike | Sequence[PathLike]
    control: PathLike | Sequence[PathLike]
    control_scale: float | Sequence[float]
    control_mode: int | Sequence[int]
    shift: float
    lora: Any
    preset: str
    split: str | Mapping[str, int]
    devices: int
    cuts: str | Sequence[str]
    device: Any
    dtype: Any
    max_memory: str | int
    offload: bool
    vae_tiling: bool
    quantize: str
    quantize_text: bool
    engine: str
    attention_backend: str
    step_cache: float
    fast: bool


class GenerateKeywords(_Placement, total=False):
    prompt_file: PathLike
    negative: str
    seed: int
    fps: int
    format: str
    no_metadata: bool
    opaque: bool
    variation: str
    like: PathLike
    vary: str | Sequence[str]
    scheduler: str
    spacing: str
    guidance_rescale: float
    truncate: bool
    embedding: Any
    clip_skip: int
    prompt_syntax: str
    loras: PathLike
    provider: str
    graphs: PathLike
    attention_slice: int
    timeout: float


class PlanKeywords(_Placement, total=False):
    card: str
    tflops: float
    link: float


class ExportKeywords(ModelKeywords, total=False):
    dtype: Any
    split: str | Mapping[str, int]
    cuts: str | Sequence[str]
    size: str
    opset: int
    lora: Any
    attention_slice: int


class CaptionKeywords(TypedDict, total=False):
    model: PathLike
    prompt: str
    trigger: str
    overwrite: bool
    batch_size: int
    max_tokens: int
    resolution: int
    device: Any
    dtype: Any


def checked(values: Mapping[str, object], keywords: type, others: Mapping[str, Any] | None = None) -> Given:
    """Return a program's keywords in the form that the command line gives them. None counts as not given."""
    from pydantic import ConfigDict, TypeAdapter, ValidationError

    types, given = typing.get_type_hints(keywords) | dict(others or {}), {}
    for name, value in values.items():
        if name not in types:
            raise TypeError(f"there is no keyword {name!r}; the nearest is {nearest(name, types)!r}")
        if value is None:
            continue
        plain = plain_name(value) if name in ("device", "dtype") else _without_paths(value)
        try:
            plain = TypeAdapter(types[name], config=ConfigDict(coerce_numbers_to_str=name == "size")).validate_python(
                plain
            )
        except ValidationError as error:
            raise InputError(f"{name} is {repr(value)[:100]}. {error.errors()[0]['msg']}.") from None
        given[name] = (tuple(plain) if isinstance(plain, list | tuple) else (plain,)) if name in _REPEATABLE else plain
    return given


def _without_paths(value: object) -> object:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_without_paths, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def take_load_options(arguments: Given) -> LoadOptions:
    """Remove the arguments that say how the model runs, and parse them."""
    names = arguments.keys() & OPTION_NAMES
    return LoadOptions.parse(**{name: value for name in names if (value := arguments.pop(name)) is not None})


def model_choice(arguments: Given) -> ModelChoice:
    """Remove the arguments that say which files make up the model, and parse them."""
    named = {name: arguments.pop(name, None) for name in ("revision", "variant", "vae", "base")}
    parts, controlnets = parse_parts(arguments.pop("part", ())), tuple(arguments.pop("controlnet", ()))
    return ModelChoice(arguments.pop("model"), parts=parts, controlnets=controlnets, **named)


def request_of(prompts: list[Prompt], arguments: Given) -> Request:
    references, controls = (tuple(arguments.pop(name, ())) for name in ("reference", "control"))
    inputs = InputFiles(
        arguments.pop("image", None),
        arguments.pop("mask", None),
        references,
        controls,
        arguments.pop("last_image", None),
    )
    by_network = {f"{name}s": tuple(arguments.pop(name, ())) for name in ("control_scale", "control_mode")}
    if "format" in arguments:  # Such as jpg or PNG.
        arguments["format"] = FORMATS_BY_SUFFIX.get(f".{arguments['format'].lower()}", arguments["format"])
    if "hires" in arguments:
        arguments["hires"] = Hires.parse(str(arguments["hires"]))
    if "variation" in arguments:
        arguments["variation"] = parse_variation(arguments["variation"])
    return Request(prompts, inputs=inputs, **by_network, **arguments)  # type: ignore[arg-type]
