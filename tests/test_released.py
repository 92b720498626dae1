"""What each release stored still opens. `released/make.py` wrote the archives with that release's code."""

import functools
import json
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import jobs
from support.commands import succeed
from support.ranks import on_ranks
from support.runs import losses
from support.stock import difference, draw, load_stock

DRAWING = "a red fox", "--seed=1", "--steps=3", "--size=32"


@pytest.fixture(params=["7fb2a15", "a86cc45", "3a6cdf4"])
def stored(request, tmp_path):
    with tarfile.open(Path(__file__).with_name("released") / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_a_run_draws_as_it_did_and_resumes_as_it_would_have(stored):
    model, run = stored / "model", stored / "run"
    succeed("generate", model, *DRAWING, "--dtype=fp32", "--lora", run, "-o", stored / "now")
    assert succeed("compare", stored / "pictures", stored / "now")["largest_difference"] <= 1

    before = losses(run)
    has_history = "history" in json.loads((run / "checkpoints/step-000002/state.json").read_text())
    succeed("train", model, stored / "photos", "-o", run, "--config", run / "config.yaml", "steps=4")
    unbroken = [json.loads(line)["loss"] for line in (stored / "unbroken.jsonl").read_text().splitlines()]
    assert "resuming" in next(run.glob("logs/*")).read_text()
    assert losses(run)[:2] == before
    assert losses(run) == pytest.approx(unbroken, rel=1e-4)
    assert ("before step 2 were not recorded" in (run / "README.md").read_text()) != has_history
    succeed("generate", model, "--like", stored / "pictures/00000.png", "--lora", f"{run}@2", "-o", stored / "like")
    assert succeed("compare", stored / "pictures", stored / "like")["largest_difference"] <= 1


@pytest.mark.slow
def test_a_shard_folder_draws_and_merges(stored):
    request = {"prompts": [{"text": "a red fox"}], "size": "32", "steps": 3, "seed": 1}
    on_ranks(2, functools.partial(jobs.generate, stored / "shards", stored / "now", {"dtype": "fp32"}, request))
    assert difference(stored / "now" / "00000.png", draw(load_stock(stored / "model", dtype=torch.float32))) <= 1

    succeed("merge", stored / "shards", "-o", stored / "merged")
    ours, theirs = (load_file(next(stored.glob(f"{name}/unet/*.safetensors"))) for name in ("merged", "model"))
    assert ours.keys() == theirs.keys()
    assert all(ours[key].equal(theirs[key]) for key in ours)


def test_an_onnx_export_draws(stored):
    succeed("generate", stored / "model", *DRAWING, "--engine=onnx", "--graphs", stored / "onnx", "-o", stored / "now")
    assert difference(stored / "now" / "00000.png", draw(load_stock(stored / "model", dtype=torch.float32))) <= 4
