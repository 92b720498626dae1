"""Anima's fused block with Triton's kernels, whose rotary embedding pairs other channels than Cosmos' does."""

import pytest

import diffloom
from support.anima import call, load_stock, stock_image
from support.fusing import fusing
from support.stock import difference


@pytest.mark.matrix
def test_an_image_matches_stock(tiny):
    options = {"steps": 1, "size": (16, 24)}
    with fusing("triton") as runs:
        image = call(diffloom.load(tiny("anima"), dtype="fp32", device="cpu"), guidance_scale=1, **options)
    assert runs["normalize"] and runs["normalize_and_rotate"]
    assert difference(image, stock_image(load_stock(tiny("anima")), guidance=1, **options)) <= 1
