from pathlib import Path
from typing import Any

import click

from diffloom.cli.common import model_choice, model_options, reporting, timeout_option
from diffloom.cli.reading_ahead import hash_ahead, read_ahead
from diffloom.cli.settings_help import described_settings
from diffloom.options import DTYPES
from diffloom.runtime.importing import import_name
from diffloom.training.other_trainers import translations
from diffloom.training.settings import Settings


class _TrainCommand(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_paragraph()
        formatter.write_text(
            "Settings are KEY=VALUE. Defaults are in brackets, and • cannot change when a run resumes."
        )
        for section, rows in described_settings().items():
            with formatter.section(section or "general"):
                formatter.write_dl(
                    [(key + " •" * fixed, f"{meaning}.  [{usual}]") for key, fixed, usual, meaning in rows]
                )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            name = error.option_name.lstrip("-")
            own = name in Settings().flat() and f"write {name}=VALUE, without dashes"
            if answer := own or translations({name: None}):
                raise click.UsageError(f"there is no option {error.option_name}; {answer}", ctx) from None
            raise


@click.command(cls=_TrainCommand)
@click.argument("model")
@click.argument("data")
@click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("-o", "--output", required=True, metavar="RUN", help="The run's folder. An existing run resumes.")
@click.option("--config", metavar="FILE", help="A YAML file of settings, which KEY=VALUE overrides.")
@click.option("--devices", type=int, help="How many devices to train on, with a process for each.")
@click.option("--device", help="auto, cpu, cuda, xpu, mps, npu, ...")
@click.option("--dtype", metavar="|".join(DTYPES))
@click.option(
    "--max-memory", metavar="AMOUNT", help="What each process may use, such as 12GiB.  [default: what is free]"
)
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
    settings = read_settings(
        None if config is None else Path(config), flags | parse_overrides(overrides), data, Path(output)
    )

    read_ahead(model)
    hash_ahead(model)
    start = import_name("diffloom.training.start:start")
    result = start(model, data, output, settings, devices)
    return result, result["weights"]
