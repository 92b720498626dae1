import functools
import json

import numpy as np
import pytest
from PIL import Image

import diffloom
from diffloom.options import FAST_STEP_CACHE, Split
from support import jobs
from support.commands import succeed
from support.marks import matrix, sampled
from support.ranks import on_ranks
from support.stock import GUIDED_IN_TWO_CALLS, SIZES, denoiser_of, difference, draw, load_stock

PROMPTS = ["a fox on blue", "a rocket on white", "a pizza on green"]


def count_deep_calls(pipeline):
    denoiser, calls = denoiser_of(pipeline), []
    names = "mid_block.resnets.0.conv1", "transformer_blocks.1.ff", "transformer_blocks.1.img_mlp", "layers.1.attention"
    deep = next(module for name, module in denoiser.named_modules() if name in names)
    deep.register_forward_hook(lambda *call: calls.append(1))
    return calls


@sampled("sdxl", "flux", "zimage")
def test_steps_are_skipped_and_nothing_outlives_a_call(family, tiny):
    pipeline, stock = diffloom.load(tiny(family), dtype="fp32", step_cache=100), load_stock(tiny(family))
    calls, options = count_deep_calls(pipeline), {"steps": 7}
    first = draw(pipeline, "a fox", **options)
    assert len(calls) == 3 * (2 if family in GUIDED_IN_TWO_CALLS else 1), (
        "two to learn the drift, and one after two reuses"
    )
    assert np.abs(np.asarray(first, int) - np.asarray(draw(stock, "a fox", **options))).mean() < 12
    draw(pipeline, "an owl", seed=2, size=(64, 32), steps=3)
    assert difference(draw(pipeline, "a fox", **options), first) == 0


def test_a_tiny_threshold_changes_nothing(tiny):
    pipeline = diffloom.load(tiny("sd"), dtype="fp32", step_cache=1e-9)
    assert difference(draw(pipeline, steps=5), draw(load_stock(tiny("sd")), steps=5)) <= 1


def test_fluxs_two_branches_keep_their_own_features(tiny):
    """The features of one branch in the other would cancel the guidance."""
    options = {"steps": 5, "true_cfg_scale": 8, "negative_prompt": "blurry"}
    pipeline, predictions = diffloom.load(tiny("flux"), dtype="fp32", step_cache=100), []
    calls = count_deep_calls(pipeline)
    pipeline.transformer.register_forward_hook(lambda module, args, output: predictions.append(output[0]))
    draw(pipeline, **options)
    assert len(calls) == 6
    gaps = [(first - second).norm() for first, second in zip(predictions[::2], predictions[1::2], strict=True)]
    assert 0.5 < gaps[2] / gaps[1] < 2


def test_a_prompt_that_a_callback_swaps_in_is_computed(tiny):
    def swap(pipeline, index, timestep, tensors):
        return {"prompt_embeds": -tensors["prompt_embeds"]}

    options = {"steps": 5, "callback_on_step_end": swap, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    pipeline = diffloom.load(tiny("sd"), dtype="fp32", step_cache=100)
    assert difference(draw(pipeline, **options), draw(load_stock(tiny("sd")), **options)) <= 1


@functools.cache
def alone(model, threshold, size, steps):
    pipeline = diffloom.load(model, dtype="fp32", step_cache=threshold)
    calls, counts, images = count_deep_calls(pipeline), [], []
    for seed, prompt in enumerate(PROMPTS):
        images.append(draw(pipeline, prompt, seed, size, steps))
        counts.append(len(calls) - sum(counts))
    assert max(counts) < steps
    return images


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split"),
    [
        *(("starter", "tensor=1"), ("starter", "cfg=2,stages=2"), ("sd", "stages=3")),
        *matrix(("flux", "sequence=2,stages=2"), ("sdxl", "tensor=2,cfg=2"), ("sana", "sequence=2")),
    ],
)
def test_a_image_depends_on_neither_its_batch_nor_the_split(name, split, tiny, tmp_path):
    model, threshold, size, steps = (name, 0.15, (64, 64), 14) if name == "starter" else (tiny(name), 9, SIZES[name], 7)
    request = {"prompts": [{"text": prompt} for prompt in PROMPTS], "steps": steps, "seed": 0, "batch_size": 3}
    request["size"], options = "{}x{}".format(*size), {"split": split, "dtype": "fp32", "step_cache": threshold}
    on_ranks(Split.parse(split).ranks, functools.partial(jobs.generate, model, tmp_path / "out", options, request))
    assert max(map(difference, sorted((tmp_path / "out").iterdir()), alone(model, threshold, size, steps))) <= 1


def test_fast_keeps_the_starters_images(tmp_path):
    for folder, options in (("exact", ("--dtype=fp32",)), ("fast", ("--dtype=fp32", "--fast"))):
        succeed("generate", "starter", *PROMPTS, "-o", tmp_path / folder, "--seed=0", "--batch-size=3", *options)
    assert 28 <= succeed("compare", tmp_path / "exact", tmp_path / "fast")["psnr"] < 60
    record = json.loads(Image.open(tmp_path / "fast" / "00000.png").text["diffloom"])
    assert (record["quantize"], record["step_cache"]) == ("int8", FAST_STEP_CACHE)
