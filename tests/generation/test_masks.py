"""Masks as image editors, A1111's clients and OpenAI's clients save them."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from diffloom.data.images import BadImageError
from diffloom.data.masks import a1111_mask, loss_weights, openai_mask, seen_mask, transparent_part
from support.commands import invoke, refusal
from support.datasets import blotches, encoded

SIZE = 96, 64
PHOTO = blotches(SIZE, 0)
BLOB = Image.new("L", SIZE)
ImageDraw.Draw(BLOB).ellipse((24, 16, 72, 48), fill=255)
INSIDE, OUTSIDE = (48, 32), (4, 4)


def with_alpha(colours, alpha):
    image = Image.new("RGBA", SIZE, colours) if isinstance(colours, str) else colours.convert("RGBA")
    image.putalpha(alpha)
    return image


def soft_rim():
    grown = BLOB.filter(ImageFilter.MaxFilter(7))
    return with_alpha(grown, Image.fromarray(np.where(np.asarray(grown) > np.asarray(BLOB), 130, 255).astype("uint8")))


def with_clear_edge(mask=BLOB):
    return with_alpha(mask, ImageOps.expand(Image.new("L", (92, 60), 255), 2))


def marks(mask):
    """Whether the blob and its surroundings are redrawn."""
    return tuple(mask.image.getpixel(point) > 127 for point in (INSIDE, OUTSIDE))


BLOB_ONLY, AROUND, EVERYTHING = (True, False), (False, True), (True, True)
# Each with what a person, A1111 and OpenAI take it to mark. None is a refusal.
CASES = {
    "white on black": (BLOB, BLOB_ONLY, BLOB_ONLY, BLOB_ONLY),
    "white on black, all opaque": (BLOB.convert("RGBA"), BLOB_ONLY, BLOB_ONLY, BLOB_ONLY),
    "a translucent rim": (soft_rim(), BLOB_ONLY, EVERYTHING, BLOB_ONLY),
    "a transparent edge": (with_clear_edge(), BLOB_ONLY, EVERYTHING, (False, False)),
    "white strokes": (with_alpha("white", BLOB), BLOB_ONLY, BLOB_ONLY, AROUND),
    "black strokes": (with_alpha("black", BLOB), BLOB_ONLY, BLOB_ONLY, AROUND),
    "red strokes": (with_alpha("red", BLOB), BLOB_ONLY, BLOB_ONLY, AROUND),
    "faint strokes": (with_alpha("red", BLOB.point(lambda value: value // 3)), BLOB_ONLY, (False, False), AROUND),
    "grey and alpha": (with_alpha("white", BLOB).convert("LA"), BLOB_ONLY, BLOB_ONLY, AROUND),
    "a palette": (with_alpha("red", BLOB).quantize(), BLOB_ONLY, BLOB_ONLY, AROUND),
    "a hole in the photo": (with_alpha(PHOTO, ImageOps.invert(BLOB)), BLOB_ONLY, AROUND, BLOB_ONLY),
    "the photo's background erased": (with_alpha(PHOTO, BLOB), AROUND, BLOB_ONLY, AROUND),
    "a hole in black": (with_alpha("black", ImageOps.invert(BLOB)), BLOB_ONLY, AROUND, BLOB_ONLY),
    "a hole in red": (with_alpha("red", ImageOps.invert(BLOB)), None, AROUND, BLOB_ONLY),
    "feathered, with a clear edge": (
        with_clear_edge(BLOB.filter(ImageFilter.GaussianBlur(12))),
        BLOB_ONLY,
        EVERYTHING,
        (False, False),
    ),
    "a hole in white": (with_alpha("white", ImageOps.invert(BLOB)), None, AROUND, BLOB_ONLY),
}


@pytest.mark.parametrize("name", CASES)
def test_each_reader_follows_its_protocol(name):
    image, seen, a1111, openai = CASES[name]
    content = encoded(image)
    assert (marks(a1111_mask(content, PHOTO)), marks(openai_mask(content, PHOTO))) == (a1111, openai)
    if seen is None:
        with pytest.raises(BadImageError, match="could mark"):
            seen_mask(content, PHOTO)
    else:
        assert marks(seen_mask(content, PHOTO)) == seen


def test_a_cutout_is_told_from_a_hole_and_from_outpainting():
    frame = ImageOps.expand(Image.new("L", (56, 24), 255), 20)
    alphas = BLOB, ImageOps.invert(BLOB), frame, Image.new("L", SIZE, 200)
    assert [transparent_part(encoded(with_alpha(PHOTO, each))) for each in alphas] == [
        "background",
        "hole",
        "hole",
        None,
    ]


def test_a_datasets_mask_may_have_a_soft_rim():
    for image in (soft_rim(), with_alpha(PHOTO, BLOB), BLOB):
        weights = loss_weights(encoded(image), "any")
        assert (weights.getpixel(INSIDE), weights.getpixel(OUTSIDE)) == (255, 0)
    assert loss_weights(encoded(Image.new("RGB", SIZE, (200, 0, 0))), "red").getpixel(INSIDE) == 200


def test_the_command_says_how_it_read_a_mask_and_keeps_transparency(tiny, tmp_path):
    sprite = with_alpha(PHOTO, Image.linear_gradient("L").resize(SIZE))
    for name, image in (("sprite", sprite), ("red", CASES["red strokes"][0]), ("odd", CASES["a hole in white"][0])):
        image.save(tmp_path / f"{name}.png")
    words = "generate", tiny("sd"), "a fox", "--steps=2", "--image", tmp_path / "sprite.png", "-o", tmp_path / "out"
    assert "red.png has strokes on transparency" in invoke(*words, "--mask", tmp_path / "red.png").stderr
    result, is_marked = np.asarray(Image.open(tmp_path / "out" / "00000.png")), np.asarray(BLOB) > 0
    assert (result[~is_marked] == np.asarray(sprite)[~is_marked]).all()
    assert (result[is_marked][:, 3] == 255).all()
    assert "odd.png could mark its painted part or its transparent part" in refusal(
        *words, "--mask", tmp_path / "odd.png"
    )
