"""Chroma's and FLUX.2 [dev]'s files, under the names that their authors and ComfyUI give the layers."""

import json
import re
import shutil

import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.families import FAMILIES
from diffloom.families.file_kinds import describe_file
from support.commands import refusal, succeed
from support.stock import difference, draw, load_stock


def in_original_layout(family, denoiser):
    """The family's own table makes the file, and diffusers' converter checks it."""
    state = dict(denoiser.state_dict())
    for name, pieces in FAMILIES[family].denoiser.original_names(denoiser).items():
        for leaf in (leaf for leaf in ("weight", "bias") if f"{pieces[0].layer}.{leaf}" in state):
            parts = [state.pop(f"{piece.layer}.{leaf}") for piece in pieces]
            state[f"{name}.{leaf}"] = torch.cat(
                [each[piece.rows(len(each))] for each, piece in zip(parts, pieces, strict=True)]
            )
    return {re.sub(r"(_norm|norms\.\d)\.weight", r"\1.scale", key): each.clone() for key, each in state.items()}


@pytest.mark.parametrize("family", ["chroma", "flux2"])
def test_a_single_file(family, tiny, tmp_path, monkeypatch):
    stock = load_stock(tiny(family))
    save_file(tensors := in_original_layout(family, stock.transformer), file := tmp_path / "model.safetensors")
    # Chroma's converter knows only the published width.
    monkeypatch.setattr(
        torch, "split", lambda tensor, sizes, dim=0: tensor.tensor_split([40, 80, 120][: len(sizes) - 1], dim)
    )
    converted = getattr(single_file_utils, f"convert_{family}_transformer_checkpoint_to_diffusers")(tensors)
    monkeypatch.undo()
    torch.testing.assert_close(converted, dict(stock.transformer.state_dict()))
    assert difference(draw(diffloom.load(file, base=tiny(family), dtype="fp32")), draw(stock)) <= 1


@pytest.mark.parametrize("family", ["chroma", "flux2"])
def test_an_adapter_in_kohyas_format(family, tiny, adapter, tmp_path):
    file = tmp_path / "kohya.safetensors"
    succeed("export", "lora", adapter(family), "--model", tiny(family), "--format=kohya", "-o", file)
    assert "lora_unet_double_blocks_0_img_attn_qkv.lora_up.weight" in load_file(file)
    expected = draw(load_stock(tiny(family), [(adapter(family), 1)]))
    assert difference(draw(diffloom.load(tiny(family), dtype="fp32", lora=file)), expected) <= 1


def test_chroma_hides_its_padding_and_takes_fluxs_adapters(tiny, adapter, caplog):
    from diffusers import DiffusionPipeline

    ours = draw(diffloom.load(tiny("chroma"), dtype="fp32"))
    assert difference(ours, draw(load_stock(tiny("chroma")))) <= 1
    assert difference(ours, draw(DiffusionPipeline.from_pretrained(tiny("chroma")))) > 2, (
        "diffusers may have mended its mask"
    )
    assert difference(ours, draw(diffloom.load(tiny("chroma"), dtype="fp32", lora=adapter("flux")))) > 2
    assert "left out" in caplog.text


def test_flux2_as_it_is_published(tiny, tmp_path):
    """Its index names a processor that needs torchvision. ComfyUI's Mistral has no images, head or last layers."""
    stock, model = load_stock(tiny("flux2")), shutil.copytree(tiny("flux2"), tmp_path / "model")
    index = json.loads((model / "model_index.json").read_text())
    (model / "model_index.json").write_text(json.dumps(index | {"tokenizer": ["transformers", "PixtralProcessor"]}))
    text = stock.text_encoder.model.language_model.state_dict()
    kept = {f"model.{key}": each for key, each in text.items() if not re.match(r"layers\.3\d|norm", key)}
    save_file(kept, file := tmp_path / "mistral.safetensors")
    for parts in ({}, {"text_encoder": file}):
        assert difference(draw(diffloom.load(model, dtype="fp32", part=parts)), draw(stock)) <= 1
    assert "leave out --negative" in refusal("generate", model, "a fox", "--negative=blur", "-o", tmp_path / "out")
    shapes = {"lora_unet_double_blocks_0_img_attn_qkv.lora_down.weight": (4, 6144)}
    assert str(describe_file(shapes)) == "a LoRA for FLUX.2 [dev]"
