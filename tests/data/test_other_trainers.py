"""The folders and dataset files of kohya's sd-scripts, musubi-tuner, ai-toolkit and OneTrainer."""

import json
from collections import Counter

import pytest
import yaml
from PIL import Image

from diffloom.data.dataset import read_dataset
from diffloom.data.layouts import Reading
from diffloom.errors import InputError
from diffloom.interop.trainers.datasets.entries import find_entries
from diffloom.training.config import read_settings
from support.commands import refusal, succeed
from support.datasets import blotches
from support.runs import assert_identical, losses, rewrite_as_version_1, train


@pytest.fixture
def write(tmp_path):
    """From images' names, and texts by name, it fills a folder and returns the last file."""

    def files(*images, **texts):
        for index, (name, text) in enumerate((dict.fromkeys(images) | texts).items()):
            (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            blotches((32, 32), index).save(path) if text is None else path.write_text(text)
        return path

    return files


def samples(data, *words):
    return [
        (
            each["image"].rpartition("/")[2],
            each["caption"],
            *(each[role] for role in ("reference", "mask") if role in each),
        )
        for each in succeed("data", data, *words)["samples"]
    ]


def kohya(options, subset="image_dir = 'img'"):
    return f"[[datasets]]\n{options}\n[[datasets.subsets]]\n{subset}\n"


@pytest.mark.parametrize(
    ("helper", "is_mask"),
    [
        ("mask-img/5_dog/a.png", True),
        ("img/5_dog/a-masklabel.png", True),
        ("img/5_dog/_controls/a.mask.webp", True),
        ("img/5_dog/_controls/a.depth.jpg", False),
        ("img/5_dog/a-condlabel.png", False),
        ("control/a_0.png", False),
        ("conditioning_images/a.jpg", False),
    ],
)
def test_helper_images_are_not_trained_on(helper, is_mask, write, tmp_path):
    write("img/5_dog/a.png", helper)
    assert samples(tmp_path / "data") == [("a.png", "dog")]
    assert helper in str(succeed("data", tmp_path / "data")["problems"])
    if is_mask:
        assert samples(tmp_path / "data", "--masks") == [("a.png", "dog", helper)]


def test_kohyas_masks_weight_the_loss(write, tiny, tmp_path):
    file = write("img/a.png", **{"a.toml": kohya("", "image_dir = 'img'\nconditioning_data_dir = 'cond'")})
    (red := Image.new("RGB", (32, 32))).paste((255, 0, 0), (0, 0, 16, 32))
    (file.parent / "cond").mkdir()
    red.save(file.parent / "cond/a.png")
    train(tiny("sd"), file, tmp_path / "file", steps=1)
    red.getchannel("R").save(file.parent / "img/a_mask.png")
    for name, masks in (("folder", True), ("whole", False)):
        train(tiny("sd"), file.parent / "img", tmp_path / name, steps=1, data={"masks": masks})
    assert losses(tmp_path / "file") == losses(tmp_path / "folder") != losses(tmp_path / "whole")
    file.write_text(kohya("", "image_dir = 'img'\nalpha_mask = true"))
    assert samples(file) == [("a.png", "", "img/a.png")]


def test_musubis_edits(write, tiny, tmp_path):
    toml = "[[datasets]]\ncaption_extension = '.txt'\nimage_directory = './after'\ncontrol_directory = './before'"
    images = "after/a.png", "after/a_1.png", "after/bare.png", "before/a_0.jpg", "before/a_1.png"
    file = write(*images, **{"after/a.txt": "one", "after/a_1.txt": "two", "a.toml": toml})
    assert samples(file) == [("a.png", "one", "a_0.jpg"), ("a_1.png", "two", "a_1.png")]
    assert "takes no reference" in refusal("train", tiny("sd"), file, "-o", tmp_path / "run")
    train(tiny("klein"), file, tmp_path / "run", steps=1)
    assert "image-to-image" in (tmp_path / "run/README.md").read_text()

    rows = [{"image_path": "D:\\old\\After\\a.png", "tags": "one", "control_path": "before/a_0.jpg"}]
    rows += [{"image_path": "after/a_1.png", "control_path_0": "before/a_1.png", "control_path_1": "before/a_0.jpg"}]
    file = write(
        **{"a.jsonl": "\n".join(map(json.dumps, rows)), "b.toml": "[[datasets]]\nimage_jsonl_file = 'a.jsonl'"}
    )
    assert samples(file) == [("a.png", "one", "before/a_0.jpg")]
    assert "2 source images" in str(succeed("data", file)["problems"])
    assert read_settings(None, {}, str(file)).data.references


def test_options_become_settings_unless_the_user_gives_them(write):
    options = "enable_bucket = true\nresolution = [768, 768]\nbatch_size = 3\n"
    options += "flip_aug = true\nshuffle_caption = true\nkeep_tokens = 2\n"
    options += (
        "caption_dropout_rate = 0.1\nrandom_crop = true\nbucket_no_upscale = true\ncolor_aug = false\ncache_info = true"
    )
    file = str(write("img/a.png", **{"a.toml": kohya(options)}))
    expected = {"resolution": 768, "batch_size": 5, "data.flip": True, "data.shuffle_tags": True, "data.keep_tags": 2}
    expected |= {"data.caption_dropout": 0.1, "data.crop": "random", "data.enlarge": False}
    assert expected.items() <= read_settings(None, {"batch_size": 5}, file).flat().items()
    assert list(succeed("data", file, "--model=starter")["buckets"]) == ["32x32"]


@pytest.mark.parametrize(
    "option",
    [
        "color_aug = true",
        "network_multiplier = -1.0",
        "keep_tokens_separator = '|||'",
        "new = 1",
    ],
)
def test_an_option_that_changes_what_is_learnt_is_refused(option, write):
    file, name = str(write("img/a.png", **{"a.toml": kohya(option)})), option.split()[0]
    with pytest.raises(InputError, match=f"data.ignore={name}"):
        read_settings(None, {}, file)
    assert read_settings(None, {"data.ignore": name}, file)
    assert name in str(succeed("data", file)["problems"])


def test_subsets_that_disagree_need_a_choice(write):
    file = str(write("img/a.png", **{"a.toml": kohya("flip_aug = true") + kohya("")}))
    with pytest.raises(InputError, match="several values for flip_aug"):
        read_settings(None, {}, file)
    assert read_settings(None, {"data.flip": True}, file).data.flip


def test_kohyas_captions(write):
    file = write(
        "img/a.png", **{"img/a.txt": "a {red|grey} fox {{1}}\nan owl", "a.toml": kohya("caption_extension = 'txt'")}
    )
    assert samples(file) == [("a.png", "a {red|grey} fox {{1}}")]
    file.write_text(kohya("enable_wildcard = true", "image_dir = 'C:\\Users\\me\\IMG'"))
    assert Counter(read_dataset(str(file), Reading(), find_entries)[0].lines) == {
        "a red fox {1}": 1,
        "a grey fox {1}": 1,
        "an owl": 2,
    }
    assert read_settings(None, {}, str(file)).data.captions == "lines"
    file.write_text(kohya("", 'image_dir = "C:\\Users\\me"'))
    assert "single quotes" in refusal("data", file)


def test_ai_toolkit_and_onetrainer(write):
    dataset = {
        "folder_path": "/far/away/img",
        "caption_ext": "txt",
        "default_caption": "a dog",
        "resolution": [512, 768],
    }
    dataset |= {"caption_dropout_rate": 0.05, "cache_latents_to_disk": True, "mask_path": None, "mask_min_value": 0.1}
    config = {"job": "extension", "config": {"process": [{"trigger_word": "zxq", "datasets": [dataset]}]}}
    images = "img/a.png", "img/deep/b.png", "img/_controls/a.depth.jpg", "img/a-condlabel.png"
    file = write(*images, **{"img/a.txt": "a fox\nan owl", "a.yaml": yaml.safe_dump(config)})
    assert samples(file) == [("a.png", "a fox an owl"), ("b.png", "a dog")]
    assert read_settings(None, {}, str(file)).resolution == [512, 768]
    data = read_settings(None, {"resolution": 512}, str(file)).data
    assert (data.trigger, data.caption_dropout) == ("zxq", 0.05)
    config["config"]["process"] = [{"datasets": [dataset | {"trigger_word": "zxq"}, dataset]}]
    with pytest.raises(InputError, match="several values for trigger_word"):
        read_settings(None, {"resolution": 512}, str(write(**{"a.yaml": yaml.safe_dump(config)})))

    concept = {"path": "img", "enabled": True, "type": "STANDARD", "balancing": 2.0, "balancing_strategy": "REPEATS"}
    concept |= {"image": {"enable_random_flip": True}, "text": {"prompt_source": "filename", "tag_delimiter": ","}}
    file = write(**{"concepts.json": json.dumps([concept, concept | {"path": "gone", "enabled": False}])})
    assert (samples(file), read_settings(None, {}, str(file)).data.flip) == ([("a.png", "a")], True)
    file = write(**{"whole.json": json.dumps({"concepts": [concept], "masked_training": True, "resolution": "768"})})
    assert {"resolution": 768, "data.masks": True}.items() <= read_settings(None, {}, str(file)).flat().items()


def test_a_run_that_began_without_the_files_options_resumes_without_them(write, tiny, tmp_path):
    file = write(
        "img/a.png", "img/b.png", **{"img/a.txt": "one\ntwo", "a.toml": kohya("flip_aug = true\ncolor_aug = true")}
    )
    train(tiny("sd"), file.parent / "img", tmp_path / "unbroken", steps=4)
    train(tiny("sd"), file.parent / "img", run := tmp_path / "run", steps=2)
    rewrite_as_version_1(run, without=["data.ignore"])
    for steps in (3, 4):
        train(tiny("sd"), file, run, steps=steps)
    assert_identical(run, tmp_path / "unbroken")


def test_without_buckets_images_are_cropped_to_a_square(write):
    file = write("img/a.png", **{"a.toml": kohya("resolution = 128")})
    blotches((400, 200), 0).save(file.parent / "img/a.png")
    assert list(succeed("data", file)["buckets"]) == ["128x128"]


def test_two_far_paths_that_end_alike_are_refused(write):
    text = kohya("", "image_dir = 'C:/cats/img'") + kohya("", "image_dir = 'C:/dogs/img'")
    assert "would both be" in refusal("data", write("img/a.png", **{"a.toml": text}))
