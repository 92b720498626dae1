"""Qwen-Image 2.1's files as ComfyUI, ai-toolkit and musubi-tuner write them, and as a modular pipeline does."""

import re

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.assembly.presets import lora_preset
from diffloom.families import FAMILIES
from diffloom.families.file_kinds import base_of, describe_file
from support.commands import succeed
from support.qwen21 import cutout, draw21, load_qwen21, write_lora
from support.stock import difference

SPEC = FAMILIES["qwen21"]
VAE_NAMES = {
    r"down_blocks\.(\d)\.downsampler": r"downsamples.\1.downsamples.1",
    r"up_blocks\.(\d)\.upsampler": r"upsamples.\1.upsamples.2",
    r"(down|up)_blocks\.(\d)\.resnets": r"\1samples.\2.\1samples",
    r"mid_block\.resnets\.1": "middle.2",
    r"mid_block\.(resnets|attentions)\.0": lambda match: f"middle.{int(match[1] == 'attentions')}",
    r"(\d)\.(norm1|conv1|norm2|conv2)": lambda match: (
        f"{match[1]}.residual.{ {'norm1': 0, 'conv1': 2, 'norm2': 3, 'conv2': 6}[match[2]] }"
    ),
    "conv_shortcut": "shortcut",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "post_quant_conv": "conv2",
    "quant_conv": "conv1",
}


def renamed(tensors, rules):
    for pattern, replacement in rules.items():
        tensors = {re.sub(pattern, replacement, key): each.clone() for key, each in tensors.items()}
    return tensors


def with_gate_up(tensors, stacked="weight"):
    """Stack each MLP's gate on its projection. Of any other tensor of the two layers, only the gate's is kept."""
    fused = {key: each for key, each in tensors.items() if ".img_mlp.proj." not in key}
    for key in [key for key in fused if key.endswith(f"gate_layer.{stacked}")]:
        fused[key] = torch.cat([tensors[key], tensors[key.replace("gate_layer", "proj")]])
    return renamed(fused, {"gate_layer": "gate_up"})


def test_comfyuis_three_files(tiny, tmp_path):
    stock = load_qwen21(tiny("qwen21"))
    checkpoint = tmp_path / "qwen_image_2.1_bf16.safetensors"
    save_file(with_gate_up(stock.transformer.state_dict()), checkpoint)
    save_file(renamed(stock.text_encoder.state_dict(), {r"language_model\.": ""}), tmp_path / "qwen3vl.safetensors")
    vae = renamed(stock.vae.state_dict(), VAE_NAMES)
    is_causal = re.compile(r"(conv\d?|residual\.\d|shortcut|head\.2)\.weight").search
    save_file({key: each.unsqueeze(2) if is_causal(key) else each for key, each in vae.items()}, tmp_path / "vae.sft")
    parts = {"text_encoder": str(tmp_path / "qwen3vl.safetensors"), "vae": str(tmp_path / "vae.sft")}
    pipeline = diffloom.load(checkpoint, base=str(tiny("qwen21", seed=1)), part=parts, dtype="fp32")
    assert difference(draw21(pipeline, image=cutout()), draw21(stock, image=cutout())) <= 2
    assert base_of(checkpoint, None) == "Qwen/Qwen-Image-2.1"
    turbo = checkpoint.rename(tmp_path / "qwen_image_2.1_turbo_bf16.safetensors")
    assert base_of(turbo, None) == "Qwen/Qwen-Image-2.1-Turbo"


def test_the_loras_of_ai_toolkit_and_musubi_in_and_out(tiny, tmp_path):
    tensors = {key: each for key, each in load_file(write_lora(tiny("qwen21"), tmp_path)).items() if "_blocks." in key}
    for key in [key for key in tensors if "img_mlp.proj.lora_A" in key]:  # A fused layer has one matrix A.
        tensors[key] = tensors[key.replace("proj", "gate_layer")].clone()
    save_file(tensors, tmp_path / "plain.safetensors")
    expected = draw21(load_qwen21(tiny("qwen21"), [(tmp_path / "plain.safetensors", 1)]))
    toolkit = renamed(with_gate_up(tensors, "lora_B.weight"), {"^transformer": "diffusion_model"})
    musubi = renamed(tensors, {r"^transformer\.": "lora_unet_", r"\.(?!lora_[AB]|weight)": "_"})
    musubi = renamed(musubi, {"lora_A": "lora_down", "lora_B": "lora_up"})
    for name, stored in (("toolkit", toolkit), ("musubi", musubi)):
        save_file(stored, path := tmp_path / f"{name}.safetensors")
        assert difference(draw21(diffloom.load(tiny("qwen21"), lora=path, dtype="fp32")), expected) <= 2
        assert "Qwen-Image 2.1" in str(describe_file({key: each.shape for key, each in stored.items()}))
    out = tmp_path / "out.safetensors"
    succeed("export", "lora", tmp_path / "toolkit.safetensors", "--model", tiny("qwen21"), "--format=kohya", "-o", out)
    assert {key for key in load_file(out) if not key.endswith("alpha")} == musubi.keys()
    assert difference(draw21(diffloom.load(tiny("qwen21"), lora=out, dtype="fp32")), expected) <= 2


@pytest.mark.parametrize(
    ("layers", "width", "is_own"),
    [
        (["transformer_blocks_31_attn_to_q"], 4096, True),
        (["transformer_blocks_31_attn_to_q"], 3072, False),
        (["single_transformer_blocks_31_attn_to_q"], 4096, False),
        (["transformer_blocks_31_attn_to_q", "transformer_blocks_0_img_mlp_net_0_proj"], 4096, False),
    ],
)
def test_a_lora_of_attention_alone_is_known_by_its_width(layers, width, is_own):
    assert SPEC.adapters.recognises({f"{layer}_lora_A_weight": (4, width) for layer in layers}) == is_own


@pytest.mark.parametrize(
    ("name", "preset", "steps"),
    [
        ("Qwen-Image-2.1-viggle-turbo-v0.2.1-6step-lora-r128", "viggle", 6),
        ("p_qwen_image_2.1_5step_v0.1", "pruna-5", 5),
        ("p_qwen_image_2.1_8step_v0.1", "pruna", 8),
        ("qwen_2.1_turbo_car_style", None, None),
    ],
)
def test_few_step_loras_are_known_by_name(name, preset, steps):
    found = lora_preset(SPEC, f"{name}.safetensors", {})
    assert ((found.name, found.settings.steps) if found else (None, None)) == (preset, steps)


@pytest.mark.parametrize("sigmas", [None, [1.0, 0.9, 0.4]])
def test_a_folder_that_the_modular_pipeline_saved(sigmas, tiny, tmp_path):
    stock = load_qwen21(tiny("qwen21"))
    modular = diffusers.QwenImage21TurboModularPipeline() if sigmas else diffusers.QwenImage21ModularPipeline()
    modular.update_components(**stock.components, **({"sample_sigmas": sigmas} if sigmas else {}))
    modular.save_pretrained(str(tmp_path / "model"))
    words = "--size", "96x160", "--dtype", "fp32", "--seed", 1, *(() if sigmas else ("--steps", 3))
    succeed("generate", tmp_path / "model", "a red fox", *words, "-o", tmp_path / "fox.png")
    assert difference(tmp_path / "fox.png", draw21(stock, sigmas=sigmas)) <= 2
