"""Models that a `modular_model_index.json` describes, in folders and on a mock Hub."""

import hashlib
import http.server
import json
import os
import shutil
import socket
import threading
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.assembly.model import Model
from diffloom.errors import InputError
from diffloom.options import ModelChoice
from support.anima import call, load_stock, stock_image

INDEX = "modular_model_index.json"
PLACE = "pretrained_model_name_or_path"
WEIGHTS = "diffusion_pytorch_model.safetensors"


def change(folder, **entries):
    """Change entries of a folder's index. A dict changes where the component is loaded from."""
    index = json.loads((folder / INDEX).read_text())
    for name, entry in entries.items():
        index[name] = [*index[name][:2], index[name][2] | entry] if isinstance(entry, dict) else entry
    (folder / INDEX).write_text(json.dumps(index))
    return index


def components_of(folder):
    return [name for name, entry in change(folder).items() if isinstance(entry, list)]


@pytest.fixture
def folder(tiny, tmp_path):
    """A model whose index names the repository owner/model for each component, as a published one does."""
    folder = shutil.copytree(tiny("anima"), tmp_path / "model")
    change(folder, **{name: {PLACE: "owner/model"} for name in components_of(folder)})
    return folder


@pytest.fixture(scope="module")
def expected(tiny):
    return np.asarray(stock_image(load_stock(tiny("anima")), steps=2), int)


def assert_generates(model, expected, **options):
    image = call(diffloom.load(str(model), dtype="fp32", device="cpu", **options), steps=2, guidance_scale=4.0)
    assert np.abs(np.asarray(image, int) - expected).max() <= 2


def source_of(model, **options):
    return Model.open(ModelChoice(str(model), **options)).source


def move(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.move(source, target)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A mock Hub on loopback, in which owner/NAME is the folder tmp_path/NAME. No other address can be reached."""
    downloaded = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            path = unquote(urlparse(self.path).path)
            name, _, rest = path.partition("/owner/")[2].partition("/")
            root = tmp_path / name
            if not name or not root.is_dir():
                return 404, b"{}", {"X-Error-Code": "RepoNotFound"}
            files = {file.relative_to(root).as_posix(): file for file in root.rglob("*") if file.is_file()}
            if rest.startswith("tree/"):
                listing = [
                    {"type": "file", "path": key, "size": file.stat().st_size, "oid": digest(file.read_bytes())}
                    for key, file in files.items()
                ]
                return 200, json.dumps(listing).encode(), {}
            if not rest.startswith("resolve/"):
                info = {"id": f"owner/{name}", "sha": "1" * 40, "siblings": [{"rfilename": key} for key in files]}
                return 200, json.dumps(info).encode(), {}
            key = rest.split("/", 2)[2]
            if key not in files:
                return 404, b"{}", {"X-Error-Code": "EntryNotFound"}
            if self.command == "GET":
                downloaded.append(f"{name}/{key}")
            return 200, files[key].read_bytes(), {}

        def do_GET(self):
            status, body, headers = self.answer()
            self.send_response(status)
            headers |= {"X-Repo-Commit": "1" * 40, "Content-Length": len(body), "ETag": digest(body)}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    def digest(data):
        return hashlib.sha1(data).hexdigest()

    def only_the_mock(host, port, *arguments, look_up=socket.getaddrinfo):
        assert (host, port) == server.server_address
        return look_up(host, port, *arguments)

    def go_offline():
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        for name in [name for name in os.environ if "proxy" in name.lower()]:
            monkeypatch.delenv(name)
        huggingface_hub.close_session()
        yield SimpleNamespace(
            go_offline=go_offline, weights=lambda: sorted(name for name in downloaded if name.endswith(".safetensors"))
        )
        server.shutdown()
    huggingface_hub.close_session()


def weights_in(folder):
    return sorted(f"{folder.name}/{path.relative_to(folder).as_posix()}" for path in folder.rglob("*.safetensors"))


def test_components_that_were_never_loaded_have_only_a_type_hint(folder, expected):
    index = change(folder)
    change(folder, **{name: [None, None, index[name][2]] for name in components_of(folder)})
    assert_generates(folder, expected)


def test_a_classic_index_counts_only_if_diffusers_has_its_pipeline(folder, tiny, tmp_path):
    (folder / "model_index.json").write_text('{"_class_name": "APipelineOfItsOwn"}')
    assert source_of(folder).index["_class_name"] == "AnimaModularPipeline"
    classic = shutil.copytree(tiny("sd"), tmp_path / "classic")
    (classic / INDEX).write_text('{"_class_name": "StableDiffusionModularPipeline"}')
    assert source_of(classic).index["_class_name"] == "StableDiffusionPipeline"


def test_components_may_be_in_other_folders(folder, expected, tmp_path):
    move(folder / "transformer", folder / "versions/second")
    move(folder / "vae", tmp_path / "other/decoder")
    move(folder / "text_encoder", tmp_path / "encoder")
    change(
        folder,
        transformer={"subfolder": "versions/second"},
        vae={PLACE: str(tmp_path / "other"), "subfolder": "decoder"},
        text_encoder={PLACE: str(tmp_path / "encoder"), "subfolder": None},
    )
    assert_generates(folder, expected)


def test_only_what_is_needed_is_downloaded_and_then_works_offline(hub, folder, expected):
    needed = weights_in(folder)
    shutil.copy(folder / "transformer" / WEIGHTS, folder / "single_file.safetensors")
    shutil.copytree(folder / "transformer", folder / "transformer_full")
    for variant in ("fp16", "bf16", "int8"):
        shutil.copy(folder / "vae" / WEIGHTS, folder / f"vae/diffusion_pytorch_model.{variant}.safetensors")
    shutil.copytree(folder / "text_encoder", folder / "prompt_upsampler")
    library, class_name, place = change(folder)["text_encoder"]
    change(folder, prompt_upsampler=[library, class_name, place | {"subfolder": "prompt_upsampler"}])
    Model.open(ModelChoice("owner/model"), weights=False)
    assert hub.weights() == []
    assert_generates("owner/model", expected)
    assert hub.weights() == needed
    hub.go_offline()
    assert_generates("owner/model", expected)


def test_a_variant_is_downloaded_in_place_of_the_plain_weights(hub, folder):
    """Only one component has it, as is usual, so the others come as they are."""
    half = {key: tensor.half() for key, tensor in load_file(folder / "transformer" / WEIGHTS).items()}
    plain = [name for name in weights_in(folder) if "/transformer/" not in name]
    save_file(half, folder / "transformer/diffusion_pytorch_model.fp16.safetensors")
    source = source_of("owner/model", variant="fp16")
    assert hub.weights() == sorted([*plain, "model/transformer/diffusion_pytorch_model.fp16.safetensors"])
    assert source.files_of("transformer").read(next(iter(half))).dtype == torch.float16
    hub.go_offline()
    assert source_of("owner/model", variant="fp16").folder == source.folder


@pytest.mark.parametrize("is_local", [True, False])
def test_components_may_be_in_other_repositories(is_local, hub, folder, expected, tmp_path):
    move(folder / "vae", tmp_path / "other/decoder")
    move(folder / "text_encoder", tmp_path / "encoder")
    needed = [*weights_in(tmp_path / "other"), *weights_in(tmp_path / "encoder")]
    needed += [] if is_local else weights_in(folder)
    shutil.copytree(folder / "transformer", tmp_path / "other/transformer")
    shutil.copytree(folder / "transformer", tmp_path / "encoder/original")
    change(
        folder,
        vae={PLACE: "owner/other", "subfolder": "decoder"},
        text_encoder={PLACE: "owner/encoder", "subfolder": ""},
    )
    name = str(folder) if is_local else "owner/model"
    Model.open(ModelChoice(name), weights=False)
    assert hub.weights() == []
    assert_generates(name, expected)
    assert hub.weights() == sorted(needed)
    hub.go_offline()
    assert source_of(name).folder_of("vae").name == "decoder"


def test_a_replaced_component_is_not_downloaded(hub, folder, tmp_path):
    vae = move(folder / "vae", tmp_path / "other/vae")
    change(folder, vae={PLACE: "owner/other"})
    assert source_of("owner/model", vae=str(vae)).folder_of("vae") == vae
    assert hub.weights() == weights_in(folder)


def test_a_repository_with_both_indexes_works_offline(hub, folder):
    (folder / "model_index.json").write_text('{"_class_name": "APipelineOfItsOwn"}')
    online = source_of("owner/model")
    hub.go_offline()
    assert source_of("owner/model").index == online.index
    assert online.index["_class_name"] == "AnimaModularPipeline"


@pytest.mark.parametrize(
    "entry",
    [
        {PLACE: "owner/gone"},
        {PLACE: "/no/such/folder"},
        {PLACE: None},
        {PLACE: ["owner/model"]},
        {"subfolder": 7},
        {"subfolder": "a\0b"},
        {"revision": 3},
        [None, None, {PLACE: "owner/model", "type_hint": 3}],
        [None, None, {PLACE: "owner/model", "type_hint": ["diffusers"]}],
        [None, None, {PLACE: "owner/model", "type_hint": "AutoencoderKLQwenImage"}],
        ["diffusers", "NoSuchClass", {PLACE: "owner/model", "subfolder": "vae"}],
        ["diffusers", 3, {PLACE: "owner/model", "subfolder": "vae"}],
        ["diffusers"],
        "vae",
        None,
    ],
    ids=str,
)
def test_a_damaged_entry_is_refused_by_name(entry, hub, folder):
    shutil.rmtree(folder / "vae")
    change(folder, vae=entry)
    with pytest.raises(InputError, match="vae"):
        diffloom.load(str(folder), device="cpu")


@pytest.mark.parametrize("text", ["", "[]", '{"_class_name": "AnimaModularPipeline", '])
def test_a_damaged_index_is_refused(text, folder):
    (folder / INDEX).write_text(text)
    with pytest.raises(InputError, match=INDEX):
        source_of(folder)
