"""A result tells nothing that its user did not choose to publish, and captions hold no tag of another program."""

import json
import shutil

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support.commands import refusal, succeed
from support.datasets import blotches
from support.runs import ADAPTER, train


def captioned(folder, *captions):
    folder.mkdir()
    for index, caption in enumerate(captions):
        blotches((32, 32), index).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(caption)
    return folder


def published(run):
    return b"".join(
        path.read_bytes() for path in (run / "README.md", *run.glob("*.safetensors"), *run.glob("adapters/*"))
    )


def test_no_file_folder_or_shared_tag_is_published(tiny, adapter, tmp_path):
    data = captioned(tmp_path / "secret-data", "secret tag, a fox", "secret tag, an owl")
    start = shutil.copy(adapter("sd"), tmp_path / "secret-client.safetensors")
    settings = {
        "steps": 1,
        "lora": {"init": start, "text_encoder": True},
        "prior": {"data": data, "prompt": "a secret animal"},
    }
    train(tiny("sd"), data, run := tmp_path / "run", **settings)
    assert b"secret" not in published(run)
    train(tiny("sd"), data, run, **settings, publish={"trigger": "secret tag"})
    for path in (run / ADAPTER, *run.glob("adapters/*")):
        with safe_open(path, "pt") as file:
            assert file.metadata()["modelspec.trigger_phrase"] == "secret tag"


def test_an_export_drops_what_a_release_wrote_into_the_header(tiny, adapter, tmp_path):
    about = {"version": 1, "step": 1, "trigger": "secret tag", "settings": {"lora.init": "secret-client"}}
    header = {"diffloom": json.dumps(about), "modelspec.trigger_phrase": "secret tag"}
    save_file(load_file(adapter("sd")), old := tmp_path / "old.safetensors", header)
    succeed("export", "lora", old, "--model", tiny("sd"), "--format=kohya", "-o", new := tmp_path / "new.safetensors")
    assert b"secret" not in new.read_bytes()


@pytest.mark.parametrize(
    ("caption", "words", "message"),
    [
        ("[trigger] in snow", [], "0.png; set data.trigger"),
        ("a fox", ["sample.prompts=[trigger] in snow"], "sample.prompts; set data.trigger"),
        ("a fox <lora:ink:0.8>", [], "<lora:…> appears in 0.png"),
    ],
)
def test_tags_are_not_learnt_as_words(caption, words, message, tiny, tmp_path):
    data = captioned(tmp_path / "data", caption)
    assert message in refusal("train", tiny("sd"), data, "-o", tmp_path / "run", *words)
