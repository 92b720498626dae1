"""LoKr, LoHa, Tucker's form and other tools' spellings, against `lycoris-lora` and plain sums."""

import pytest
import torch
from lycoris import LycorisNetwork, create_lycoris
from safetensors.torch import load_file, save_file

import diffloom
from support import files
from support.commands import refusal
from support.stock import denoiser_of, difference, draw, load_stock


def both_ways(model, path, scale):
    switched = diffloom.load(model, dtype="fp32")
    switched.load_lora_weights(path, adapter_name="a")
    switched.set_adapters("a", scale)
    return draw(diffloom.load(model, dtype="fp32", lora=(path, scale))), draw(switched)


@pytest.mark.parametrize(
    "options",
    [
        {"algo": "lokr", "linear_dim": 10000, "conv_dim": 10000, "factor": 4},
        {"algo": "lokr", "linear_dim": 1, "conv_dim": 1, "decompose_both": True, "use_tucker": True},
        {"algo": "lokr", "linear_dim": 1, "conv_dim": 1},
        {"algo": "loha"},
        {"algo": "loha", "use_tucker": True},
        {"algo": "locon", "use_tucker": True},
        {"algo": "loha", "dora_wd": True},
    ],
    ids=str,
)
def test_lycoris(options, tiny, tmp_path):
    stock, options = (
        load_stock(tiny("sd")),
        {"linear_dim": 3, "conv_dim": 2, "linear_alpha": 2, "conv_alpha": 3} | options,
    )
    before, scale = draw(stock), 1.0 if "dora_wd" in options else 0.7
    torch.manual_seed(0)
    LycorisNetwork.apply_preset({"target_module": ["Transformer2DModel", "ResnetBlock2D"], "target_name": []})
    network = create_lycoris(stock.unet, scale, **options)
    network.apply_to()
    for parameter in network.parameters():
        parameter.data += 0.08 * torch.randn_like(parameter)
    save_file(
        {key: each.contiguous() for key, each in network.state_dict().items()}, path := tmp_path / "a.safetensors"
    )
    assert ("use_tucker" in options) == any(key.endswith(("t2", "mid.weight")) for key in load_file(path))
    expected = draw(stock)
    assert (
        max(difference(each, expected) for each in both_ways(tiny("sd"), path, scale))
        <= 1
        < difference(before, expected) - 3
    )


@torch.no_grad()
def test_xlabs_equals_stock(tiny, tmp_path):
    torch.manual_seed(0)
    tensors = {
        f"double_blocks.{block}.processor.{name}_lora{stream}.{half}.weight": 0.2 * torch.randn(shape)
        for block in range(2)
        for stream in (1, 2)
        for name, outputs in (("qkv", 120), ("proj", 40))
        for half, shape in (("down", (4, 40)), ("up", (outputs, 4)))
    }
    save_file(tensors, path := tmp_path / "xlabs.safetensors")
    expected = draw(load_stock(tiny("flux"), [(path, 0.8)]))
    assert max(difference(each, expected) for each in both_ways(tiny("flux"), path, 0.8)) <= 1
    assert difference(expected, draw(load_stock(tiny("flux")))) > 4


@torch.no_grad()
@pytest.mark.parametrize("has_norms", [False, True])
def test_comfyuis_differences_turn_one_model_into_another(has_norms, tiny, tmp_path):
    target, start = load_stock(tiny("flux")), denoiser_of(load_stock(tiny("flux")))
    for name, parameter in target.transformer.named_parameters():
        parameter += 0.05 * torch.randn_like(parameter) * (has_norms or "attn.norm" not in name)
    new, old = (
        files.stored_denoiser(each, lambda key, tensor: ({key: tensor}, tensor)) for each in (target.transformer, start)
    )
    endings = {"weight": "diff", "bias": "diff_b"} | ({"scale": "diff"} if has_norms else {})
    changes = {
        f"diffusion_model.{layer}.{endings[leaf]}": 2 * (new[key] - old[key])
        for key in new
        for layer, _, leaf in [key.rpartition(".")]
        if leaf in endings
    }
    save_file(changes, path := tmp_path / "extracted.safetensors")
    assert max(difference(each, draw(target)) for each in both_ways(tiny("flux"), path, 0.5)) <= 1
    if not has_norms:
        assert "diffloom merge" in refusal(
            "export", "lora", path, "--model", tiny("flux"), "--format=kohya", "-o", tmp_path / "o"
        )


def test_extras_are_left_out_with_a_notice(tiny, adapter, tmp_path, caplog):
    extras = {"bundle_emb.ink.string_to_param.*": torch.ones(2, 16)}
    extras |= {f"lora_te1_text_projection.lora_{half}.weight": torch.ones(16, 16) for half in ("down", "up")}
    save_file(load_file(adapter("flux")) | extras, path := tmp_path / "more.safetensors")
    save_file(load_file(adapter("flux")), plain := tmp_path / "plain.safetensors")
    assert difference(*(draw(diffloom.load(tiny("flux"), dtype="fp32", lora=each)) for each in (path, plain))) == 0
    assert "bundle_emb.ink" in caplog.text
    assert "text_projection" in caplog.text


@pytest.mark.parametrize(
    ("key", "kind"),
    [
        ("diffusion_model.layers.0.attention.to_k.lora_A.weight", "a LoRA for Z-Image"),
        ("transformer_blocks.0.img_mlp.net.2.lora_down.weight", "a LoRA for Qwen-Image"),
        ("lora_unet_double_stream_modulation_img_lin.lora_down.weight", "a LoRA for FLUX.2"),
        ("lycoris_single_transformer_blocks_0_attn_to_k.lokr_w1", "a LoRA for FLUX.1"),
        ("controlnet_mid_block.weight", "a ControlNet"),
        ("emb_params", "a textual inversion"),
        ("model.diffusion_model.out.2.weight", "a checkpoint"),
        ("decoder.conv_in.weight", "an autoencoder"),
    ],
)
def test_another_kind_of_file_is_named(key, kind, tiny, tmp_path):
    save_file({key: torch.ones(2, 2)}, path := tmp_path / "a.safetensors")
    assert kind in refusal("generate", tiny("sd"), "a fox", "--lora", path, "-o", tmp_path / "out")
