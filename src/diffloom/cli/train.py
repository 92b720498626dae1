import functools
from pathlib import Path
from typing import Any

import click

from diffloom.cli.common import model_options, reporting, take_names, timeout_option
from diffloom.cli.settings_help import described_settings
from diffloom.commands.keywords import model_choice
from diffloom.options import DTYPES
from diffloom.runtime.importing import import_name
from diffloom.training.other_trainers import our_name_for
from diffloom.training.settings import Settings


class _TrainCommand(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_paragraph()
        formatter.write_text(
            "Settings are KEY=VALUE. Defaults are in brackets, and • cannot change when a run resumes."
        )
        for section, rows in described_settings("distillation" if self.name == "distill" else "denoising").items():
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
            if answer := own or our_name_for(name):
                raise click.UsageError(f"there is no option {error.option_name}; {answer}", ctx) from None
            raise


def _run_options(command: Any) -> Any:
    options = (
        click.option("-o", "--output", metavar="RUN", help="The run's folder. An existing run resumes."),
        click.option("--devices", type=int, help="How many devices to train on, with a process for each."),
        click.option("--device", help="auto, cpu, cuda, xpu, mps, npu, ..."),
        click.option("--dtype", metavar="|".join(DTYPES)),
        click.option(
            "--max-memory",
            metavar="AMOUNT",
            help="The memory to use on each device, such as 12GiB.  [default: what is free]",
        ),
        *(timeout_option, model_options, reporting),
    )
    return functools.reduce(lambda inner, option: option(inner), reversed(options), command)


@click.command(cls=_TrainCommand)
@click.argument("words", metavar="MODEL DATA [KEY=VALUE]...", nargs=-1)
@click.option(
    "--config",
    metavar="FILE",
    help="A YAML file of settings, or a config of kohya, musubi-tuner or ai-toolkit. KEY=VALUE overrides it.",
)
@_run_options
def train(**options: Any) -> Any:
    """Train MODEL on DATA, a folder of images with .txt captions.

    MODEL, DATA and -o may be left out if --config names them.
    """
    return _run({}, **options)


@click.command(cls=_TrainCommand)
@click.argument("words", metavar="MODEL PROMPTS [KEY=VALUE]...", nargs=-1)
@click.option("--config", metavar="FILE", help="A YAML file of settings. KEY=VALUE overrides it.")
@click.option("--lora", multiple=True, metavar="FILE[:SCALE]", help="A LoRA that the result includes; repeatable.")
@_run_options
def distill(lora: tuple[str, ...], **options: Any) -> Any:
    """Train a LoRA with which MODEL draws in a few steps, without guidance.

    PROMPTS is a file of prompts, or a dataset, of which only the captions are used.
    """
    return _run({"objective": "distillation"} | ({"teacher.adapters": list(lora)} if lora else {}), **options)


def _run(
    own: dict[str, Any],
    words: tuple[str, ...],
    output: str | None,
    config: str | None,
    devices: int | None,
    **rest: Any,
) -> Any:
    from diffloom.training.config import parse_overrides
    from diffloom.training.request import announce, read_train_request

    (name, dataset), overrides = take_names(words, 2, has_config=config is not None)
    model = model_choice(rest | {"model": name or ""})
    flags = {key: rest[key] for key in ("device", "dtype", "max_memory", "timeout") if rest[key] is not None}
    file = None if config is None else Path(config)
    order = read_train_request(file, model, dataset, output, flags | parse_overrides(overrides) | own, devices)
    order.require("model", "dataset", "output")
    announce(order)

    start = import_name("diffloom.training.start:start")
    result = start(order.model, order.dataset, order.output, order.settings, devices)
    return result, result["weights"]
