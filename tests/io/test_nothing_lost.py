"""Output folders stay what they are, caches are verified, and failures name their place."""

import errno
import os
import shutil
import zipfile

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from diffloom import DiffloomError
from diffloom.data import dataset, files, prompts
from diffloom.data.layouts import Reading
from diffloom.io import storage
from support.commands import invoke, refusal, succeed
from support.runs import losses, train


@pytest.mark.parametrize("command", ["merge", "shard", "data"])
def test_the_folder_that_was_given_is_filled(command, tiny, photos, tmp_path, monkeypatch):
    """A mount point cannot be replaced, and has its own inode and a lost+found."""
    (real := tmp_path / "disk").joinpath("lost+found").mkdir(parents=True)
    (link := tmp_path / "link").symlink_to(real)
    inode, sync = real.stat().st_ino, storage._sync
    monkeypatch.setattr(storage, "_sync", lambda path: (real / "notes.md").write_text("mine") and sync(path))
    words = {"merge": (tiny("sd"), "-o"), "shard": (tiny("sd"), "--split=tensor=2", "-o"), "data": (photos, "--export")}
    succeed(command, *words[command], link)
    assert (link.is_symlink(), real.stat().st_ino, (real / "notes.md").read_text()) == (True, inode, "mine")
    assert (real / ("00000.png" if command == "data" else "model_index.json")).is_file()
    assert not list(real.glob(".*"))


def test_a_file_of_the_same_name_keeps_both(tmp_path):
    with pytest.raises(DiffloomError, match="the result is in"), storage.filling(tmp_path) as partial:
        (partial / "a").write_text("ours"), (tmp_path / "a").write_text("theirs")
    assert sorted(path.read_text() for path in tmp_path.rglob("a")) == ["ours", "theirs"]


def test_a_zeroed_encoding_is_computed_again(tiny, photos, tmp_path):
    train(tiny("sd"), photos, tmp_path / "first", steps=2)
    for path in (entries := list(tmp_path.glob("cache/encodings-*/*/*.safetensors"))):
        with safe_open(path, "pt") as file:
            zeros, metadata = (
                {key: torch.zeros_like(file.get_tensor(key)) for key in file.offset_keys()},
                file.metadata(),
            )
        save_file(zeros, path, metadata)
    train(tiny("sd"), photos, tmp_path / "second", steps=2)
    assert entries
    assert losses(tmp_path / "second") == losses(tmp_path / "first")


def test_a_file_missing_from_an_unpacked_zip_comes_back(photos, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "photos.zip", "w") as archive:
        for each in photos.iterdir():
            archive.write(each, each.name)
    before = succeed("data", path)["samples"]
    next(tmp_path.glob("cache/archives-*/*/0.png")).unlink()
    assert succeed("data", path)["samples"] == before


def test_few_bytes_are_held_at_once(photos, monkeypatch):
    held, read, check = [0], files.File.read, dataset._check
    monkeypatch.setattr(dataset, "_BYTES_AT_ONCE", 1)
    monkeypatch.setattr(
        files.File, "read", lambda file, *limit: (limit or held.append(held[-1] + 1), read(file, *limit))[1]
    )
    monkeypatch.setattr(dataset, "_check", lambda *call: held.append(held[-1] - 1) or check(*call))
    assert len(dataset.read_dataset(str(photos), Reading())) == 5
    assert max(held) == 1


def test_a_prompt_file_past_its_limits(tiny, tmp_path):
    (path := tmp_path / "a.txt").write_text("a\n" * (prompts.MAX_LINES + 1))
    assert "1,000,000 lines" in refusal("generate", tiny("sd"), "--prompts", path, "-o", tmp_path / "out")
    os.truncate(path, 240 << 20)
    assert "larger than the limit" in refusal("generate", tiny("sd"), "--prompts", path, "-o", tmp_path / "out")


@pytest.mark.parametrize("command", [("merge",), ("generate", "a fox", "--steps=1", "--size=32")])
def test_a_full_disk_names_the_path(command, tiny, tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = tiny("sd")
    monkeypatch.setattr(os, "fsync", no_space)
    result = invoke(command[0], model, *command[1:], "-o", tmp_path / "out")
    assert (result.exit_code, f"No space left on device: '{tmp_path / 'out'}" in result.stderr) == (1, True)


def test_a_cache_that_cannot_be_written_is_named(tiny, photos, tmp_path):
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert f"the cache {tmp_path / 'cache'}" in refusal(
        "train", tiny("sd"), photos, "-o", tmp_path / "run", "resolution=32"
    )


def test_control_characters_stay_out_of_cards_and_logs(tiny, photos, tmp_path):
    train(tiny("sd"), photos, run := tmp_path / "run\x1b[2J", steps=1, data={"prompt": "a \x1b]0;fox\x07\u202e"})
    for path in (run / "README.md", *run.glob("logs/*")):
        assert not set(path.read_text()) & set("\x1b\x07\u202e")
        assert "\\x1b" in path.read_text()
