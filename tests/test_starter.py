"""The bundled model follows its prompts, so a change that damages images fails here."""

import json
import shutil

import numpy as np
import pytest
from images import BACKGROUNDS, SUBJECTS, prompt_of
from judge import Judge, asked_pairs
from PIL import Image, ImageFilter

import diffloom
from diffloom.io.hub import STARTER
from support.commands import finish, invoke, spawn, succeed
from support.stock import difference, draw, load_stock

# A third of these were left out of training.
PAIRS = list(asked_pairs())[::13]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    prompts = [prompt_of(*pair) for pair in PAIRS]
    result = succeed(
        "generate", "starter", *prompts, "-o", tmp_path_factory.mktemp("out"), "--seed=0", "--batch-size=8"
    )
    return [Image.open(image["path"]) for image in result["images"]]


def test_it_follows_its_prompts(images):
    judge = Judge()
    assert np.mean([judge(image) == pair for image, pair in zip(images, PAIRS, strict=True)]) >= 0.9


def test_the_judge_fails_damaged_images(images):
    judge, random = Judge(), np.random.default_rng(0)

    def shuffled(image):
        tiles = random.permutation(np.asarray(image).reshape(4, 16, 4, 16, 3).swapaxes(1, 2).reshape(16, 16, 16, 3))
        return Image.fromarray(tiles.reshape(4, 4, 16, 16, 3).swapaxes(1, 2).reshape(64, 64, 3))

    for damage in (shuffled, lambda image: image.filter(ImageFilter.GaussianBlur(8))):
        assert np.mean([judge(damage(image)) == pair for image, pair in zip(images, PAIRS, strict=True)]) < 0.5
    assert judge(Image.new("RGB", (64, 64), BACKGROUNDS["red"])) == (None, "red")


def test_it_is_a_small_stock_pipeline():
    assert sum(path.stat().st_size for path in (STARTER / "model").rglob("*") if path.is_file()) <= 10**7
    pipelines = load_stock(STARTER / "model"), diffloom.load("starter", dtype="fp32")
    assert difference(*(draw(each, "a fox on a blue background", size=(64, 64), steps=20) for each in pipelines)) <= 1


def test_unknown_words_get_a_hint(tmp_path):
    command = ("generate", "starter", "-o", tmp_path, "--steps=1", "--log-level=warning")
    assert invoke(*command, "A fox on a blue background.").stderr == ""
    message = invoke(*command, "a wolf", "two foxes", "a wolf").stderr
    assert (message.count("'wolf'"), message.count("(try 'fox')")) == (1, 1)
    assert all(word in message for word in (*SUBJECTS, *BACKGROUNDS))


def test_a_local_path_of_that_name_wins(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny("sd"), "starter")
    assert type(diffloom.load("starter")).__name__ == "StableDiffusionPipeline"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_demo_learns_the_style(tmp_path):
    stdout, stderr = finish(spawn("demo", "-o", tmp_path, "--json"))
    assert json.loads(stdout)["largest_difference"] <= 2
    assert "$ diffloom train starter" in stderr
    assert (tmp_path / "before-and-after.png").exists()

    def mean_colour(folder):
        return np.mean([Image.open(path) for path in (tmp_path / folder).glob("*.png")], (0, 1, 2))

    before, after = (np.linalg.norm(mean_colour(name) - mean_colour("style")) for name in ("before", "after"))
    assert after < 0.25 * before
