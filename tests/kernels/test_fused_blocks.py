"""The families' fused blocks, with the operators' references in place of Triton's kernels."""

import pytest
import torch

import diffloom
from support.fusing import OPERATIONS, assert_fused_blocks_match_stock, fusing
from support.stock import difference, draw, load_stock
from support.video import clip_of, distance, stock_wan


@pytest.mark.parametrize("family", OPERATIONS)
def test_images_match_stock(family, tiny):
    assert_fused_blocks_match_stock(family, tiny(family), "reference")


def test_a_switched_lora_on_the_modulations_takes_effect(tiny, adapter):
    lora = adapter("flux")
    with fusing("reference") as runs:
        pipeline = diffloom.load(tiny("flux"), dtype="fp32", device="cpu")
        pipeline.load_lora_weights(lora)
        image = draw(pipeline)
    assert runs["normalize"]
    assert difference(image, draw(load_stock(tiny("flux"), [(lora, 1)]))) <= 1


def test_a_block_whose_parts_a_program_changes_runs_as_stock(tiny):
    def changed(pipeline):
        block = pipeline.transformer.transformer_blocks[0]
        block.norm2.register_forward_hook(lambda module, args, output: torch.zeros_like(output))
        return draw(pipeline)

    with fusing("reference"):
        image = changed(diffloom.load(tiny("flux"), dtype="fp32", device="cpu"))
    assert difference(image, changed(load_stock(tiny("flux")))) <= 1 < difference(image, draw(load_stock(tiny("flux"))))


@pytest.mark.parametrize("kind", ["text", "5b"])
def test_videos_match_stock(kind, wan):
    with fusing("reference") as runs:
        frames = clip_of(diffloom.load(wan(kind), dtype="fp32", device="cpu"))
    assert runs["normalize"]
    assert distance(frames, clip_of(stock_wan(wan(kind)))) <= 1
