"""Anima's checkpoints and LoRAs as ComfyUI and the trainers write them, against stock diffusers."""

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_cosmos_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.assembly.presets import lora_preset
from diffloom.families import FAMILIES
from diffloom.families.file_kinds import base_of, describe_file
from diffloom.weights.files import read_header
from support.anima import call, checkpoint_of, load_stock, lora_pairs, stock_image, write_lora
from support.commands import refusal
from support.files import in_blocks, in_fp8, write_gguf, write_safetensors
from support.stock import difference


@pytest.fixture(scope="module")
def base(tiny):
    return tiny("anima")


@pytest.fixture(scope="module")
def other(tiny):
    """A model with other weights than the base's, so that a network that is read from the wrong place shows."""
    return tiny("anima", seed=1)


@pytest.fixture(scope="module")
def stock(base):
    return load_stock(base)


def image_of(model, **options):
    return call(diffloom.load(model, dtype="fp32", device="cpu", **options))


def test_diffusers_converts_these_tests_names_back(stock):
    original = {key: tensor for key, tensor in checkpoint_of(stock).items() if "llm_adapter" not in key}
    converted = convert_cosmos_transformer_checkpoint_to_diffusers(original)
    torch.testing.assert_close(converted, dict(stock.transformer.state_dict()))


@pytest.mark.parametrize("layout", ["split files", "all in one"])
def test_a_checkpoint_holds_the_transformer_and_the_conditioner(layout, base, other, tmp_path):
    theirs = load_stock(other)
    path = tmp_path / "anima.safetensors"
    qwen = {f"model.{key}": tensor for key, tensor in theirs.text_encoder.state_dict().items()}
    if layout == "split files":
        write_safetensors(path, **{"": checkpoint_of(theirs)})
        text = write_safetensors(tmp_path / "qwen_3_06b_base.safetensors", **{"": qwen})
        vae = write_safetensors(tmp_path / "qwen_image_vae.safetensors", **{"": theirs.vae.state_dict()})
        parts = {"part": {"text_encoder": text}, "vae": vae}
    else:
        networks = {"text_encoders.qwen3_06b.transformer.": qwen, "vae.": theirs.vae.state_dict()}
        write_safetensors(path, **{"": checkpoint_of(theirs, "model.diffusion_model.")}, **networks)
        parts = {}
    assert base_of(path, None) == "circlestone-labs/Anima-Base-v1.0-Diffusers"
    assert difference(image_of(path, base=base, **parts), stock_image(theirs)) <= 1


@pytest.mark.parametrize("store", [in_fp8, in_blocks], ids=["fp8", "gguf"])
def test_a_quantized_turbo_checkpoint(store, base, other, stock, tmp_path):
    theirs = load_stock(other)
    theirs.update_components(text_encoder=stock.text_encoder, vae=stock.vae)
    stored = {}
    for key, tensor in checkpoint_of(theirs, "").items():
        held, meant = store(key, tensor.clone())
        stored |= held
        tensor.copy_(meant)
    if store is in_fp8:
        path = write_safetensors(tmp_path / "anima-turbo-v1.1_fp8.safetensors", **{"": stored})
    else:
        path = write_gguf(tmp_path / "anima-turbo-v1.1-Q8_0.gguf", "cosmos", stored)
    image = call(diffloom.load(path, base=base, dtype="fp32", device="cpu"), steps=None)
    assert difference(image, stock_image(theirs, steps=8, guidance=1)) <= 1


def test_a_checkpoint_can_be_given_as_two_parts(base, other, stock, tmp_path):
    theirs = load_stock(other)
    theirs.update_components(text_encoder=stock.text_encoder, vae=stock.vae)
    path = write_safetensors(tmp_path / "anima.safetensors", **{"": checkpoint_of(theirs)})
    image = image_of(base, part={"transformer": path, "text_conditioner": path})
    assert difference(image, stock_image(theirs)) <= 1


def test_a_checkpoint_with_further_blocks_is_refused(base, stock, tmp_path):
    tensors = checkpoint_of(stock)
    tensors |= {key.replace("net.blocks.0.", "net.blocks.4."): tensor for key, tensor in tensors.items()}
    path = write_safetensors(tmp_path / "deeper.safetensors", **{"": tensors})
    message = refusal("generate", path, "fox", "--base", base, "-o", tmp_path / "out")
    assert "has 5 blocks, but its base model has 4" in message


def test_cosmos_own_checkpoint_is_not_taken_for_anima(stock):
    shapes = {key: tensor.shape for key, tensor in checkpoint_of(stock).items() if "llm_adapter" not in key}
    assert FAMILIES["anima"].base_of(shapes, "cosmos") is None


@pytest.fixture(scope="module")
def adapted(base, stock, tmp_path_factory):
    """What stock diffusers makes of the LoRA, in ComfyUI's and ai-toolkit's names."""
    path = write_lora(stock, tmp_path_factory.mktemp("lora") / "ink.safetensors", "comfyui")
    return stock_image(load_stock(base, [(path, 1)]))


@pytest.mark.parametrize("tool", ["diffusers", "comfyui", "kohya", "lycoris"])
def test_each_tools_lora_changes_both_networks(tool, base, stock, adapted, tmp_path):
    path = write_lora(stock, tmp_path / "ink.safetensors", tool)
    assert str(describe_file(read_header(path).shapes)) == "a LoRA for Anima"
    assert difference(image_of(base, lora=path), adapted) <= 1


@pytest.mark.parametrize("prefix", ["lora_te_", "text_encoders.qwen3_06b.transformer.model."])
def test_a_lora_may_change_qwen_too(prefix, base, stock, tmp_path):
    theirs = load_stock(base)
    tensors = {}
    for name, (down, up) in lora_pairs(theirs.text_encoder, 0).items():
        theirs.text_encoder.get_submodule(name).weight.data += up @ down
        layer = prefix + (name.replace(".", "_") if prefix == "lora_te_" else name)
        tensors |= {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up}
    save_file(tensors, path := tmp_path / "text.safetensors")
    image = image_of(base, lora=path)
    assert difference(image, stock_image(theirs)) <= 1 < difference(image, stock_image(stock))


def test_a_lora_is_exported_for_kohya_and_back_for_diffusers(base, stock, adapted, tmp_path):
    source = write_lora(stock, tmp_path / "source.safetensors", "comfyui")
    kohya = diffloom.export(source, tmp_path / "kohya.safetensors", format="kohya", model=base).path
    assert load_file(kohya).keys() == load_file(write_lora(stock, tmp_path / "their.safetensors", "kohya")).keys()
    back = diffloom.export(kohya, tmp_path / "back.safetensors", format="diffusers", model=base).path
    assert difference(stock_image(load_stock(base, [(back, 1)])), adapted) <= 1


def test_other_families_loras_are_not_claimed():
    keys = {
        "lora_unet_blocks_0_self_attn_q_lora_down_weight": (4, 1536),
        "diffusion_model_blocks_0_cross_attn_k_lora_A_weight": (4, 1536),
        "transformer_transformer_blocks_0_attn2_to_k_lora_A_weight": (4, 1152),
        "unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_k_lora_A_weight": (4, 1024),
        "lora_te_text_model_encoder_layers_0_self_attn_q_proj_lora_down_weight": (4, 768),
    }
    assert not FAMILIES["anima"].adapters.recognises(keys)
    own = {"transformer.transformer_blocks.0.attn2.to_k.lora_A.weight": (4, 1024)}
    assert str(describe_file(own)) == "a LoRA for Anima"


@pytest.mark.parametrize(
    ("name", "steps"),
    [("anima-turbo-lora-v0.2", 8), ("anima_turbo_12steps", 12), ("turbo_granny_anima", None), ("anima_style", None)],
)
def test_only_the_turbo_lora_has_a_preset(name, steps):
    preset = lora_preset(FAMILIES["anima"], f"{name}.safetensors", {})
    assert (preset and preset.settings.steps) == steps
