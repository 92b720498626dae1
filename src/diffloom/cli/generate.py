from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from diffloom.cli.common import (
    input_options,
    loading_options,
    model_choice,
    picture_options,
    reporting,
    request_of,
    take_load_options,
)
from diffloom.core.errors import InputError
from diffloom.core.importing import import_name
from diffloom.core.options import OPTION_NAMES, ModelChoice, Prompt
from diffloom.data.prompts import read_prompts

_CHOSEN_BY_REQUEST = {"lora", "scheduler", "prompt_syntax", "timeout"}


@click.command()
@click.argument("model")
@click.argument("prompts", metavar="[PROMPT]...", nargs=-1)
@click.option("-o", "--output", required=True, metavar="DIR", help="The folder for the pictures.")
@click.option("--prompts", "prompt_file", metavar="FILE", help="One prompt a line, or a CSV, TSV or JSON Lines table.")
@click.option("--negative", metavar="TEXT", help="What to steer away from.")
@picture_options
@input_options
@click.option("--seed", type=int, help="The first picture's seed; the others count on.  [default: drawn]")
@loading_options
@reporting
def generate(output: str, prompts: tuple[str, ...], prompt_file: str | None, devices: int | None, **rest: Any) -> Any:
    """Draw pictures with MODEL.

    MODEL is a Hub id, a diffusers or shard folder, a single-file checkpoint, `starter`, or the http:// address of a
    `diffloom serve`.
    """
    is_remote = rest["model"].startswith(("http://", "https://"))
    if is_remote:
        _require_only_request_options()
    names = rest.pop("lora") if is_remote else ()
    model, options = model_choice(rest), take_load_options(rest)
    listed = read_prompts(Path(prompt_file), options.prompt_syntax, is_remote=is_remote) if prompt_file else ()
    request = request_of([*map(Prompt, prompts), *listed], rest)

    if is_remote:
        result = import_name("diffloom.serving.client:generate")(model.name, options, names, request, output)
    else:
        start = import_name("diffloom.generation.start:start")
        result = start("diffloom.generation.job:generate", model, options, devices, request=request, output=output)
    return result, "\n".join(image["path"] for image in result["images"])


def _require_only_request_options() -> None:
    context = click.get_current_context()
    fixed = {*OPTION_NAMES, *vars(ModelChoice("")), "part", "controlnet", "devices"} - _CHOSEN_BY_REQUEST
    for parameter in context.command.params:
        if parameter.name in fixed and context.get_parameter_source(parameter.name) == ParameterSource.COMMANDLINE:
            raise InputError(f"{parameter.opts[0]} is fixed when the server starts; give it to `diffloom serve`")
