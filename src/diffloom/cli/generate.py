from pathlib import Path
from typing import Any

import click

from diffloom.cli.common import (
    cuts_option,
    device_options,
    lora_option,
    memory_options,
    model_choice,
    model_options,
    picture_options,
    reporting,
    slice_option,
    split_options,
    take_load_options,
    timeout_option,
)
from diffloom.core.importing import import_name
from diffloom.core.options import ENGINES, FAST_STEP_CACHE, Prompt
from diffloom.data.prompts import read_prompts
from diffloom.generation.request import Request


@click.command()
@click.argument("model")
@click.argument("prompts", metavar="[PROMPT]...", nargs=-1)
@click.option("-o", "--output", required=True, metavar="DIR", help="The folder for the pictures.")
@click.option("--prompts", "prompt_file", metavar="FILE", help="One prompt a line, or a CSV, TSV or JSON Lines table.")
@click.option("--negative", metavar="TEXT", help="What to steer away from.")
@picture_options
@click.option("--seed", type=int, help="The first picture's seed; the others count on.  [default: drawn]")
@click.option("--scheduler", metavar="NAME", help="euler, euler-a, dpmpp-2m, unipc, ..., or a diffusers class.")
@lora_option
@split_options
@cuts_option
@device_options
@click.option("--engine", metavar="|".join(ENGINES), help="What runs the denoiser.  [default: auto]")
@click.option("--provider", metavar="NAME", help="onnxruntime's execution provider.  [default: cpu]")
@click.option("--graphs", metavar="DIR", help="Stages from `export onnx`, for --engine onnx.  [default: cached]")
@slice_option
@memory_options
@click.option(
    "--step-cache", type=float, metavar="THRESHOLD", help=f"Reuse features between steps; try {FAST_STEP_CACHE}. Lossy."
)
@click.option("--fast", is_flag=True, help="The recommended --step-cache and --quantize. Lossy.")
@timeout_option
@model_options
@reporting
def generate(output: str, prompts: tuple[str, ...], prompt_file: str | None, devices: int | None, **rest: Any) -> Any:
    """Draw pictures with MODEL: a Hub id, a diffusers or shard folder, a single-file checkpoint, or `starter`."""
    model, options = model_choice(rest), take_load_options(rest)
    request = Request([*map(Prompt, prompts), *(read_prompts(Path(prompt_file)) if prompt_file else ())], **rest)

    start = import_name("diffloom.generation.start:start")
    result = start(model, options, request, output, devices)
    return result, "\n".join(image["path"] for image in result["images"])
