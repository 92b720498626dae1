from pathlib import Path
from typing import Any

import click

from diffloom.benchmarking import job
from diffloom.benchmarking.options import SIDE_NAMES, SIDES, BenchmarkOptions
from diffloom.benchmarking.report import as_text
from diffloom.cli.common import reporting
from diffloom.errors import InputError
from diffloom.options import DTYPES, ModelChoice


@click.command()
@click.argument("model", required=False)
@click.option("--part", "parts", multiple=True, type=click.Choice(list(SIDES)), help="Repeatable.  [default: all]")
@click.option("--side", "sides", multiple=True, type=click.Choice(SIDE_NAMES), help="Repeatable.  [default: all]")
@click.option(
    "--architecture",
    "architectures",
    multiple=True,
    metavar="NAME",
    help="A published model to build with seeded weights, such as flux-full; repeatable.  [default: by the device]",
)
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda, xpu, mps, npu, ...")
@click.option("--dtype", type=click.Choice(DTYPES), default="auto", show_default=True)
@click.option(
    "--engine",
    type=click.Choice(["auto", "eager", "compile"]),
    default="auto",
    show_default=True,
    help="What runs the denoiser on diffloom's sides.",
)
@click.option("--size", metavar="WxH", help="[default: the model's]")
@click.option("--steps", type=int, help="The denoising steps of an image.  [default: the model's]")
@click.option("--guidance", type=float, help="[default: the model's]")
@click.option(
    "--clients", type=click.IntRange(1, 64), default=4, show_default=True, help="Requests that serve gets at once."
)
@click.option(
    "--rounds",
    type=click.IntRange(1, 1000),
    help="How often to time each side, once it is warm.  [default: 2, or 10 training steps on an accelerator]",
)
@click.option(
    "--profile",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write each side's slowest kernels here.",
)
@click.option("--revision", help="A branch, tag or commit on the Hub.")
@click.option("--variant", help="Which stored weights to read, such as fp16.")
@click.option("--base", metavar="MODEL", help="The model whose configs a single-file checkpoint uses.")
@reporting
def benchmark(model: str | None, revision: str | None, variant: str | None, base: str | None, **options: Any) -> Any:
    """Compare diffloom on this machine with stock diffusers and a peft loop.

    It reports time, memory, error against a wider type, and the share of the device's measured peak. Without a MODEL
    it builds published architectures with seeded weights on the device, and downloads nothing.
    """
    if model is None and (revision or variant or base):
        raise InputError("--revision, --variant and --base describe a MODEL; give one, or leave them out")
    choice = None if model is None else ModelChoice(model, revision, variant, base=base)
    report = job.benchmark(BenchmarkOptions(choice, **options))
    return report, as_text(report)
