"""One step of a pipeline's own denoising loop, with its default guidance: stock diffusers against `diffloom.load`.

python benchmarks/loop.py qwen21 flux3 anima ltx2 [--size 384]

Unlike step.py, it suits modular pipelines and denoisers that keep a cache between steps.
"""

import logging
import statistics
import time

import click
import torch
from published import PROMPT, folder_of

import diffloom
from diffloom.assembly.arguments import call_arguments, with_defaults
from diffloom.assembly.model import Model
from diffloom.baseline.stock import load_pipeline
from diffloom.device.capabilities import choose_device, choose_dtype, device_name, dtype_name, synchronize
from diffloom.io import logs
from diffloom.options import ModelChoice
from diffloom.runtime.pipelines import hide_progress
from diffloom.runtime.wrapping import wrapped
from diffloom.spec import Sampling


class TimedError(Exception):
    pass


def time_second_step(pipeline, model, sampling, device):
    """Return the seconds between the ends of a call's first two steps."""
    ends = []
    shapes = []

    def mark(step, *args, **kwargs):
        result = step(*args, **kwargs)
        shapes.append(args[2].shape)
        if shapes[-1] == shapes[0]:  # A video's sound is stepped by a copy of the scheduler.
            synchronize(device)
            ends.append(time.perf_counter())
        if len(ends) == 2:
            raise TimedError
        return result

    arguments = call_arguments(model.family, pipeline, sampling, 1)
    try:
        with wrapped(pipeline.scheduler, "step", mark):
            pipeline(prompt=PROMPT, generator=torch.Generator().manual_seed(0), **arguments)
    except TimedError:
        return ends[1] - ends[0]
    raise AssertionError("the pipeline took fewer than two steps")


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--size", default=384)
@click.option("--frames", default=17)
@click.option("--rounds", default=3)
def main(names, size, frames, rounds):
    logs.configure(logging.WARNING)
    logs.quiet_libraries()
    logging.getLogger("diffusers").setLevel(logging.CRITICAL)  # A modular pipeline logs the error that stops it.
    device = choose_device("auto")
    dtype = choose_dtype("auto", device)
    print(f"{device_name(device)}, {dtype_name(dtype)}, {size} px")
    for name in names:
        folder = folder_of(name)
        model = Model.open(ModelChoice(str(folder)))
        space = model.latent_space
        asked = Sampling(size, size, 8, frames=frames if space.is_video else None, fps=space.fps)
        sampling = with_defaults(model, asked)
        sides = load_pipeline(model, dtype, device), diffloom.load(folder)
        hide_progress(sides[1])
        times = [[time_second_step(side, model, sampling, device) for side in sides] for _ in range(rounds)]
        stock, ours = map(statistics.median, zip(*times, strict=True))
        print(f"{name}: stock {stock:.2f} s, diffloom {ours:.2f} s, {stock / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main()
