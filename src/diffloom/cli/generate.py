from pathlib import Path
from typing import Any

import click

from diffloom.cli.common import (
    cuts_option,
    device_options,
    input_options,
    lora_option,
    memory_options,
    model_choice,
    model_options,
    picture_options,
    reporting,
    request_of,
    slice_option,
    speed_options,
    split_options,
    take_load_options,
    timeout_option,
)
from diffloom.core.importing import import_name
from diffloom.core.options import PROMPT_SYNTAXES, SPACINGS, Prompt
from diffloom.data.prompts import read_prompts


@click.command()
@click.argument("model")
@click.argument("prompts", metavar="[PROMPT]...", nargs=-1)
@click.option("-o", "--output", required=True, metavar="DIR", help="The folder for the pictures.")
@click.option("--prompts", "prompt_file", metavar="FILE", help="One prompt a line, or a CSV, TSV or JSON Lines table.")
@click.option("--negative", metavar="TEXT", help="What to steer away from.")
@picture_options
@input_options
@click.option("--seed", type=int, help="The first picture's seed; the others count on.  [default: drawn]")
@click.option("--scheduler", metavar="NAME", help="euler, euler-a, dpmpp-2m, unipc, ..., or a diffusers class.")
@click.option("--spacing", metavar="|".join(SPACINGS), help="Of the steps; Turbo and Lightning need trailing.")
@click.option(
    "--guidance-rescale", type=float, metavar="R", help="Against overexposure in v-prediction models; try 0.7."
)
@lora_option
@click.option("--embedding", multiple=True, metavar="FILE[:WORD]", help="A textual inversion; repeatable.")
@click.option("--clip-skip", type=int, metavar="N", help="2 reads the text encoder's last layer but one.")
@click.option(
    "--prompt-syntax", metavar="|".join(PROMPT_SYNTAXES), help="a1111: (word:1.3), BREAK, any length, <lora:name>."
)
@click.option("--loras", metavar="DIR", help="Where <lora:name> looks.")
@split_options
@cuts_option
@device_options
@speed_options
@click.option("--provider", metavar="NAME", help="onnxruntime's execution provider.  [default: cpu]")
@click.option("--graphs", metavar="DIR", help="Stages from `export onnx`, for --engine onnx.  [default: cached]")
@slice_option
@memory_options
@timeout_option
@model_options
@reporting
def generate(output: str, prompts: tuple[str, ...], prompt_file: str | None, devices: int | None, **rest: Any) -> Any:
    """Draw pictures with MODEL: a Hub id, a diffusers or shard folder, a single-file checkpoint, or `starter`."""
    model, options = model_choice(rest), take_load_options(rest)
    listed = read_prompts(Path(prompt_file), options.prompt_syntax) if prompt_file else ()
    request = request_of([*map(Prompt, prompts), *listed], rest)

    start = import_name("diffloom.generation.start:start")
    result = start(model, options, request, output, devices)
    return result, "\n".join(image["path"] for image in result["images"])
