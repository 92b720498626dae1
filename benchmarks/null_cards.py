"""diffloom beside stock diffusers and a peft loop, at published sizes, on simulated GPUs that compute nothing.

    make cuda-benchmark
    tests/null_cuda/run .venv-cuda python benchmarks/null_cards.py [PART]... [--model sdxl]... [--card rtx3060]...

Bytes, launches and waits are counted by torch's real CUDA back end. The CPU's time is measured; the GPU takes none.
The part `readme` runs the README's own lines in a shell, on scikit-image's photographs, and takes an hour.
"""

import functools
import json
import multiprocessing
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import click
import null_card
import null_jobs
import peft
import skimage.data
import torch
from PIL import Image, ImageDraw
from published import PROMPT, folder_of
from safetensors.torch import save_file

from diffloom.assembly.model import Model
from diffloom.families import FAMILIES
from diffloom.options import ModelChoice
from diffloom.weights.networks import empty_network

GIB = 2**30
PHOTOGRAPHS = {"astronaut": "an astronaut", "chelsea": "a cat", "coffee": "a cup of coffee", "rocket": "a rocket"}
STOCK_ARGUMENTS = {"sana": {"use_resolution_binning": False}, "qwen": {"negative_prompt": ""}}


def write_photographs(folder):
    folder.mkdir()
    for name, caption in PHOTOGRAPHS.items():
        Image.fromarray(getattr(skimage.data, name)()).save(folder / f"{name}.jpg")
        (folder / f"{name}.txt").write_text(caption)
    return folder


def write_mask(path, side):
    mask = Image.new("L", (side, side))
    ImageDraw.Draw(mask).rectangle([round(share * side) for share in (0.3, 0.5, 0.7, 0.7)], 255)
    mask.save(path)
    return path


def write_adapter(model, path, rank):
    """Of zeros, on the layers that training adapts."""
    family = (opened := Model.open(ModelChoice(str(model)))).family
    denoiser = empty_network(opened.source, family.denoiser.name)
    denoiser.add_adapter(peft.LoraConfig(r=rank, target_modules=list(null_jobs.adapted_layers(denoiser, family))))
    weights = peft.get_peft_model_state_dict(denoiser).items()
    save_file({f"{family.denoiser.name}.{key}": torch.zeros(each.shape) for key, each in weights}, path)


def report(title, work, *args, **kwargs):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        job = pool.apply(work, args, kwargs)
    copied = max(step.counts.uploaded for step in job.steps)  # A graph's copies are counted as it is recorded.
    sizes = job.allocated, job.counts.peak, job.planned or 0, job.counts.pinned, copied
    counts = job.counts.refused + job.retries, job.usual("launches"), job.usual("replays"), job.usual("waits")
    cells = *(f"{each / GIB:.2f}" for each in sizes), *counts, f"{1000 * job.usual('seconds'):.1f}"
    print(f"{title:<34}" + "".join(f"{each:>10}" for each in cells), flush=True)


def generating(name, model, card, scratch):
    words = "generate", model, PROMPT, "--steps=8", "-o", scratch / "images", "--log-level=error"
    if card == "h100":  # The peers do not fit the others.
        arguments = {"prompt": PROMPT, "num_inference_steps": 8, **STOCK_ARGUMENTS.get(name, {})}
        report(f"{name}, stock diffusers", null_jobs.stock_generation, card, model, **arguments)
        report(f"{name}, eager", null_jobs.command, card, *words, "--engine=eager")
        report(f"{name}, eager fp8", null_jobs.command, card, *words, "--engine=eager", "--quantize=fp8")
    report(f"{name} on {card}", null_jobs.command, card, *words)


def training(name, model, card, scratch):
    photographs = write_photographs(scratch / "photos")
    if card == "h100":
        space = Model.open(ModelChoice(str(model))).latent_space
        arguments = card, model, FAMILIES[name], space.native_side // space.factor, 1, 4
        report(f"{name}, peft loop", null_jobs.peft_training, *arguments, checkpoints=False)
    words = "train", model, photographs, "--log-level=error"
    eager = "-o", scratch / "eager", "steps=4", "engine=eager"
    report(f"{name} LoRA on {card}, eager", null_jobs.command, card, *words, *eager)
    # The first two epochs run each bucket eagerly and then record it.
    report(f"{name} LoRA on {card}", null_jobs.command, card, *words, "-o", scratch / "run", "steps=24")


def offloading(name, model, card, scratch):
    """The GPU computes no drift, so the step cache is made to reuse its features in two steps of three."""
    words = "generate", model, PROMPT, "--steps=16", "-o", scratch / "images", "--log-level=error"
    report(f"{name} on {card}, eager", null_jobs.command, card, *words, "--engine=eager")
    report(f"{name} on {card}", null_jobs.command, card, *words)
    report(f"{name} on {card}, step cache", null_jobs.reusing, card, *words, "--step-cache=1")


def schedulers(name, model, card, scratch):
    words = "generate", model, PROMPT, "--steps=8", "-o", scratch / "images", "--log-level=error"
    for scheduler in ("euler-a", "unipc"):
        report(f"{name}, {scheduler}", null_jobs.command, card, *words, f"--scheduler={scheduler}")
    image = write_photographs(scratch / "photos") / "astronaut.jpg"
    inputs = "--image", image, "--mask", write_mask(scratch / "mask.png", 512)
    report(f"{name}, inpainting", null_jobs.command, card, *words, *inputs)


def serving(name, model, card, scratch):
    """Three requests with different adapters share their steps, and end one after the other."""
    (loras := scratch / "loras").mkdir()
    for adapter, rank in (("ink", 16), ("oil", 32)):
        write_adapter(model, loras / f"{adapter}.safetensors", rank)
    chosen = [{"name": "ink", "scale": 0.7}], [], [{"name": "oil", "scale": 1}]
    requests = [{"prompt": PROMPT, "num_inference_steps": 28 + 4 * i, "lora": each} for i, each in enumerate(chosen)]
    words = [model, "--loras", loras, "--log-level=error"]
    report(f"{name} served on {card}", null_jobs.serve, card, words, [requests] * 2)


def readme(name, model, card, scratch):
    write_photographs(scratch / "photos")
    write_mask(scratch / "neck.png", 1024)
    text = (Path(__file__).parents[1] / "README.md").read_text()
    for line in re.findall(r"^diffloom (?:train \$MODEL|generate \$MODEL|compare) .*", text, re.MULTILINE):
        settings = {"MODEL": str(model), "NULL_CUDA_DEVICES": "2", "NULL_CUDA_REPORT": str(log := scratch / "counts")}
        started, environment = time.monotonic(), os.environ | null_card.environment_of(card) | settings
        log.write_text("")
        done = subprocess.run(line, shell=True, cwd=scratch, env=environment, capture_output=True, text=True)
        ranks = list(map(json.loads, log.read_text().splitlines()))
        peak, refused = max((each["peak"] for each in ranks), default=0), sum(each["refused"] for each in ranks)
        print(f"{name} on {card}: exit {done.returncode} after {time.monotonic() - started:.0f} s, ", end="")
        print(f"{peak / GIB:.2f} GiB reserved, {refused} allocations failed: {line}", flush=True)
        print(*re.findall("the planner chose.*", done.stderr), done.stderr[-2000:] * bool(done.returncode), flush=True)


PARTS = {
    "generating": (generating, ["h100", "rtx3060"]),
    "training": (training, ["h100", "rtx3060"]),
    "offloading": (offloading, ["rtx5080"]),
    "schedulers": (schedulers, ["h100"]),
    "serving": (serving, ["h100"]),
    "readme": (readme, ["rtx3060", "rtx4090"]),
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option(
    "--model",
    "names",
    multiple=True,
    type=click.Choice([name for name in FAMILIES if name != "wan"]),
    default=["sdxl", "zimage", "flux"],
)
@click.option("--card", "cards", multiple=True, type=click.Choice(null_card.GPUS))
def main(parts, names, cards):
    torch.set_num_threads(1)  # A forked process would wait for ever for its parent's threads.
    titles = (
        "allocated",
        "reserved",
        "planned",
        "pinned",
        "copied",
        "retries",
        "launches",
        "replays",
        "waits",
        "CPU ms",
    )
    print(f"{'Sizes in GiB':<34}" + "".join(f"{each:>10}" for each in titles))
    for part in parts or ("generating", "training", "offloading", "schedulers", "serving"):
        work, usual_cards = PARTS[part]
        for name in names:
            run = functools.partial(work, name, folder_of(f"{name}-full", hollow=True))
            for card in cards or usual_cards:
                with tempfile.TemporaryDirectory() as scratch:
                    run(card, Path(scratch))


if __name__ == "__main__":
    main()
