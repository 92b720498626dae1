"""A family from another package: the example, installed beside two that are broken."""

import ast
import json
import os
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from support.commands import COMMAND, finish, spawn, wait_until
from support.servers import Server, free_port
from support.stock import difference, draw, load_stock

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[1] / "examples" / "plugin"


def install(folder, package, entry):
    (info := folder / f"{package}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[diffloom.families]\n{entry}\n")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """What pip would leave. The entry point is read from the example's own pyproject.toml."""
    import tomllib

    folder = tmp_path_factory.mktemp("site")
    ((name, target),) = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"][
        "diffloom.families"
    ].items()
    install(folder, "example", f"{name} = {target}")
    install(folder, "stale", "old = stale:SPEC")
    install(folder, "twin", f"second = {target}")
    (folder / "stale.py").write_text("from diffloom.spec import Gone")
    return os.pathsep.join([str(folder), str(EXAMPLE), *sys.path])


def test_the_example_is_short_and_uses_only_the_spec():
    text = (EXAMPLE / "diffloom_pixart.py").read_text()
    ours = [
        ast.unparse(node)
        for node in ast.parse(text).body
        if isinstance(node, ast.Import | ast.ImportFrom) and "diffloom" in ast.unparse(node)
    ]
    assert (ours, text.count("\n") <= 200) == (["from diffloom import spec"], True)


@pytest.mark.exhaustive
def test_the_doctor_checks_it_on_every_split_and_names_the_broken_ones(site):
    words = "--family=pixart", "--family=old", "--devices=2", "--device=cpu", "--json"
    stdout, stderr = finish(spawn("doctor", *words, env=os.environ | {"PYTHONPATH": site}), 1)
    trials = json.loads(stdout)["trials"]
    assert [(each["family"], "Gone" in each["result"]) for each in trials if not each["ok"]] == [("old", True)]
    assert {"image, fp32, sequence=2", "image, fp32, tensor=2", "training, fp32, fsdp"} <= {
        each["work"] for each in trials
    }
    assert "the plug-in old of the package stale" in stderr
    assert "the plug-in second of the package twin" in stderr


def test_it_trains_plans_draws_and_serves(site, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", site)
    monkeypatch.chdir(tmp_path)
    program = f"""
import diffloom, diffloom_pixart, torch
from diffloom.cli import main
torch.manual_seed(0)
diffloom_pixart.tiny_pipeline().save_pretrained("model")
diffloom.train("model", {str(photos)!r}, "loras/run", steps=2, resolution=32, lr=0.1, dtype="fp32", lora={{"rank": 2}})
assert diffloom.plan("model", tflops=1).peak_bytes
diffloom.generate("model", "a red fox", output="out", lora="loras/run", seed=1, steps=3, dtype="fp32")
main(["serve", "model", "--loras=loras", "--dtype=fp32", "--port={(port := free_port())}"])
"""
    process, server = spawn("-c", program, launcher=COMMAND[:1]), Server(port)
    try:
        wait_until(lambda: server.is_up() or process.poll() is not None)
        assert process.poll() is None, process.stderr.read()
        served = server.image(prompt="a red fox", model="run", seed=1, num_inference_steps=3)
    finally:
        process.kill()
    stock, adapter = load_stock("model"), load_file("loras/run/pytorch_lora_weights.safetensors")
    plain = draw(stock, use_resolution_binning=False)
    for key in (key for key in adapter if "lora_A" in key):
        layer = stock.transformer.get_submodule(key.removeprefix("transformer.").removesuffix(".lora_A.weight"))
        layer.weight.data += adapter[key.replace("lora_A", "lora_B")] @ adapter[key]
    expected = draw(stock, use_resolution_binning=False)
    assert max(difference(served, expected), difference("out/00000.png", expected)) <= 1 < difference(plain, expected)
