import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from diffloom import InputError
from diffloom.io.manifests import write_manifest
from diffloom.io.storage import key_of
from diffloom.io.versions import StoredFormat
from diffloom.weights import files
from diffloom.weights.shards import MANIFEST_NAME, Shards
from support.commands import refusal, succeed
from support.marks import sampled
from support.stock import difference, draw, load_stock


def tensors_of(folder):
    return {
        (path.parent.name, key): value
        for path in folder.glob("*/*.safetensors")
        for key, value in load_file(path).items()
    }


@pytest.mark.parametrize("split", ["tensor=3", "tensor=2,stages=3"])
@sampled("sd", "sana", "flux", "qwen")
def test_merge_returns_the_original_bits(family, split, tiny, tmp_path, monkeypatch):
    model = tmp_path / "model"
    load_stock(tiny(family), dtype=torch.bfloat16).save_pretrained(model)
    path = model / "text_encoder" / "model.safetensors"
    save_file(load_file(path) | {"text_model.embeddings.position_ids": torch.arange(77)}, path, {"format": "pt"})
    original = tensors_of(model)
    monkeypatch.setattr(files, "_PIECE_BYTES", 60_000)
    succeed("shard", model, "--split", split, "-o", tmp_path / "shards")
    expected = draw(load_stock(model, dtype=torch.float32))
    shutil.rmtree(model)
    succeed("merge", tmp_path / "shards", "-o", tmp_path / "merged")
    torch.testing.assert_close(tensors_of(tmp_path / "merged"), original, atol=0, rtol=0)
    assert any(tmp_path.glob("merged/*/*.index.json")), "the weights were written in pieces"
    assert difference(draw(load_stock(tmp_path / "merged", dtype=torch.float32)), expected) == 0


@sampled("sdxl", "klein", "krea")
def test_merge_folds_adapters_in(family, tiny, adapter, tmp_path):
    succeed("merge", tiny(family), "--lora", f"{adapter(family)}:0.5", "-o", tmp_path / "merged")
    assert (
        difference(draw(load_stock(tmp_path / "merged")), draw(load_stock(tiny(family), [(adapter(family), 0.5)]))) <= 1
    )


@pytest.fixture
def shards(tiny, tmp_path):
    succeed("shard", tiny("flux"), "--split=tensor=2", "--dtype=bf16", "-o", tmp_path / "shards")
    return tmp_path / "shards"


def test_a_wrong_rank_count_is_refused(shards, tmp_path):
    for option in ("--devices=3", "--split=tensor=3", "--split=tensor=1"):
        assert "was sharded for tensor=2" in refusal("generate", shards, "a fox", "-o", tmp_path / "out", option)
    assert {value.dtype for value in tensors_of(shards / "stage0-tensor1").values()} == {torch.bfloat16}


def test_bad_files_are_refused_by_the_rank_that_needs_them(shards, tiny, tmp_path):
    name = "stage0-tensor1/transformer/diffusion_pytorch_model.safetensors"
    content = (shards / name).read_bytes()
    succeed("shard", tiny("flux", seed=1), "--split=tensor=2", "--dtype=bf16", "-o", tmp_path / "other")
    for replacement, message in [
        (content[:-1] + bytes([content[-1] ^ 1]), "is damaged"),
        (content[:-100], "is cut off"),
        ((tmp_path / "other" / name).read_bytes(), "a different model"),
        (None, "is missing"),
    ]:
        (shards / name).write_bytes(replacement) if replacement else (shards / name).unlink()
        Shards.open(shards).verify("stage0-tensor0")
        with pytest.raises(InputError, match=f"{name} .*{message}"):
            Shards.open(shards).verify("stage0-tensor1")
        assert message in refusal("merge", shards, "-o", tmp_path / "merged")
        assert not (tmp_path / "merged").exists()


def test_a_newer_manifest_is_refused(shards):
    manifest = json.loads((shards / MANIFEST_NAME).read_text())
    del manifest["checksum"]
    manifest["version"] = 3
    (shards / MANIFEST_NAME).write_text(json.dumps(manifest | {"checksum": key_of(manifest)}))
    with pytest.raises(InputError, match="format version 3"):
        Shards.open(shards)


def test_a_first_version_reads_from_the_first_position_what_only_that_holds(tmp_path):
    names = ("stage0-tensor0/vae/w", "stage0-tensor0/unet/w", "stage0-tensor1/unet/w", "model_index.json")
    content = {"identity": "", "split": {"stages": 1, "tensor": 2}, "cuts": [], "files": dict.fromkeys(names)}
    write_manifest(tmp_path / MANIFEST_NAME, StoredFormat(), content)
    shards = Shards.open(tmp_path)
    assert shards.folder_of("stage0-tensor1", "vae") == tmp_path / "stage0-tensor0/vae"
    assert shards.folder_of("stage0-tensor1", "unet") == tmp_path / "stage0-tensor1/unet"


def test_an_existing_folder_is_not_overwritten(shards, tiny):
    assert "is not empty" in refusal("merge", tiny("flux"), "-o", shards)
