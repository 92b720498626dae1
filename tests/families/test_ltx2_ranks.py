"""LTX-2 on several ranks, compiled, and behind the server."""

import functools
import io
import shutil

import numpy as np
import openai
import pytest

import diffloom
from diffloom.media.videos import Sound, Video, as_mp4
from diffloom.serving.requests.validation import ClientRequest
from support.compiling import counting_graphs
from support.ltx2 import (
    add_upsampler,
    errors,
    is_same,
    save_first_version,
    sound_in,
    stock_ltx2,
    video_of,
    videos_on_splits,
)
from support.marks import exhaustive, matrix
from support.npu import on_npus
from support.ranks import on_ranks
from support.servers import draw_together, serving
from support.video import first_frame

pytestmark = pytest.mark.slow
STG = {"spatio_temporal_guidance_blocks": [1]}


@pytest.mark.parametrize(
    ("version", "ranks", "splits"),
    [
        *exhaustive(("2.3", 2, ["cfg=2", "stages=2", "sequence=2", "tensor=2"])),
        *matrix(
            ("2.0", 2, ["data=2", "sequence=2", "tensor=2"]), ("2.3", 4, ["sequence=2,stages=2", "cfg=2,tensor=2"])
        ),
    ],
)
def test_splits_give_stock_frames_and_samples(version, ranks, splits, tiny, tmp_path):
    model = tiny("ltx2") if version == "2.3" else save_first_version(tmp_path / "model")
    call = STG | {"image": first_frame((32, 32)), "num_inference_steps": 2}  # Each token has its own timestep.
    expected = video_of(stock_ltx2(model, animates=True), **call)
    jobs = [(model, {"split": split, "task": "animate"}, call) for split in splits]
    for videos in on_ranks(ranks, functools.partial(videos_on_splits, jobs)):
        for split, video in zip(splits, videos, strict=True):
            assert is_same(video, expected), (split, errors(video, expected))


@pytest.mark.matrix
def test_the_step_cache_does_not_depend_on_the_split(tiny):
    call = STG | {"num_inference_steps": 10}
    expected = video_of(diffloom.load(tiny("ltx2"), dtype="fp32", step_cache=0.3), **call)
    jobs = [(tiny("ltx2"), {"split": split, "step_cache": 0.3}, call) for split in ("cfg=2", "sequence=2", "stages=2")]
    for video in on_ranks(2, functools.partial(videos_on_splits, jobs))[1]:
        assert is_same(video, expected)


@pytest.mark.matrix
@pytest.mark.parametrize(("ranks", "options"), [(1, {}), (2, {"split": "cfg=2"})])
def test_the_server_batches_videos_at_different_steps(ranks, options, tiny):
    settings = {"size": "32x32", "frames": 17, "steps": 3}
    prompts = "a fox", "an owl in the night", "snow"
    wishes = [ClientRequest(prompt=prompt, settings=settings | {"seed": 1}, is_video=True) for prompt in prompts]
    videos, batch_sizes = on_ranks(ranks, functools.partial(draw_together, tiny("ltx2"), options, wishes))[0]
    assert max(batch_sizes) >= 2
    for prompt, video in zip(prompts, videos, strict=True):
        frames, samples = errors(
            (np.stack(video.frames), video.sound.samples), video_of(stock_ltx2(tiny("ltx2")), prompt)
        )
        assert frames <= 1
        assert samples < 1e-3


@pytest.mark.matrix
def test_a_device_without_float64(tiny):
    jobs = [(tiny("ltx2"), {"device": "npu", "offload": True}, STG)]
    ((video,),) = on_npus(1, videos_on_splits, jobs)
    assert is_same(video, video_of(stock_ltx2(tiny("ltx2")), **STG))


@pytest.mark.matrix
def test_compiled_and_quantized(tiny):
    expected = video_of(stock_ltx2(tiny("ltx2")), **STG)
    with counting_graphs() as graphs:
        assert is_same(video_of(diffloom.load(tiny("ltx2"), dtype="fp32", engine="compile"), **STG), expected)
    assert 0 < len(graphs) <= 6
    frames, samples = errors(video_of(diffloom.load(tiny("ltx2"), dtype="fp32", quantize="int8"), **STG), expected)
    assert 0 < frames < 15
    assert samples < 0.05


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_servers_videos_have_their_sound(tiny, tmp_path):
    add_upsampler(model := shutil.copytree(tiny("ltx2"), tmp_path / "model"))
    stock = stock_ltx2(model)
    settings = {"num_frames": 17, "num_inference_steps": 3}
    with serving(model, "--dtype=fp32") as server:
        videos = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).videos
        jobs = [videos.create(prompt="a fox", size="32x32", extra_body=settings | {"seed": seed}) for seed in (1, 2)]
        files = [videos.download_content(videos.poll(job.id, poll_interval_ms=20).id).read() for job in jobs]
        with pytest.raises(openai.BadRequestError, match="distilled"):
            videos.create(prompt="a fox", size="32x32", extra_body=settings | {"hires_scale": 2})
    sounds = (Sound(video_of(stock, seed=seed)[1], 24000) for seed in (1, 2))
    expected = [sound_in(io.BytesIO(as_mp4(Video([first_frame()], 24, sound), "", None)))[0] for sound in sounds]
    for file, own, other in zip(files, expected, expected[::-1], strict=True):
        heard = sound_in(io.BytesIO(file))[0]
        assert np.abs(heard - own).mean() < np.abs(heard - other).mean() / 3


@pytest.mark.matrix
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_server_runs_both_stages(tiny, tmp_path):
    add_upsampler(model := shutil.copytree(tiny("ltx2"), tmp_path / "model"))
    options = {"size": "32x32", "frames": 9, "seed": 1, "dtype": "fp32", "preset": "distilled", "hires": 2}
    local = sound_in(diffloom.generate(model, "a fox", output=tmp_path, **options).pictures[0].path)[0]
    with serving(model, "--dtype=fp32", "--preset=distilled") as server:
        videos = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).videos
        body = {"num_frames": 9, "seed": 1, "hires_scale": 2}
        job = videos.create_and_poll(prompt="a fox", size="32x32", extra_body=body, poll_interval_ms=20)
        heard = sound_in(io.BytesIO(videos.download_content(job.id).read()))[0]
    assert job.size == "64x64"
    assert np.abs(heard - local).mean() < local.std(1).min() / 10
