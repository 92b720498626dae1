"""The commands that rewrite a model's weights: `shard` and `merge`."""

from pathlib import Path
from typing import Any

import click

from diffloom.cli.common import flags_of, model_options, reporting, together
from diffloom.commands.keywords import model_choice
from diffloom.options import LoadKeywords, LoadOptions
from diffloom.runtime.importing import import_name

_rewriting_options = together(
    click.argument("model"),
    click.option("-o", "--output", required=True, metavar="DIR", help="A new folder."),
    flags_of(LoadKeywords, "lora"),
    click.option("--dtype", metavar="fp32|bf16|fp16", help="[default: as stored]"),
    model_options,
)


@click.command()
@click.option(
    "--split", required=True, metavar="AXIS=N,...", help="How to divide the weights: by tensor, stages or both."
)
@flags_of(LoadKeywords, "cuts")
@_rewriting_options
@reporting
def shard(output: str, **given: Any) -> Any:
    """Write MODEL as one folder of weights for each device of a split."""
    model, options = _open_model(given)
    ranks = import_name("diffloom.assembly.export:shard")(model, options, Path(output))
    return {"folder": output, "split": str(options.split), "ranks": ranks}, output


@click.command()
@_rewriting_options
@reporting
def merge(output: str, **given: Any) -> Any:
    """Write a stock diffusers folder from shards, LoRAs or both."""
    model, options = _open_model(given)
    import_name("diffloom.assembly.export:merge")(model, options, Path(output))
    return {"folder": output}, output


def _open_model(given: dict[str, Any]) -> tuple[Any, LoadOptions]:
    """Validate a command's options, and only then import torch and open the model."""
    choice = model_choice(given)
    options = LoadOptions.parse(**given)
    return import_name("diffloom.assembly.model:Model").open(choice), options
