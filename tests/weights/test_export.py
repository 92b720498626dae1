"""kohya's format, in both directions, against what stock diffusers makes of the same file."""

import diffusers
import published
import pytest
import torch
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.assembly.model import Model
from diffloom.loras.choice import AdapterChoice
from diffloom.options import ModelChoice
from support.commands import refusal, succeed
from support.marks import sampled
from support.stock import difference, draw, load_stock


def export(file, model, layout, output):
    succeed("export", "lora", file, "--model", model, "--format", layout, "-o", output)
    return output


@pytest.mark.parametrize("dora", [False, True])
@sampled("sdxl", "flux", "klein")
def test_both_formats_keep_the_effect(family, dora, tiny, adapter, tmp_path):
    original = adapter(family, seed=1, dora=True) if dora else adapter(family)
    expected = draw(load_stock(tiny(family), [(original, 1)]))
    kohya = export(original, tiny(family), "kohya", tmp_path / "my style: v2.safetensors")
    assert all(key.startswith("lora_") for key in load_file(kohya))
    assert difference(draw(diffloom.load(tiny(family), lora=f"{kohya}:1", dtype="fp32")), expected) <= 1
    back = export(kohya, tiny(family), "diffusers", tmp_path / "back.safetensors")
    assert difference(draw(load_stock(tiny(family), [(back, 1)])), expected) <= 1
    assert "exists already" in refusal("export", "lora", kohya, "--model", tiny(family), "--format=kohya", "-o", back)


@pytest.mark.parametrize("name", ["sd", "sdxl"])
def test_stock_diffusers_reads_our_kohya_files(name, tiny, adapter, tmp_path):
    """kohya's trainer adapts the blocks, convolutions included, and stock diffusers knows no other layers."""
    tensors = load_file(export(adapter(name), tiny(name), "kohya", tmp_path / "all.safetensors"))
    ends = "conv_in", "conv_out", "embed", "label_emb", "unet_out_", "input_blocks_0_"
    tensors = {
        key: value * 3 if "alpha" in key else value
        for key, value in tensors.items()
        if not any(end in key for end in ends)
    }
    assert any("input_blocks" in key for key in tensors) == (name == "sdxl")
    save_file(tensors, path := tmp_path / "kohya.safetensors")
    assert (
        difference(draw(diffloom.load(tiny(name), lora=path, dtype="fp32")), draw(load_stock(tiny(name), [(path, 1)])))
        <= 1
    )


@pytest.mark.parametrize("spelling", ["kohya", "comfyui"])
def test_fused_flux_layers_at_the_published_width(spelling, tmp_path):
    """diffusers' converter assumes that width, so the factors are compared, with no model loaded."""
    published.save("flux", tmp_path / "model", weights=False)
    width, tensors = 3072, {}
    layers = {
        "double_blocks.0.img_attn.qkv": (3, 1),
        "double_blocks.0.txt_attn.qkv": (3, 1),
        "double_blocks.0.img_attn.proj": (1, 1),
        "double_blocks.0.txt_attn.proj": (1, 1),
        "double_blocks.0.img_mlp.0": (4, 1),
        "double_blocks.0.txt_mlp.2": (1, 4),
        "double_blocks.0.txt_mod.lin": (6, 1),
        "single_blocks.0.linear1": (7, 1),
        "single_blocks.0.linear2": (1, 5),
        "single_blocks.0.modulation.lin": (3, 1),
    }
    torch.manual_seed(0)
    for layer, (outputs, inputs) in layers.items():
        name = f"lora_unet_{layer.replace('.', '_')}"
        tensors |= {f"{name}.lora_down.weight": torch.randn(2, inputs * width), f"{name}.alpha": torch.tensor(1.0)}
        tensors[f"{name}.lora_up.weight"] = torch.randn(outputs * width, 2)
    stock = diffusers.FluxPipeline.lora_state_dict(dict(tensors))
    if spelling == "comfyui":
        for layer in layers:
            flat = f"lora_unet_{layer.replace('.', '_')}."
            tensors = {key.replace(flat, f"diffusion_model.{layer}."): value for key, value in tensors.items()}
    save_file(tensors, path := tmp_path / "adapter.safetensors")
    ours = Model.open(ModelChoice(str(tmp_path / "model")), weights=False).read_adapters([AdapterChoice(str(path))])
    assert len(ours["transformer"]) * 2 == len(stock) == 34
    for weight, (update,) in ours["transformer"].items():
        down, up = (stock[f"transformer.{weight.removesuffix('weight')}lora_{side}.weight"] for side in "AB")
        torch.testing.assert_close(update.up @ update.down[:, :8], up @ down[:, :8])


def test_dora_magnitudes_by_input(tiny, tmp_path):
    """Stock diffusers drops these, so the reference is the definition: columns get the given lengths."""
    name, generator = "mid_block.attentions.0.transformer_blocks.0.attn2.to_k", torch.manual_seed(0)
    down, up, lengths = (torch.rand(shape, generator=generator) for shape in [(2, 16), (40, 2), (1, 16)])
    key = f"lora_unet_{name.replace('.', '_')}"
    save_file(
        {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.dora_scale": lengths},
        path := tmp_path / "a.safetensors",
    )
    moved = load_stock(tiny("sd")).unet.get_submodule(name).weight + up @ down
    ours = diffloom.load(tiny("sd"), lora=path, dtype="fp32").unet.get_submodule(name).weight
    torch.testing.assert_close(ours, torch.nn.functional.normalize(moved, dim=0) * lengths)
