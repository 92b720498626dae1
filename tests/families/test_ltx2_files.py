"""LTX-2's single files and LoRAs, with the names of Lightricks' code."""

import shutil

import pytest
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.assembly.presets import lora_preset
from diffloom.families import ltx2
from diffloom.families.file_kinds import describe_file
from diffloom.families.ltx2 import names
from support.ltx2 import add_upsampler, errors, is_same, stock_ltx2, video_of, write_lora

_VAE_BLOCKS = {
    "encoder.mid_block": "encoder.down_blocks.6",
    "decoder.mid_block": "decoder.up_blocks.0",
    **{f"down_blocks.{index}.downsamplers.0": f"down_blocks.{2 * index + 1}" for index in range(3)},
    **{f"down_blocks.{index}.resnets": f"down_blocks.{2 * index}.resnets" for index in range(3)},
    **{f"up_blocks.{index}.upsamplers.0": f"up_blocks.{2 * index + 1}" for index in range(3)},
    **{f"up_blocks.{index}.resnets": f"up_blocks.{2 * index + 2}.resnets" for index in range(3)},
}


def original_vae_key(key):
    old, new = next(((old, new) for old, new in _VAE_BLOCKS.items() if old in key), ("", ""))
    return names.AUDIO_VAE.original(key.replace(old, new).replace("resnets", "res_blocks"))


def original_checkpoint(stock):
    def connector_key(key):
        prefix = "text_embedding_projection." if "text_proj_in" in key else "model.diffusion_model."
        return prefix + names.CONNECTORS.original(key)

    renamings = {
        "transformer": lambda key: f"model.diffusion_model.{names.TRANSFORMER.original(key)}",
        "vae": lambda key: f"vae.{original_vae_key(key)}",
        "audio_vae": lambda key: f"audio_vae.{names.AUDIO_VAE.original(key)}",
        "vocoder": lambda key: f"vocoder.{names.VOCODER.original(key)}",
        "connectors": connector_key,
    }
    return {
        rename(key): tensor.clone()
        for name, rename in renamings.items()
        for key, tensor in getattr(stock, name).state_dict().items()
    }


def test_a_checkpoint_with_comfyuis_gemma_and_an_upsampler(tiny, tmp_path):
    stock = stock_ltx2(tiny("ltx2", seed=1))
    tensors = original_checkpoint(stock)
    assert {
        "model.diffusion_model.audio_prompt_adaln_single.linear.bias",
        "model.diffusion_model.av_ca_v2a_gate_adaln_single.linear.weight",
        "model.diffusion_model.transformer_blocks.0.scale_shift_table_a2v_ca_video",
        "model.diffusion_model.audio_embeddings_connector.transformer_1d_blocks.0.attn1.q_norm.weight",
        "text_embedding_projection.video_aggregate_embed.weight",
        "audio_vae.per_channel_statistics.std-of-means",
        "vocoder.ups.0.weight",
        "vocoder.resblocks.0.convs1.0.weight",
    } <= tensors.keys()
    audio = {key: tensor for key, tensor in tensors.items() if key.startswith("audio_vae.")}
    assert single_file_utils.convert_ltx2_audio_vae_to_diffusers(audio).keys() == stock.audio_vae.state_dict().keys()
    save_file(tensors, file := tmp_path / "ltx-2.3-22b-dev.safetensors")
    gemma = stock.text_encoder.model.language_model.state_dict(prefix="model.")
    save_file(gemma, tmp_path / "gemma_3_12B_it.safetensors")
    base = shutil.copytree(tiny("ltx2"), tmp_path / "base")
    upsampler = {key: tensor + 1 for key, tensor in add_upsampler(base).state_dict().items()}
    save_file(upsampler, tmp_path / "upscaler.safetensors")

    parts = {
        "text_encoder": tmp_path / "gemma_3_12B_it.safetensors",
        "latent_upsampler": tmp_path / "upscaler.safetensors",
    }
    pipeline = diffloom.load(file, base=base, part=parts, dtype="fp32")
    assert is_same(video_of(pipeline), video_of(stock))
    assert pipeline.latent_upsampler.final_conv.bias.equal(upsampler["final_conv.bias"])
    assert diffloom.load(file, base=base).latent_upsampler is not None

    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    assert names.base_of(shapes, "") == "diffusers/LTX-2.3-Diffusers"
    assert names.base_of({key: () for key in shapes if "ff.net.2.bias" not in key}, "").endswith("2.5-Diffusers")
    assert names.base_of(shapes | {"caption_projection.linear_1.bias": ()}, "") == "Lightricks/LTX-2"


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("ltx-2-19b-distilled-lora-384", 8),
        ("ltx-2.5-22b-distilled-lora-450-bf16", 8),
        ("ltx-2-19b-ic-lora-canny", None),
    ],
)
def test_the_distilled_loras_are_recognised(name, steps):
    preset = lora_preset(ltx2.SPEC, f"{name}.safetensors", {})
    assert (preset and preset.settings.steps) == steps


@pytest.mark.matrix
def test_musubis_lora_in_and_out(tiny, tmp_path):
    stock = stock_ltx2(model := tiny("ltx2"))
    plain = video_of(stock)
    comfy = write_lora(tmp_path / "comfy.safetensors", stock)
    musubi = write_lora(tmp_path / "musubi.safetensors", stock, style="musubi")
    assert "LTX-2" in str(describe_file({key: tensor.shape for key, tensor in load_file(musubi).items()}))
    stock.load_lora_weights(comfy)
    expected = video_of(stock)
    assert errors(plain, expected)[0] > 4
    assert is_same(video_of(diffloom.load(model, dtype="fp32", lora=musubi)), expected)
    for style in ("kohya", "diffusers"):
        exported = diffloom.export(musubi, tmp_path / f"{style}.safetensors", format=style, model=model).path
        assert is_same(video_of(diffloom.load(model, dtype="fp32", lora=exported)), expected)
    # ComfyUI knows a layer as `lora_unet_` and its original name.
    layers = {key.partition(".")[0] for key in load_file(tmp_path / "kohya.safetensors")}
    original = {key.partition(".lora_")[0].removeprefix("diffusion_model.") for key in load_file(comfy)}
    assert layers == {f"lora_unet_{name.replace('.', '_')}" for name in original}
