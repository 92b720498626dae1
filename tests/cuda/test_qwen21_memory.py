"""Qwen-Image 2.1 at its published size, against torch's own allocator."""

import functools

import null_jobs
import published
import pytest
from null_card import CONTEXT_BYTES, GPUS

from support.qwen21 import cutout
from support.ranks import on_ranks

pytestmark = pytest.mark.matrix


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    published.save("qwen21-full", path := tmp_path_factory.mktemp("qwen21"), hollow=True)
    return path


def assert_fits(card, *words):
    (job,) = on_ranks(1, functools.partial(null_jobs.without_reading, card, *words))
    print(f"{words[0]} on {card}: {job.counts.peak / 2**30:.2f} GiB of {job.planned / 2**30:.2f}", job.said)
    assert (job.counts.refused, "could not" in job.said) == (0, False)
    assert job.counts.peak + CONTEXT_BYTES <= 0.95 * GPUS[card][0] * 2**30
    assert job.planned == pytest.approx(job.counts.peak, rel=0.15)


def test_it_generates_in_8_gb(hollow, tmp_path):
    assert_fits("rtx3070", "generate", hollow, "a fox", "--steps=4", "-o", tmp_path)


def test_it_edits_in_8_gb_beside_its_cache(hollow, tmp_path):
    cutout(size=(1024, 1024)).save(reference := tmp_path / "reference.png")
    assert_fits("rtx3070", "generate", hollow, "a fox", "--steps=4", "--reference", reference, "-o", tmp_path / "out")


def test_it_trains_a_lora_in_12_gb(hollow, photos, tmp_path):
    assert_fits("rtx3060", "train", hollow, photos, "steps=2", "-o", tmp_path / "run")
