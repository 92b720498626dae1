"""The `diffloom caption` command."""

from typing import Any

import click

from diffloom.cli.common import flags_of, reporting
from diffloom.commands.caption import CaptionJob
from diffloom.commands.jobs import run_job


@click.command()
@click.argument("data")
@flags_of(CaptionJob)
@reporting
def caption(**options: Any) -> Any:
    """Write a .txt caption beside each image and video in the folder DATA that has none.

    If it is stopped, the same command resumes.
    """
    result = run_job(CaptionJob.parse(options))
    lines = [f"{path}: {text}" for path, text in result["captions"].items()]
    lines.append(f"{len(result['captions'])} written, {result['kept']} kept, {len(result['problems'])} problem(s)")
    return result, "\n".join(lines)
