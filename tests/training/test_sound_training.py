"""Training LTX-2, whose videos have sound."""

import functools

import av
import diffusers
import numpy as np
import pytest
import torch
from transformers import audio_utils

import diffloom
from diffloom.families import FAMILIES
from diffloom.families.ltx2 import audio_encoding, training
from diffloom.families.ltx2.sampling import WITHOUT_GUIDANCE
from diffloom.training.objectives.denoising import Denoising
from support.datasets import blotches
from support.runs import assert_identical, losses, train, train_on, weights
from support.sounds import beeps, write_sounding_clip
from support.stock import load_stock

FPS, FRAMES = 24, 9
VIDEO = {"data": {"frames": [1, FRAMES], "prompt": "a red fox"}, "resolution": 32}
SAMPLE = {"prompts": ["a red fox"], "steps": 2, "seed": 0}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sounds")
    frames = [blotches((32, 32), index) for index in range(FRAMES)]
    frames[0].save(folder / "still.png")
    write_sounding_clip(folder / "silent.mp4", frames[::-1], FPS)
    write_sounding_clip(folder / "sounding.mp4", frames, FPS, beeps({0.1: 440}, 0.5, 48_000), 48_000)
    return folder


def contents(path):
    with av.open(str(path)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    with av.open(str(path)) as container:
        return frames.astype(int), np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], 1)


def assert_generate_repeats(model, run, tmp_path, **options):
    result = diffloom.generate(
        model, "a red fox", output=tmp_path / "out", lora=run, seed=0, size="32", frames=FRAMES, dtype="fp32", **options
    )
    (frames, sound), (their_frames, their_sound) = map(
        contents, (max(run.glob("samples/*.mp4")), result.pictures[0].path)
    )
    assert np.abs(frames - their_frames).mean() < 1
    assert np.abs(sound - their_sound).mean() < 0.02 * np.abs(sound).mean()


def test_the_spectrogram_is_slaneys_log_mel_of_magnitudes():
    waveform = np.random.default_rng(0).uniform(-1, 1, 6000).astype(np.float32)
    filters = audio_utils.mel_filter_bank(513, 64, 0, 8000, 16_000, norm="slaney", mel_scale="slaney")
    window = audio_utils.window_function(1024, "hann")
    expected = audio_utils.spectrogram(
        waveform, window, 1024, 160, power=1, mel_filters=filters, mel_floor=1e-5, log_mel="log"
    )
    config = {"sample_rate": 16_000, "mel_bins": 64, "mel_hop_length": 160}
    ours = audio_encoding.log_mel(config, torch.from_numpy(waveform)[None, None])
    np.testing.assert_allclose(ours[0, 0], expected.T, atol=1e-4)


@pytest.mark.parametrize(("frames", "fps"), [(9, 24), (1, 24), (17, 30)])
@torch.no_grad()
def test_training_calls_the_denoiser_as_the_pipeline_does(frames, fps, tiny):
    stock, calls = load_stock(tiny("ltx2")), []
    stock.transformer.register_forward_hook(
        lambda _, args, kwargs, output: calls.append((kwargs, output)), with_kwargs=True
    )
    pixels = torch.rand(1, 3, frames, 32, 64) * 2 - 1
    waveform = torch.rand(1, 2, round(frames / fps * 16_000)) - 0.5
    noisy = training.encode_video(stock.vae, pixels)[0], audio_encoding.encode_audio(stock.audio_vae, waveform)[0]
    options = {"width": 64, "height": 32, "num_frames": frames, "frame_rate": fps, "sigmas": [0.6, 0.3]}
    call = functools.partial(
        stock,
        " a red fox",
        guidance_scale=1,
        output_type="latent",
        **options | WITHOUT_GUIDANCE,
    )
    _, generated_audio = call(return_dict=False)
    assert generated_audio.shape == noisy[1].shape

    # The pipeline normalises the autoencoders' latents itself.
    calls.clear()
    audio = stock.audio_vae.encode(audio_encoding.log_mel(stock.audio_vae.config, waveform)).latent_dist.mode()
    call(latents=stock.vae.encode(pixels).latent_dist.mode(), audio_latents=audio[:, :, : generated_audio.shape[2]])
    inputs, (video_velocity, audio_velocity) = calls[0]
    condition = training.encode_text(
        stock.text_encoder, stock.tokenizer, [" a red fox"], {}, connectors=stock.connectors
    )
    ours = training.predict(stock.transformer, noisy, inputs["timestep"] / 1000, condition | {"fps": torch.tensor(fps)})
    torch.testing.assert_close(diffusers.LTX2Pipeline._pack_latents(ours[0]), video_velocity, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        diffusers.LTX2Pipeline._pack_audio_latents(ours[1]), audio_velocity, atol=1e-4, rtol=1e-4
    )


def test_only_an_example_with_sound_has_an_audio_loss(tiny, mixed, tmp_path, monkeypatch):
    noised, predictions, add_noise = [], [], Denoising.add_noise
    monkeypatch.setattr(Denoising, "add_noise", lambda *args: noised.append(add_noise(*args)) or noised[-1])
    spec = FAMILIES["ltx2"].denoiser
    monkeypatch.setitem(
        vars(spec), "predict", lambda *args: predictions.append(training.predict(*args)) or predictions[-1]
    )
    train(tiny("ltx2"), mixed, tmp_path / "run", **VIDEO, steps=3, batch_size=1, loss={"audio_weight": 0.5})
    assert sorted((each.noisy.shape[1], each.sound.weight) for each in noised) == [(1, 0), (2, 0), (2, 0.5)]
    expected = [
        (video[0] - each.target).square().mean() + each.sound.weight * (audio[0] - each.sound.target).square().mean()
        for each, (video, audio) in zip(noised, predictions, strict=True)
    ]
    assert losses(tmp_path / "run") == pytest.approx([loss.item() for loss in expected], rel=1e-5)

    noised.clear()
    train(
        tiny("ltx2"),
        mixed,
        tmp_path / "muted",
        **VIDEO | {"data": VIDEO["data"] | {"audio": False}},
        steps=3,
        batch_size=1,
    )
    assert [each.sound.weight for each in noised] == [0, 0, 0]


def test_a_sample_has_the_frames_and_the_sound_that_generate_makes(tiny, mixed, tmp_path):
    train(tiny("ltx2"), mixed, tmp_path / "run", **VIDEO, steps=2, batch_size=3, lr=0.05, sample=SAMPLE)
    assert_generate_repeats(tiny("ltx2"), tmp_path / "run", tmp_path, steps=2)
    before, after = (contents(path)[1] for path in sorted(tmp_path.glob("run/samples/*.mp4")))
    assert np.abs(before - after).max() > 0


def test_distilling_teaches_both_streams(tiny, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a red fox\na blue whale")
    options = {"steps": 3, "resolution": 32, "batch_size": 2, "dtype": "fp32", "device": "cpu", "lr": 0.01}
    options |= {
        "student": {"steps": 2, "warmup": 1},
        "data": {"frames": [FRAMES]},
        "sample": {"prompts": ["a red fox"]},
    }
    diffloom.distill(tiny("ltx2"), prompts, run := tmp_path / "run", **options)
    # Only the loss of its own stream reaches a feed-forward layer of the last block.
    for layer in ("ff", "audio_ff"):
        assert weights(run)[f"transformer.transformer_blocks.2.{layer}.net.2.lora_B.weight"].any()
    assert_generate_repeats(tiny("ltx2"), run, tmp_path)


@pytest.mark.exhaustive
def test_it_is_the_same_run_after_resuming_and_on_two_ranks(tiny, mixed, tmp_path):
    options = VIDEO | {"batch_size": 3, "checkpoint": {"every": 1}}
    train(tiny("ltx2"), mixed, tmp_path / "whole", **options, steps=2)
    for steps in (1, 2):
        train(tiny("ltx2"), mixed, tmp_path / "resumed", **options, steps=steps)
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    train_on(2, tiny("ltx2"), mixed, tmp_path / "split", **options, steps=2)
    assert losses(tmp_path / "split") == pytest.approx(losses(tmp_path / "whole"), rel=1e-4)
