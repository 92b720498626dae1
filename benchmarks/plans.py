"""The planner against real jobs on a CPU: each rank's peak resident memory, and the time of a step (Linux).

python benchmarks/plans.py [MODEL[:SPLIT]]... [--dtype auto] [--size 512]
python benchmarks/plans.py [MODEL[:KEY=VALUE,...]]... --train
"""

import logging
import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path

import click
import jobs
from published import PROMPT, TARGETED, TITLES, folder_of

from diffloom.generation import job
from diffloom.generation import planner as plans
from diffloom.generation.request import GenerationRequest
from diffloom.io import logs
from diffloom.launch.supervisor import run_on_ranks
from diffloom.options import LoadOptions, ModelChoice, Prompt, Split
from diffloom.runtime import loops
from diffloom.split.world import join
from diffloom.training import workload
from diffloom.training.config import parse_overrides, read_settings


def measured(folder, options, size):
    """Run `generate` for two steps, of which the second is timed."""
    marks, end_step = [], loops._end_step
    loops._end_step = lambda *call: marks.append(time.perf_counter()) or end_step(*call)
    with tempfile.TemporaryDirectory() as output:
        job.generate(
            ModelChoice(folder),
            LoadOptions.parse(**options),
            GenerationRequest([Prompt(PROMPT)], size=size, steps=2),
            output,
        )
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return join("cpu", 1800).ranks.all_gather_object(peak), marks[-1] - marks[-2]


def in_new_processes(folder, options, size):
    ranks = Split.parse(options["split"]).ranks
    if ranks > 1:
        return run_on_ranks("plans:measured", {"folder": folder, "options": options, "size": size}, ranks, "cpu")
    with multiprocessing.get_context("spawn").Pool(1, logs.configure, (logging.WARNING,)) as pool:
        return pool.apply(measured, (folder, options, size))


def compare_training(name, settings):
    """With an empty cache, so that encoding counts too."""
    model, words = folder_of(name), [*settings, "steps=2", "device=cpu"]
    plan = workload.plan(ModelChoice(str(model)), read_settings(None, parse_overrides(words)), None)
    with tempfile.TemporaryDirectory() as scratch:
        data = jobs.photos(Path(scratch, "photos"), 1)
        (real,) = jobs.run("train", model, data, "-o", Path(scratch, "run"), *words, DIFFLOOM_CACHE=scratch)[1]
    said = plan["peak_bytes"][0] / 1e9
    print(f"{name}, {' '.join(settings)}: planned {said:.2f} for {real:.2f} GB ({said / real - 1:+.0%})", flush=True)


@click.command(help=__doc__)
@click.argument("cases", nargs=-1)
@click.option("--dtype", default="auto")
@click.option("--size", default="512")
@click.option("--train", is_flag=True)
def main(cases, dtype, size, train):
    logs.configure(logging.WARNING)
    request, options = GenerationRequest(size=size), {"device": "cpu", "dtype": dtype}
    for case in cases or TARGETED:
        name, _, only = case.partition(":")
        if train:
            compare_training(name, [f"dtype={dtype}", f"resolution={size}", *filter(None, only.split(","))])
            continue
        choice = ModelChoice(os.fspath(folder_of(name)))

        def planned(devices=None, choice=choice, **more):
            return plans.plan(choice, LoadOptions.parse(**options, **more), request, devices)["plans"]

        # For one image, data=2 leaves a rank idle.
        found = (
            planned(split=only) if only else [*planned(1), *(one for one in planned(2) if one["split"]["data"] == 1)]
        )
        for plan in found:
            split = str(Split(**plan["split"]))
            peaks, seconds = in_new_processes(choice.name, options | {"split": split}, size)
            ranks = [
                f"{said / 1e9:.2f} for {real / 1e9:.2f} GB ({said / real - 1:+.0%})"
                for said, real in zip(plan["peak_bytes"], peaks, strict=True)
            ]
            print(f"{TITLES[name]}, {split}: planned {', '.join(ranks)}; a step took {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
