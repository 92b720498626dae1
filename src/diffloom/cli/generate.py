from collections.abc import Collection
from dataclasses import replace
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
from diffloom.cli.reading_ahead import read_ahead
from diffloom.data.prompts import read_prompts
from diffloom.errors import InputError
from diffloom.generation.grid import NAMES, Grid
from diffloom.generation.likeness import Likeness
from diffloom.io.adapter_choice import AdapterChoice, split_scale
from diffloom.options import OPTION_NAMES, ModelChoice, Prompt
from diffloom.runtime.importing import import_name

_CHOSEN_BY_REQUEST = {"lora", "scheduler", "shift", "prompt_syntax", "timeout"}
_FIXED = {*OPTION_NAMES, *vars(ModelChoice("")), "part", "controlnet", "devices"} - _CHOSEN_BY_REQUEST


@click.command()
@click.argument("model", required=False)
@click.argument("prompts", metavar="[PROMPT]...", nargs=-1)
@click.option("-o", "--output", required=True, metavar="DIR", help="The folder for the pictures.")
@click.option("--prompts", "prompt_file", metavar="FILE", help="One prompt a line, or a CSV, TSV or JSON Lines table.")
@click.option("--negative", metavar="TEXT", help="What to steer away from.")
@click.option(
    "--like", metavar="PICTURE.png", help="Take that picture's model, prompt and settings, unless given here."
)
@click.option("--vary", multiple=True, metavar="NAME=A,B,C", help=f"Draw a grid over {', '.join(NAMES)}; up to twice.")
@picture_options
@input_options
@click.option("--seed", type=int, help="The first picture's seed; the others count on.  [default: drawn]")
@loading_options
@reporting
def generate(like: str | None, **rest: Any) -> Any:
    """Draw pictures with MODEL.

    MODEL is a Hub id, a diffusers or shard folder, a single-file checkpoint, `starter`, or the http:// address of a
    `diffloom serve`. With --like it may be left out.
    """
    context = click.get_current_context()
    given = {
        name: each
        for name, each in rest.items()
        if context.get_parameter_source(name) == ParameterSource.COMMANDLINE and each != ()
    }
    if is_remote := given.get("model", "").startswith(("http://", "https://")):
        _require_only_request_options(given)
    if likeness := (Likeness.read(like) if like is not None else None):
        rest |= _converted(
            {name: each for name, each in likeness.options(given).items() if not (is_remote and name in _FIXED)},
            likeness.path,
        )
        if rest["prompt_syntax"] != "a1111" and likeness.record.get("adapters"):
            rest["loras"] = None  # It has served to find the record's adapters.
    if rest["model"] is None:
        raise click.MissingParameter(param_hint="'MODEL'", param_type="argument")
    output, prompts, prompt_file, devices, varied = map(
        rest.pop, ("output", "prompts", "prompt_file", "devices", "vary")
    )
    parse_adapter = (lambda word: AdapterChoice(*split_scale(word))) if is_remote else AdapterChoice.parse
    adapters = tuple(map(parse_adapter, rest.pop("lora")))
    switched = likeness and likeness.switched_adapters(given)
    folded = max(0, len(adapters) - (switched or 0))
    model, options = model_choice(rest), replace(take_load_options(rest), adapters=adapters[:folded])
    listed = read_prompts(Path(prompt_file), options.prompt_syntax, is_remote=is_remote) if prompt_file else ()
    every = [replace(each, adapters=adapters[folded:] + each.adapters) for each in (*map(Prompt, prompts), *listed)]
    request, grid = request_of(every, rest | {"keeps_switchable": bool(switched)}), None
    if varied:
        grid, options = Grid.parse(varied, options, parse_adapter)
        grid.expand(request, request.seed or 0)  # It refuses bad values before any rank starts.

    if is_remote:
        result = import_name("diffloom.serving.client:generate")(model.name, options, request, output, grid)
    else:
        read_ahead(model)
        start, job = import_name("diffloom.generation.start:start"), "diffloom.generation.job:generate"
        result = start(job, model, options, devices, request=request, output=output, grid=grid, like=likeness)
    paths = [image["path"] for image in result["images"]]
    if grid and paths:  # Under a launcher, only the first rank has any.
        result["grid"] = str(grid.draw(result["images"], Path(output)))
    return result, "\n".join(filter(None, (*paths, result.get("grid"))))


def _converted(values: dict[str, Any], origin: str) -> dict[str, Any]:
    """As if they had been typed."""
    context = click.get_current_context()
    parameters = {each.name: each for each in context.command.params}
    try:
        return {
            name: parameters[name].type_cast_value(
                context, list(map(str, value)) if isinstance(value, list) else str(value)
            )
            for name, value in values.items()
        }
    except (click.BadParameter, TypeError, ValueError, AttributeError):
        raise InputError(f"the record in {origin} is damaged; give the picture's settings as options") from None


def _require_only_request_options(given: Collection[str]) -> None:
    for parameter in click.get_current_context().command.params:
        if parameter.name in _FIXED and parameter.name in given:
            raise InputError(f"{parameter.opts[0]} is fixed when the server starts; give it to `diffloom serve`")
