"""The `diffloom doctor` command."""

from typing import Any

import click

from diffloom.cli.common import reporting
from diffloom.doctor.report import as_text
from diffloom.options import DTYPES, MAX_RANKS
from diffloom.runtime.importing import import_name


@click.command()
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda, xpu, mps, npu, ...")
@click.option(
    "--dtype",
    type=click.Choice(DTYPES),
    default="auto",
    help="The precision to try beside fp32.  [default: the device's best]",
)
@click.option(
    "--devices",
    type=click.IntRange(1, MAX_RANKS),
    help="Also try each split on this many devices, and time their links.",
)
@click.option("--family", multiple=True, metavar="NAME", help="Try only this family, such as sdxl or a plug-in's.")
@reporting
def doctor(device: str, dtype: str, devices: int | None, family: tuple[str, ...]) -> Any:
    """List this machine's devices, and test them with tiny models. Exits 1 if a trial fails."""
    run_on_ranks = import_name("diffloom.launch.supervisor:run_on_ranks")
    arguments = {"device": device, "families": family, "dtype": dtype}
    report = run_on_ranks("diffloom.doctor.job:examine", arguments, devices, device)
    return report, as_text(report)
