"""Training, sampling and distilling the families with companions or sound, through torch's CUDA back end."""

import functools

import null_jobs
import pytest

from support.datasets import blotches, write_photos
from support.marks import matrix
from support.ranks import on_ranks
from support.sounds import beeps, write_sounding_clip

SAMPLES = "sample.prompts=[a fox]", "sample.steps=2"


def run(*words):
    (job,) = on_ranks(1, functools.partial(null_jobs.command, "rtx4090", *words, "resolution=64"))
    assert (job.counts.refused, job.retries) == (0, 0)
    assert "could not" not in job.said
    return job


@pytest.mark.parametrize("family", ["ltx2", *matrix(("anima",), ("flux3",), ("qwen21",))])
def test_steps_are_replayed_between_samples(family, tiny, tmp_path):
    data = tmp_path / "data"
    own = ["data.prompt=a fox"]
    if family == "ltx2":
        data.mkdir()
        frames = [blotches((64, 64), index) for index in range(9)]
        write_sounding_clip(data / "a.mp4", frames, 24, beeps({0: 440}, 0.5, 16_000))
        own.append("data.frames=[9]")
    else:
        write_photos(data, [(64, 64)])
    job = run("train", tiny(family), data, "-o", tmp_path / "run", "steps=6", *SAMPLES, *own)
    assert job.counts.replays >= 6
    assert len([*tmp_path.glob("run/samples/*.png")]) == 2


@pytest.mark.matrix
@pytest.mark.parametrize("family", ["ltx2", "anima", "flux3", "qwen21"])
def test_distilling(family, tiny, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a red fox")
    run("distill", tiny(family), prompts, "-o", tmp_path / "run", "steps=2", "batch_size=1", "student.steps=2")
    assert (tmp_path / "run" / "pytorch_lora_weights.safetensors").exists()
