"""From a command's start to its file, against the scripts in `scripts.py`. The sides take turns by round.

python benchmarks/commands.py [CASE]... [--rounds 3] [--from-disk]
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import torch
from click.testing import CliRunner
from jobs import photos
from peers import load_stock
from published import folder_of
from safetensors.torch import save_file
from scripts import PROMPT
from serving import started

from diffloom.cli import main as command
from diffloom.device.capabilities import choose_dtype
from diffloom.device.memory import HOST
from diffloom.families.shared.unet_names import unet_blocks
from diffloom.io.hub import STARTER

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.files import under_ldm_names

DTYPE = str(choose_dtype("auto", HOST)).removeprefix("torch.")
SCRIPTS, OURS = Path(__file__).with_name("scripts.py"), ("-m", "diffloom")


def race(title, sides, options, model=None, before=lambda: None, **variables):
    """The first side is ours. It returns each one's median seconds."""
    seconds = {name: [] for name in sides}
    for _ in range(options["rounds"]):
        for name, words in sides.items():
            before()
            for path in Path(model).rglob("*.safetensors") if model and options["from_disk"] else ():
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            start = time.perf_counter()
            done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, env=os.environ | variables)
            seconds[name].append(time.perf_counter() - start)
            if done.returncode:
                raise click.ClickException(done.stderr.decode()[-2000:])
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    ours, *others = medians.values()
    figures = (f"{name} {medians[name]:.1f} s ({min(each):.1f} to {max(each):.1f})" for name, each in seconds.items())
    print(f"{title}: {', '.join(figures)}; {min(others) / ours:.2f}x the fastest other", flush=True)
    return medians


def generating(model, side, steps, scratch):
    ours = *OURS, "generate", model, PROMPT, f"--size={side}", f"--steps={steps}", "--device=cpu", "-o", scratch
    return {"diffloom": ours, "stock": (SCRIPTS, "generate", model, DTYPE, side, steps, scratch / "stock.png")}


def starter(scratch, options):
    race("starter, 20 steps", generating(STARTER / "model", 64, 20, scratch), options)


def sd(scratch, options):
    race("SD 1.5, 4 steps", generating(folder_of("sd"), 512, 4, scratch), options, folder_of("sd"))


def sana(scratch, options):
    race("Sana 600M, 4 steps", generating(folder_of("sana"), 512, 4, scratch), options, folder_of("sana"))


def write_single_file(path):
    """SD 1.5 in fp16, under its original names. stable-diffusion.cpp needs all of CLIP's layers."""
    pipeline = load_stock(folder_of("sd-full"), torch.float16, HOST)
    unet = under_ldm_names(pipeline.unet, unet_blocks(pipeline.unet))
    tensors = {f"model.diffusion_model.{key}": each for key, each in unet.items()}
    for key, each in pipeline.text_encoder.state_dict().items():
        tensors[f"cond_stage_model.transformer.text_model.{key}"] = each
    names = {
        r"up_blocks\.(\d)": lambda match: f"up.{3 - int(match[1])}",
        r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"(up|down)samplers\.0": r"\1sample",
        r"to_([qkv])": r"\1",
        "down_blocks": "down",
        "resnets": "block",
        "mid_block.attentions.0": "mid.attn_1",
        "to_out.0": "proj_out",
        "group_norm": "norm",
        "conv_shortcut": "nin_shortcut",
        "conv_norm_out": "norm_out",
    }
    for key, each in pipeline.vae.state_dict().items():
        for own, original in names.items():
            key = re.sub(own, original, key)
        tensors[f"first_stage_model.{key}"] = each[..., None, None] if each.ndim == 2 else each
    save_file({key: each.contiguous() for key, each in tensors.items()}, path)


def sd_cpp(scratch, options):
    """It needs `stable-diffusion-cpp-python`. Our first round also converts the file into the cache."""
    write_single_file(file := scratch / "sd.safetensors")
    ours = *generating(file, 512, 4, scratch)["diffloom"], "--base", folder_of("sd-full"), "--scheduler=euler"
    theirs = SCRIPTS, "generate_in_cpp", file, DTYPE, 512, 4, scratch / "cpp.png"
    race("SD 1.5 from a single file, 4 steps", {"diffloom": ours, "stable-diffusion.cpp": theirs}, options)


def first_run(scratch, options):
    """From an empty cache, but for the compiled kernels."""
    model, data, cache = folder_of("sana-full"), photos(scratch / "photos", 4), scratch / "cache"

    def forget():
        for folder in (scratch / "run", cache / "encodings-v1", cache / "digests-v1"):
            shutil.rmtree(folder, ignore_errors=True)

    race(
        "building the kernels",
        generating(STARTER / "model", 64, 1, scratch),
        options | {"rounds": 1},
        DIFFLOOM_CACHE=str(cache),
    )
    sides = {
        "diffloom": (*OURS, "train", model, data, "-o", scratch / "run", "steps=4", "resolution=512", "--device=cpu")
    }
    sides["stock"] = SCRIPTS, "train_sana", model, DTYPE, 512, 4, data
    race("Sana 600M with its whole Gemma, 4 photos, 4 steps", sides, options, model, forget, DIFFLOOM_CACHE=str(cache))


def grid(scratch, options):
    """Twenty cells, against twenty images with one LoRA merged, without the imports."""

    def seconds(*words):
        start = time.perf_counter()
        CliRunner().invoke(command, list(map(str, words)), catch_exceptions=False, standalone_mode=False)
        return time.perf_counter() - start

    seconds("train", "starter", STARTER / "style", "-o", scratch / "run", "steps=5", "checkpoint.every=1")
    words = "generate", "starter", PROMPT, "--lora", scratch / "run", "-o", scratch
    sides = ("--vary=checkpoint=all", "--vary=lora-scale=0.25,0.5,0.75,1"), ("--count=20",)
    rounds = [[seconds(*words, *side) for side in sides] for _ in range(options["rounds"])]
    cells, plain = map(statistics.median, zip(*rounds, strict=True))
    print(f"starter: a grid of 20 takes {cells:.1f} s, and 20 images {plain:.1f} s: {cells / plain:.2f}x")


def remote(scratch, options):
    with started(*OURS, "serve", "starter", "--log-level=error") as client:
        waits = [
            client.post("/v1/images/generations", json={"prompt": PROMPT}).elapsed.total_seconds() for _ in range(5)
        ]
        sides = {"through a server": (*OURS, "generate", client.base_url, PROMPT, "-o", scratch)}
        whole = race("starter", sides | {"alone": generating("starter", 64, 20, scratch)["diffloom"]}, options)
    print(f"the command adds {whole['through a server'] - statistics.median(waits):.2f} s to a request")


CASES = {each.__name__.replace("_", "-"): each for each in (starter, sd, sana, sd_cpp, first_run, grid, remote)}


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--rounds", default=3)
@click.option("--from-disk", is_flag=True, help="Drop the weights from the system's file cache before each run.")
def main(cases, **options):
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            CASES[case](Path(scratch), options)


if __name__ == "__main__":
    main()
