"""The command lines of `export lora` and `export onnx`."""

from typing import Any

import click

from diffloom.cli.common import flags_of, reporting
from diffloom.commands.export import LoraExportKeywords, OnnxExportKeywords, export_lora, export_onnx


@click.group()
def export() -> None:
    """Write a LoRA or a denoiser for other programs."""


@export.command()
@click.argument("file", metavar="FILE[:SCALE]")
@click.option("--model", required=True, metavar="MODEL", help="The model that the LoRA is for; only configs are read.")
@click.option("--format", "layout", required=True, type=click.Choice(["diffusers", "kohya"]))
@click.option("-o", "--output", required=True, metavar="FILE", help="A new .safetensors file.")
@flags_of(LoraExportKeywords)
@reporting
def lora(file: str, layout: str, output: str, **options: Any) -> Any:
    """Write a LoRA in diffusers' or kohya's format, with the same effect."""
    result = export_lora(file, layout, output, LoraExportKeywords.parse(options))
    return result, "\n".join(result.get("files", [output]))


@export.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="DIR", help="A new folder.")
@flags_of(OnnxExportKeywords)
@reporting
def onnx(output: str, **options: Any) -> Any:
    """Write MODEL's denoiser as ONNX stages of fixed shape, with a manifest."""
    return export_onnx(output, OnnxExportKeywords.parse(options)), output
