"""kohya's project folders and dataset files."""

import json

import pytest
from PIL import Image

from diffloom.data.dataset import read_dataset
from diffloom.data.layouts import Reading
from diffloom.interop.trainers.datasets.entries import find_entries
from support.commands import refusal, succeed
from support.datasets import blotches
from support.runs import losses, train

TOML = """
[general]
caption_extension = ".tags"
num_repeats = 2

[[datasets]]
resolution = 512

  [[datasets.subsets]]
  image_dir = 'img\\10_sks dog'
  num_repeats = 10
  class_tokens = 'sks dog'

  [[datasets.subsets]]
  image_dir = 'reg/1_dog'
  is_reg = true
  num_repeats = 1
  class_tokens = 'dog'
"""


@pytest.fixture
def project(tmp_path):
    for index, name in enumerate(("img/10_sks dog/a", "img/10_sks dog/b", "reg/1_dog/c", "model/sample/d")):
        (path := tmp_path / "project" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        blotches((32, 32), index).save(path)
    return tmp_path / "project"


def samples(data):
    return [
        (each["image"].rpartition("/")[2], each["caption"], each["repeats"])
        for each in succeed("data", data)["samples"]
    ]


def test_a_project_root_trains_on_img_only(project):
    assert samples(project) == [("a.png", "sks dog", 10), ("b.png", "sks dog", 10)]
    assert f"prior.data={project / 'reg'}" in succeed("data", project)["problems"][0]


def test_a_toml_file_is_its_folders_with_regularisation(project, tiny, tmp_path):
    (path := project / "dataset.toml").write_text(TOML)
    train(tiny("sd"), path, tmp_path / "file", steps=2)
    train(tiny("sd"), project / "img", tmp_path / "folders", steps=2, prior={"data": str(project / "reg")})
    train(tiny("sd"), project / "img", tmp_path / "alone", steps=2)
    assert losses(tmp_path / "file") == losses(tmp_path / "folders") != losses(tmp_path / "alone")
    (project / "img/10_sks dog/b.tags").write_text("a pug")
    assert samples(path) == [("a.png", "sks dog", 10), ("b.png", "a pug", 10)]


def test_json_files(project):
    listed = {"C:\\old\\10_sks dog\\a.png": {"caption": "a dog", "tags": "grass"}, "10_sks dog/b": {"tags": "pug"}}
    (project / "img/meta_cap.json").write_text(json.dumps(listed))
    assert samples(project / "img/meta_cap.json") == [("a.png", "a dog, grass", 1), ("b.png", "pug", 1)]
    subset = {"image_dir": "img", "metadata_file": "img/meta_cap.json", "num_repeats": 3, "caption_prefix": "ink,"}
    (project / "dataset.json").write_text(json.dumps({"datasets": [{"subsets": [subset]}]}))
    assert samples(project / "dataset.json") == [("a.png", "ink, a dog, grass", 3), ("b.png", "ink, pug", 3)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("= 10\n", "= 0\n", "num_repeats"),
        ("= 10\n", "= true\n", "num_repeats"),
        ("= 10\n", "= 2.5\n", "num_repeats"),
        ("'img", "'gone", "does not exist"),
        ("[general]", "[general", "not valid TOML"),
        ("[general]", "```toml\n[general]", "remove the lines that start with ```"),
        ("= 10\n", "=\xa010\n", "no-break spaces"),
        ("datasets", "sets", "not a dataset file"),
    ],
)
def test_bad_files_are_named(old, new, message, project):
    (project / "dataset.toml").write_text(TOML.replace(old, new))
    assert message in refusal("data", project / "dataset.toml")


def test_a_folder_names_the_dataset_file_in_it(project):
    (project / "dataset.toml").write_text(TOML)
    assert "dataset.toml is not read" in str(succeed("data", project))


@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("meta_lat.json", "img\\sub\\a"),
        ("meta_lat.json", "D:\\LoRA\\IMG\\Sub\\A.PNG"),
        ("meta_lat.json", "D:\\elsewhere\\a.png"),
        ("other/meta_lat.json", "..\\img\\sub\\a.png"),
    ],
)
def test_metadata_written_on_windows_finds_its_images(file, key, tmp_path):
    for name, side in (("img/sub/a.png", 40), ("img/b.png", 32), ("other/b.png", 32)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (side, side)).save(tmp_path / name)
    listed = {key: {"tags": "fox"}, key.lower().replace("sub\\a", "b").replace("elsewhere\\a", "img\\b"): {}}
    (tmp_path / file).write_text(
        json.dumps({name: own | {"train_resolution": [32, 32]} for name, own in listed.items()})
    )
    samples = read_dataset(str(tmp_path / file), Reading(), find_entries)
    assert [(each.size, each.caption) for each in samples] == [((40, 40), "fox"), ((32, 32), "")]
