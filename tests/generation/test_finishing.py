"""The high-resolution fix, inpainting only the masked part and variation seeds, against stock diffusers by hand."""

import numpy as np
import pytest
from PIL import Image

import diffloom
from diffloom.interop.a1111.parameters import parse_parameters
from support.commands import invoke, refusal, succeed
from support.datasets import blotches
from support.finishing import hires_by_hand, only_masked_by_hand, spot, variation_by_hand
from support.marks import sampled
from support.stock import difference

SMALL = {"size": "32x32", "steps": 4, "dtype": "fp32", "seed": 1}


def drawn(model, folder, **options):
    images = diffloom.generate(model, "a red fox", output=folder, **SMALL | options).pictures
    return [Image.open(each.path) for each in images]


def again(image, folder):
    return Image.open(succeed("generate", "--like", image.filename, "-o", folder)["images"][0]["path"])


@sampled("sdxl", "flux", among=("sd", "zimage", "qwen"))
def test_hires_draws_enlarges_and_redraws(family, tiny, tmp_path):
    images = drawn(tiny(family), tmp_path, hires="1.5:0.5", count=2, batch_size=2)
    for seed, image in enumerate(images, 1):
        assert difference(image, hires_by_hand(tiny(family), seed, (48, 48), 0.5)) <= 2
    assert difference(again(images[1], tmp_path), images[1]) <= 1
    text = parse_parameters(images[0].text["parameters"])
    assert (text["Size-1"], text["Hires upscale"], text["Denoising strength"]) == ("32", "1.5", "0.5")


@sampled("sd", among=("sdxl", "flux", "zimage", "qwen"))
def test_only_the_masked_part_is_drawn_at_the_models_size(family, tiny, tmp_path):
    (photo := blotches((200, 120), 0)).save(tmp_path / "photo.png")
    (mask := spot(photo.size, (150, 20, 170, 30))).resize((400, 240), Image.Resampling.NEAREST).save(
        tmp_path / "mask.png"
    )
    files = {"image": tmp_path / "photo.png", "mask": tmp_path / "mask.png", "strength": 0.75}
    [image] = drawn(tiny(family), tmp_path / "out", only_masked=True, padding=5, **files)
    assert difference(image, only_masked_by_hand(tiny(family), photo, mask, (145, 10, 175, 40), 0.75)) <= 2
    changed = (np.asarray(image) != np.asarray(photo)).any(2)
    assert changed.any()
    assert not changed[np.asarray(mask) == 0].any()
    assert difference(again(image, tmp_path / "out"), image) <= 1


def test_a_variation_turns_the_noise(tiny, tmp_path):
    [image] = drawn(tiny("sd"), tmp_path, variation="7:0.3")
    assert difference(image, variation_by_hand(tiny("sd"), 1, 7, 0.3)) <= 1
    assert difference(again(image, tmp_path), image) == 0


@sampled("sana", "klein")
def test_a_whole_variation_is_the_other_seeds_image(family, tiny, tmp_path):
    blotches((32, 32), 0).save(tmp_path / "photo.png")
    redraws = {"image": tmp_path / "photo.png", "strength": 0.75} if family not in ("klein", "krea", "flux2") else {}
    options = {"scheduler": "euler"} | redraws
    varied, other = (drawn(tiny(family), tmp_path, **options | more)[0] for more in ({"variation": "7:1"}, {"seed": 7}))
    assert difference(varied, other) <= 1


def test_refusals_and_the_plan(tiny, tmp_path):
    blotches((32, 32), 0).save(photo := tmp_path / "photo.png")
    for family, words, cause in (
        ("sd", ["--hires", "big"], "SCALE:STRENGTH"),
        ("sd", ["--hires", "0.5"], "scale from 1"),
        ("sd", ["--hires", "2", "--image", photo], "from a prompt alone"),
        ("krea", ["--hires", "2"], "cannot do"),
        ("sd", ["--only-masked"], "add --image and --mask"),
        ("sd", ["--padding", "3"], "add --only-masked"),
        ("sd", ["--variation", "7:2"], "from 0 to 1"),
    ):
        assert cause in refusal("generate", tiny(family), "a fox", "-o", tmp_path / "out", *words)
    plain, large = (succeed("plan", tiny("sd"), "--size=64", *more) for more in ([], ["--hires=4"]))
    assert (large["job"]["width"], large["peak_bytes"] > plain["peak_bytes"]) == (256, True)


@pytest.mark.parametrize(("size", "is_far"), [(64, False), (96, False), (128, True)])
def test_a_size_far_from_the_models_gets_a_warning(size, is_far, tmp_path):
    result = invoke("generate", "starter", "a fox", "--size", size, "--steps=1", "-o", tmp_path)
    assert ("trained at about 64x64" in result.stderr) == is_far
