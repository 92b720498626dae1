"""The planner against torch's own allocator, at published sizes."""

import functools

import null_jobs
import published
import pytest
from null_card import CONTEXT_BYTES, GPUS

from support.datasets import write_photos
from support.marks import IMAGE_FAMILIES, VARIANTS, matrix
from support.ranks import on_ranks

_IN_THE_CUT = [("generate", "sdxl", "rtx3070"), ("generate", "zimage", "rtx3060"), ("train", "zimage", "rtx3060")]
_ALL = [
    (verb, name, card)
    for verb in ("generate", "train")
    for name in IMAGE_FAMILIES
    if name not in VARIANTS
    for card in GPUS
]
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
    assert job.counts.peak + CONTEXT_BYTES <= 0.95 * GPUS[card][0] * 2**30
    assert job.planned == pytest.approx(job.counts.peak, rel=0.15 if (verb, name, card) in _OVERESTIMATED else 0.1)


def assert_within_plan(job, card):
    assert (job.counts.refused, "could not" in job.said) == (0, False)
    assert job.counts.peak + CONTEXT_BYTES <= 0.95 * GPUS[card][0] * 2**30
    assert job.planned == pytest.approx(job.counts.peak, rel=0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "card"),
    [("sdxl", "h100"), *matrix(("sdxl", "rtx3060"), ("zimage", "rtx3060"), ("flux", "rtx4090"), ("qwen", "rtx4090"))],
)
def test_a_lora_step_is_replayed_within_its_plan(name, card, hollow, tmp_path):
    """Three images in three buckets. By the fourth epoch each has its graphs."""
    photos = write_photos(tmp_path / "photos", [(48, 48), (70, 40), (40, 60)])
    words = "train", hollow(name), photos, "steps=15", "-o", tmp_path / "run"
    (job,) = on_ranks(1, functools.partial(null_jobs.without_reading, card, *words))
    assert_within_plan(job, card)
    assert max(step.counts.launches for step in job.steps[-3:]) <= 100


@pytest.mark.exhaustive
@pytest.mark.parametrize("words", [[], *matrix((["--step-cache=1"],))], ids=str)
def test_offloaded_flux_is_replayed_within_its_plan(words, hollow, tmp_path):
    words = "generate", hollow("flux"), "a fox", "--steps=16", *words, "-o", tmp_path / "images"
    (job,) = on_ranks(1, functools.partial(null_jobs.reusing, "rtx5080", *words, run=null_jobs.without_reading))
    assert "is fetched at each step" in job.said
    assert_within_plan(job, "rtx5080")
    assert max(step.counts.launches for step in job.steps[-3:]) <= 600


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("verb", "name", "card", "words"),
    [
        ("generate", "flux", "rtx3060", ["--steps=4", "--quantize=nf4"]),
        ("train", "qwen", "rtx5080", ["steps=2", "quantize=nf4"]),
    ],
)
def test_in_four_bits_no_block_is_streamed(verb, name, card, words, hollow, photos, tmp_path):
    words = hollow(name), "a fox" if verb == "generate" else photos, *words, "-o", tmp_path / "output"
    (job,) = on_ranks(1, functools.partial(null_jobs.without_reading, card, verb, *words))
    print(f"{name}: {job.counts.peak / 2**30:.2f} GiB of {job.planned / 2**30:.2f}, {job.usual('launches')} launches")
    assert (job.counts.refused, job.usual("uploaded") < 1 << 26) == (0, True)
    assert job.counts.peak + CONTEXT_BYTES <= 0.95 * GPUS[card][0] * 2**30
    assert job.planned == pytest.approx(job.counts.peak, rel=0.1)


@pytest.mark.matrix
@pytest.mark.parametrize(("name", "card"), [("sdxl", "rtx3060"), ("flux", "rtx4090")])
def test_distilling_needs_little_more_than_a_lora(name, card, hollow, photos, tmp_path):
    def job_of(verb, *words):
        words = hollow(name), photos, "steps=2", "gradient_checkpointing=true", *words, "-o", tmp_path / verb
        return on_ranks(1, functools.partial(null_jobs.without_reading, card, verb, *words))[0]

    distilling, training = job_of("distill", "student.steps=2", "critic.updates=1"), job_of("train")
    print(
        f"{name}:",
        *(f"{each.counts.peak / 2**30:.2f} GiB of {each.planned / 2**30:.2f}" for each in (distilling, training)),
    )
    assert distilling.counts.refused == 0
    assert distilling.counts.peak <= min(1.3 * training.counts.peak, 0.95 * GPUS[card][0] * 2**30 - CONTEXT_BYTES)
    assert distilling.planned == pytest.approx(distilling.counts.peak, rel=0.1)


def test_a_present_card_is_measured(tiny):
    speeds = {"tflops": 50, "memory_gbs": 400, "link_gbs": 6}
    (job,) = on_ranks(1, functools.partial(null_jobs.command, "rtx3060", "plan", tiny("sd"), **speeds))
    found = job.result["hardware"]
    assert (found["basis"], found["products"]) == ("measured", ["int8"])
    assert (found["speed"], found["bandwidth"], found["offload_rate"]) == pytest.approx((0.95 * 50e12, 400e9, 6e9))


@pytest.mark.exhaustive
def test_a_servers_models_leave_the_card_for_the_host_and_come_back(hollow):
    """SDXL and SD 1.5 do not fit on 12 GB together."""
    words = f"xl={hollow('sdxl')}", f"sd={hollow('sd')}", "--steps=4", "--engine=eager", "--max-ram=14GiB"
    rounds = [[{"prompt": "a fox", "model": name}] for name in ("xl", "sd", "xl", "sd")]
    (job,) = on_ranks(1, functools.partial(null_jobs.serve, "rtx3060", words, rounds))
    assert job.said.count("back from CPU memory") == 2
    assert job.counts.refused == 0
    assert job.counts.peak + CONTEXT_BYTES <= 0.95 * 12 * 2**30
