"""Anima at its published size on simulated GPUs, with no flags."""

import functools

import null_jobs
import published
import pytest
from null_card import CONTEXT_BYTES, GPUS

from support.marks import matrix
from support.ranks import on_ranks


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    published.save("anima-full", path := tmp_path_factory.mktemp("anima"), hollow=True)
    return path


@pytest.mark.parametrize(
    ("verb", "card"),
    matrix(("generate", "rtx3070"), ("train", "rtx3060"), ("train", "rtx3070"), ("generate", "rtx4090")),
)
def test_a_job_fits_and_meets_its_plan(verb, card, hollow, photos, tmp_path):
    own = ["a fox", "--steps=8"] if verb == "generate" else [photos, "steps=2"]
    work = functools.partial(null_jobs.without_reading, card, verb, hollow, *own, "-o", tmp_path / "output")
    (job,) = on_ranks(1, work)
    print(f"{job.counts.peak / 2**30:.2f} GiB of {job.planned / 2**30:.2f} planned", job.said)
    assert (job.counts.refused, job.retries, "could not" in job.said) == (0, 0, False)
    assert job.counts.peak + CONTEXT_BYTES <= 0.95 * GPUS[card][0] * 2**30
    assert job.planned == pytest.approx(job.counts.peak, rel=0.1)
    if verb == "generate":  # Its last steps are replayed as CUDA graphs.
        assert job.steps[-1].counts.replays == 2
