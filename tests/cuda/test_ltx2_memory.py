"""LTX-2 through torch's CUDA back end."""

import functools

import diffusers
import null_jobs
import published
import pytest
from accelerate import init_empty_weights
from null_card import CONTEXT_BYTES, GPUS

from support.clips import write_clip
from support.ltx2 import from_the_first_step
from support.ranks import on_ranks
from support.video import first_frame, moving_square


def test_image_to_video_is_replayed_without_waiting(on_card, tmp_path):
    first_frame().save(tmp_path / "photo.png")
    work = functools.partial(from_the_first_step, null_jobs.command)
    job = on_card("rtx4090", "generate", "ltx2", "--frames=9", "--image", tmp_path / "photo.png", work=work)
    assert job.counts.replays > 0
    assert (job.counts.refused, job.retries, job.steps[-1].counts.waits) == (0, 0, 0)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("work", "name", "card"),
    [
        ("text", "ltx2-full", "rtx5080"),
        ("two stages", "ltx2-full", "rtx5080"),
        ("text", "ltx2-19b", "rtx5080"),
        ("train", "ltx2-full", "rtx4090"),
    ],
)
def test_published_sizes_fit_without_flags(work, name, card, tmp_path):
    published.save(name, model := tmp_path / "model", hollow=True)
    words = "generate", model, "a fox", "--steps=4"
    if work == "two stages":
        with init_empty_weights():
            upsampler = diffusers.LTX2LatentUpsamplerModel(use_rational_resampler=False)
        upsampler.save_config(model / "latent_upsampler")
        published._write_holes(model / "latent_upsampler", "diffusers", upsampler)
        first_frame((768, 512)).save(tmp_path / "photo.png")
        words = *words[:3], "--preset=distilled", "--hires=2", "--image", tmp_path / "photo.png"
    elif work == "train":
        (data := tmp_path / "clips").mkdir()
        write_clip(data / "0.mp4", moving_square(49, (768, 512)), 24)
        words = (
            "train",
            model,
            data,
            "steps=2",
            "quantize=int8",
            "data.prompt=a square",
            "sample.prompts=[a fox]",
            "sample.steps=2",
        )
    words += "-o", tmp_path / "output"
    (job,) = on_ranks(1, functools.partial(from_the_first_step, null_jobs.without_reading, card, *words))
    print(f"{name}: {job.counts.peak / 2**30:.2f} GiB reserved, {job.planned / 2**30:.2f} planned, {job.said[-900:]}")
    assert (job.counts.refused, "may run out" in job.said) == (0, False)
    assert job.counts.peak + CONTEXT_BYTES <= 0.95 * GPUS[card][0] * 2**30
