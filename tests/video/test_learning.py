"""Training on clips."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import diffloom
from diffloom.data.dataset import scan_dataset
from diffloom.data.layouts import Reading
from diffloom.families import FAMILIES
from diffloom.spec import DenoiserSpec
from support.clips import write_clip
from support.commands import refusal, succeed
from support.runs import ADAPTER, assert_identical, losses, train, train_on, weights
from support.video import clip_of, distance, drawn, moving_square, stock_wan, write_clips

SETTINGS = {"data": {"frames": [1, 5, 9]}, "resolution": 48, "lora": {"rank": 2}}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("data") / "clips")


def record_calls(monkeypatch):
    calls = []
    for spec in FAMILIES["wan"].with_role(DenoiserSpec):

        def predict(denoiser, noisy, time, condition, spec=spec, own=spec.predict):
            calls.append((spec.name, noisy, time, condition))
            return own(denoiser, noisy, time, condition)

        monkeypatch.setitem(vars(spec), "predict", predict)
    return calls


def left_edges(sample):
    reds = (np.asarray(frame, int)[16, :, 0] > 128 for frame in sample.images())
    return [int(row.argmax()) for row in reds]


def test_clips_as_phones_and_editors_write_them(tmp_path):
    frames = moving_square(16, step=2)
    write_clip(tmp_path / "double-rate.MOV", frames, 16)
    write_clip(tmp_path / "phone.mp4", [each.rotate(-90, expand=True) for each in frames[::2]], 8, rotation=90)
    odd = [each.crop((0, 0, 63, 47)) for each in frames[::2]]
    odd[0].save(tmp_path / "odd.gif", append_images=odd[1:], duration=125)
    odd[0].save(tmp_path / "still.gif")
    with av.open(str(tmp_path / "variable.webm"), "w") as container:
        stream, sound = container.add_stream("libvpx-vp9", 16), container.add_stream("libopus", 48000)
        stream.width, stream.height = frames[0].size
        for index in (0, 1, 2, 4, 5, 6, 8, 12):
            frame = av.VideoFrame.from_image(frames[index])
            frame.pts, frame.time_base = index, Fraction(1, 16)
            container.mux(stream.encode(frame))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 1920), np.int16), "s16", "stereo")
        silence.sample_rate = 48000
        container.mux([*stream.encode(), *sound.encode(silence), *sound.encode()])
    write_clip(tmp_path / "short.mp4", frames[:3])
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "phone.mp4").read_bytes()[:600])

    samples, findings = scan_dataset(str(tmp_path), Reading("a square", frames=(1, 5, 33), fps=8))
    by_name = {each.name: each for each in samples}
    assert (by_name.pop("still.gif").frames, by_name["odd.gif"].size, by_name["phone.mp4"].size) == (
        1,
        (63, 47),
        (64, 48),
    )
    assert len(by_name) == 4
    for sample in by_name.values():
        assert left_edges(sample) == pytest.approx([0, 4, 8, 12, 16], abs=1), sample.name
        assert sample.image().getpixel((60, 40)) == pytest.approx((30, 60, 200), abs=6), sample.name
    assert [each.split()[:3] for each in findings.problems] == [
        ["cut.mp4", "is", "damaged,"],
        ["short.mp4", "has", "3"],
    ]


def test_stock_diffusers_draws_what_training_drew(wan, clips, tmp_path, monkeypatch):
    calls, sample = record_calls(monkeypatch), {"prompts": ["a fox"], "steps": 4, "guidance": 4.5, "seed": 1}
    result = train(wan(), clips, tmp_path / "run", **SETTINGS, sample=sample)
    assert {noisy.shape[2] for _, noisy, *_ in calls} == {1, 2, 3}
    plain, ours = clip_of(stock_wan(wan())), drawn(wan(), tmp_path / "out", lora=tmp_path / "run")
    for name in (result.name, "comfyui_lora_weights.safetensors"):
        (stock := stock_wan(wan())).load_lora_weights(tmp_path / "run", weight_name=name)
        assert distance(ours, clip_of(stock)) <= 1 < distance(ours, plain)
    assert "lora_unet_blocks_0_self_attn_q.lora_down.weight" in load_file(tmp_path / "run" / name)
    shown = np.asarray(Image.open(tmp_path / "run" / "samples" / "step-000004-0.png"), float)
    assert distance(shown[48:, 48:], ours[-1]) <= 1
    assert (tmp_path / "run" / "samples" / "step-000004-0.mp4").exists()
    monkeypatch.chdir(tmp_path / "run")
    monkeypatch.setenv("BASE_MODEL", str(wan()))
    exec((tmp_path / "run" / "README.md").read_text().split("```python")[1].split("```")[0])
    assert Image.open("video.webp").n_frames == 9


@pytest.mark.parametrize("kind", ["clip", "animating experts"])
def test_a_first_frame_conditions_training_as_it_does_drawing(kind, wan, tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()
    write_clip(data / "0.mp4", moving_square(9, (48, 48)), 16)
    calls, settings = record_calls(monkeypatch), {"data": {"frames": [9], "prompt": "a fox"}, "resolution": 48}
    train(wan(kind), data, tmp_path / "run", **settings, steps=1, batch_size=1, sample={"prompts": ["a"], "steps": 2})
    stock, seen = stock_wan(wan(kind)), []
    stock.transformer.register_forward_hook(
        lambda _, args, kwargs, out: seen.append((kwargs, out[0])), with_kwargs=True
    )
    (sample,), _ = scan_dataset(str(data), Reading("a fox", frames=(9,), fps=16))
    clip_of(stock, image=sample.image())
    inputs, expected = seen[0]
    noisy, time = inputs["hidden_states"][:, :4], inputs["timestep"] / 1000
    prediction = FAMILIES["wan"].denoiser.predict(stock.transformer, noisy, time, calls[0][3])
    torch.testing.assert_close(prediction, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("expert", ["high", "low", None])
def test_each_expert_learns_at_its_own_noise_levels(expert, wan, clips, tmp_path, monkeypatch):
    calls, model, run = record_calls(monkeypatch), wan("experts"), tmp_path / "run"
    sample = {"prompts": ["a fox"], "steps": 4, "guidance": 4.5, "seed": 1}
    train(
        model,
        clips,
        run,
        **SETTINGS | {"lora": {"rank": 2, "expert": expert}},
        sample=sample,
        gradient_checkpointing=True,
    )
    trained = {"high": ["transformer"], "low": ["transformer_2"], None: ["transformer", "transformer_2"]}[expert]
    assert {name for name, *_ in calls} == {key.partition(".")[0] for key in weights(run)} == {*trained}
    assert all(((time >= 0.875) == (name == "transformer")).all() for name, _, time, _ in calls)

    stock, files = stock_wan(model), sorted(run.glob("comfyui*"))
    for name, file in zip(trained, files, strict=True):
        stock.load_lora_weights(
            run, weight_name=file.name, adapter_name=name, load_into_transformer_2=name != "transformer"
        )
    expected = clip_of(stock)
    assert distance(expected, clip_of(stock_wan(model))) > 2
    for chosen in (run, files):
        assert distance(drawn(model, tmp_path / "out", lora=chosen), expected) <= 1
    if expert:
        assert "set lora.expert" in refusal(
            "train", model, clips, "-o", tmp_path / "more", f"lora.init={run}", "data.frames=[5]"
        )
    assert distance(np.asarray(Image.open(run / "samples" / "step-000004-0.png"), float)[48:, 48:], expected[-1]) <= 1


@pytest.mark.slow
def test_resuming_and_two_ranks_give_the_same_run(wan, clips, tmp_path):
    settings = SETTINGS | {"batch_size": 3, "validation": {"count": 1, "every": 2}}
    train(wan("experts"), clips, tmp_path / "unbroken", **settings)
    for steps in (2, 4):
        train(wan("experts"), clips, tmp_path / "resumed", **settings, steps=steps)
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken")
    train_on(2, wan("experts"), clips, tmp_path / "two", **settings)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "unbroken"), rel=1e-4)


def test_distilling(wan, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a fox\nan owl\n")
    words = "student.steps=2", "steps=2", "resolution=32", "data.frames=[5]", "dtype=fp32", "lr=1e-2"
    succeed("distill", wan(), prompts, "-o", tmp_path / "run", *words)
    assert any(each.any() for key, each in load_file(tmp_path / "run" / ADAPTER).items() if "lora_B" in key)
    (made,) = diffloom.generate(wan(), "a", output=tmp_path, lora=tmp_path / "run", size="32", frames=5).details[
        "images"
    ]
    assert (made["steps"], made["guidance"]) == (2, 1)


@pytest.mark.parametrize(
    ("kind", "words", "message"),
    [
        ("text", "data.frames=[10]", "use 9"),
        ("text", "data.frames=[9]", "1.mp4 has 6 frame(s)"),
        ("text", "lora.expert=low", "only one denoiser"),
        ("experts", "method=full", "only an adapter can train"),
        ("clip", "data.frames=[5]", "still.png"),
        ("between", "data.frames=[5]", "between two frames"),
        (None, "data.fps=8", "generates images"),
    ],
)
def test_bad_settings(kind, words, message, wan, clips, tmp_path):
    assert message in refusal("train", wan(kind) if kind else "starter", clips, "-o", tmp_path / "run", words)


def test_the_report_on_a_folder_of_clips(wan, clips):
    assert "0.mp4 has 12 frame(s)" in str(succeed("data", clips, "--model", wan())["problems"])
    report = succeed("data", clips, "--model", wan(), "--frames=5")
    assert report["problems"] == []
    assert [each.get("windows") for each in report["samples"]] == [2, 1, 2, None]
