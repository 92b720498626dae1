"""The planner against real jobs on a CPU: each rank's peak resident memory, and the time of a step (Linux).

python benchmarks/plans.py [MODEL[:SPLIT]]... [--dtype auto]
"""

import logging
import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path

import click
from published import PROMPT, TARGETED, TITLES, folder_of

from diffloom.core import calls, logs
from diffloom.core.options import LoadOptions, ModelChoice, Prompt, Split
from diffloom.generation import job, plans
from diffloom.generation.request import Request
from diffloom.launch.supervisor import run_on_ranks
from diffloom.split.world import join


def measured(folder, options):
    """Run `generate` for two steps, of which the second is timed."""
    marks, end_step = [], calls._end_step
    calls._end_step = lambda *call: marks.append(time.perf_counter()) or end_step(*call)
    with tempfile.TemporaryDirectory() as output:
        job.generate(
            ModelChoice(folder), LoadOptions.parse(**options), Request([Prompt(PROMPT)], size="512", steps=2), output
        )
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return join("cpu", 1800).ranks.from_all(peak), marks[-1] - marks[0]


def in_new_processes(folder, options):
    ranks = Split.parse(options["split"]).ranks
    if ranks > 1:
        return run_on_ranks("plans:measured", {"folder": folder, "options": options}, ranks, "cpu")
    with multiprocessing.get_context("spawn").Pool(1, logs.configure, (logging.WARNING,)) as pool:
        return pool.apply(measured, (folder, options))


@click.command(help=__doc__)
@click.argument("cases", nargs=-1)
@click.option("--dtype", default="auto")
def main(cases, dtype):
    logs.configure(logging.WARNING)
    request, options = Request([Prompt("")], size="512"), {"device": "cpu", "dtype": dtype}
    for case in cases or TARGETED:
        name, _, only = case.partition(":")
        choice = ModelChoice(os.fspath(folder_of(name)))

        def planned(devices=None, choice=choice, **more):
            return plans.plan(choice, LoadOptions.parse(**options, **more), request, devices)["plans"]

        # For one picture, data=2 leaves a rank idle.
        found = (
            planned(split=only) if only else [*planned(1), *(one for one in planned(2) if one["split"]["data"] == 1)]
        )
        for plan in found:
            split = str(Split(**plan["split"]))
            peaks, seconds = in_new_processes(choice.name, options | {"split": split})
            ranks = [
                f"{said / 1e9:.2f} for {real / 1e9:.2f} GB ({said / real - 1:+.0%})"
                for said, real in zip(plan["peak_bytes"], peaks, strict=True)
            ]
            print(f"{TITLES[name]}, {split}: planned {', '.join(ranks)}; a step took {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
