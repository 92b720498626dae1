"""Finding adapters by name, A1111's marks for them, and the files that other programs get from a run."""

import os
import shutil
import unicodedata

import httpx
import huggingface_hub
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.assembly.model import Model
from diffloom.data.lora_folder import AdapterFolder
from diffloom.errors import InputError
from diffloom.interop.a1111.prompt_syntax import lora_tags
from diffloom.loras.choice import AdapterChoice
from diffloom.media.encoding import encode_png, read_record
from diffloom.options import ModelChoice
from diffloom.serving.adapters import AdapterCatalogue
from diffloom.weights.adapters import adapter_file, read_adapter
from support.commands import invoke, refusal, succeed
from support.datasets import blotches
from support.runs import train
from support.stock import difference, draw, load_stock

SMALL = "--size=32", "--steps=3", "--seed=1", "--dtype=fp32"


def test_names_in_a_folder(tmp_path):
    names = (
        "a/ink",
        "b/ink",
        "a/oil",
        "墨\u3000絵",
        "no\xa0break",
        unicodedata.normalize("NFD", "café"),
        "../away/linked",
        ".hidden/x",
    )
    for name in names:
        (path := tmp_path / "loras" / f"{name}.safetensors").parent.mkdir(parents=True, exist_ok=True)
        save_file({"a": torch.zeros(1)}, path, {"ss_output_name": "as trained"} if name == "a/oil" else None)
    (tmp_path / "loras/link").symlink_to(tmp_path / "away")
    (tmp_path / "loras/a/loop").symlink_to(tmp_path / "loras")
    (tmp_path / "loras/old.pt").touch()
    folder = AdapterFolder(str(tmp_path / "loras"))
    assert set(folder.listed()) == {"a/ink", "b/ink", "oil", "墨\u3000絵", "no\xa0break", "café", "linked"}
    assert {folder.find(each)[0] for each in ("oil", "a/oil", "a\\oil.safetensors", "as trained")} == {"oil"}
    for name, message in (("ink", "a/ink, b/ink"), ("old", "pickle"), ("../away/linked", "no LoRA")):
        with pytest.raises(InputError, match=message):
            folder.find(name)


def test_a_replaced_file_of_the_same_size_and_time_is_another(tiny, adapter, tmp_path):
    path = shutil.copy(adapter("sd"), tmp_path / "ink.safetensors")
    catalogue = AdapterCatalogue(str(tmp_path), Model.open(ModelChoice(str(tiny("sd")))).adapter_target())
    before, status = catalogue.find(["ink"]), path.stat()
    assert catalogue.find(["ink"]) == before
    shutil.copy(adapter("sd", seed=1), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (path.stat().st_size, catalogue.find(["ink"]) != before) == (status.st_size, True)


def test_every_form_of_a_mark(tiny, adapter, tmp_path):
    assert lora_tags("<lora:a:0.2:0.7:2>") == lora_tags("<lyco:a:dyn=2:unet=0.7:te=0.2>")
    for mark, message in (("lora:a:1:lbw=OUTD", "lbw="), ("hypernet:a:1", "hypernetwork"), ("lora:a:x", "numbers")):
        with pytest.raises(InputError, match=message):
            lora_tags(f"<{mark}>")
    file = shutil.copy(adapter("sd"), tmp_path / "ink.safetensors")
    stock = load_stock(tiny("sd"), [(file, {"text_encoder": 0.2, "unet": 0.7})])
    for network in (stock.unet, stock.text_encoder):
        for name, parameter in network.named_parameters():
            if "lora_A" in name:
                parameter.data[2:] = 0
    prompt, options = "a red fox<lora:ink:0.2:0.7:2>", ("--prompt-syntax=a1111", "--loras", tmp_path, *SMALL)
    for others in ((), ("an owl",)):  # Folded, and switched.
        path = succeed("generate", tiny("sd"), prompt, *others, *options, "-o", tmp_path / "out")["images"][0]["path"]
        assert difference(path, draw(stock)) <= 1
        assert difference(succeed("generate", "--like", path, "-o", tmp_path / "out")["images"][0]["path"], path) <= 1


def test_layers_that_are_both_fused_and_apart_count_once(tiny, tmp_path):
    target, tensors = Model.open(ModelChoice(str(tiny("zimage")))).adapter_target(), {}
    for layer, rows in {"to.q": 40, "to.k": 40, "to.v": 40, "to_out.0": 40, "qkv": 120, "out": 40}.items():
        name = f"diffusion_model.layers.0.attention.{layer}.lora"
        tensors |= {f"{name}.down.weight": torch.randn(2, 40), f"{name}.up.weight": torch.randn(rows, 2)}
    save_file(tensors, path := tmp_path / "both.safetensors")
    assert len(read_adapter(AdapterChoice(str(path)), target)["transformer"]) == 4
    expected = draw(load_stock(tiny("zimage"), [(path, 1)]))
    assert difference(draw(diffloom.load(tiny("zimage"), lora=path, dtype="fp32")), expected) <= 1


def test_a_cached_adapter_is_used_when_the_hub_cannot_be_reached(adapter, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--owner--ink", "a" * 40
    for folder in ("refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    cached = shutil.copy(adapter("sd"), repository / "snapshots" / commit / "ink.safetensors")

    def unreachable(*args, **kwargs):
        raise httpx.ConnectError("no route")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    assert adapter_file("owner/ink") == cached


@pytest.mark.parametrize("method", ["lora", "lokr", "dora"])
def test_a_run_has_a_file_for_comfyui_and_a1111(method, tiny, photos, tmp_path):
    sample = {"prompts": ["in snow"], "steps": 1}
    own = train(
        tiny("sdxl"), photos, run := tmp_path / "run", steps=1, method=method, data={"trigger": "zxq"}, sample=sample
    )
    with safe_open(theirs := run / "comfyui_lora_weights.safetensors", "pt") as file:
        assert file.metadata()["ss_base_model_version"].startswith("sdxl_")
    assert all(
        key.startswith(("lora_unet_input_", "lora_unet_middle_", "lora_unet_output_")) for key in load_file(theirs)
    )
    images = [draw(diffloom.load(tiny("sdxl"), lora=each, dtype="fp32")) for each in (own, theirs)]
    assert difference(*images) <= 1
    card = (run / "README.md").read_text()
    assert ("`comfyui_lora_weights.safetensors` with ComfyUI" in card, card.count("zxq, in snow")) == (True, 2)
    export = "export", "lora", run, "--model", tiny("sdxl"), "--format=kohya", "-o", tmp_path / "a.safetensors"
    assert ("A1111 itself" in invoke(*export).stderr) == ("A1111 misreads" in card) == (method == "dora")


def test_like_finds_a_servers_adapter_and_a_runs_earlier_step(tiny, photos, tmp_path):
    def generate(*words):
        return succeed("generate", *words, "-o", tmp_path / "out")["images"][0]["path"]

    train(tiny("sd"), photos, run := tmp_path / "runs" / "ink", steps=2)
    early = generate(tiny("sd"), "a fox", "--lora", run, *SMALL)
    train(tiny("sd"), photos, run, steps=6)
    assert difference(generate(tiny("sd"), "a fox", "--lora", run, *SMALL), early) > 2
    assert difference(generate("--like", early), early) == 0

    record = read_record(early) | {"model": tiny("sd").name, "adapters": [{"path": "ink", "scale": 1}]}
    (served := tmp_path / "served.png").write_bytes(encode_png(blotches((32, 32), 0), record))
    assert difference(generate(tiny("sd"), "--like", served, "--loras", run.parent), early) == 0
    shutil.rmtree(tmp_path / "cache" / "places-v1")  # As on another machine.
    assert "--loras" in refusal("generate", tiny("sd"), "--like", served, "-o", tmp_path / "out")
