"""FLUX.3 Klein at its published size on small GPUs, with no flags."""

import functools

import null_jobs
import published
import pytest
from null_card import CONTEXT_BYTES, GPUS

from support.datasets import blotches
from support.flux3 import save_distilled
from support.ranks import on_ranks


@pytest.mark.matrix
def test_the_distilled_models_edit_is_replayed_without_waiting(on_card, tmp_path):
    blotches((64, 64), 0).save(reference := tmp_path / "reference.png")
    job = on_card("rtx3060", "generate", save_distilled(tmp_path / "model"), f"--reference={reference}")
    assert job.usual("launches") <= 100
    assert job.usual("waits") == 0


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("work", "name", "card"),
    [
        ("generate", "flux3-full", "rtx3070"),
        ("edit", "flux3-distilled-full", "rtx3070"),
        ("train", "flux3-full", "rtx3060"),
        ("generate", "flux3-full", "rtx4090"),
    ],
)
def test_a_job_fits_and_meets_its_plan(work, name, card, photos, tmp_path):
    published.save(name, model := tmp_path / "model", hollow=True)
    blotches((1024, 1024), 0).save(reference := tmp_path / "reference.png")
    words = {
        "generate": ["generate", model, "a fox", "--steps=4"],
        "edit": ["generate", model, "a fox", "--steps=4", f"--reference={reference}"],
        "train": ["train", model, photos, "steps=2"],
    }[work]
    (job,) = on_ranks(1, functools.partial(null_jobs.without_reading, card, *words, "-o", tmp_path / "output"))
    print(f"{work} on {card}: {job.counts.peak / 2**30:.2f} GiB of {job.planned / 2**30:.2f}\n{job.said}")
    assert (job.counts.refused, "could not" in job.said) == (0, False)
    assert job.counts.peak + CONTEXT_BYTES <= 0.95 * GPUS[card][0] * 2**30
    assert job.planned == pytest.approx(job.counts.peak, rel=0.15)
