"""What is replayed as CUDA graphs, and what no longer waits for the GPU."""

import functools

import null_graphs
import null_jobs
import pytest
import torch

from diffloom.training.samples import Sampler
from support.datasets import write_photos
from support.marks import exhaustive, matrix, sampled
from support.ranks import RankFailure, on_ranks
from support.tasks import box_mask, write_image


def alone(work, *args, **kwargs):
    return on_ranks(1, functools.partial(work, *args, **kwargs))[0]


@pytest.mark.parametrize("shares_pool", [False, True], ids=["two models", "one model"])
def test_a_graph_outlives_another_that_was_recorded_on_its_stream(shares_pool):
    reserved = alone(null_graphs.replay_after_dropping, shares_pool)
    assert reserved <= 2 << 20, "a workspace has outlived the graphs"


def test_the_card_notices_a_graph_whose_workspace_is_gone():
    with pytest.raises(RankFailure, match="illegal memory access"):
        alone(null_graphs.replay_after_dropping, False, is_fixed=False)


def test_the_card_refuses_streams_that_do_not_fork_from_a_capture_and_rejoin_it():
    alone(null_graphs.record_a_transfer, starts_before=False, is_awaited=True)
    for starts_before, is_awaited in ((True, True), (False, False)):
        with pytest.raises(RankFailure, match="not permitted in a capture"):
            alone(null_graphs.record_a_transfer, starts_before=starts_before, is_awaited=is_awaited)


def test_no_further_graph_is_recorded_once_the_margin_is_half_gone():
    assert alone(null_graphs.record_two_forms, 0.05) == (True, True)
    assert alone(null_graphs.record_two_forms, 0.02) == (True, False)


@pytest.mark.parametrize("verb", ["generate", *exhaustive(("train",))])
def test_a_job_goes_on_eagerly_after_an_invalid_capture(verb, on_card):
    words = ["--offload"] if verb == "generate" else ["offload=true", "data.buckets=false"]
    job = on_card("rtx3060", verb, "flux", *words, work=null_jobs.failing_to_record)
    assert job.said.count("could not be recorded") == 1
    assert job.steps[-1].counts.uploaded > 1000


@pytest.fixture(scope="module")
def train(tiny, tmp_path_factory):
    """Runs `train` on two images in two buckets, whose captions differ in length."""
    photos = write_photos(tmp_path_factory.mktemp("photos"), [(48, 48), (100, 30)])

    def run(family, *words, ranks=1):
        words = tiny(family), photos, "-o", tmp_path_factory.mktemp("run") / "run", "resolution=64", "steps=8", *words
        return on_ranks(ranks, functools.partial(null_jobs.command, "rtx4090", "train", *words))[0]

    return run


def assert_replayed(job, passes=1):
    step = [each.counts for each in job.steps if each.counts.waits][-1]  # The steps of a sample do not wait.
    assert "could not" not in job.said
    assert (step.replays, step.waits) == (2 * passes + 1, 1)
    assert step.launches <= 50 * passes + 20


@sampled("sdxl", "zimage", "qwen", others=exhaustive)
def test_a_training_step_is_replayed(family, train):
    assert_replayed(train(family, "batch_size=2", "micro_batch_size=1", "gradient_checkpointing=true"), passes=2)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("flux", ["offload=true", "quantize=int8", "lora.dropout=0.1", "ema.decay=0.9", "schedule.name=cosine"]),
        *exhaustive(
            ("sd", ["dtype=fp16", "method=dora"]),
            ("flux", ["fast=true", "offload=true"]),
            ("klein", ["quantize=nf4", "method=lokr", "deterministic=true"]),
            ("sana", ["sample.prompts=[a fox]", "sample.steps=2", "sample.every=12", "steps=16"]),
        ),
        *matrix(*((name, ["batch_size=2", "data.buckets=false"]) for name in ("zimage", "qwen", "krea", "chroma"))),
    ],
    ids=str,
)
def test_it_is_replayed_with_other_features(name, words, train):
    assert_replayed(train(name, *words))


def test_it_is_replayed_on_two_ranks(train):
    assert_replayed(train("flux", "batch_size=2", "offload=true", ranks=2))


@pytest.mark.exhaustive
def test_the_denoiser_is_replayed_beside_an_eager_text_encoder(train):
    job = train("sd", "lora.text_encoder=true")
    assert job.steps[-1].counts.replays == 3


def test_the_eager_engine_replays_no_training(train):
    assert train("sd", "engine=eager", "steps=4").counts.replays == 0


@sampled("flux", "sdxl")
def test_the_step_cache_is_replayed_with_streamed_weights(family, on_card):
    """The card computes no drift, so the verdicts are given: two steps in three reuse their features."""
    job = on_card("rtx3060", "generate", family, "--offload", "--step-cache=1", "--steps=12", work=null_jobs.reusing)
    assert "could not" not in job.said
    last = [step.counts for step in job.steps[-3:]]
    assert all(step.replays > 0 and step.launches < 100 for step in last)


_WITH_NOISE = "euler-a-karras", "dpmpp-2m-sde", "dpmpp-sde", "dpm2-a", "ddpm", "tcd"
_OTHERS = "ddim", "deis", "dpm2", "heun", "lms", "pndm", "euler", "dpmpp-2m"


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        *(("sd", "euler-a"), ("sd", "unipc"), ("sd", "lcm"), ("flux", "euler-a")),
        *exhaustive(*(("sd", each) for each in _WITH_NOISE), ("flux", "unipc"), ("zimage", "euler"), ("qwen", "euler")),
        *matrix(*(("sd", each) for each in _OTHERS), ("sdxl", "euler"), ("sana", "unipc"), ("chroma", "dpmpp-2m-sde")),
    ],
)
def test_inpainting_does_not_wait_with_any_scheduler(name, scheduler, on_card, tmp_path):
    """At this size, a step's noise is too large for the driver to queue from ordinary memory."""
    image = write_image(tmp_path / "image.png", (256, 256))
    box_mask((256, 256)).save(mask := tmp_path / "mask.png")
    words = "--image", image, "--mask", mask, "--size=256", "--strength=1", f"--scheduler={scheduler}"
    job = on_card("rtx3060", "generate", name, *words)
    assert [step.counts.waits for step in job.steps] == [0] * 5


@pytest.mark.exhaustive
def test_the_graphs_memory_is_back_before_a_sample_loads_its_networks(tiny, photos, tmp_path):
    words = "train", tiny("sana"), photos, "-o", tmp_path / "run", "resolution=64", "steps=8"
    words += "sample.prompts=[a fox]", "sample.steps=2", "sample.every=8"
    ((replays, pooled),) = on_ranks(1, functools.partial(pooled_bytes_at_each_sample, *words))
    assert replays > 0
    assert pooled == [0, 0]


def pooled_bytes_at_each_sample(*words):
    pooled, generate = [], Sampler.generate

    def watched(*args):
        segments = torch.cuda.memory_snapshot()
        pooled.append(sum(each["total_size"] for each in segments if each["segment_pool_id"] != (0, 0)))
        return generate(*args)

    Sampler.generate = watched
    return null_jobs.command("rtx4090", *words).counts.replays, pooled
