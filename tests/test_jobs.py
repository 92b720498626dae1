"""A job that was stored as JSON does what its command does."""

import json

import pytest
import torch
from pydantic import TypeAdapter
from safetensors.torch import load_file

from diffloom import InputError
from diffloom.commands.caption import CaptionJob
from diffloom.commands.generate import GenerateJob
from diffloom.commands.jobs import JobSpec, read_job, run_job
from diffloom.media.encoding import read_record
from diffloom.options import ModelChoice
from diffloom.training.request import DistillJob, TrainJob
from support.commands import succeed
from support.runs import losses
from support.stock import difference


def stored(job):
    text = job.model_dump_json()
    again = read_job(json.loads(text))
    assert TypeAdapter(JobSpec).validate_json(text) == again
    return again


def test_a_stored_job_generates_what_the_command_does(tiny, adapter, tmp_path):
    options = {"seed": 1, "steps": 2, "size": 32, "dtype": torch.float32, "lora": (adapter("sd"), 0.5)}
    job = GenerateJob.from_keywords(model=tiny("sd"), prompts="a fox", output=tmp_path, **options)
    ours = run_job(stored(job))["images"][0]["path"]
    flags = "--seed=1", "--steps=2", "--size=32", "--dtype=fp32", f"--lora={adapter('sd')}:0.5"
    theirs = succeed("generate", tiny("sd"), "a fox", "-o", tmp_path, *flags)["images"][0]["path"]
    assert (difference(ours, theirs), read_record(ours)) == (0, read_record(theirs))

    # The defaults must not come back as if they had been given, or they would override the record.
    again = run_job(stored(GenerateJob.from_keywords(like=ours, output=tmp_path)))["images"][0]["path"]
    assert difference(ours, again) == 0


@pytest.mark.parametrize(("command", "kind"), [("train", TrainJob), ("distill", DistillJob)])
def test_a_stored_job_trains_as_the_command_does(command, kind, tiny, photos, tmp_path):
    settings = {"steps": 2, "resolution": 32, "dtype": torch.float32, "lora": {"rank": 2}}
    job = kind.from_keywords(
        model=ModelChoice(str(tiny("sd"))), dataset=photos, output=tmp_path / "a", overrides=settings
    )
    ours = load_file(run_job(stored(job))["weights"])
    words = "steps=2", "resolution=32", "--dtype=fp32", "lora.rank=2"
    theirs = load_file(succeed(command, tiny("sd"), photos, "-o", tmp_path / "b", *words)["weights"])
    assert losses(tmp_path / "a") == losses(tmp_path / "b")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_stored_job_captions(photos):
    job = CaptionJob.from_keywords(data=photos, dtype=torch.float32)
    assert stored(job) == job
    assert run_job(stored(job)) == succeed("caption", photos)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"version": 2}, "upgrade diffloom"), ({"kind": "paint"}, "choose from train"), ({"steps": 0}, "`steps` is 0")],
)
def test_a_bad_stored_job_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        read_job({"version": 1, "kind": "generate", "output": "out"} | changes)
