"""Drawing with each kind of Wan against stock diffusers, and the files that come out."""

import functools
import json

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import diffloom
from diffloom.media.encoding import encode_video, read_record
from diffloom.media.videos import Video
from support import video
from support.commands import refusal, succeed
from support.marks import exhaustive
from support.npu import on_npus
from support.ranks import on_ranks
from support.video import clip_of, distance, drawn, first_frame, read_frames, stock_wan

SMALL = "--size=48", "--frames=9", "--steps=4", "--dtype=fp32"


def test_clips_from_text_equal_stock_in_a_batch(wan, tmp_path):
    prompts, stock = ["a fox", "an owl &amp; a hen"], stock_wan(wan())
    words = *SMALL, "--guidance=4.5", "--negative=blur", "--seed=3", "--batch-size=2", "--format=png"
    succeed("generate", wan(), *prompts, "-o", tmp_path, *words)
    expected = [clip_of(stock, prompt, 3 + index, negative_prompt="blur") for index, prompt in enumerate(prompts)]
    assert sorted(each.name for each in (tmp_path / "00000").iterdir()) == [f"000{index}.png" for index in range(9)]
    assert max(distance(read_frames(tmp_path / f"0000{index}"), expected[index]) for index in range(2)) <= 1
    assert distance(expected[0], clip_of(stock, prompts[1], 3, negative_prompt="blur")) > 2


def test_two_experts_get_their_authors_settings(wan, tmp_path):
    stock = stock_wan(wan("experts"))
    assert (
        distance(drawn(wan("experts"), tmp_path, guidance=None), clip_of(stock, guidance_scale=4, guidance_scale_2=3))
        <= 1
    )
    assert distance(ours := drawn(wan("experts"), tmp_path, guidance_2=9), clip_of(stock, guidance_scale_2=9)) <= 1
    assert distance(ours, drawn(wan("experts"), tmp_path, guidance_2=9, shift=3)) > 2


@pytest.mark.parametrize(
    ("kind", "has_last"),
    [("animating experts", False), ("animating experts", True), ("clip", False), ("between", True), ("5b", False)],
)
def test_a_first_frame_is_animated_as_in_stock(kind, has_last, wan, tmp_path):
    size = (64, 96) if kind == "5b" else video.SIZE
    images = {"image": first_frame(size)} | ({"last_image": first_frame(size, 1)} if has_last else {})
    for name, image in images.items():
        image.save(tmp_path / f"{name}.png")
    files = {name: tmp_path / f"{name}.png" for name in images}
    expected = clip_of(stock_wan(wan(kind), animates=True), size=size, **images)
    for options in ({}, {"offload": True}):
        assert (
            distance(drawn(wan(kind), tmp_path / "out", size="{}x{}".format(*size), **files, **options), expected) <= 1
        )


def test_the_5b_also_draws_from_text(wan, tmp_path):
    assert distance(drawn(wan("5b"), tmp_path, size="64"), clip_of(stock_wan(wan("5b")), size=(64, 64))) <= 1


def test_half_types_tiles_and_lossy_options(wan, tmp_path):
    exact = clip_of(stock := stock_wan(wan()))
    for options, most in (({"dtype": "bf16"}, 24), ({"dtype": "fp16"}, 3), ({"quantize": "int8"}, 24)):
        assert 0 < distance(drawn(wan(), tmp_path, **options), exact) <= most
    assert distance(drawn(wan(), tmp_path, steps=12, step_cache=100), drawn(wan(), tmp_path, steps=12)) > 0
    stock.vae.enable_tiling()
    tiled = drawn(wan(), tmp_path, size="288x16", frames=5, vae_tiling=True)
    assert distance(tiled, clip_of(stock, size=(288, 16), num_frames=5)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "splits",
    [
        ["tensor=2", "sequence=2", "stages=2", "cfg=2"],
        *exhaustive((["tensor=2,sequence=2", "cfg=2,stages=2", "sequence=4"],)),
    ],
)
def test_any_split_draws_the_same(splits, wan):
    """One clip is so tall that each rank of the sequence axis decodes a band that ends within the frame."""
    wide = {"size": (96, 96), "image": first_frame((96, 96))}
    calls = {"experts": {"size": (16, 336)}, "clip": {"image": first_frame()}, "5b": wide}
    jobs = [
        (wan(kind), {"split": split, "task": "animate" if "image" in call else "text"}, call)
        for split in splits
        for kind, call in calls.items()
    ]
    expected = [clip_of(stock_wan(wan(kind), animates="image" in call), **call) for kind, call in calls.items()]
    for clips in on_ranks(2 if splits[0] == "tensor=2" else 4, functools.partial(video.clips_on_splits, jobs)):
        assert max(map(distance, clips, expected * len(splits))) <= 1


@pytest.mark.slow
def test_the_experts_take_turns_on_a_device_that_cannot_hold_both(wan):
    (results,) = on_npus(1, video.in_tight_memory_with_any_host, wan("experts"))
    for clip, present in results:
        assert distance(clip, clip_of(stock_wan(wan("experts")))) <= 1
        assert present == {(True, False), (False, True)}


def test_an_mp4_has_its_colours_and_rate(tmp_path):
    frames = video.moving_square(9)
    (path := tmp_path / "clip.mp4").write_bytes(content := encode_video(Video(frames, 24), {"prompt": "狐", "seed": 1}))
    assert content.index(b"moov") < content.index(b"mdat"), "a browser must be able to start before it has all"
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        assert (stream.codec.name, stream.pix_fmt, stream.average_rate, stream.frames) == ("h264", "yuv420p", 24, 9)
        assert (stream.codec_context.colorspace, stream.codec_context.color_range) == (1, 1)
        luma = np.frombuffer(next(container.decode(stream)).planes[0], np.uint8)[0]
    assert luma == pytest.approx(16 + 219 / 255 * np.dot((0.2126, 0.7152, 0.0722), frames[0].getpixel((0, 0))), abs=2)
    assert read_record(path)["prompt"] == "狐"


def test_like_compare_and_vary_work_on_clips(wan, tmp_path):
    first_frame().save(photo := tmp_path / "photo.png")
    words = *SMALL, "--fps=12", "--guidance-2=2", "--image", photo, "--last-image", photo
    (made,) = succeed("generate", wan("animating experts"), "a fox", "-o", tmp_path / "a", *words)["images"]
    assert made["path"] == str(tmp_path / "a" / "00000.mp4")
    succeed("generate", "--like", made["path"], "-o", tmp_path / "b")
    assert succeed("compare", tmp_path / "a", tmp_path / "b")["largest_difference"] == 0
    grid = succeed("generate", "--like", made["path"], "-o", tmp_path / "c", "--vary=steps=2,3", "--format=webp")
    with Image.open(grid["images"][0]["path"]) as clip:
        durations = [frame.load() and frame.info["duration"] for frame in ImageSequence.Iterator(clip)]
    assert (len(durations), sum(durations)) == (9, 750)
    assert Image.open(grid["grid"]).width > 256
    assert succeed("compare", tmp_path / "c", "--sheet", tmp_path / "sheet.png")["changed_settings"] == {
        "steps": [2, 3]
    }


def test_a_photograph_is_animated_at_the_models_area(wan, tmp_path):
    first_frame((3000, 4000)).save(photo := tmp_path / "photo.jpg")
    job = succeed("plan", wan("clip"), "--image", photo, "--tflops=1")["job"]
    assert (job["width"], job["height"], job["frames"]) == (544, 736, 81)


@pytest.mark.parametrize(
    ("kind", "words", "message"),
    [
        ("text", "--frames=10", "use 9"),
        ("text", "--frames=5000", "from 1 to 1001"),
        ("text", "--format=gif", "mp4"),
        ("text", "--guidance-2=3", "only one denoiser"),
        ("text", "--image=photo.png", "no pipeline for animating a first frame"),
        ("text", "--hires=2", "which Wan cannot do"),
        ("experts", "--guidance=1 --guidance-2=3", "only if --guidance is above 1"),
        ("clip", "--steps=1", "this model is for animating a first frame"),
        ("clip", "--image=photo.png --strength=0.5", "leave out --strength"),
        ("clip", "--last-image=photo.png", "add --image"),
        ("5b", "--image=photo.png --last-image=photo.png", "cannot end a video on a given frame"),
        ("between", "--image=photo.png", "add --last-image"),
        (None, "--frames=9", "generates images"),
        (None, "--format=mp4", "makes images"),
    ],
)
def test_bad_input(kind, words, message, wan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first_frame().save("photo.png")
    assert message in refusal("generate", wan(kind) if kind else "starter", "a fox", "-o", "out", *words.split())


def test_a_program_gets_the_stock_pipeline_and_its_own_shift(wan):
    pipeline = diffloom.load(wan("experts"), dtype="fp32")
    assert (type(pipeline).__name__, pipeline.scheduler.config.flow_shift) == ("WanPipeline", 12)
    assert json.loads((wan("experts") / "scheduler" / "scheduler_config.json").read_text())["flow_shift"] == 3
    latents = torch.randn(1, 4, 3, 4, 4)
    with torch.no_grad():
        torch.testing.assert_close(
            pipeline.vae.decode(latents).sample, stock_wan(wan("experts")).vae.decode(latents).sample, atol=1e-4, rtol=0
        )
