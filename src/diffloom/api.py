"""The Python API. Heavy imports wait until a function is called."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Unpack

from diffloom.commands.keywords import (
    CaptionKeywords,
    ExportKeywords,
    GenerateKeywords,
    PathLike,
    PlanKeywords,
    checked,
)
from diffloom.device.plugins import explaining_broken_plugins
from diffloom.errors import InputError, require_choice
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.io.libraries import explaining_missing_libraries
from diffloom.options import (
    DEFAULT_TIMEOUT,
    OPTION_NAMES,
    LoadOptions,
    ModelChoice,
    listed_adapters,
    parse_parts,
    plain_name,
)
from diffloom.results import Captioned, Exported, Generated, Picture, Planned
from diffloom.runtime.importing import keep_bitsandbytes_offline


@contextmanager
def _entry_point() -> Iterator[None]:
    """Prepare for the heavy imports of a call, and explain those that fail."""
    keep_bitsandbytes_offline()
    with explaining_broken_plugins(), explaining_missing_libraries():
        yield


def _text(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)


@_entry_point()
def load(
    model: PathLike,
    *,
    task: str | None = None,
    controlnet: Any = None,
    device: Any = "auto",
    dtype: Any = "auto",
    lora: Any = None,
    scheduler: Any = None,
    split: str | Mapping[str, int] | None = None,
    cuts: str | Sequence[str] | None = None,
    attention_slice: int | None = None,
    vae_tiling: bool = False,
    max_memory: str | int | None = None,
    offload: bool = False,
    engine: str = "auto",
    provider: str | None = None,
    graphs: PathLike | None = None,
    quantize: str | None = None,
    quantize_text: bool = False,
    attention_backend: str | None = None,
    step_cache: float | None = None,
    fast: bool = False,
    spacing: str | None = None,
    shift: float | None = None,
    embedding: Any = None,
    clip_skip: int | None = None,
    prompt_syntax: str = "plain",
    loras: PathLike | None = None,
    preset: str | None = None,
    truncate: bool = False,
    revision: str | None = None,
    variant: str | None = None,
    base: PathLike | None = None,
    part: Mapping[str, PathLike] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    **components: Any,
) -> Any:
    """Return the model's stock diffusers pipeline, with tuned and possibly split components.

    Args:
        model: A Hub id, a diffusers folder, a single-file checkpoint, a shard folder, `starter` or `starter-video`.
        task: `text`, `redraw`, `inpaint` or `edit`; by default the one that the model was published for.
        controlnet: One or a list, each a file, diffusers folder or Hub id, or else each a ready network.
        device: `auto`, `cpu`, `cuda`, ..., or a `torch.device`. An index names this rank's own device.
        dtype: `auto`, `fp32`, `bf16`, `fp16`, or a `torch.dtype`.
        lora: One adapter or a list, each `FILE`, `FILE:SCALE` or `(file, scale)`.
        scheduler: A name, such as `euler-a`, or a ready scheduler.
        split: Such as `tensor=2`. Every rank of a `torchrun` job then calls this, and the pipeline.
        cuts: The first layer of each stage after the first; balanced by default.
        attention_slice: How many attention heads to compute at a time; all by default.
        vae_tiling: Decode large images in tiles, which changes pixels slightly.
        max_memory: What each rank may use, such as `12GiB`; by default, what is free. The planner keeps as many
            weights on the device as leave room for one image of the native size. Given this, it also
            chooses the split, unless there is one.
        offload: Keep no weights on the device but those at work, or with `max_memory`, as many as fit.
        engine: `auto`, `eager`, `compile` or `onnx`.
        provider: onnxruntime's execution provider.
        graphs: A folder that `diffloom export onnx` wrote, for the `onnx` engine to run.
        quantize: `int8`, `fp8` or `nf4` for the denoiser, which changes the image.
        quantize_text: Store the text encoders in 8 bits, which changes the image.
        attention_backend: diffusers' name for one, such as `flash`; by default the best that is lossless.
        step_cache: The threshold below which features are reused between steps, which changes the image.
        fast: The recommended `quantize` and `step_cache`.
        spacing: `leading`, `trailing` or `linspace`, for the steps of SD and SDXL.
        shift: A fixed shift for the schedule of a flow model, in place of its own.
        embedding: One textual inversion or a list, each `FILE`, `FILE:WORD` or `(file, word)`.
        clip_skip: Which layer of the text encoder to read; 2 is the last but one.
        prompt_syntax: `plain`, or `a1111` for weights and BREAK.
        loras: The folder in which `<lora:name>` looks.
        preset: The settings of a few-step model, such as `lightning`, or `none`; recognised by default.
        truncate: Cut a prompt off at the text encoder's limit, as stock diffusers does.
        base: The model whose configs a single-file checkpoint has; recognised by default.
        part: Loose files by component's name, in safetensors or GGUF.
        timeout: The seconds for which a rank waits for another.
        **components: Ready components, as diffusers takes them. `vae` may also be a path or Hub id.
    """
    if scheduler is not None and not isinstance(scheduler, str):
        components["scheduler"], scheduler = scheduler, None
    vae = os.fspath(components.pop("vae")) if isinstance(components.get("vae"), str | os.PathLike) else None
    given = {name: value for name, value in locals().items() if name in OPTION_NAMES}
    options = LoadOptions.parse(
        **given | {"device": str(device), "dtype": plain_name(dtype), "graphs": _text(graphs), "loras": _text(loras)}
    )

    from diffloom.assembly.controlnets import sort_given
    from diffloom.generation.loading import load_pipeline

    named, ready = sort_given(controlnet)
    choice = ModelChoice(os.fspath(model), revision, variant, vae, _text(base), parse_parts(part), named)
    return load_pipeline(choice, options, components | ready, task)


@_entry_point()
def generate(
    model: PathLike | None = None,
    prompts: str | Sequence[str] = (),
    *,
    output: PathLike,
    **options: Unpack[GenerateKeywords],
) -> Generated:
    """Generate images into the folder `output`, or under a name such as `fox.jpg`, as `diffloom generate` does.

    Args:
        model: What `load` takes, or the address of a `diffloom serve`. With `like` it may be left out.
        prompts: One or several. `prompt_file` adds those of a text file or a table.
        **options: The command's options, with underscores. A repeatable one takes a list.
    """
    from diffloom.commands.generate import generate as run

    named = {"model": model, "prompts": prompts or None}
    given = checked(named | dict(options), GenerateKeywords, {"model": str, "prompts": str | Sequence[str]})
    result = run(given, os.fspath(output))
    pictures = [
        Picture(Path(each["path"]), each["prompt"], each["seed"], each["width"], each["height"])
        for each in result["images"]
    ]
    return Generated(pictures, Path(result["grid"]) if "grid" in result else None, result["seconds"], result)


@_entry_point()
def plan(
    model: PathLike | None = None,
    *,
    train: bool = False,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Unpack[PlanKeywords],
) -> Planned:
    """Say how a model fits the devices and how long it would take, as `diffloom plan` does. Only configs are read.

    Args:
        train: Size a training run, which `config` and `settings` describe as they do for `train`.
        **options: The command's options, with underscores, such as `card="rtx4090"`.
    """
    from diffloom.commands.plan import plan as run
    from diffloom.training.config import flatten

    given = checked({"model": model} | dict(options), PlanKeywords, {"model": str})
    result = run(given, train=train, config=_text(config), overrides=dict(flatten(settings or {})))
    result = json.loads(json.dumps(result))  # Tuples become lists, as in the command's output.
    figures = (result[name] for name in ("options", "split", "peak_bytes", "host_bytes", "seconds"))
    return Planned(*figures, details=result)  # type: ignore[misc]


@_entry_point()
def export(
    source: PathLike,
    output: PathLike,
    *,
    format: Literal["diffusers", "kohya", "onnx"],
    model: PathLike | None = None,
    **options: Unpack[ExportKeywords],
) -> Exported:
    """Write an adapter or a denoiser for other programs, as `diffloom export` does.

    Args:
        source: An adapter's file or run, as `FILE[:SCALE]` or `RUN@STEP`. For `onnx`, it is a model.
        output: A new file, or for `onnx` a new folder.
        model: The model that the adapter is for. Only its configs are read.
        **options: The command's options, with underscores, such as `dtype="fp16"`.
    """
    from diffloom.commands.export import export_lora, export_onnx

    require_choice("format", format, ("diffusers", "kohya", "onnx"))
    if (format == "onnx") != (model is None):
        raise InputError("exporting an adapter needs the `model` that it is for, and exporting to ONNX takes none")
    given = checked({"model": model or source} | dict(options), ExportKeywords, {"model": str})
    if format == "onnx":
        return Exported(Path(output), export_onnx(os.fspath(output), given))
    return Exported(Path(output), export_lora(os.fspath(source), format, os.fspath(output), given))


@_entry_point()
def caption(data: PathLike, **options: Unpack[CaptionKeywords]) -> Captioned:
    """Write a `.txt` caption beside each image and clip in the folder `data`, as `diffloom caption` does.

    Args:
        **options: `model`, `prompt`, `trigger`, `overwrite`, `batch_size`, `max_tokens`, `resolution`, `device`
            and `dtype`.
    """
    from diffloom.commands.caption import caption as run

    result = run(os.fspath(data), **checked(options, CaptionKeywords))
    return Captioned(
        {Path(path): text for path, text in result["captions"].items()}, result["kept"], result["problems"]
    )


@_entry_point()
def train(
    model: PathLike | None = None,
    dataset: PathLike | None = None,
    output: PathLike | None = None,
    *,
    config: PathLike | None = None,
    devices: int | None = None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    revision: str | None = None,
    variant: str | None = None,
    base: PathLike | None = None,
    part: Mapping[str, PathLike] | None = None,
    vae: PathLike | None = None,
    **settings: Any,
) -> Path:
    """Train on `dataset`, or go on with the run in `output`, and return the adapter's or model's path.

    Args:
        config: A YAML file of settings, or a config of kohya, musubi-tuner or ai-toolkit. It may name the first three.
        devices: How many processes to start, one for each device. Under `torchrun`, those that exist are joined.
        on_step: Is called in this process with each step's line of `metrics.jsonl`. An exception from it ends the
            run, which can be resumed. Under `torchrun`, only the first process calls it.
        **settings: They beat the file. Nested ones are `lora={"rank": 8}` or `**{"lora.rank": 8}`.
    """
    from diffloom.training.request import announce, read_train_request
    from diffloom.training.start import start

    choice = ModelChoice(_text(model) or "", revision, variant, _text(vae), _text(base), parse_parts(part))
    order = read_train_request(
        None if config is None else Path(config), choice, _text(dataset), _text(output), settings, devices
    )
    order.require("model", "dataset", "output")
    announce(order)
    return Path(start(order.model, order.dataset, order.output, order.settings, devices, on_step)["weights"])


def distill(
    model: PathLike | None = None,
    prompts: PathLike | None = None,
    output: PathLike | None = None,
    *,
    lora: Any = None,
    **options: Any,
) -> Path:
    """Train a LoRA with which the model draws in a few steps, as `diffloom distill` does, and return its path.

    Args:
        prompts: A file of prompts, or a dataset for its captions.
        lora: One LoRA or a list, which the result includes. A mapping has the `lora.*` settings, as for `train`.
        **options: What `train` takes, with `student={"steps": 4}` and `teacher={"guidance": 5}`.
    """
    if isinstance(lora, Mapping):
        options["lora"] = lora
    elif lora is not None:
        choices = map(AdapterChoice.parse, listed_adapters(lora))
        options["teacher.adapters"] = [each.path + f":{each.scale}" * (each.scale != 1) for each in choices]
    options["objective"] = "distillation"
    return train(model, prompts, output, **options)
