"""Decoding a video with Wan 2.1's autoencoder, against stock diffusers. `step.py wan` and `scaling.py` time a step.

python benchmarks/video.py [--size 256] [--frames 9] [--dtype auto] [--device auto]
"""

import logging
import statistics

import click
import torch
from peers import load_stock
from published import folder_of
from step import timed

import diffloom
from diffloom.device.capabilities import choose_device, choose_dtype, device_name, dtype_name
from diffloom.io import logs


@click.command(help=__doc__)
@click.option("--size", default=256)
@click.option("--frames", default=9)
@click.option("--rounds", default=3)
@click.option("--dtype", "dtype_choice", default="auto")
@click.option("--device", "device_choice", default="auto")
@torch.no_grad()
def main(size, frames, rounds, dtype_choice, device_choice):
    logs.configure(logging.WARNING)
    logs.quiet_libraries()
    dtype, folder = choose_dtype(dtype_choice, device := choose_device(device_choice)), folder_of("wan")
    sides = load_stock(folder, dtype, device).vae, diffloom.load(folder, dtype=dtype, device=device).vae
    call = (torch.randn(1, 16, frames // 4 + 1, size // 8, size // 8).to(device, dtype),), {}
    theirs, ours = (timed(each.decode, call, device)[1] for each in sides)
    times = [[timed(each.decode, call, device)[0] for each in sides] for _ in range(rounds)]
    stock, own = map(statistics.median, zip(*times, strict=True))
    print(
        f"{device_name(device)}, {dtype_name(dtype)}, {frames} frames of {size} px: stock {stock:.2f} s, "
        f"diffloom {own:.2f} s, {stock / own:.2f}x, output {(ours - theirs).norm() / theirs.norm():.1e} from stock's"
    )


if __name__ == "__main__":
    main()
