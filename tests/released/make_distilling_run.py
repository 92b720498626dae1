"""Store a distilling run: python tests/released/make_distilling_run.py COMMIT-distilling.tar.xz

Run it with the release's `src` on PYTHONPATH. The run is stopped after two steps, and `unbroken.jsonl` has the metrics
of all four. The model is that of the first release's archive.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from make import anonymous

import diffloom

ARGUMENTS = {
    "model": "model",
    "prompts": "prompts.txt",
    "device": "cpu",
    "dtype": "fp32",
    "resolution": 32,
    "batch_size": 1,
    "lr": 1e-2,
    "schedule.name": "constant",
    "student.steps": 2,
    "lora.rank": 1,
    "lora.targets": ["attn2.to_v"],
}


def write():
    with tarfile.open(Path(__file__).with_name("7fb2a15.tar.xz")) as archive:
        archive.extractall("first", filter="data")
    shutil.move("first/model", "model")
    Path("prompts.txt").write_text("a red fox\nan owl\n")
    Path("arguments.json").write_text(json.dumps(ARGUMENTS))
    diffloom.distill(output="run", steps=2, **ARGUMENTS)
    shutil.copytree("run", "unbroken")  # Some defaults depend on the number of steps that a run begins with.
    diffloom.distill(output="unbroken", steps=4, **ARGUMENTS)
    shutil.move("unbroken/metrics.jsonl", "unbroken.jsonl")
    for unneeded in ("first", "model", "unbroken", "run/logs"):
        shutil.rmtree(unneeded)
    Path("run/summary.png").unlink()


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write()
        with tarfile.open(target, "w:xz") as tar:
            tar.add(".", filter=anonymous)
