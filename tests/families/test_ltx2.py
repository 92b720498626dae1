"""LTX-2's frames and sound, against stock diffusers."""

import io
import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
import transformers
from diffusers.pipelines.ltx2 import LTX2VocoderWithBWE
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES
from PIL import Image

import diffloom
from diffloom.families.ltx2 import decoding
from diffloom.families.ltx2 import tiny as networks
from diffloom.media.videos import Sound, Video, as_mp4
from support.ltx2 import (
    OPTIONS,
    UNGUIDED,
    add_upsampler,
    errors,
    generated,
    in_two_stages,
    is_same,
    save_first_version,
    save_variant,
    sound_in,
    stock_ltx2,
    unshifted,
    video_of,
    write_lora,
)
from support.video import distance, first_frame, read_frames

STG = {"spatio_temporal_guidance_blocks": [1]}
DISTILLED = UNGUIDED | {"sigmas": DISTILLED_SIGMA_VALUES}


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("ltx2")


@pytest.fixture(scope="module")
def first_version(tmp_path_factory):
    return save_first_version(tmp_path_factory.mktemp("ltx") / "model")


def test_load_gives_stock_frames_and_samples(model):
    stock = stock_ltx2(model)
    expected = video_of(stock, **STG)
    assert is_same(video_of(diffloom.load(model, dtype="fp32"), **STG), expected)
    for other in (video_of(stock), video_of(stock, "an owl in the night", **STG)):
        frames, samples = errors(other, expected)
        assert frames > 2
        assert samples > 0.01


def test_generate_equals_stock_in_a_batch_and_says_that_frames_have_no_sound(model, tmp_path, caplog):
    prompts = ["a fox", "an owl in the night"]
    options = {"negative": "blur", "fps": 12, "audio_guidance": 4, "modality_guidance": 2}
    videos = generated(model, tmp_path, prompts, batch_size=2, **options)
    assert caplog.text.count("png cannot hold the video's sound") == 1
    arguments = {"negative_prompt": "blur", "frame_rate": 12, "audio_guidance_scale": 4}
    arguments |= {"modality_scale": 2, "audio_modality_scale": 2}
    for index, frames in enumerate(videos):
        assert distance(frames, video_of(stock_ltx2(model), prompts[index], 1 + index, **arguments)[0]) <= 1


def test_image_to_video_equals_stock_and_its_mp4_has_the_sound(model, tmp_path):
    first_frame((32, 32)).save(tmp_path / "photo.png")
    frames, samples = video_of(stock_ltx2(model, animates=True), image=first_frame((32, 32)))
    assert distance(generated(model, tmp_path, image=tmp_path / "photo.png")[0], frames) <= 1
    options = OPTIONS | {"format": "mp4", "image": tmp_path / "photo.png"}
    heard, rate, seconds = sound_in(diffloom.generate(model, "a fox", output=tmp_path, **options).pictures[0].path)
    assert (rate, seconds) == (24000, pytest.approx(17 / 24))
    assert heard.shape[1] / rate == pytest.approx(seconds, abs=0.05)
    # AAC blurs the noise that this model makes, so the stock samples are compressed too.
    compressed = sound_in(io.BytesIO(as_mp4(Video([first_frame()], 24, Sound(samples, rate)), "", None)))[0]
    assert np.abs(heard - compressed).mean() < np.abs(heard - np.roll(compressed, 1, 1)).mean() / 4


@pytest.mark.parametrize(("channels", "rate"), [(2, 48000), (2, 24000), (1, 16000)])
def test_a_click_stays_on_its_frame(channels, rate):
    samples = np.zeros((channels, rate), np.float32)
    samples[-1, rate // 2 :][:200] = 0.8 * np.hanning(200) * np.sin(np.arange(200) / 2)
    frames = [Image.new("RGB", (32, 32), "white" if index == 12 else "black") for index in range(24)]
    content = as_mp4(Video(frames, 24, Sound(samples, rate)), "key", "record")
    heard, heard_rate, seconds = sound_in(io.BytesIO(content))
    assert (len(heard), heard_rate, seconds) == (channels, rate, 1)
    assert np.abs(heard[:, :rate] - samples).max() < 0.1
    assert content == as_mp4(Video(frames, 24, Sound(samples, rate)), "key", "record")


@pytest.mark.exhaustive
def test_the_first_version_with_a_lora_for_its_connectors(first_version, tmp_path):
    stock = stock_ltx2(first_version)
    plain = video_of(stock)
    assert distance(generated(first_version, tmp_path)[0], plain[0]) <= 1
    lora = write_lora(tmp_path / "style.safetensors", stock)
    stock.load_lora_weights(lora)
    expected = video_of(stock)
    assert errors(plain, expected)[0] > 4
    assert is_same(video_of(diffloom.load(first_version, dtype="fp32", lora=lora, offload=True)), expected)
    switching = diffloom.load(first_version, dtype="fp32")
    switching.load_lora_weights(lora)
    assert is_same(video_of(switching), expected)


@pytest.mark.exhaustive
def test_two_stages_with_the_distilled_lora_for_the_second(model, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    stock = stock_ltx2(model)
    lora = write_lora(tmp_path / "ltx-2-19b-distilled-lora-384.safetensors", stock)
    expected = in_two_stages(stock, add_upsampler(model), {}, lambda: stock.load_lora_weights(lora))[0]
    assert expected.shape == (17, 64, 64, 3)
    # The first video's LoRA must be gone for the second's first stage.
    _, frames = generated(model, tmp_path / "out", hires=2, hires_lora=lora, count=2, seed=0)
    assert distance(frames, expected) <= 1
    again = diffloom.generate(like=tmp_path / "out" / "00001", output=tmp_path / "again", format="png")
    assert distance(read_frames(again.pictures[0].path), frames) == 0


def test_a_distilled_model_gets_its_schedule_in_both_stages(model, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    stock = stock_ltx2(model, animates=True)
    stock.scheduler = unshifted(stock.scheduler)
    stock.scheduler.save_pretrained(model / "scheduler")
    photo = first_frame((32, 32))
    photo.save(tmp_path / "photo.png")
    pipeline = diffloom.load(model, dtype="fp32", task="animate")
    output = pipeline(
        photo, "a fox", width=32, height=32, num_frames=17, generator=torch.manual_seed(1), output_type="np"
    )
    assert is_same((255 * output.frames[0], output.audio[0].numpy()), video_of(stock, image=photo, **DISTILLED))
    expected = in_two_stages(stock, add_upsampler(model), DISTILLED, image=photo)[0]
    assert distance(generated(model, tmp_path, hires=2, steps=None, image=tmp_path / "photo.png")[0], expected) <= 1


@pytest.mark.matrix
def test_an_undistilled_transformer_gets_its_shift_back(model, tmp_path):
    stock = stock_ltx2(model)
    distilled = shutil.copytree(model, tmp_path / "model")
    unshifted(stock.scheduler).save_pretrained(distilled / "scheduler")
    frames = generated(distilled, tmp_path / "out", part={"transformer": model / "transformer"})[0]
    assert distance(frames, video_of(stock)[0]) <= 1


def test_the_prompt_enhancer_is_not_loaded(model, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    index = json.loads((model / "model_index.json").read_text())
    index |= {"prompt_enhancer": index["text_encoder"], "processor": ["transformers", "Gemma3Processor"]}
    (model / "model_index.json").write_text(json.dumps(index))
    assert diffloom.load(model).prompt_enhancer is None


@pytest.mark.matrix
def test_a_folder_of_the_modular_pipeline_opens(model, tmp_path):
    stock = stock_ltx2(model)
    modular = diffusers.LTX2ModularPipeline()
    modular.update_components(**{name: part for name, part in stock.components.items() if part is not None})
    modular.save_pretrained(str(tmp_path / "modular"), overwrite_modular_index=True)
    assert distance(generated(tmp_path / "modular", tmp_path / "out")[0], video_of(stock)[0]) <= 1


def test_the_step_cache_reuses_both_streams_in_each_of_a_steps_three_calls(model):
    arguments = STG | {"num_inference_steps": 6}
    pipeline = diffloom.load(model, dtype="fp32", step_cache=1)
    computed = []
    pipeline.transformer.proj_in.register_forward_hook(lambda *_: computed.append(False))
    pipeline.transformer.transformer_blocks[1].ff.register_forward_hook(lambda *_: computed.__setitem__(-1, True))
    video = video_of(pipeline, **arguments)
    assert (len(computed), all(computed)) == (18, False)

    stock, inputs, added = stock_ltx2(model), [], {}

    def note(block, args, kwargs):
        inputs.append((kwargs["hidden_states"], kwargs["audio_hidden_states"]))

    def reuse(block, args, output):
        number = len(inputs) - 1
        if computed[number]:
            added[number % 3] = [after - before for after, before in zip(output, inputs[-1], strict=True)]
        return tuple(before + change for before, change in zip(inputs[-1], added[number % 3], strict=True))

    stock.transformer.transformer_blocks[0].register_forward_pre_hook(note, with_kwargs=True)
    stock.transformer.transformer_blocks[-1].register_forward_hook(reuse)
    assert is_same(video, video_of(stock, **arguments))


@pytest.mark.parametrize(
    "changes",
    [
        {"decoder_causal": True, "patch_size": 2},
        {
            "upsample_type": ("spatiotemporal", "temporal", "spatial"),
            "upsample_residual": (False,) * 3,
            "upsample_factor": (2, 1, 2),
            "decoder_block_out_channels": (16, 16, 32),
            "decoder_spatial_padding_mode": "zeros",
        },
    ],
)
@pytest.mark.parametrize("length", [1, 4])
@torch.no_grad()
def test_decoding_by_frames_equals_stock(changes, length):
    torch.manual_seed(0)
    vae = networks.autoencoder(**changes)
    latents = torch.randn(2, 4, length, 2, 3)
    expected = vae.decode(latents).sample
    decoding.decode_by_frames(vae, {})
    torch.testing.assert_close(vae.decode(latents).sample, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hires": 2}, "needs a latent upsampler"),
        ({"stg": 1}, "only for LTX-2.3"),
        ({"guidance": 1, "audio_guidance": 5}, "has an effect only if"),
        ({"frames": 20}, "use 17"),
    ],
)
def test_bad_settings_are_refused(options, message, first_version, tmp_path):
    with pytest.raises(diffloom.InputError, match=message):
        generated(first_version, tmp_path, **options)


def test_a_wrong_second_stage_is_refused(model, tmp_path):
    add_upsampler(model := shutil.copytree(model, tmp_path / "model"))
    cases = {"2": "needs distilled weights", "1.5": "has one scale", "2:0.1": "at least 0.125"}
    for hires, message in cases.items():
        with pytest.raises(diffloom.InputError, match=message):
            generated(model, tmp_path, hires=hires, preset="distilled" if ":" in hires else None)


@pytest.mark.matrix
def test_version_25_with_gemma_4(tmp_path):
    def gemma():
        sizes = {"hidden_size": 12, "intermediate_size": 37, "num_attention_heads": 4, "num_key_value_heads": 2}
        text = sizes | {"head_dim": 4, "global_head_dim": 8, "num_hidden_layers": 2, "vocab_size": 4096}
        return transformers.AutoModelForImageTextToText.from_config(transformers.Gemma4UnifiedConfig(text_config=text))

    def vocoder():
        sizes = {"in_channels": 32, "hidden_channels": 8, "resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}
        factors = {"upsample_kernel_sizes": [160], "upsample_factors": [160]}
        factors |= {f"bwe_{name}": [240] for name in factors}
        return LTX2VocoderWithBWE(
            **sizes, **{f"bwe_{name}": size for name, size in sizes.items()}, **factors, num_mel_channels=16
        )

    model = save_variant(
        tmp_path / "model",
        vocoder=vocoder,
        text_encoder=gemma,
        transformer=lambda: networks.transformer(ff_bias=False, use_keyframes_abs_pos_embedding=True),
    )
    assert is_same(video_of(diffloom.load(model, dtype="fp32", offload=True)), video_of(stock_ltx2(model)))
