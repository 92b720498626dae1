"""The Python API. Heavy imports wait until a function is called."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from diffloom.device.plugins import explaining_broken_plugins
from diffloom.options import DEFAULT_TIMEOUT, OPTION_NAMES, LoadOptions, ModelChoice, parse_parts, plain_name

PathLike = str | os.PathLike[str]


def _text(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)


@explaining_broken_plugins()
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
    revision: str | None = None,
    variant: str | None = None,
    base: PathLike | None = None,
    part: Mapping[str, PathLike] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    **components: Any,
) -> Any:
    """Return the model's stock diffusers pipeline, with tuned and possibly split components.

    Args:
        model: A Hub id, a diffusers folder, a single-file checkpoint, a shard folder, or `starter`.
        task: `text`, `redraw`, `inpaint` or `edit`; by default the one that the model was published for.
        controlnet: One or a list, each a file, diffusers folder or Hub id, or else each a ready network.
        device: `auto`, `cpu`, `cuda`, ..., or a `torch.device`. An index names this rank's own device.
        dtype: `auto`, `fp32`, `bf16`, `fp16`, or a `torch.dtype`.
        lora: One adapter or a list, each `FILE`, `FILE:SCALE` or `(file, scale)`.
        scheduler: A name, such as `euler-a`, or a ready scheduler.
        split: Such as `tensor=2`. Every rank of a `torchrun` job then calls this, and the pipeline.
        cuts: The first layer of each stage after the first; balanced by default.
        attention_slice: How many attention heads to compute at a time; all by default.
        vae_tiling: Decode large pictures in tiles, which changes pixels slightly.
        max_memory: What each rank may use, such as `12GiB`; by default, what is free. The planner keeps as many
            weights on the device as leave room for one picture of the native size. Given this, it also
            chooses the split, unless there is one.
        offload: Keep no weights on the device but those at work, or with `max_memory`, as many as fit.
        engine: `auto`, `eager`, `compile` or `onnx`.
        provider: onnxruntime's execution provider.
        graphs: A folder that `diffloom export onnx` wrote, for the `onnx` engine to run.
        quantize: `int8` or `fp8` for the denoiser, which changes the picture.
        quantize_text: Store the text encoders in 8 bits, which changes the picture.
        attention_backend: diffusers' name for one, such as `flash`; by default the best that is lossless.
        step_cache: The threshold below which features are reused between steps, which changes the picture.
        fast: The recommended `quantize` and `step_cache`.
        spacing: `leading`, `trailing` or `linspace`, for the steps of SD and SDXL.
        shift: A fixed shift for the schedule of a flow model, in place of its own.
        embedding: One textual inversion or a list, each `FILE`, `FILE:WORD` or `(file, word)`.
        clip_skip: Which layer of the text encoder to read; 2 is the last but one.
        prompt_syntax: `plain`, or `a1111` for weights, BREAK, any length and `<lora:name:scale>`.
        loras: The folder in which `<lora:name>` looks.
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


@explaining_broken_plugins()
def train(
    model: PathLike,
    dataset: PathLike,
    output: PathLike,
    *,
    config: PathLike | None = None,
    devices: int | None = None,
    revision: str | None = None,
    variant: str | None = None,
    base: PathLike | None = None,
    part: Mapping[str, PathLike] | None = None,
    vae: PathLike | None = None,
    **settings: Any,
) -> Path:
    """Train on `dataset`, or go on with the run in `output`, and return the adapter's or model's path.

    Args:
        config: A YAML file of settings.
        devices: How many ranks to start. Under `torchrun`, the ranks that exist are joined.
        **settings: They beat the file. Nested ones are `lora={"rank": 8}` or `**{"lora.rank": 8}`.
    """
    from diffloom.training.config import read_settings
    from diffloom.training.start import start

    chosen = read_settings(None if config is None else Path(config), settings, os.fspath(dataset), Path(output))
    choice = ModelChoice(os.fspath(model), revision, variant, _text(vae), _text(base), parse_parts(part))
    return Path(start(choice, os.fspath(dataset), os.fspath(output), chosen, devices)["weights"])
