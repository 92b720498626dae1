"""The Python API. Heavy imports wait until a function is called."""

import inspect
import json
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from diffloom.commands import explaining_imports
from diffloom.commands.caption import CaptionJob
from diffloom.commands.export import LoraExportKeywords, OnnxExportKeywords, export_lora, export_onnx
from diffloom.commands.generate import GenerateJob
from diffloom.commands.jobs import run_job
from diffloom.commands.plan import PlanKeywords, run_plan
from diffloom.errors import InputError, field_named, require_choice
from diffloom.loras.choice import AdapterChoice
from diffloom.options import LoadOptions, ModelChoice, ModelKeywords, listed_adapters
from diffloom.results import Captioned, Exported, Generated, Picture, Planned
from diffloom.schema import Keywords, keywords_of, take
from diffloom.training.config import flatten
from diffloom.training.request import DistillJob, TrainJob

PathLike = str | os.PathLike[str]
Function = TypeVar("Function", bound=Callable[..., Any])
_LoadKeywords = keywords_of(LoadOptions, ModelChoice, without=["controlnet"])


def _with_options(keywords: type[Keywords]) -> Callable[[Function], Function]:
    """Add a command's options to a function's signature and docstring, for `help` and `inspect.signature`."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *parameters, catch_all = signature.parameters.values()
        lines = [inspect.getdoc(function) or "", "", "Options:"]
        for name, option in keywords.options().items():
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None))
            choices = f" One of {', '.join(option.choices)}." if option.choices else ""
            default = f" Default: {keywords.shown_default(name)}." if keywords.shown_default(name) else ""
            text = f"{name}: {option.described()}{choices}{default}"
            lines += textwrap.wrap(text, 110, initial_indent=" " * 4, subsequent_indent=" " * 8)
        if catch_all.name != "options":  # It takes further keywords too.
            parameters.append(catch_all)
        function.__signature__ = signature.replace(parameters=parameters)
        function.__doc__ = "\n".join(lines)
        return function

    return decorate


@_with_options(_LoadKeywords)
@explaining_imports()
def load(model: PathLike, *, task: str | None = None, controlnet: Any = None, **components: Any) -> Any:
    """Load a model as a stock diffusers pipeline, whose components are optimized and may be split across devices.

    With a `split`, every rank of a `torchrun` job calls this function, and then the pipeline. A `device` with an index
    is this rank's own. `max_memory` leaves room for one image of the native size.

    Args:
        model: A Hub id, a diffusers folder, a single-file checkpoint, a shard folder, `starter` or `starter-video`.
        task: `text`, `redraw` (img2img), `inpaint`, `edit` or `animate`; by default the model's own.
        controlnet: One or a list, each a file, diffusers folder or Hub id, or else each a loaded network.
        **components: Loaded components, as diffusers takes them, and the options below. `scheduler` and `vae` may be
            either. A LoRA may be a `(file, scale)` pair, an embedding a `(file, word)` pair, `part` and `split`
            mappings, and `device` and `dtype` torch's objects.
    """
    names = components.keys() & _LoadKeywords.model_fields.keys()
    if not isinstance(components.get("scheduler"), str | None):
        names.discard("scheduler")
    if not isinstance(components.get("vae"), str | os.PathLike):
        names.discard("vae")
    given = _LoadKeywords.parse({name: components.pop(name) for name in names}).given()
    options = take(LoadOptions, given)

    from diffloom.assembly.controlnets import sort_given
    from diffloom.generation.loading import load_pipeline

    named_controlnets, loaded_controlnets = sort_given(controlnet)
    choice = take(ModelChoice, given, name=os.fspath(model), controlnets=named_controlnets)
    return load_pipeline(choice, options, components | loaded_controlnets, task)


@_with_options(GenerateJob)
def generate(
    model: PathLike | None = None, prompts: str | Sequence[str] = (), *, output: PathLike, **options: Any
) -> Generated:
    """Generate images into the folder `output`, or under a name such as `fox.jpg`, as `diffloom generate` does.

    The options are the command's, with underscores. A repeatable one takes a list.

    Args:
        model: What `load` takes, or the address of a `diffloom serve`. With `like` it may be left out.
        prompts: One or several. `prompt_file` adds those of a text file or a table.
    """
    result = run_job(GenerateJob.from_keywords(model=model, prompts=prompts or None, output=output, **options))
    pictures = [
        Picture(Path(image["path"]), image["prompt"], image["seed"], image["width"], image["height"])
        for image in result["images"]
    ]
    return Generated(pictures, Path(result["grid"]) if "grid" in result else None, result["seconds"], result)


@_with_options(PlanKeywords)
@explaining_imports()
def plan(
    model: PathLike | None = None,
    *,
    train: bool = False,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Planned:
    """Say how a model fits the devices and how long it would take, as `diffloom plan` does. Only configs are read.

    Args:
        train: Size a training run, which `config` and `settings` describe as they do for `train`.
    """
    keywords = PlanKeywords.from_keywords(model=model, **options)
    file = None if config is None else os.fspath(config)
    result = run_plan(keywords, train=train, config=file, overrides=dict(flatten(settings or {})))
    result = json.loads(json.dumps(result))  # Tuples become lists, as in the command's output.
    figures = {name: result[name] for name in ("options", "split", "peak_bytes", "host_bytes", "seconds")}
    return Planned(**figures, details=result)


@_with_options(OnnxExportKeywords)
@explaining_imports()
def export(
    source: PathLike,
    output: PathLike,
    *,
    format: Literal["diffusers", "kohya", "onnx"],
    model: PathLike | None = None,
    **options: Any,
) -> Exported:
    """Write a LoRA or a denoiser for other programs, as `diffloom export` does.

    A LoRA takes only `dtype`, which may also be bf16, and the options that choose the model's files.

    Args:
        source: A LoRA's file or run, as `FILE[:SCALE]` or `RUN@STEP`. For `onnx`, it is a model.
        output: A new file, or for `onnx` a new folder.
        model: The model that the LoRA is for. Only its configs are read.
    """
    require_choice("format", format, ("diffusers", "kohya", "onnx"))
    if (format == "onnx") != (model is None):
        raise InputError("exporting a LoRA needs the `model` that it is for, and exporting to ONNX takes none")
    if format == "onnx":
        result = export_onnx(os.fspath(output), OnnxExportKeywords.from_keywords(model=source, **options))
    else:
        for_onnx = OnnxExportKeywords.model_fields.keys() - LoraExportKeywords.model_fields.keys()
        options = {name: value for name, value in options.items() if value is not None}
        if wrong := options.keys() & for_onnx:
            raise InputError.about("{field} is for exporting to ONNX; leave it out", field=field_named(min(wrong)))
        keywords = LoraExportKeywords.from_keywords(model=model, **options)
        result = export_lora(os.fspath(source), format, os.fspath(output), keywords)
    return Exported(Path(output), result)


@_with_options(CaptionJob)
def caption(data: PathLike, **options: Any) -> Captioned:
    """Write a `.txt` caption beside each image and video in the folder `data`, as `diffloom caption` does."""
    result = run_job(CaptionJob.from_keywords(data=data, **options))
    captions = {Path(path): text for path, text in result["captions"].items()}
    return Captioned(captions, result["kept"], result["problems"])


@_with_options(ModelKeywords)
def train(
    model: PathLike | None = None,
    dataset: PathLike | None = None,
    output: PathLike | None = None,
    *,
    config: PathLike | None = None,
    devices: int | None = None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    **settings: Any,
) -> Path:
    """Train on `dataset`, or resume the run in `output`, and return the path of the LoRA or model.

    Args:
        config: A YAML file of settings, or a config of kohya, musubi-tuner or ai-toolkit. It may name the first three.
        devices: How many processes to start, one for each device. Under `torchrun`, those that exist are joined.
        on_step: Is called in this process with each step's line of `metrics.jsonl`. An exception from it ends the
            run, which can be resumed. Under `torchrun`, only the first process calls it.
        **settings: They override the file. Nested ones are `lora={"rank": 8}` or `**{"lora.rank": 8}`.
    """
    fields = _model_and_overrides(model, settings)
    job = TrainJob.from_keywords(dataset=dataset, output=output, config=config, devices=devices, **fields)
    return Path(run_job(job, on_step)["weights"])


@_with_options(ModelKeywords)
def distill(
    model: PathLike | None = None,
    prompts: PathLike | None = None,
    output: PathLike | None = None,
    *,
    lora: Any = None,
    config: PathLike | None = None,
    devices: int | None = None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    **settings: Any,
) -> Path:
    """Train a LoRA with which the model generates in a few steps, as `diffloom distill` does, and return its path.

    Args:
        prompts: A file of prompts, or a dataset for its captions.
        lora: One LoRA or a list, which the result includes. A mapping has the `lora.*` settings, as for `train`.
        **settings: As for `train`, with `student={"steps": 4}` and `teacher={"guidance": 5}`.
    """
    included = []
    if isinstance(lora, Mapping):
        settings["lora"] = lora
    else:
        choices = map(AdapterChoice.parse, listed_adapters(lora))
        included = [choice.path if choice.scale == 1 else f"{choice.path}:{choice.scale}" for choice in choices]
    fields = _model_and_overrides(model, settings) | {"lora": included}
    job = DistillJob.from_keywords(dataset=prompts, output=output, config=config, devices=devices, **fields)
    return Path(run_job(job, on_step)["weights"])


def _model_and_overrides(model: PathLike | None, keywords: dict[str, Any]) -> dict[str, Any]:
    """Sort the keywords of `train` or `distill` into those that choose the model's files, and the settings."""
    files = {name: keywords.pop(name) for name in ModelKeywords.model_fields if name in keywords}
    choice = take(ModelChoice, ModelKeywords.parse(files).given(), name=os.fspath(model or ""))
    return {"model": choice, "overrides": keywords}
