"""A denoising step on two ranks against one rank, each with one core, alternating in one job.

python benchmarks/scaling.py [MODEL:SPLIT:IMAGES]... [--device cpu]
"""

import logging
import statistics
import time

import click
import torch
from published import TITLES, denoiser_of, first_denoiser_call, folder_of
from step import timed

import diffloom
from diffloom.assembly.model import Model
from diffloom.assembly.pipeline import Assembly
from diffloom.io import logs
from diffloom.launch.supervisor import run_on_ranks
from diffloom.options import LoadOptions, ModelChoice
from diffloom.split.mesh import Mesh
from diffloom.split.world import join

CASES = ("flux:tensor=2:1", "flux:sequence=2:1", "sana:cfg=2:1", "sana:stages=2:4")


def ceiling(world):
    """How much more two ranks multiply than one, with nothing to exchange. Virtual cores may share a real one."""
    matrix = torch.randn(1536, 1536, device=world.device)

    def seconds(works):
        world.ranks.all_gather_object(None)
        started = time.perf_counter()
        for _ in range(6 * works):
            (matrix @ matrix).sum().item()
        return max(world.ranks.all_gather_object(time.perf_counter() - started))

    return statistics.median(2 * seconds(world.is_main) / seconds(True) for _ in range(3))


@torch.no_grad()
def compare(name, split, images, device, dtype, rounds):
    logs.quiet_libraries()
    torch.set_num_threads(1)
    options = LoadOptions.parse(split=split, device=device, dtype=dtype)
    world = join(device, options.timeout)
    mesh = Mesh.of(world, options.split)
    pipeline = Assembly(Model.open(ModelChoice(str(folder_of(name)))), options, world, mesh).build()
    divided = denoiser_of(pipeline)
    call = first_denoiser_call(pipeline, divided, 512, images)
    whole = denoiser_of(diffloom.load(folder_of(name), device=device, dtype=dtype)) if world.is_main else None
    times, before = [], mesh.sent_bytes
    for _ in range(rounds):
        alone = timed(whole, call, world.device)[0] if whole else None
        world.ranks.all_gather_object(None)
        times.append((alone, timed(divided, call, world.device)[0]))
    sent = sum(world.ranks.all_gather_object(mesh.sent_bytes - before)) / rounds
    return {"times": times, "bytes": sent, "ceiling": ceiling(world)}


@click.command(help=__doc__)
@click.argument("cases", nargs=-1)
@click.option("--device", default="auto")
@click.option("--dtype", default="auto")
@click.option("--rounds", default=3)
def main(cases, **options):
    logs.configure(logging.WARNING)
    for case in cases or CASES:
        name, split, images = case.split(":")
        folder_of(name)
        arguments = {"name": name, "split": split, "images": int(images), **options}
        result = run_on_ranks("scaling:compare", arguments, 2, options["device"])
        one, two = map(statistics.median, zip(*result["times"], strict=True))
        ratios = [first / second for first, second in result["times"]]
        print(
            f"{TITLES[name]}, {split}, {images} image(s): one rank {one:.2f} s, two {two:.2f} s, {one / two:.2f}x "
            f"(rounds from {min(ratios):.2f}x to {max(ratios):.2f}x), {result['bytes'] / 1e6:.2f} MB sent a step; "
            f"plain products scale {result['ceiling']:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
