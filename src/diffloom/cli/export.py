from pathlib import Path
from typing import Any

import click

from diffloom.cli.common import (
    cuts_option,
    lora_option,
    model_choice,
    model_options,
    reporting,
    slice_option,
    take_load_options,
)
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.io.logs import log
from diffloom.io.storage import require_new_file, require_new_folder
from diffloom.options import parse_size


@click.group()
def export() -> None:
    """Write an adapter or a denoiser for other programs."""


@export.command()
@click.argument("file", metavar="FILE[:SCALE]")
@click.option("--model", required=True, metavar="MODEL", help="The model that it is for; only configs are read.")
@click.option("--format", "layout", required=True, type=click.Choice(["diffusers", "kohya"]))
@click.option("-o", "--output", required=True, metavar="FILE", help="A new .safetensors file.")
@model_options
@reporting
def lora(file: str, layout: str, output: str, **rest: Any) -> Any:
    """Write an adapter in diffusers' or kohya's format, with the same effect."""
    choice = AdapterChoice.parse(file)
    require_new_file(Path(output))

    from diffloom.assembly.model import Model
    from diffloom.weights.adapter_export import misread_by_a1111, write_diffusers, write_kohya
    from diffloom.weights.adapters import adapter_file, read_adapter
    from diffloom.weights.files import read_header

    model = Model.open(model_choice(rest), weights=False)
    target = model.adapter_target()
    adapter = read_adapter(choice, target)
    # Other keys describe the old layout, or hold a trainer's paths.
    stored = read_header(adapter_file(choice.path)).metadata
    header = (
        stored if "diffloom" in stored else {key: each for key, each in stored.items() if key.startswith("modelspec.")}
    )
    header.pop("modelspec.hash_sha256", None)
    header |= model.family.kohya_header(model.source)
    if layout == "kohya" and misread_by_a1111(adapter):
        log.warning(
            "ComfyUI and Forge can load this DoRA, but A1111 itself scales it along the wrong axis, and no small "
            "file can mend that; for A1111, train with method=lora"
        )
    (write_kohya if layout == "kohya" else write_diffusers)(Path(output), adapter, target, header)
    return {"file": output, "format": layout, "layers": sum(map(len, adapter.values()))}, output


@export.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="DIR", help="A new folder.")
@click.option("--split", metavar="stages=N", help="[default: one stage]")
@cuts_option
@click.option("--size", metavar="WxH", help="[default: the model's native size]")
@click.option("--opset", type=int, help="From 11 to 20.  [default: 17]")
@click.option("--dtype", default="auto", metavar="fp32|fp16", help="[default: fp32]")
@lora_option
@slice_option
@model_options
@reporting
def onnx(output: str, size: str | None, opset: int | None, **rest: Any) -> Any:
    """Write MODEL's denoiser as ONNX stages of fixed shape, with a manifest."""
    choice, options = model_choice(rest), take_load_options(rest | {"engine": "onnx"})
    sides = parse_size(size) if size else None
    require_new_folder(Path(output))

    from diffloom.assembly.graphs import Graphs
    from diffloom.assembly.model import Model

    model = Model.open(choice)
    manifest = Graphs(model, options, opset).export(model.picture_size(sides), Path(output))
    return {"folder": output, **manifest}, output
