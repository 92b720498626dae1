"""Published models on the cards that people own, by the planner."""

import functools
import re
import shlex
from pathlib import Path

import published
import pytest

from diffloom.planning.speeds import COMPILING_SECONDS
from support.commands import refusal, succeed
from support.marks import exhaustive, matrix

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    @functools.cache
    def configs(name):
        published.save(name, folder := tmp_path_factory.mktemp(name), weights=False)
        return folder

    def planned(name, hardware, *words, run=succeed):
        """The hardware is a card's name, or the memory of a typical one."""
        own = ["--device=cuda", f"--max-memory={hardware}"] if hardware[0].isdigit() else [f"--card={hardware}"]
        return run("plan", configs(name), *own, *words)

    return planned


@pytest.mark.exhaustive
def test_flux_streams_at_little_cost(plan):
    resident, large, small = (plan("flux-full", each, "--engine=eager") for each in ("80GiB", "23GiB", "11GiB"))
    assert not resident["offload"]
    assert resident["seconds"] < large["seconds"] <= 1.25 * resident["seconds"]
    assert small["seconds"] <= 2.5 * resident["seconds"]
    # What does not fit must cross the link at each step.
    assert small["streamed_bytes"] > 23.8e9 - small["peak_bytes"][0]
    assert "--quantize fp8, which is lossy" in small["lossy"]


def test_fast_quantizes_only_where_that_gains(plan, monkeypatch):
    assert "--engine compile --quantize fp8" in plan("flux-full", "80GiB", "--fast", "--count=50")["options"]
    monkeypatch.setenv("DIFFLOOM_KERNELS", "torch")  # Scaling a narrow layer's inputs and outputs then costs too much.
    assert "--quantize" not in plan("sdxl", "h100", "--fast", "--engine=eager")["options"]


@pytest.mark.parametrize(("card", "bits"), [("h100", "fp8"), *matrix(("rtx4090", "fp8"), ("rtx3060", "int8"))])
def test_flux_in_8_bits_is_no_slower_by_default(card, bits, plan):
    plain = plan("flux-full", card)
    assert plan("flux-full", card, "--quantize", bits)["seconds"] <= plain["seconds"]
    assert card != "rtx3060" or "fp8" not in plain["lossy"]


def test_8_bits_that_gain_no_time_are_named(plan, monkeypatch):
    monkeypatch.setenv("DIFFLOOM_KERNELS", "torch")
    assert "saves memory here, but no time" in plan("sdxl", "rtx4090", "--quantize=fp8")["lossy"]


@pytest.mark.parametrize(
    ("name", "memory", "settings", "offloads"),
    [
        ("flux-full", "8GiB", ["resolution=512", "quantize=int8"], True),
        *matrix(("flux-full", "23GiB", ["resolution=1024"], True), ("sdxl", "8GiB", ["resolution=1024"], False)),
    ],
)
def test_loras_fit(name, memory, settings, offloads, plan):
    result = plan(name, memory, "--train", *settings)
    assert (result["gradient_checkpointing"], result["offload"]) == (True, offloads)


@pytest.mark.parametrize(
    "name",
    [
        "sd",
        *matrix(("sdxl",), *((f"{name}-full",) for name in ("sana", "flux", "zimage", "klein", "qwen", "krea"))),
        *matrix(*((f"{name}-full",) for name in ("qwen21", "flux3", "anima", "ltx2"))),
    ],
)
def test_the_examples_fit_as_they_say(name, plan):
    config = EXAMPLES / f"{name.removesuffix('-full')}.yaml"
    result = plan(name, "rtx4090", "--train", "--config", config)
    assert result["offload"] == bool(re.search(r"On a 24 GB GPU .* offloaded", config.read_text()))
    assert plan(name, "rtx4090", "--train", *shlex.split(result["options"])) == result


def test_what_cannot_fit_is_told_what_would(plan):
    message = plan("sd", "6GiB", "--train", "method=full", run=refusal)
    least = message.split("needs at least ")[1].split()[0].rstrip(".,")
    assert plan("sd", least, "--train", "method=full")["peak_bytes"][0] > 860e6 * 16  # Weights, gradients and AdamW.


_FLUX, _COMPILED = ("flux-full", "h100", "--steps=28"), "--engine=compile"
_A_STEP = "--train", "steps=1", "engine=eager", "resolution=1024"


@pytest.mark.parametrize(
    ("published_seconds", "kernels", "job"),
    [
        (3.9, "", _FLUX),
        (1.20, "", ("qwen-full", "h100", *_A_STEP, "gradient_checkpointing=true")),
        *exhaustive(
            (6.71, "torch", (*_FLUX, "--engine=eager")),
            (4.30, "", (*_FLUX, _COMPILED)),
            (2.4, "", (*_FLUX, _COMPILED, "--quantize=fp8")),
            (8.0, "", ("flux-full", "rtx4090", "--steps=28", _COMPILED, "--quantize=fp8")),
            (2.60, "", (*_FLUX, _COMPILED, "--split=sequence=2")),
            (1.63, "", (*_FLUX, _COMPILED, "--split=sequence=4")),
            (1.03, "", ("zimage-full", "h100", "--steps=9", "--guidance=0")),
            (12.8, "", ("qwen-full", "h100", "--steps=50")),
            (40 * 5.18, "", ("wan-i2v-a14b", "h100", "--steps=40", "--size=832x480", "--frames=81")),
            (0.61, "", ("sdxl", "h100", *_A_STEP, "method=lokr")),
        ),
    ],
)
def test_times_are_near_published_ones(published_seconds, kernels, job, plan, monkeypatch):
    """docs/testing.md names the sources. Their times leave out compiling."""
    monkeypatch.setenv("DIFFLOOM_KERNELS", kernels)
    seconds = plan(*job)["seconds"] - COMPILING_SECONDS * (_COMPILED in job)
    assert seconds == pytest.approx(published_seconds, rel=0.25)
