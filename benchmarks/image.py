"""An image with `--fast`, one in a distilled model's four steps, and decoding, against stock diffusers' 20 steps.

python benchmarks/image.py [sd] [sana] [flux] [--dtype auto] [--device auto] [--stock-steps 20]

Seeded weights say nothing about which steps can be skipped, so they skip those that `starter` does.
"""

import logging
import statistics
import time
from unittest import mock

import click
import diffusers
import torch
from peers import load_stock
from published import PROMPT, TARGETED, TITLES, denoiser_of, folder_of
from step import timed

import diffloom
from diffloom.device.capabilities import choose_device, choose_dtype, device_name, dtype_name, synchronize
from diffloom.io import logs
from diffloom.io.hub import STARTER
from diffloom.optimize.step_cache import _Drift

STEPS = 20
STARTER_PROMPTS = [
    f"a {thing} on {colour}" for thing in ("fox", "rocket", "pizza") for colour in ("blue", "white", "green")
]


def timed_generation(pipeline, prompts, size, steps, device, **options):
    """The seconds from the first step to the decoded images, and those of the steps alone."""
    marks = []

    def mark(*call):
        synchronize(device)
        marks.append(time.perf_counter())

    pipeline.set_progress_bar_config(disable=True)
    extra = options | ({"use_resolution_binning": False} if isinstance(pipeline, diffusers.SanaPipeline) else {})
    with denoiser_of(pipeline).register_forward_pre_hook(mark), denoiser_of(pipeline).register_forward_hook(mark):
        pipeline(prompts, width=size, height=size, num_inference_steps=steps, generator=torch.manual_seed(0), **extra)
    return time.perf_counter() - marks[0], marks[-1] - marks[0]


def starters_pattern(device):
    """For each step, whether most of the starter's images reuse features in it."""
    verdicts, verdict = [], _Drift.is_below
    with mock.patch.object(_Drift, "is_below", lambda *call: verdicts.append(verdict(*call)) or verdicts[-1]):
        timed_generation(diffloom.load("starter", fast=True, device=device), STARTER_PROMPTS, 64, STEPS, device)
    return [bool(each.float().mean() > 0.5) for each in verdicts]


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice(list(TITLES)))
@click.option("--dtype", "dtype_choice", default="auto")
@click.option("--device", "device_choice", default="auto")
@click.option("--size", default=512)
@click.option("--stock-steps", default=STEPS, help="Run fewer of stock's steps, which are all alike, and scale up.")
@click.option("--rounds", default=2, help="Of decoding alone.")
@click.option("--error", is_flag=True, help="Also compare the decoded images with fp32.")
@torch.no_grad()
def main(models, dtype_choice, device_choice, size, stock_steps, rounds, error):
    logs.configure(logging.WARNING)
    logs.quiet_libraries()
    device = choose_device(device_choice)
    dtype, pattern = choose_dtype(dtype_choice, device), starters_pattern(device)
    print(f"{device_name(device)}, {torch.get_num_threads()} threads, {dtype_name(dtype)}, {size} px")
    print("computed (#) and reused (.) steps:", "".join(".#"[not each] for each in pattern))
    stock, ours = load_stock(STARTER / "model", dtype, device), diffloom.load("starter", dtype=dtype, device=device)
    sides = (stock, "a fox", 64, STEPS, device), (ours, "a fox", 64, 4, device)
    times = [(timed_generation(*sides[0])[0], timed_generation(*sides[1], guidance_scale=1)[0]) for _ in range(7)]
    theirs, own = map(statistics.median, zip(*times, strict=True))
    print(f"starter: stock {theirs:.3f} s, in four steps without guidance {own:.3f} s, {theirs / own:.1f}x")
    for name in models or TARGETED:
        stock = load_stock(folder_of(name), dtype, device)
        plain = diffloom.load(folder_of(name), dtype=dtype, device=device)
        # A distilled LoRA is merged, and so costs nothing.
        distilled = timed_generation(plain, PROMPT, size, 4, device, guidance_scale=1)[0]
        del plain
        ours = diffloom.load(folder_of(name), dtype=dtype, device=device, fast=True)
        whole, stepping = timed_generation(stock, PROMPT, size, stock_steps, device)
        theirs, verdicts = whole + stepping * (STEPS / stock_steps - 1), iter(pattern)
        with mock.patch.object(
            _Drift, "is_below", lambda _, threshold, rows, branches, it=verdicts: torch.full((len(rows),), next(it))
        ):
            fast = timed_generation(ours, PROMPT, size, STEPS, device)[0]
        print(f"{TITLES[name]}, image: stock {theirs:.1f} s, --fast {fast:.1f} s, {theirs / fast:.2f}x", flush=True)
        print(f"  in four steps without guidance: {distilled:.1f} s, {theirs / distilled:.1f}x")
        if name != "flux" and rounds:  # Its decoder is SD's.
            latents = torch.randn(1, stock.vae.config.latent_channels, *[size // stock.vae_scale_factor] * 2)
            call = (latents.to(device, dtype),), {}
            times = [[timed(each.vae.decode, call, device)[0] for each in (stock, ours)] for _ in range(rounds)]
            theirs, own = map(statistics.median, zip(*times, strict=True))
            print(f"  decoding: stock {theirs:.2f} s, diffloom {own:.2f} s, {theirs / own:.2f}x", flush=True)
            if error:
                theirs, own = (timed(each.vae.decode, call, device)[1] for each in (stock, ours))
                truth = stock.vae.float().decode(call[0][0].float())[0]
                print(f"  its error: {(own - truth).norm() / (theirs - truth).norm():.2f}x that of stock")
        del stock, ours


if __name__ == "__main__":
    main()
