import shutil

import pytest
import torch
from diffusers import StableDiffusionPipeline
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.families.shared.unet_names import unet_blocks
from support.commands import refusal, succeed
from support.files import under_ldm_names
from support.runs import train
from support.stock import difference, draw, load_stock


@pytest.fixture(scope="module")
def checkpoint(tiny, tmp_path_factory):
    """The UNet and CLIP of another seed than the base's, under their original names, with no VAE."""
    pipeline = load_stock(tiny("sd", seed=1))
    denoiser = under_ldm_names(pipeline.unet, unet_blocks(pipeline.unet))
    tensors = {f"model.diffusion_model.{key}": value for key, value in denoiser.items()}
    tensors |= {
        f"cond_stage_model.transformer.text_model.{key}": value
        for key, value in pipeline.text_encoder.state_dict().items()
    }
    save_file(tensors, path := tmp_path_factory.mktemp("single") / "my model.safetensors")
    return path


def test_a_single_file_equals_stock(checkpoint, tiny, photos, tmp_path):
    vae = load_stock(tiny("sd")).vae
    stock = StableDiffusionPipeline.from_single_file(str(checkpoint), config=str(tiny("sd")), vae=vae)
    expected = draw(stock)
    assert difference(expected, draw(load_stock(tiny("sd", seed=1), vae=vae))) == 0
    options = ("--size=32", "--steps=3", "--seed=1", "--dtype=fp32")
    succeed("generate", checkpoint, "a red fox", "--base", tiny("sd"), "-o", tmp_path / "out", *options)
    assert difference(tmp_path / "out" / "00000.png", expected) <= 1
    result = train(checkpoint, photos, tmp_path / "run", base=tiny("sd"), method="full", steps=1, lr=0)
    shutil.rmtree(tmp_path / "cache")
    assert difference(draw(load_stock(result)), expected) <= 1


def test_a_v_prediction_mark_is_honoured(checkpoint, tiny, tmp_path):
    save_file(load_file(checkpoint) | {"v_pred": torch.zeros(0)}, path := tmp_path / "v.safetensors")
    assert diffloom.load(path, base=tiny("sd")).scheduler.config.prediction_type == "v_prediction"
    assert diffloom.load(tiny("sd"), part={"unet": path}).scheduler.config.prediction_type == "v_prediction"


def test_files_that_cannot_be_used(checkpoint, tiny, adapter, tmp_path):
    def message(path, *options):
        return refusal("generate", path, "a fox", "-o", tmp_path / "out", *options)

    assert "needs its base model's configs" in message(checkpoint)
    assert "does not fit the" in message(checkpoint, "--base", tiny("sdxl"))
    assert "is a LoRA" in message(adapter("sd"))
    torch.save({}, tmp_path / "model.ckpt")
    assert "is a pickle" in message(tmp_path / "model.ckpt")
    assert not list(tmp_path.glob("cache/converted-*/*.partial"))


def test_a_damaged_conversion_is_made_again(checkpoint, tiny, tmp_path):
    before = draw(diffloom.load(checkpoint, base=tiny("sd"), dtype="fp32"))
    path = next(tmp_path.glob("cache/converted-*/*/diffusion_pytorch_model.safetensors"))
    path.write_bytes(path.read_bytes()[:-9999] + bytes(9999))
    assert difference(draw(diffloom.load(checkpoint, base=tiny("sd"), dtype="fp32")), before) == 0


def test_a_loose_vae_and_text_encoder(tiny, tmp_path):
    other = tiny("sd", seed=1)
    expected = draw(
        load_stock(tiny("sd"), **{name: getattr(load_stock(other), name) for name in ("vae", "text_encoder")})
    )
    vae, clip = (next(other.glob(f"{name}/*.safetensors")) for name in ("vae", "text_encoder"))
    assert (
        difference(draw(diffloom.load(tiny("sd"), dtype="fp32", vae=vae, part={"text_encoder": clip})), expected) <= 1
    )
