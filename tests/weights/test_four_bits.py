"""NF4, NVFP4, MXFP8 and int8, against bitsandbytes and comfy-kitchen."""

import functools
import json
import shutil

import diffusers
import pytest
import torch
import transformers
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer
from safetensors.torch import save_file

import diffloom
from diffloom.families import FAMILIES
from diffloom.io.slicing import Slice
from diffloom.weights.loose import LooseFile
from support import files
from support.commands import succeed
from support.four_bits import in_comfy, in_nf4
from support.runs import losses, train
from support.stock import difference, draw, load_stock


def in_tiles(key, tensor):
    scales = tensor.view(5, 32, 6, 128).abs().amax((1, 3), keepdim=True) / 448
    codes = (tensor.view(5, 32, 6, 128) / scales).to(torch.float8_e4m3fn)
    return {key: codes.view_as(tensor), f"{key}_scale": scales.squeeze()}, (codes.float() * scales).view_as(tensor)


def comfy(name, **options):
    return functools.partial(in_comfy, name=name, **options)


STORES = {
    "nf4": functools.partial(in_nf4, nested=False),
    "nested nf4": in_nf4,
    "fp4": functools.partial(in_nf4, kind="fp4"),
    "nvfp4": comfy("nvfp4"),
    "mxfp8": comfy("mxfp8"),
    "int8": comfy("int8_tensorwise"),
    "int8 by row": comfy("int8_tensorwise", per_channel=True),
    **{
        f"rotated in {size}": comfy("int8_tensorwise", per_channel=True, convrot=True, convrot_groupsize=size)
        for size in (4, 64, 256)
    },
    "fp8 in tiles": in_tiles,
}


def weight(*shape):
    random = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=random) * torch.randn(shape[0], 1, generator=random).exp()


def saved(path, tensors, metadata=None):
    save_file({key: each.contiguous() for key, each in tensors.items()}, path, metadata)
    return path


@pytest.mark.parametrize("name", STORES)
def test_any_rows_and_columns_are_what_the_library_reads(name, tmp_path):
    held, meant = STORES[name]("a.weight", weight(160, 768))
    file = LooseFile(saved(tmp_path / "a.safetensors", held))
    assert file.shapes == {"a.weight": (160, 768)}
    rows, columns = Slice(0, ((130, 160), (3, 70))), Slice(1, ((8, 300), (300, 301), (400, 768)))
    torch.testing.assert_close(file.read("a.weight"), meant, rtol=1e-5, atol=1e-4)
    part = file.read_packed("a.weight", rows)
    assert part.data.nbytes == rows.length * 768 * file.entries["a.weight"].bytes_a_weight
    torch.testing.assert_close(part.shard(columns).rows(), columns.of(rows.of(meant)), rtol=1e-5, atol=1e-4)


def test_nf4_blocks_may_run_on_into_the_next_row(tmp_path):
    held, meant = in_nf4("a.weight", weight(7, 40))
    torch.testing.assert_close(LooseFile(saved(tmp_path / "a.safetensors", held)).read("a.weight"), meant)


def test_the_format_may_be_in_the_header(tmp_path):
    held, meant = in_comfy("model.diffusion_model.a.weight", weight(32, 64), "nvfp4")
    del held["model.diffusion_model.a.comfy_quant"]
    header = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": {"a": {"format": "nvfp4"}}})}
    file = LooseFile(saved(tmp_path / "a.safetensors", held, header))
    torch.testing.assert_close(file.read("model.diffusion_model.a.weight"), meant)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("nvfp4", {"a.comfy_quant": None}, "cannot read"),
        ("nvfp4", {"a.pre_quant_scale": torch.ones(64)}, "cannot read"),
        ("nvfp4", {"a.weight_scale_2": None}, "lacks a.weight_scale_2"),
        ("int8", {"a.comfy_quant": b'{"format": "convrot_w4a4"}'}, "cannot read"),
        ("int8", {"a.weight": torch.zeros(32, 960).char(), "a.weight_scale": torch.ones(32, 8)}, "cannot read"),
        ("int8", {"a.comfy_quant": b'{"form'}, "damaged"),
        ("nf4", {"a.weight.quant_state.bitsandbytes__nf4": None}, "cannot read"),
        ("nf4", {"a.weight.quant_state.bitsandbytes__nf4": b"[]"}, "damaged"),
    ],
)
def test_what_would_be_misread_is_refused(name, changes, cause, tmp_path):
    held = STORES[name]("a.weight", weight(32, 64))[0] | changes
    held = {key: torch.tensor(list(each)).byte() if isinstance(each, bytes) else each for key, each in held.items()}
    path = saved(tmp_path / "a.safetensors", {key: each for key, each in held.items() if each is not None})
    with pytest.raises(diffloom.InputError, match=cause):
        LooseFile(path).read("a.weight")


def test_a_folder_that_diffusers_has_quantized(tiny, photos, tmp_path, monkeypatch):
    from bitsandbytes.functional import dequantize_4bit

    # diffusers asks for a GPU, though bitsandbytes needs none.
    monkeypatch.setattr(BnB4BitDiffusersQuantizer, "validate_environment", lambda *args, **kwargs: None)
    plain, folder = files.wide_flux(tiny("flux"), tmp_path / "plain", 1), tmp_path / "nf4"
    stock, options = load_stock(shutil.copytree(plain, folder)), {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    for name, library in (("transformer", diffusers), ("text_encoder_2", transformers)):
        config = library.BitsAndBytesConfig(**options, bnb_4bit_use_double_quant=True)
        network = getattr(stock, name)
        small = type(network).from_pretrained(
            plain / name, quantization_config=config, device_map="cpu", dtype=torch.float32
        )
        shutil.rmtree(folder / name)
        small.save_pretrained(folder / name, max_shard_size="40KB")
        for key, each in small.named_parameters():
            if state := getattr(each, "quant_state", None):
                network.get_parameter(key).data = dequantize_4bit(each.data, state).float()
    stock.save_pretrained(rounded := tmp_path / "rounded")
    ours, expected = diffloom.load(folder, dtype="fp32"), draw(stock)
    assert difference(draw(ours), expected) <= 1 < difference(draw(load_stock(plain)), expected)
    held, whole = (sum(each.nbytes for each in one.transformer.state_dict().values()) for one in (ours, stock))
    assert held < 0.3 * whole
    succeed("merge", folder, "-o", tmp_path / "merged", "--dtype=fp32")
    assert difference(draw(load_stock(tmp_path / "merged")), expected) <= 1
    train(folder, photos, tmp_path / "a", steps=2, quantize="int8"), train(rounded, photos, tmp_path / "b", steps=2)
    assert losses(tmp_path / "a") == pytest.approx(losses(tmp_path / "b"), rel=1e-4)


@pytest.mark.parametrize(("family", "offload"), [("sd", True), ("flux", False)])
def test_quantizing_rounds_as_bitsandbytes_does(family, offload, tiny, photos, tmp_path):
    stock, spec = load_stock(tiny(family)), FAMILIES[family].denoiser
    for name in spec.quantized_modules(denoiser := getattr(stock, spec.name)):
        for layer in denoiser.get_submodule(name).modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                rows = layer.weight.data.flatten(1)
                meant = in_nf4("", torch.nn.functional.pad(rows, (0, -rows.shape[1] % 64)), nested=False)[1]
                layer.weight.data = meant[:, : rows.shape[1]].reshape(layer.weight.shape)
    ours, expected = diffloom.load(tiny(family), dtype="fp32", quantize="nf4", offload=offload), draw(stock)
    assert difference(draw(ours), expected) <= 1 < difference(draw(load_stock(tiny(family))), expected)
    stock.save_pretrained(tmp_path / "rounded")
    train(tmp_path / "rounded", photos, tmp_path / "plain", steps=2)
    train(tiny(family), photos, tmp_path / "nf4", steps=2, quantize="nf4", offload=offload)
    assert losses(tmp_path / "nf4") == pytest.approx(losses(tmp_path / "plain"), rel=1e-4)


def test_training_on_weights_in_fp8(tiny, photos, tmp_path):
    (
        train(tiny("sd"), photos, tmp_path / "plain", steps=2),
        train(tiny("sd"), photos, tmp_path / "fp8", steps=2, quantize="fp8"),
    )
    assert losses(tmp_path / "plain") != losses(tmp_path / "fp8") == pytest.approx(losses(tmp_path / "plain"), rel=0.03)
