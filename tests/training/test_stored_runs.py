"""Runs resume as they began. `released/make_runs.py` wrote these with the release's code."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

import diffloom
from support.commands import succeed
from support.runs import losses, train

RELEASED = Path(__file__).parents[1] / "released"


def unpack(folder, runs="3a6cdf4-runs"):
    for file, prefix in (("7fb2a15", "./model"), (runs, ".")):
        with tarfile.open(RELEASED / f"{file}.tar.xz") as archive:
            archive.extractall(folder, [each for each in archive if each.name.startswith(prefix)], filter="data")


@pytest.mark.parametrize(
    "name",
    ["kohya", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("own", "data-file", "ai-toolkit"))],
)
def test_the_same_command_goes_on_as_the_release_would_have(name, tmp_path, monkeypatch):
    unpack(tmp_path)
    monkeypatch.chdir(tmp_path)
    arguments = json.loads(Path("arguments.json").read_text())[name] | {"device": "cpu", "dtype": "fp32"}
    unbroken = [json.loads(line)["loss"] for line in Path(f"{name}.jsonl").read_text().splitlines()]
    for steps in (3, 4):  # The second start reads what today's code has stored.
        diffloom.train(output=name, steps=steps, **arguments)
    assert losses(tmp_path / name) == pytest.approx(unbroken, rel=1e-4)
    diffloom.train(output="new", steps=4, **arguments | {"lora.rank": 2})
    assert losses(tmp_path / "new") != pytest.approx(unbroken, rel=1e-4)


@pytest.mark.parametrize("release", ["3a6cdf4", "b1cc1c2"])
def test_a_distilling_run_goes_on_as_the_release_would_have(release, tmp_path, monkeypatch):
    """`released/make_distilling_run.py` wrote these."""
    unpack(tmp_path, f"{release}-distilling")
    monkeypatch.chdir(tmp_path)
    arguments = json.loads(Path("arguments.json").read_text())
    unbroken = [json.loads(line)["loss"] for line in Path("unbroken.jsonl").read_text().splitlines()]
    shutil.copytree("run", "copy")
    for steps in (3, 4):
        diffloom.distill(output="run", steps=steps, **arguments)
    diffloom.distill("model", "prompts.txt", "copy", config="copy/config.yaml", steps=4)
    for run in ("run", "copy"):
        assert losses(tmp_path / run) == pytest.approx(unbroken, rel=1e-4)


def test_a_released_adapter_is_exported_with_its_alpha(tmp_path):
    unpack(tmp_path)
    file = tmp_path / "theirs.safetensors"
    succeed("export", "lora", tmp_path / "ai-toolkit", "--model", tmp_path / "model", "--format=kohya", "-o", file)
    assert {each.item() for key, each in load_file(file).items() if key.endswith(".alpha")} == {1}  # At rank 2.


@pytest.mark.exhaustive
def test_a_default_that_is_kept_does_not_conflict_with_the_method(tiny, photos, tmp_path):
    for steps in (1, 2):
        train(tiny("sd"), photos, tmp_path, method="full", steps=steps)
    assert len(losses(tmp_path)) == 2
