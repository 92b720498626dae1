"""The command line of `diffloom serve`."""

import os
from typing import Any

import click

from diffloom.cli.common import flags_of, reporting
from diffloom.commands import serve as command
from diffloom.commands.keywords import ServedKeywords
from diffloom.serving.settings import KEY_VARIABLE, METRICS_KEY_VARIABLE, ServerSettings


@click.command()
@click.argument("models", metavar="[NAME=]MODEL...", nargs=-1)
@click.option("--config", metavar="FILE", help="A YAML file of more models, each with options of its own.")
@flags_of(ServerSettings)
@flags_of(ServedKeywords)
@reporting
def serve(models: tuple[str, ...], config: str | None, **options: Any) -> Any:
    """Serve models over the OpenAI and A1111 APIs, and a web page.

    A request chooses a model by its NAME, and the first is the default. Options such as --size and --steps are the
    defaults for requests that leave them out.
    """
    for name, variable in {"api_key": KEY_VARIABLE, "metrics_key": METRICS_KEY_VARIABLE}.items():
        if options[name] is None:
            options[name] = os.environ.get(variable) or None
    settings = ServerSettings.parse({name: options.pop(name) for name in ServerSettings.model_fields})
    result = command.serve(models, config, ServedKeywords.parse(options).given(), settings)
    return result, f"generated {result['pictures']} image(s)"
