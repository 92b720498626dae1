from typing import Any

import click

from diffloom.cli.common import reporting
from diffloom.options import MAX_RANKS
from diffloom.runtime.importing import import_name


@click.command()
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda, xpu, mps, npu, ...")
@click.option(
    "--devices",
    type=click.IntRange(1, MAX_RANKS),
    help="Also try each split on this many devices, and time their links.",
)
@click.option("--family", multiple=True, metavar="NAME", help="Try only this family, such as sdxl or a plug-in's.")
@reporting
def doctor(device: str, devices: int | None, family: tuple[str, ...]) -> Any:
    """List this machine's devices, and test them with tiny models. Exits 1 if a trial fails."""
    from diffloom.doctor.report import as_text

    run_on_ranks = import_name("diffloom.launch.supervisor:run_on_ranks")
    report = run_on_ranks("diffloom.doctor.job:examine", {"device": device, "families": family}, devices, device)
    return report, as_text(report)
