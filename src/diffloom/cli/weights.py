from pathlib import Path
from typing import Any

import click

from diffloom.cli.common import cuts_option, lora_option, model_options, reporting, together
from diffloom.commands.keywords import model_choice
from diffloom.options import LoadOptions

_rewriting_options = together(
    click.argument("model"),
    click.option("-o", "--output", required=True, metavar="DIR", help="A new folder."),
    lora_option,
    click.option("--dtype", default="auto", metavar="fp32|bf16|fp16", help="[default: as stored]"),
    model_options,
)


@click.command()
@click.option(
    "--split", required=True, metavar="AXIS=N,...", help="How to divide the weights: by tensor, stages or both."
)
@cuts_option
@_rewriting_options
@reporting
def shard(output: str, **rest: Any) -> Any:
    """Write MODEL as one folder of weights for each device of a split."""
    choice = model_choice(rest)
    options = LoadOptions.parse(**rest)

    from diffloom.assembly import export
    from diffloom.assembly.model import Model

    assert options.split
    positions = export.shard(Model.open(choice), options, Path(output))
    return {"folder": output, "split": options.split.recorded, "ranks": positions}, output


@click.command()
@_rewriting_options
@reporting
def merge(output: str, **rest: Any) -> Any:
    """Write a stock diffusers folder from shards, adapters or both."""
    choice = model_choice(rest)
    options = LoadOptions.parse(**rest)

    from diffloom.assembly import export
    from diffloom.assembly.model import Model

    export.merge(Model.open(choice), options, Path(output))
    return {"folder": output}, output
