"""The planner against torch's own allocator, at published sizes."""

import functools

import null_jobs
import published
import pytest
from null_card import CARDS, CONTEXT_BYTES

from diffloom.families import FAMILIES
from support.marks import matrix
from support.ranks import on_ranks

_IN_THE_CUT = [("generate", "sdxl", "rtx3070"), ("generate", "zimage", "rtx3060"), ("train", "zimage", "rtx3060")]
_ALL = [(verb, name, card) for verb in ("generate", "train") for name in FAMILIES for card in CARDS]
_ALL.remove(("train", "krea", "rtx3070"))  # The planner refuses it, and advises quantize=int8.
# Where these miss, they reserve less than was planned, or torch gives back its cache once to stay within the margin.
_OVERESTIMATED = [("train", "klein", "rtx3070"), *(("generate", name, "rtx3070") for name in ("sana", "klein", "krea"))]
_RETRYING = [("train", "flux", "rtx3070"), ("generate", "qwen", "rtx5080"), ("generate", "krea", "rtx3060")]


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    @functools.cache
    def folder(family):
        published.save(f"{family}-full", path := tmp_path_factory.mktemp(family), hollow=True)
        return path

    return folder


@pytest.mark.parametrize(
    ("verb", "name", "card"), [*_IN_THE_CUT, *matrix(*(each for each in _ALL if each not in _IN_THE_CUT))]
)
def test_a_job_leaves_the_margin_and_meets_its_plan(verb, name, card, hollow, photos, tmp_path):
    own = ["a fox", "--steps=4"] if verb == "generate" else [photos, "steps=2"]
    work = functools.partial(null_jobs.without_reading, card, verb, hollow(name), *own, "-o", tmp_path / "output")
    (job,) = on_ranks(1, work)
    assert job.counts.refused == 0
    assert job.retries <= ((verb, name, card) in _RETRYING)
    assert job.counts.peak + CONTEXT_BYTES <= 0.95 * CARDS[card][0] * 2**30
    assert job.planned == pytest.approx(job.counts.peak, rel=0.15 if (verb, name, card) in _OVERESTIMATED else 0.1)


def test_a_present_card_is_measured(tiny):
    speeds = {"tflops": 50, "memory_gbs": 400, "link_gbs": 6}
    (job,) = on_ranks(1, functools.partial(null_jobs.command, "rtx3060", "plan", tiny("sd"), **speeds))
    found = job.result["hardware"]
    assert (found["basis"], found["products"]) == ("measured", ["int8"])
    assert (found["speed"], found["bandwidth"], found["offload_rate"]) == pytest.approx((0.8 * 50e12, 400e9, 6e9))
