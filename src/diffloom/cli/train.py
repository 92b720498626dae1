"""The `train` and `distill` commands."""

from typing import Any

import click

from diffloom.cli.common import flags_of, model_options, reporting, take_names, together
from diffloom.cli.settings_help import described_settings
from diffloom.commands.jobs import run_job
from diffloom.commands.keywords import model_choice
from diffloom.errors import Message, as_flag
from diffloom.interop.trainers.hints import hint_for
from diffloom.options import LoadKeywords
from diffloom.training.config import parse_overrides
from diffloom.training.objectives import DEFAULT_OBJECTIVE, objective_names
from diffloom.training.request import DistillJob, TrainJob
from diffloom.training.settings import settings_class

_FLAGS_FOR_SETTINGS = "device", "dtype", "max_memory", "timeout"


class _TrainCommand(click.Command):
    """A command that lists its objective's settings in its help, and explains a setting that is typed as a flag."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_paragraph()
        formatter.write_text(
            "Settings are KEY=VALUE. Defaults are in brackets, and • cannot change when a run resumes. "
            "`objective=NAME --help` lists the settings of another objective."
        )
        for section, rows in described_settings(ctx.meta.get("objective", DEFAULT_OBJECTIVE)).items():
            with formatter.section(section):
                formatter.write_dl([(row.key + row.mark, f"{row.meaning}.  [{row.default}]") for row in rows])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # click shows the help before it parses the other words.
        named = next((name for name in objective_names() if f"objective={name}" in args), DEFAULT_OBJECTIVE)
        ctx.meta["objective"] = objective = DistillJob.objective if self.name == "distill" else named
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            name = error.option_name.lstrip("-")
            known = settings_class(objective).by_key()
            remedy = f"write {name}=VALUE, without dashes" if name in known else hint_for(name, known)
            if remedy:
                message = Message("there is no option {name}; {remedy}", name=error.option_name, remedy=remedy)
                raise click.UsageError(message.spelled(as_flag), ctx) from None
            raise


_run_options = together(
    click.option("-o", "--output", metavar="RUN", help="The run's folder. An existing run resumes."),
    click.option("--devices", type=int, help="How many devices to train on, with a process for each."),
    flags_of(LoadKeywords, *_FLAGS_FOR_SETTINGS),
    model_options,
    reporting,
)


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
    """Train a LoRA with which MODEL generates in a few steps, without guidance.

    PROMPTS is a file of prompts, or a dataset, of which only the captions are used.
    """
    return _run(DistillJob(lora=lora, **_job_fields(**options)))


def _job_fields(
    words: tuple[str, ...], output: str | None, config: str | None, devices: int | None, **options: Any
) -> dict[str, Any]:
    """Convert the arguments of `train` or `distill` into the keywords that describe the training job."""
    (name, dataset), settings = take_names(words, 2, has_config=config is not None)
    flags = {key: options[key] for key in _FLAGS_FOR_SETTINGS if options[key] is not None}
    return {
        "model": model_choice(options | {"model": name or ""}),
        "dataset": dataset,
        "output": output,
        "config": config,
        "overrides": flags | parse_overrides(settings),
        "devices": devices,
    }


def _run(job: TrainJob | DistillJob) -> tuple[dict[str, Any], str]:
    result = run_job(job)
    return result, result["weights"]
