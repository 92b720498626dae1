from pathlib import Path
from typing import Any

import click

from diffloom.cli.common import model_choice, model_options, reporting, timeout_option
from diffloom.core.importing import import_name
from diffloom.core.options import DTYPES
from diffloom.training.settings import Settings


def _listing() -> str:
    shown = {None: "null", True: "true", False: "false"}
    words = [
        f"{key}={shown[value] if isinstance(value, bool | None) else value}"
        for key, value in Settings().flat().items()
        if key != "version"
    ]
    return f"Settings, with their defaults (null: off, or the model's own): {'  '.join(words)}"


@click.command(epilog=_listing())
@click.argument("model")
@click.argument("data")
@click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("-o", "--output", required=True, metavar="RUN", help="The run's folder. An existing run resumes.")
@click.option("--config", metavar="FILE", help="A YAML file of settings, which KEY=VALUE overrides.")
@click.option("--devices", type=int, help="The number of ranks.")
@click.option("--device", help="auto, cpu, cuda, xpu, mps, npu, ...")
@click.option("--dtype", metavar="|".join(DTYPES))
@click.option("--max-memory", metavar="AMOUNT", help="What each rank may use, such as 12GiB.  [default: what is free]")
@timeout_option
@model_options
@reporting
def train(
    data: str, overrides: tuple[str, ...], output: str, config: str | None, devices: int | None, **rest: Any
) -> Any:
    """Train MODEL on DATA, a folder of images with .txt captions."""
    from diffloom.training.config import parse_overrides, read_settings

    model = model_choice(rest)
    flags = {name: value for name, value in rest.items() if value is not None}
    settings = read_settings(None if config is None else Path(config), flags | parse_overrides(overrides))

    start = import_name("diffloom.training.start:start")
    result = start(model, data, output, settings, devices)
    return result, result["weights"]
