"""A number format and an objective need nothing but their own class."""

import copy
import functools

import pytest
import torch
import yaml
from safetensors.torch import load_file

import diffloom
from diffloom.families import FAMILIES
from support.commands import invoke, refusal, succeed
from support.extensions import SixBits, with_extensions
from support.ranks import on_ranks
from support.runs import assert_identical, metrics, train
from support.stock import difference, draw, load_stock


@pytest.mark.parametrize("offload", [False, True])
def test_a_format_draws_as_stock_does_with_rounded_weights(offload, tiny, adapter):
    ours = with_extensions(diffloom.load, tiny("sd"), dtype="fp32", quantize="six", offload=offload)
    stock = load_stock(tiny("sd"))
    for name in FAMILIES["sd"].denoiser.quantized_modules(stock.unet):
        for layer in stock.unet.get_submodule(name).modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                codes = (form := SixBits()).encode(layer.weight.data)
                layer.weight.data = (codes * form.scales).view(layer.weight.shape)
    assert difference(draw(ours), draw(stock)) <= 1 < difference(draw(ours), draw(load_stock(tiny("sd"))))
    for pipeline in (ours, stock):
        pipeline.load_lora_weights(adapter("sd"))
    assert difference(draw(copy.deepcopy(ours)), draw(stock)) <= 1


def test_a_lora_trains_over_a_format(tiny, photos, tmp_path):
    with_extensions(train, tiny("sana"), photos, tmp_path / "six", quantize="six", max_memory="8GiB")
    train(tiny("sana"), photos, tmp_path / "plain")
    for rounded, plain in zip(metrics(tmp_path / "six"), metrics(tmp_path / "plain"), strict=True):
        assert 0 < abs(rounded["loss"] / plain["loss"] - 1) < 0.05


def twin_run(model, photos, run, *stops, **settings):
    for steps in stops:
        with_extensions(train, model, photos, run, objective="twin", steps=steps, **settings)


@pytest.mark.parametrize(
    ("ranks", "parallel"), [(1, "ddp"), *(pytest.param(2, each, marks=pytest.mark.slow) for each in ("ddp", "fsdp"))]
)
def test_each_learner_has_its_own_adapter_and_optimizer(ranks, parallel, tiny, photos, tmp_path):
    start = train(tiny("sana"), photos, tmp_path / "start", steps=1)
    settings = {"lora": {"init": str(start)}, "gradient_checkpointing": True}
    plain = load_file(train(tiny("sana"), photos, tmp_path / "plain", steps=3, **settings))
    run = functools.partial(twin_run, tiny("sana"), photos, tmp_path / "twin", 2, 3, parallel=parallel, **settings)
    on_ranks(ranks, run) if ranks > 1 else run()
    torch.testing.assert_close(load_file(tmp_path / "twin" / start.name), plain, rtol=0, atol=1e-4)
    rows = metrics(tmp_path / "twin")
    assert [row["twin_loss"] for row in rows] == pytest.approx([row["loss"] for row in rows], rel=1e-5)


def test_an_objective_with_a_setting_is_one_file(tiny, photos, tmp_path):
    def command(run, *words):
        return "train", tiny("sd"), photos, "-o", tmp_path / run, "resolution=32", "dtype=fp32", "lr=1e-2", *words

    shown = " ".join(with_extensions(invoke, "train", "objective=toy", "--help").stdout.split())
    assert "toy.factor • Multiplies the loss. [1]" in shown
    assert "distillation, toy" in " ".join(with_extensions(invoke, "train", "--help").stdout.split())
    for words, message in {
        ("objective=toy", "toy.factor=0"): "toy.factor is 0; give a finite number above 0",
        ("objective=toy", "toy.fator=2"): "nearest known one is toy.factor",
        ("objective=toy", "quantize=seven"): "quantize is 'seven'",
        ("toy.factor=2",): "with objective=toy",
    }.items():
        assert message in with_extensions(refusal, *command("bad", *words))

    toy = "objective=toy", "toy.factor=2", "toy.note=007: a"
    with_extensions(succeed, *command("run", *toy, "steps=1"))
    config = tmp_path / "run" / "config.yaml"
    assert yaml.safe_load(config.read_text())["toy"] == {"factor": 2, "note": "007: a"}
    assert "toy.factor from 2.0 to 3.0" in with_extensions(refusal, *command("run", *toy, "toy.factor=3"))
    with_extensions(succeed, *command("run", "--config", config, "steps=2"))
    with_extensions(succeed, *command("unbroken", *toy, "steps=2"))
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    succeed(*command("plain", "steps=1"))
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(2 * metrics(tmp_path / "plain")[0]["loss"])
