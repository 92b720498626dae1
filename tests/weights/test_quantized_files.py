"""Quantized files, against stock diffusers with the values that each format's own library says they hold."""

import functools

import gguf
import numpy as np
import pytest
import torch
from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

import diffloom
from diffloom.io.slicing import Slice
from diffloom.layers.formats.fp8 import Fp8
from diffloom.layers.formats.gguf import Gguf, _KeptConstants
from diffloom.training.steps import Stepper
from support import files, fitting, four_bits, jobs
from support.commands import refusal, succeed
from support.compiling import counting_graphs
from support.npu import on_npus
from support.ranks import on_ranks
from support.runs import losses, train
from support.stock import PROMPTS, difference, draw, draw_all, load_stock, write_stock_adapter


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    return files.wide_flux(tiny("flux"), tmp_path_factory.mktemp("base"), 0)


@pytest.fixture(scope="module", params=["scaled fp8", "e5m2", "gguf", "four bits"])
def case(request, tiny, base, tmp_path_factory):
    """The file, the options that load it, and a stock folder with the same values."""
    folder = tmp_path_factory.mktemp("quantized")
    stock, options = load_stock(files.wide_flux(tiny("flux"), folder / "plain", 1)), {"base": base}
    if request.param == "gguf":
        path = files.write_gguf(folder / "flux.gguf", "flux", files.stored_denoiser(stock.transformer, files.in_blocks))
        t5 = files.stored_t5(stock.text_encoder_2, files.in_blocks, files.T5)
        options["part"] = {"text_encoder_2": files.write_gguf(folder / "t5.gguf", "t5encoder", t5)}
    else:
        e5m2 = functools.partial(files.in_fp8, dtype=torch.float8_e5m2, is_scaled=False)
        store = {"scaled fp8": files.in_fp8, "e5m2": e5m2, "four bits": four_bits.in_a_mixture}[request.param]
        parts = {
            "model.diffusion_model.": files.stored_denoiser(stock.transformer, store) | {"scaled_fp8": torch.zeros(0)},
            "text_encoders.t5xxl.transformer.": files.stored_t5(stock.text_encoder_2, store),
            "text_encoders.clip_l.transformer.text_model.": stock.text_encoder.state_dict(),
        }
        path = files.write_safetensors(folder / "flux.safetensors", **parts)
    stock.save_pretrained(folder / "plain")
    return path, options, folder / "plain", write_stock_adapter(folder / "plain", folder, dora=True)


def test_it_draws_as_stock_and_stays_small(case, base, tmp_path):
    path, options, plain, _ = case
    pipeline, stock = diffloom.load(path, dtype="fp32", **options), load_stock(plain)
    assert difference(draw(pipeline), draw(stock)) <= 1 < difference(draw(stock), draw(load_stock(base)))
    for name in ("transformer", "text_encoder_2"):
        ours, theirs = (
            # In layers this tiny, a format's table of codes would count.
            {each.data_ptr(): each.nbytes for key, each in getattr(one, name).state_dict().items() if "._" not in key}
            for one in (pipeline, stock)
        )
        assert sum(ours.values()) < 0.4 * sum(theirs.values())
    assert not [each for each in tmp_path.glob("cache/*/**/*") if each.suffix == ".safetensors" or each.is_symlink()]


def test_stock_methods_unpack_it(case, tmp_path):
    path, options, plain, dora = case
    pipeline, stock = diffloom.load(path, dtype="fp32", **options), load_stock(plain)
    for each in (pipeline, stock):
        each.load_lora_weights(dora)
        each.fuse_lora()
        each.unload_lora_weights()
    expected = draw(stock)
    pipeline.save_pretrained(tmp_path / "saved")
    assert max(difference(draw(each), expected) for each in (pipeline, load_stock(tmp_path / "saved"))) <= 1


def test_adapters_fold_and_switch(case):
    path, options, plain, dora = case
    expected = draw(load_stock(plain, [(dora, 0.7)]), PROMPTS[0], 0)
    assert (
        difference(draw(diffloom.load(path, dtype="fp32", lora=(dora, 0.7), **options), PROMPTS[0], 0), expected) <= 1
    )
    (image,), is_restored = jobs.switch_adapters(path, (32, 32), {"dora": dora}, [[0.7]], **options)
    assert (difference(image, expected) <= 1, is_restored) == (True, True)


@pytest.mark.slow
def test_the_tensor_split_cuts_through_blocks(case):
    path, options, plain, dora = case
    results = on_ranks(3, functools.partial(jobs.load_and_draw, path, (32, 32), split="tensor=3", lora=dora, **options))
    assert difference(results[-1][0], draw(load_stock(plain, [(dora, 1)]))) <= 1


@pytest.mark.exhaustive
@pytest.mark.slow
def test_it_compiles_and_streams(case, request):
    path, options, plain, dora = case
    with counting_graphs() as graphs:
        compiled = draw(diffloom.load(path, dtype="fp32", engine="compile", lora=dora, **options))
    assert len(graphs) == (4 if "four bits" in request.node.name else 2)  # Blocks of other formats share no graph.
    assert difference(compiled, draw(load_stock(plain, [(dora, 1)]))) <= 1
    ((streamed, _),) = on_npus(1, fitting.draw_each, path, [options | {"offload": True}])[0]
    assert max(map(difference, streamed, draw_all(load_stock(plain), 2, steps=4))) <= 1


@pytest.mark.parametrize("case", ["gguf"], indirect=True)
def test_the_command_merges_offloads_and_trains(case, base, photos, tmp_path):
    path, options, plain, _ = case
    words = path, "--base", base, f"--part=text_encoder_2={options['part']['text_encoder_2']}", "--dtype=fp32"
    expected = draw(load_stock(plain))
    succeed("generate", *words, "a red fox", "--size=32", "--steps=3", "--seed=1", "--offload", "-o", tmp_path / "out")
    assert difference(tmp_path / "out" / "00000.png", expected) <= 1
    succeed("merge", *words, "-o", tmp_path / "merged")
    assert difference(draw(load_stock(tmp_path / "merged")), expected) <= 1
    train(path, photos, tmp_path / "ours", steps=2, **options), train(plain, photos, tmp_path / "plain", steps=2)
    assert losses(tmp_path / "ours") == pytest.approx(losses(tmp_path / "plain"), rel=1e-4)
    with pytest.raises(diffloom.DiffloomError, match="the model"):
        train(path, photos, tmp_path / "plain", steps=3, **options)

    (tmp_path / "cut.gguf").write_bytes(path.read_bytes()[:-999])
    assert "cut off" in refusal("generate", tmp_path / "cut.gguf", "a fox", "--base", base, "-o", tmp_path / "out")
    wrong = f"--part=text_encoder={options['part']['text_encoder_2']}"
    assert "does not hold a text_encoder" in refusal("generate", base, "a fox", wrong, "-o", tmp_path / "out")
    assert "text_encoder_2" in refusal("generate", base, "a fox", f"--part=t5={path}", "-o", tmp_path / "out")


@pytest.mark.parametrize("kind", SUPPORTED_GGUF_QUANT_TYPES, ids=lambda kind: kind.name)
def test_any_columns_of_any_kind_of_block(kind):
    width, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 60, (3, 512 // width * size), np.uint8)
    part = Slice(1, ((8, 300), (300, 301), (400, 512)))
    ours = Gguf(torch.from_numpy(data), kind.name).shard(part).rows()
    torch.testing.assert_close(ours, part.of(torch.from_numpy(gguf.dequantize(data, kind))))
    with _KeptConstants():  # As on a card, where the second call reuses the first one's.
        for _ in range(2):
            torch.testing.assert_close(Gguf(torch.from_numpy(data), kind.name).shard(part).rows(), ours)


@pytest.mark.parametrize(("kind", "dtype"), [("F8_E4M3", torch.float8_e4m3fn), ("F8_E5M2", torch.float8_e5m2)])
def test_every_fp8_number(kind, dtype):
    codes = torch.arange(256, dtype=torch.uint8)[None]
    truth = codes.view(dtype).float()
    assert Fp8(codes, kind).rows()[truth.isfinite()].equal(truth[truth.isfinite()])


def test_z_images_pad_tokens_may_have_lost_a_dimension(tiny, tmp_path):
    stock = load_stock(tiny("zimage"))
    state = {
        key: each.flatten() if "pad_token" in key else each for key, each in stock.transformer.state_dict().items()
    }
    tensors = {key: (each.numpy(), gguf.GGMLQuantizationType.F32) for key, each in state.items()}
    path = files.write_gguf(tmp_path / "z.gguf", "lumina2", tensors)
    assert difference(draw(diffloom.load(path, base=tiny("zimage"), dtype="fp32")), draw(stock)) <= 1


@pytest.mark.exhaustive
def test_training_keeps_it_packed(case, photos, tmp_path, monkeypatch):
    path, options, plain, _ = case
    held, step = [], Stepper.train

    def measuring(stepper, batch):
        held.append(sum(each.nbytes for each in stepper._trainable.state_dict().values()))
        return step(stepper, batch)

    settings = {"steps": 2, "lora": {"rank": 1}}
    train(path, photos, tmp_path / "offloaded", offload=True, **settings, **options)
    monkeypatch.setattr(Stepper, "train", measuring)
    (
        train(path, photos, tmp_path / "packed", **settings, **options),
        train(plain, photos, tmp_path / "plain", **settings),
    )
    assert held[0] < 0.4 * held[-1]
    for name in ("packed", "offloaded"):
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "plain"), rel=1e-4)
