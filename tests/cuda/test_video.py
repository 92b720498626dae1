"""Wan through torch's CUDA back end."""

import functools

import null_jobs
import published
import pytest
from null_card import CONTEXT_BYTES, GPUS

from support.clips import write_clip
from support.marks import matrix
from support.ranks import on_ranks
from support.video import first_frame, moving_square, stock_wan, write_clips, write_lora


@pytest.mark.parametrize(("kind", "card"), [("experts", "rtx4090"), *matrix(("5b", "t4"), ("clip", "rtx3060"))])
def test_generating_and_training(kind, card, on_card, wan, tmp_path):
    first_frame().save(tmp_path / "photo.png")
    words = "--frames=9", *["--image", tmp_path / "photo.png"] * (kind != "experts")
    plain, small = (
        on_card(card, "generate", wan(kind), *words, *more) for more in ([], ["--offload", "--quantize=int8"])
    )
    assert plain.counts.replays > 0
    data = write_clips(tmp_path / "clips", with_still=False)
    words = "train", wan(kind), data, "-o", tmp_path / "run", "data.frames=[5]", "resolution=64", "steps=6"
    (training,) = on_ranks(1, functools.partial(null_jobs.command, card, *words, "offload=true", "quantize=int8"))
    assert training.steps[-1].counts.replays >= 3
    for job, waits in ((plain, 0), (small, 0), (training, 1)):
        assert (job.counts.refused, job.retries, job.steps[-1].counts.waits) == (0, 0, waits)


def test_switched_norms_and_modulations_are_replayed(on_card, wan, tmp_path):
    (tmp_path / "loras").mkdir()
    write_lora(tmp_path / "loras" / "a.safetensors", stock_wan(wan()).transformer, style="lightx2v")
    words = "--frames=9", "an owl <lora:a:0.5>", "--loras", tmp_path / "loras"
    for more in ([], ["--offload"]):
        job = on_card("rtx4090", "generate", wan(), *words, *more)
        assert job.counts.replays > 0
        assert (job.counts.refused, job.retries, job.steps[-1].counts.waits) == (0, 0, 0)
        assert "could not" not in job.said


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("verb", "name", "card"),
    [
        ("generate", "wan-full", "rtx3070"),
        ("generate", "wan-5b", "rtx3060"),
        ("generate", "wan-a14b", "rtx5080"),
        ("generate", "wan-i2v-a14b", "rtx5080"),
        ("train", "wan-a14b", "rtx4090"),
    ],
)
def test_published_sizes_fit_without_flags(verb, name, card, tmp_path):
    published.save(name, model := tmp_path / "model", hollow=True)
    if verb == "generate":
        first_frame((832, 480)).save(tmp_path / "photo.png")
        own = "a fox", "--steps=4", *["--image", tmp_path / "photo.png"] * ("i2v" in name)
    else:
        (data := tmp_path / "clips").mkdir()
        write_clip(data / "0.mp4", moving_square(33, (832, 480)), 16)
        own = data, "steps=2", "quantize=int8", "data.prompt=a square"
    (job,) = on_ranks(
        1, functools.partial(null_jobs.without_reading, card, verb, model, *own, "-o", tmp_path / "output")
    )
    print(
        f"{name}: {job.counts.peak / 2**30:.2f} GiB reserved, {job.planned / 2**30:.2f} planned, {job.retries} retries"
    )
    assert (job.counts.refused, "may run out" in job.said) == (0, False)
    assert job.counts.peak + CONTEXT_BYTES <= 0.95 * GPUS[card][0] * 2**30
