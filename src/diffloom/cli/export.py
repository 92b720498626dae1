from typing import Any

import click

from diffloom.cli.common import cuts_option, given_on_command_line, lora_option, model_options, reporting, slice_option
from diffloom.commands.export import export_lora, export_onnx


@click.group()
def export() -> None:
    """Write an adapter or a denoiser for other programs."""


@export.command()
@click.argument("file", metavar="FILE[:SCALE]")
@click.option(
    "--model", required=True, metavar="MODEL", help="The model that the adapter is for; only configs are read."
)
@click.option("--format", "layout", required=True, type=click.Choice(["diffusers", "kohya"]))
@click.option("-o", "--output", required=True, metavar="FILE", help="A new .safetensors file.")
@click.option("--dtype", metavar="fp32|fp16|bf16", help="The half types make the file half as large.  [default: fp32]")
@model_options
@reporting
def lora(file: str, layout: str, output: str, **rest: Any) -> Any:
    """Write an adapter in diffusers' or kohya's format, with the same effect."""
    result = export_lora(file, layout, output, given_on_command_line(rest))
    return result, "\n".join(result.get("files", [output]))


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
def onnx(output: str, **rest: Any) -> Any:
    """Write MODEL's denoiser as ONNX stages of fixed shape, with a manifest."""
    return export_onnx(output, given_on_command_line(rest)), output
