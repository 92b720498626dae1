"""Store what this checkout writes, for later ones to open: python tests/released/make.py COMMIT.tar.xz TINY_MODEL

Run it with the release's `src` on PYTHONPATH, and never make an archive again once it is committed.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import diffusers
import torch
from PIL import Image

DRAWING = "a red fox", "--seed=1", "--steps=3", "--size=32", "--dtype=fp32"
TRAINING = (
    *("resolution=32", "batch_size=2", "lr=1e-2", "dtype=fp32", "device=cpu", "lora.rank=2"),
    *("ema.decay=0.9", "data.flip=true", "schedule.name=constant"),
)


def diffloom(*words):
    subprocess.run([sys.executable, "-m", "diffloom", *words], check=True)


def write(model):
    # Half-precision weights keep the archive small.
    diffusers.DiffusionPipeline.from_pretrained(shutil.copytree(model, "tiny"), dtype=torch.float16).save_pretrained(
        "model"
    )
    Path("photos").mkdir()
    for index, colour in enumerate(("red", "teal", "gold")):
        Image.new("RGB", (32, 32), colour).save(f"photos/{index}.png")
        Path(f"photos/{index}.txt").write_text(f"a {colour} wall")
    diffloom("train", "model", "photos", "-o", "run", "steps=2", *TRAINING)
    diffloom("train", "model", "photos", "-o", "unbroken", "steps=4", *TRAINING)
    shutil.move("unbroken/metrics.jsonl", "unbroken.jsonl")
    diffloom("shard", "model", "--split=tensor=2", "-o", "shards")
    diffloom("export", "onnx", "model", "--split=stages=2", "--size=32", "--dtype=fp16", "-o", "onnx")
    diffloom("generate", "model", *DRAWING, "--lora=run", "-o", "pictures")
    for unneeded in ("tiny", "unbroken", "run/logs"):
        shutil.rmtree(unneeded)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive, model = (Path(argument).resolve() for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write(model)
        with tarfile.open(archive, "w:xz") as tar:
            tar.add(".", filter=anonymous)
