"""The functions beside `load`, against the commands that they stand for."""

import inspect
from pathlib import Path

import click
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import diffloom
from diffloom.cli import main
from support.commands import refusal, succeed
from support.runs import SMALL, metrics, train
from support.stock import difference, draw, load_stock

DRAWING = {"size": "32x32", "steps": 3, "dtype": torch.float32}


@pytest.mark.parametrize(
    ("command", "words"),
    [("generate", "fit `max_memory`"), ("plan", "fit `max_memory`"), ("caption", "at once. Default: 4.")],
)
def test_every_option_is_a_keyword_with_its_help(command, words):
    function = getattr(diffloom, command)
    options = {each.name for each in main.commands[command].params if isinstance(each, click.Option)}
    parameters = inspect.signature(function).parameters.values()
    keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert options - {"as_json", "log_level", "debug"} == keywords - {"settings"}
    assert words in " ".join(function.__doc__.split())


def test_generate_draws_the_stock_images(tiny, adapter, tmp_path):
    lora = adapter("sd"), 0.5
    result = diffloom.generate(tiny("sd"), "a red fox", output=tmp_path, seed=1, count=2, lora=lora, **DRAWING)
    stock = load_stock(tiny("sd"), [lora])
    for seed, image in enumerate(result.pictures, 1):
        assert (image.prompt, image.seed, image.width) == ("a red fox", seed, 32)
        assert difference(Image.open(image.path), draw(stock, seed=seed)) <= 1
    again = diffloom.generate(like=result.pictures[1].path, output=tmp_path, vary="steps=2,3")
    assert difference(Image.open(again.pictures[1].path), Image.open(result.pictures[1].path)) <= 1
    assert again.grid.is_file()


def test_bad_keywords_are_named(tmp_path):
    with pytest.raises(TypeError, match=r"'step'.*'steps'"):
        diffloom.generate("starter", "a fox", output=tmp_path, step=3)
    with pytest.raises(diffloom.InputError, match="`steps` is 'many'; give a whole number"):
        diffloom.generate("starter", "a fox", output=tmp_path, steps="many")
    with pytest.raises(diffloom.InputError, match="needs the `model`"):
        diffloom.export("run", tmp_path / "out.safetensors", format="kohya")
    with pytest.raises(diffloom.InputError, match="`opset` is for exporting to ONNX"):
        diffloom.export("run", tmp_path / "out.safetensors", format="kohya", model="starter", opset=17)


def test_a_table_names_the_files(tiny, tmp_path):
    (table := tmp_path / "table.csv").write_text("prompt,output\na fox,red fox.PNG\nan owl,\na cat,été\n")
    result = diffloom.generate(tiny("sd"), prompt_file=table, output=tmp_path / "out", count=2, **DRAWING)
    names = ["red fox", "red fox-2", "00000", "00001", "été", "été-2"]
    assert [each.path for each in result.pictures] == [tmp_path / "out" / f"{name}.png" for name in names]
    for name in ("../up", "sub/fox", "C:\\fox", ".hidden", "fox.gif", "x" * 300):
        table.write_text(f"prompt,output\na fox,{name}\n")
        assert "line 2: its output" in refusal("generate", tiny("sd"), "--prompts", table, "-o", tmp_path / "out")


def test_plan_gives_the_commands_answer(tiny):
    drawing = diffloom.plan(tiny("flux"), card="rtx4090", size="64x64", split={"tensor": 2})
    assert drawing.details == succeed(
        "plan", tiny("flux"), "--size", "64x64", "--split", "tensor=2", "--card", "rtx4090"
    )
    assert drawing.split["tensor"] == len(drawing.peak_bytes) == 2
    training = diffloom.plan(tiny("sd"), train=True, card="rtx4090", settings={"resolution": 64, "lora": {"rank": 4}})
    assert training.details == succeed(
        "plan", tiny("sd"), "--train", "--card", "rtx4090", "resolution=64", "lora.rank=4"
    )


def test_plans_json_keeps_the_released_keys():
    details = diffloom.plan("starter", card="rtx4090").details
    job = {
        "batch_size",
        "branches",
        "encodes_pictures",
        "encodings",
        "frames",
        "height",
        "is_server",
        "is_single_job",
        "pictures",
        "references",
        "steps",
        "switches_adapters",
        "width",
    }
    hardware = {
        "bandwidth",
        "basis",
        "compiles",
        "devices",
        "dtype",
        "has_graphs",
        "idle_bytes",
        "is_emulated",
        "kind",
        "latency",
        "link",
        "memory",
        "offload_rate",
        "products",
        "speed",
    }
    assert job <= details["job"].keys()
    assert hardware <= details["hardware"].keys()


def test_half_precision_keeps_an_adapter_with_a_small_alpha(tiny, photos, tmp_path):
    """Without moving a factor between the matrices, the second one would underflow fp16."""
    lora = {"rank": 4, "alpha": 1e-4}
    half = train(tiny("sd"), photos, tmp_path, lora=lora, lr=1e-3, publish={"dtype": "fp16"})
    exact = diffloom.export(f"{tmp_path}@4", tmp_path / "exact.safetensors", format="diffusers", model=tiny("sd")).path
    other = diffloom.export(
        exact, tmp_path / "b.safetensors", format="diffusers", model=tiny("sd"), dtype=torch.bfloat16
    )

    def changes(path: Path, dtype):
        tensors = load_file(path)
        assert {each.dtype for each in tensors.values()} == {dtype}
        ups = sorted(key for key in tensors if "lora_B" in key)
        return torch.cat([(tensors[key].float() @ tensors[key.replace("_B", "_A")].float()).flatten() for key in ups])

    expected = changes(exact, torch.float32)
    assert (changes(half, torch.float16) - expected).norm() < 2e-3 * expected.norm()
    assert (changes(other.path, torch.bfloat16) - expected).norm() < 1e-2 * expected.norm()
    comfy = load_file(tmp_path / "comfyui_lora_weights.safetensors")
    assert {each.dtype for each in comfy.values() if each.ndim} == {torch.float16}


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_on_step_gets_each_steps_metrics(devices, tiny, photos, tmp_path):
    rows = []
    diffloom.train(tiny("sd"), photos, tmp_path, devices=devices, on_step=rows.append, **SMALL)
    assert rows == metrics(tmp_path)
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
