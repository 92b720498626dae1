"""Replayed generation and schedulers that do not wait, on the simulated accelerator."""

import pytest

from diffloom.options import InputFiles
from support import jobs, replaying
from support.marks import exhaustive, matrix
from support.npu import on_npus
from support.stock import difference, draw, load_stock
from support.tasks import box_mask, write_image

pytestmark = pytest.mark.slow
REQUEST = {"prompts": [{"text": "a red fox"}], "size": "32", "steps": 5, "seed": 1}


def paths_of(job):
    return [each["path"] for each in job["result"]["images"]]


def test_streamed_weights_are_replayed(tiny, tmp_path):
    variants = [{"offload": True}, {"offload": True, "engine": "eager"}]
    replayed, eager = on_npus(1, replaying.generate_each, tiny("flux"), tmp_path, variants, REQUEST)[0]
    assert (replayed["replays"], eager["replays"]) == (4, 0)
    assert replayed["streamed"] == eager["streamed"]
    assert difference(*paths_of(replayed), draw(load_stock(tiny("flux")), steps=5)) <= 1


@pytest.mark.parametrize(
    ("name", "options"),
    [("flux", {"offload": True}), *exhaustive(("sd", {}), ("qwen", {})), *matrix(("zimage", {"offload": True}))],
    ids=str,
)
def test_the_step_cache_is_replayed(name, options, tiny, tmp_path):
    """Full steps and reusing steps have a graph each, and the features pass from one to the other."""
    variants = [options | {"step_cache": 100, "engine": engine} for engine in ("auto", "eager")]
    variants.append(options | {"engine": "eager"})
    work = replaying.generate_each, tiny(name), tmp_path, variants, REQUEST | {"steps": 12}
    replayed, eager, uncached = on_npus(1, *work)[0]
    assert replayed["replays"] >= 7
    assert difference(*paths_of(replayed), *paths_of(eager)) == 0 < difference(*paths_of(eager), *paths_of(uncached))


@pytest.mark.exhaustive
def test_batch_entries_that_reuse_in_different_steps_are_replayed(tmp_path):
    prompts = [{"text": text} for text in ("a fox on blue", "a rocket on white")]
    request = {"prompts": prompts, "steps": 30, "seed": 0, "batch_size": 2, "size": "64"}
    variants = [{"step_cache": 0.1, "engine": engine} for engine in ("auto", "eager")]
    replayed, eager = on_npus(1, replaying.generate_each, "starter", tmp_path, variants, request)[0]
    assert replayed["replays"] > 0
    assert max(map(difference, paths_of(replayed), paths_of(eager))) == 0


@pytest.mark.parametrize(
    ("name", "schedulers"),
    [
        ("sd", ["euler-a", "unipc"]),
        *exhaustive(("flux", ["euler", "euler-a", "unipc"]), ("sd", ["lcm", "ddpm", "dpm2-a", "dpmpp-2m-sde", "tcd"])),
    ],
    ids=str,
)
def test_schedulers_that_do_not_wait_give_the_cpus_images(name, schedulers, tiny, tmp_path):
    """On a CPU the stock schedulers run as they are. Inpainting also adds noise between steps."""
    box_mask((32, 32)).save(mask := tmp_path / "mask.png")
    request = REQUEST | {"inputs": InputFiles(str(write_image(tmp_path / "image.png", (32, 32))), str(mask))}
    variants = [{"scheduler": each} for each in schedulers]
    on_device = on_npus(1, replaying.generate_each, tiny(name), tmp_path / "npu", variants, request)[0]
    for options, job in zip(variants, on_device, strict=True):
        expected = jobs.generate(tiny(name), tmp_path / options["scheduler"], {"dtype": "fp32"} | options, request)
        assert difference(*paths_of(job), expected["images"][0]["path"]) <= 1
