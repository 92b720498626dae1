import functools
from typing import Any

import click

from diffloom.cli.common import model_options, reporting, take_names, timeout_option
from diffloom.cli.settings_help import described_settings
from diffloom.commands.keywords import model_choice
from diffloom.options import DTYPES
from diffloom.training.config import parse_overrides
from diffloom.training.other_trainers import our_name_for
from diffloom.training.request import DistillJob, TrainJob, run_training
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
    return _run(TrainJob(**_job_fields(**options)))


@click.command(cls=_TrainCommand)
@click.argument("words", metavar="MODEL PROMPTS [KEY=VALUE]...", nargs=-1)
@click.option("--config", metavar="FILE", help="A YAML file of settings. KEY=VALUE overrides it.")
@click.option("--lora", multiple=True, metavar="FILE[:SCALE]", help="A LoRA that the result includes; repeatable.")
@_run_options
def distill(lora: tuple[str, ...], **options: Any) -> Any:
    """Train a LoRA with which MODEL draws in a few steps, without guidance.

    PROMPTS is a file of prompts, or a dataset, of which only the captions are used.
    """
    return _run(DistillJob(lora=lora, **_job_fields(**options)))


def _job_fields(
    words: tuple[str, ...], output: str | None, config: str | None, devices: int | None, **options: Any
) -> dict[str, Any]:
    """Sort the command's arguments into the fields of a job."""
    (name, dataset), settings = take_names(words, 2, has_config=config is not None)
    flags = {key: options[key] for key in ("device", "dtype", "max_memory", "timeout") if options[key] is not None}
    return {
        "model": model_choice(options | {"model": name or ""}),
        "dataset": dataset,
        "output": output,
        "config": config,
        "overrides": flags | parse_overrides(settings),
        "devices": devices,
    }


def _run(job: TrainJob | DistillJob) -> tuple[dict[str, Any], str]:
    result = run_training(job)
    return result, result["weights"]
