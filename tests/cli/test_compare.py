import math

import numpy as np
import pytest
import transformers
from PIL import Image

from diffloom.media.encoding import encode_png
from support.commands import invoke, refusal, succeed
from support.datasets import blotches


def write(folder, *images, **settings):
    """Each image is a prompt, a seed and an image."""
    folder.mkdir()
    for number, (prompt, seed, image) in enumerate(images):
        (folder / f"{number:05}.png").write_bytes(encode_png(image, {"prompt": prompt, "seed": seed, **settings}))
    return folder


def grey(level, side=16):
    return Image.new("RGB", (side, side), (level,) * 3)


def test_pairs_are_found_by_prompt_and_seed(tmp_path):
    a = write(tmp_path / "a", ("fox", 1, grey(100)), ("fox", 2, grey(50)), ("owl", 1, grey(9)), steps=20)
    b = write(tmp_path / "b", ("fox", 2, grey(60)), ("owl", 2, grey(9)), ("fox", 1, grey(100)), steps=4)
    grey(0).save(b / "mine.png")
    report = succeed("compare", a, b, "--sheet", tmp_path / "sheet.png")
    worst, same = report["pairs"]
    assert (worst["a"], worst["b"]) == (str(a / "00001.png"), str(b / "00000.png"))
    assert worst["psnr"] == pytest.approx(20 * math.log10(255 / 10))
    # Between flat images, only SSIM's luminance term is left.
    assert worst["ssim"] == pytest.approx((2 * 50 * 60 + 2.55**2) / (50**2 + 60**2 + 2.55**2))
    assert (same["psnr"], same["ssim"]) == (None, 1)
    assert (report["mse"], report["largest_difference"], report["changed_settings"]) == (50, 10, {"steps": [20, 4]})
    assert sorted(report["unpaired"]) == [str(a / "00002.png"), str(b / "00001.png"), str(b / "mine.png")]
    colours = {colour for count, colour in Image.open(tmp_path / "sheet.png").getcolors(10**6) if count >= 128**2}
    assert colours >= {(50,) * 3, (60,) * 3, (100,) * 3}
    assert "2 pair(s): PSNR 31.1 dB" in invoke("compare", a, b).stdout
    assert invoke("compare", a, a).stdout == "3 pair(s): identical\n"


def test_what_cannot_be_compared_is_refused(tmp_path):
    a = write(tmp_path / "a", ("fox", 1, blotches((16, 16), 0)))
    cut = write(tmp_path / "cut", ("fox", 1, blotches((16, 16), 0)))
    (cut / "00000.png").write_bytes((cut / "00000.png").read_bytes()[:-60])
    for message, b in {
        "is not a folder": tmp_path / "absent",
        "has no image or video": write(tmp_path / "empty"),
        "same prompts and seed": write(tmp_path / "seed", ("fox", 2, grey(0))),
        "at the same size": write(tmp_path / "size", ("fox", 1, grey(0, 32))),
        "its own folder": write(tmp_path / "twice", ("fox", 1, grey(0)), ("fox", 1, grey(1))),
        "cut off": cut,
    }.items():
        assert message in refusal("compare", a, b)
    assert "not a DINOv2 model" in refusal("compare", a, a, "--dino-model", a)


def test_dino_tells_a_slight_change_from_another_image(tmp_path):
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(tmp_path / "dino")
    transformers.BitImageProcessorPil().save_pretrained(tmp_path / "dino")
    image = blotches((32, 32), 0)
    a = write(tmp_path / "a", ("fox", 1, image), ("fox", 2, image))
    b = write(tmp_path / "b", ("fox", 1, blotches((32, 32), 1)), ("fox", 2, Image.fromarray(np.asarray(image) | 1)))
    other, slight = succeed("compare", a, b, "--dino-model", tmp_path / "dino")["pairs"]
    assert other["dino"] < 0.99 < slight["dino"]
