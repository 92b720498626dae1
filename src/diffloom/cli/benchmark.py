"""The `diffloom benchmark` command."""

from typing import Any

import click

from diffloom.benchmarking import job
from diffloom.benchmarking.options import BenchmarkOptions
from diffloom.benchmarking.report import as_text
from diffloom.cli.common import flags_of, reporting


@click.command()
@click.argument("model", required=False)
@flags_of(BenchmarkOptions)
@reporting
def benchmark(**given: Any) -> Any:
    """Compare diffloom on this machine with stock diffusers and a peft loop.

    It reports time, memory, the error against a higher precision, and the share of the device's measured peak. Without
    a MODEL it builds published architectures with random weights on the device, and downloads nothing.
    """
    report = job.benchmark(BenchmarkOptions.parse(given))
    return report, as_text(report)
