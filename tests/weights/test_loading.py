"""Models as they are really published."""

import gc
import hashlib
import http.server
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import pytest
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.assembly.model import Model
from diffloom.assembly.pipeline import Assembly
from diffloom.options import LoadOptions, ModelChoice, Split
from diffloom.split.mesh import Mesh
from diffloom.split.world import join
from diffloom.weights import files
from support.commands import finish, invoke, spawn, succeed
from support.compiling import counting_graphs
from support.marks import sampled
from support.stock import difference, draw, load_stock

QUICK = ("--size=32", "--steps=3", "--seed=1", "--dtype=fp32")


@sampled("sd", "sana", "qwen")
def test_sharded_fp16_variants(family, tiny, tmp_path):
    model = shutil.copytree(tiny(family, seed=1), tmp_path / "model")
    load_stock(tiny(family), dtype=torch.float16).save_pretrained(model, variant="fp16", max_shard_size="60KB")
    assert any(model.glob("*/*.index.fp16.json"))
    expected = draw(load_stock(model, variant="fp16", dtype=torch.float32))
    assert difference(draw(diffloom.load(model, variant="fp16", dtype="fp32")), expected) <= 1
    assert difference(draw(diffloom.load(model, dtype="fp32")), expected) > 10


def test_older_key_names(tiny, tmp_path):
    model = shutil.copytree(tiny("sd"), tmp_path / "model")
    path = model / "text_encoder" / "model.safetensors"
    renamed = {f"text_model.{key.removeprefix('text_model.')}": value for key, value in load_file(path).items()}
    save_file(renamed | {"text_model.embeddings.position_ids": torch.arange(77)[None]}, path, {"format": "pt"})
    path = next(model.glob("vae/*.safetensors"))
    tensors = load_file(path)
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        tensors = {key.replace(new, old): value for key, value in tensors.items()}
    save_file(tensors, path, {"format": "pt"})
    assert difference(draw(diffloom.load(model, dtype="fp32")), draw(load_stock(tiny("sd")))) <= 1


def test_a_safety_checker_runs_unless_replaced(tiny, tmp_path, caplog, monkeypatch):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(
        text_config=sizes, vision_config=sizes | {"image_size": 32, "patch_size": 16}, projection_dim=8
    )
    checker = StableDiffusionSafetyChecker(config)
    checker.concept_embeds_weights.data.fill_(-2)  # It now flags everything.
    extractor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    load_stock(tiny("sd"), safety_checker=checker, feature_extractor=extractor).save_pretrained(tmp_path / "model")

    monkeypatch.setattr(logging.getLogger("diffusers"), "propagate", True)
    caplog.set_level(logging.WARNING, "diffusers")
    result = invoke("generate", tmp_path / "model", "a red fox", "-o", tmp_path / "out", *QUICK)
    assert "blacked out" in result.stderr
    assert "CLIPVision" not in caplog.text + result.stderr
    assert difference(tmp_path / "out" / "00000.png", draw(load_stock(tmp_path / "model"))) == 0
    unchecked = diffloom.load(tmp_path / "model", safety_checker=None, dtype="fp32")
    assert difference(draw(unchecked), draw(load_stock(tiny("sd")))) <= 1


def test_a_renamed_feature_extractor(tiny, tmp_path):
    model = shutil.copytree(tiny("sd"), tmp_path / "model")
    transformers.CLIPImageProcessor().save_pretrained(model / "feature_extractor")
    index = json.loads((model / "model_index.json").read_text())
    index["feature_extractor"] = ["transformers", "CLIPFeatureExtractor"]
    (model / "model_index.json").write_text(json.dumps(index))
    assert difference(draw(diffloom.load(model, dtype="fp32")), draw(load_stock(tiny("sd")))) <= 1


def test_another_vae(tiny, tmp_path):
    vae = load_stock(tiny("sd", seed=1)).vae
    expected = draw(load_stock(tiny("sd"), vae=vae))
    succeed("generate", tiny("sd"), "a red fox", "-o", tmp_path / "out", "--vae", tiny("sd", seed=1) / "vae", *QUICK)
    assert difference(tmp_path / "out" / "00000.png", expected) <= 1
    assert difference(draw(diffloom.load(tiny("sd"), vae=vae, dtype="fp32")), expected) <= 1


@pytest.fixture
def hub(tiny, adapter, tmp_path):
    """A stand-in for the Hub on loopback. It has one repository, which needs a token."""
    root, commit = shutil.copytree(tiny("sd"), tmp_path / "repository"), "1" * 40
    load_stock(root, dtype=torch.float16).save_pretrained(root, variant="fp16")
    shutil.copy(adapter("sd"), root / "pytorch_lora_weights.safetensors")
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, headers = unquote(urlparse(self.path).path), 200, {"X-Repo-Commit": commit}
            if "owner/tiny" not in path:
                status, body, headers = 404, b"{}", {"X-Error-Code": "RepoNotFound"}
            elif self.headers.get("Authorization") != "Bearer secret":
                status, body, headers = 401, b"{}", {"X-Error-Code": "GatedRepo"}
            elif "/resolve/" in path:
                body = files[path.removeprefix("/datasets").split("/", 5)[5]]
            elif "/tree/" in path:
                entries = [
                    {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for name, data in files.items()
                ]
                body = json.dumps(entries).encode()
            else:
                body = json.dumps(
                    {"id": "owner/tiny", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
                ).encode()
            self.send_response(status)
            for name, value in (
                headers | {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}
            ).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_hub_id(hub, tiny, adapter, photos, tmp_path):
    def generate(model, code, *options, **variables):
        environment = (
            os.environ | {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"} | variables
        )
        return finish(
            spawn("generate", model, "a red fox", "-o", tmp_path / "out", *QUICK, *options, env=environment), code
        )[1]

    assert "is gated" in generate("owner/tiny", 2, HF_TOKEN="wrong")
    assert "no such repository" in generate("owner/typo", 2, HF_TOKEN="secret")
    online = os.environ | {
        "HF_ENDPOINT": hub,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": "secret",
    }
    too_large = spawn("train", "owner/tiny", photos, "-o", tmp_path / "run", "max_memory=100MiB", env=online)
    assert "nothing fits" in finish(too_large, 2)[1]
    assert not list(tmp_path.glob("hf/**/*.safetensors"))
    generate("owner/tiny", 0, "--dtype=bf16", HF_TOKEN="secret")
    assert [path.name for path in tmp_path.glob("hf/hub/*/snapshots/*/unet/*.safetensors")] == [
        "diffusion_pytorch_model.fp16.safetensors"
    ]
    generate("owner/tiny", 0, "--lora=owner/tiny:0.5", HF_TOKEN="secret")
    generate("owner/tiny", 0, "--lora=owner/tiny/pytorch_lora_weights.safetensors:0.5", HF_HUB_OFFLINE="1")
    expected = draw(load_stock(tiny("sd"), [(adapter("sd"), 0.5)]))
    assert [difference(tmp_path / "out" / f"0000{index}.png", expected) <= 1 for index in (1, 2)] == [True, True]


FROM_THE_HUB = """
import sys
import diffloom
from diffloom.io import hub

diffloom.load("owner/tiny", lora="owner/tiny", dtype="bf16").load_lora_weights("owner/tiny")
for fetch in (hub.fetch_configs, hub.fetch_language_model, hub.fetch_component, hub.fetch_dataset):
    fetch("owner/tiny")
if sys.argv[1:]:
    pipeline = diffloom.load(sys.argv[1])
    for fetch in (pipeline.load_lora_weights, hub.fetch_dataset, hub.fetch_component):
        try:
            fetch("owner/uncached")
        except diffloom.InputError as error:
            print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize("closed", ["the Hub's port", pytest.param("a proxy's port", marks=pytest.mark.exhaustive)])
def test_all_that_is_cached_loads_while_the_hub_is_unreachable(closed, hub, tiny, tmp_path):
    def run(*arguments, **variables):
        usual = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0", "HF_TOKEN": "secret", "HF_ENDPOINT": hub}
        environment = {key: each for key, each in os.environ.items() if "proxy" not in key.lower()}
        command = [sys.executable, "-c", FROM_THE_HUB, *arguments]
        done = subprocess.run(command, env=environment | usual | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run()
    with socket.socket() as reserved:  # It is bound and never listens, so every connection to it is refused.
        reserved.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        printed = run(tiny("sd"), **{"HF_ENDPOINT" if closed == "the Hub's port" else "HTTP_PROXY": address})
    assert printed.count("the Hub cannot be reached") == 3


def test_a_loaded_pipeline_outlives_its_files(tiny, tmp_path):
    pipeline = diffloom.load(shutil.copytree(tiny("sana"), tmp_path / "model"), dtype="fp32")
    for path in (tmp_path / "model").glob("*/*.safetensors"):
        path.write_bytes(bytes(path.stat().st_size))
    assert difference(draw(pipeline), draw(load_stock(tiny("sana")))) <= 1


@pytest.mark.parametrize("host", ["Windows", "Apple", "smaller than the file"])
def test_files_are_read_and_not_mapped_where_mapping_does_harm(host, tiny, adapter, monkeypatch):
    backends, safe_open = set(), files.safe_open
    monkeypatch.setattr(
        files, "safe_open", lambda *args, **own: backends.add(own["backend"]) or safe_open(*args, **own)
    )
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32" if host == "Windows" else "other"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: host == "Apple")
    monkeypatch.setattr(files, "_host_bytes", lambda: 100 if host.startswith("smaller") else 1 << 40)
    image = draw(diffloom.load(tiny("sd"), dtype="fp32", device="cpu", lora=adapter("sd")))
    assert backends == {"pread"}
    assert difference(image, draw(load_stock(tiny("sd"), [(adapter("sd"), 1)]))) <= 1


@pytest.mark.parametrize("options", [{}, {"quantize": "int8", "quantize_text": True}, {"engine": "compile"}])
def test_a_closed_model_holds_no_weight_though_its_pipeline_lives(options, tiny, adapter):
    def matrices():
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
        return sum(each.numel() for each in tensors if each.ndim > 1 and not each.is_meta)

    model, lora, world = Model.open(ModelChoice(str(tiny("flux")))), adapter("flux"), join("cpu", 60)
    gc.collect()
    before = matrices()
    assembly = Assembly(model, LoadOptions(dtype="fp32", **options), world, Mesh.of(world, Split()))
    with counting_graphs():
        (pipeline := assembly.build()).load_lora_weights(lora)
        draw(pipeline, steps=1)
    assert matrices() > before + 100_000
    assembly.close()
    assert matrices() == before
    with pytest.raises(diffloom.DiffloomError, match="has been closed"):
        draw(pipeline)
