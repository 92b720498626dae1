"""FLUX.1-dev on an accelerator: a picture and a LoRA step against stock diffusers, and jobs on a smaller card.

python benchmarks/accelerator.py picture|lora|fit-drawing|fit-training

Its seeded weights take 34 GB of the cache. On a CPU, try the script with `--model flux-thin-vae --size 64 --steps 2`.
"""

import functools
import gc
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import torch
from jobs import photos, step_seconds
from peers import LORA_RANK, load_stock, peft_steps
from published import PROMPT, folder_of

import diffloom
from diffloom.device.capabilities import (
    choose_device,
    choose_dtype,
    device_name,
    dtype_name,
    quantized_products,
    synchronize,
)
from diffloom.device.memory import free_memory, has_own_memory, release_memory
from diffloom.io import logs

ROUNDS = 3


def picture(device, model, size, steps, scratch):
    """From the prompt to the decoded picture, once warm. Only one side fits the card at a time."""
    folder, dtype = folder_of(model), choose_dtype("auto", device)

    def stock_compiled():
        pipeline = load_stock(folder, dtype, device)
        pipeline.transformer.compile(fullgraph=True)
        return pipeline

    ours = functools.partial(diffloom.load, folder, device=device, engine="compile")
    sides = {"stock, compiled": stock_compiled, "diffloom, compiled": ours}
    sides |= {f"diffloom, {kind}": functools.partial(ours, quantize=kind) for kind in quantized_products(device)[-1:]}
    sides["diffloom, eager"] = functools.partial(ours, engine="eager")
    peer = None
    for side, load in sides.items():
        pipeline, times = load(), []
        pipeline.set_progress_bar_config(disable=True)
        for seed in range(1 + ROUNDS):
            started = time.perf_counter()
            pipeline(PROMPT, width=size, height=size, num_inference_steps=steps, generator=torch.manual_seed(seed))
            synchronize(device)
            times.append(time.perf_counter() - started)
        seconds = statistics.median(times[1:])
        peer = peer or seconds
        print(f"{side}: {seconds:.2f} s, {peer / seconds:.2f}x; the first took {times[0]:.0f} s", flush=True)
        del pipeline
        _empty(device)


def lora(device, model, size, steps, scratch):
    """At half the pictures' size, where neither side needs checkpointing. The first step is left out."""
    side = size // 2
    theirs = statistics.median([*peft_steps(model, choose_dtype("auto", device), steps, device, side)][1:])
    print(f"peft: {theirs:.3f} s a step", flush=True)
    for engine in ("eager", "compile"):
        _empty(device)
        settings = {"steps": steps, "resolution": side, "lora": {"rank": LORA_RANK}, "engine": engine}
        diffloom.train(folder_of(model), photos(scratch / "photos", 1), scratch / engine, **settings)
        ours = statistics.median(step_seconds(scratch / engine)[1:])
        print(f"diffloom, {engine}: {ours:.3f} s a step, {theirs / ours:.2f}x", flush=True)


def fit_drawing(device, model, size, steps, scratch):
    """The time between a job's second and third pictures."""
    resident = None
    for gibibytes in (None, 23, 11):
        output, options = scratch / str(gibibytes), (f"--size={size}", f"--steps={steps}", "--count=3")
        _within(device, gibibytes, "generate", folder_of(model), PROMPT, "-o", output, *options, "--engine=eager")
        *_, second, third = sorted(path.stat().st_mtime for path in output.glob("*.png"))
        resident = resident or third - second
        print(f"{gibibytes or 'all'} GiB: {third - second:.1f} s, {(third - second) / resident:.2f}x", flush=True)


def fit_training(device, model, size, steps, scratch):
    cases = (
        (model, 8, f"resolution={size // 2}", "quantize=int8"),
        (model, 23, f"resolution={size}"),
        ("sdxl", 8, f"resolution={size}"),
    )
    for index, (name, gibibytes, *settings) in enumerate(cases):
        run, data = scratch / str(index), photos(scratch / "photos", 1)
        _within(device, gibibytes, "train", folder_of(name), data, "-o", run, "steps=3", *settings)
        print(f"{name} in {gibibytes} GiB, {' '.join(settings)}: {step_seconds(run)[-1]:.2f} s a step", flush=True)


def _within(device, gibibytes, *words):
    """This process takes the rest of the card, so the command finds a smaller one and needs no flag."""
    _empty(device)
    ballast = []
    if gibibytes and has_own_memory(device.type):
        ballast.append(torch.empty(max(0, free_memory(device) - (gibibytes << 30)), dtype=torch.uint8, device=device))
    elif gibibytes:
        words = *words, f"--max-memory={gibibytes}GiB"
    subprocess.run([sys.executable, "-m", "diffloom", *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def _empty(device):
    torch.compiler.reset()
    gc.collect()
    release_memory(device)


PARTS = {each.__name__.replace("_", "-"): each for each in (picture, lora, fit_drawing, fit_training)}


@click.command(help=__doc__)
@click.argument("part", type=click.Choice(list(PARTS)))
@click.option("--model", default="flux-full")
@click.option("--size", default=1024)
@click.option("--steps", default=28)
def main(part, model, size, steps):
    logs.configure(logging.WARNING)
    logs.quiet_libraries()
    device = choose_device("auto")
    print(f"{device_name(device)}, {dtype_name(choose_dtype('auto', device))}, {model}, {size} px, {steps} steps")
    with tempfile.TemporaryDirectory() as scratch:
        PARTS[part](device, model, size, steps, Path(scratch))


if __name__ == "__main__":
    main()
