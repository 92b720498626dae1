"""`diffloom benchmark` on a null card. Its times mean nothing there, but its memory, work and paths are real."""

import json
import os
import subprocess

import null_card
import pytest

from support.commands import COMMAND

GIB = 2**30


@pytest.fixture
def run_benchmark():
    """Runs the command, and returns the sides of each case."""

    def run(card, *words):
        environment = os.environ | null_card.environment_of(card)
        command = [*COMMAND, "benchmark", *words, "--rounds=1", "--json"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=3600)
        assert done.returncode == 0, done.stderr
        report = json.loads(done.stdout)
        assert report["machine"]["device"] == "cuda:0"
        assert [case["reference_problem"] for case in report["cases"]] == [None] * len(report["cases"])
        return {
            (case["part"], case["title"]): {each["side"]: each for each in case["sides"]} for case in report["cases"]
        }

    return run


def reasons(cases):
    return {(*case, name): side["reason"] for case in cases for name, side in cases[case].items() if side["reason"]}


def test_flux_is_built_on_the_gpu_and_counted_as_published(run_benchmark):
    words = "--architecture=flux-full", "--part=generate", "--side=diffloom", "--engine=eager", "--steps=4"
    ours = run_benchmark("h100", *words)["generate", "FLUX.1-dev"]["diffloom"]
    assert ours["flops"] == pytest.approx(4 * 74e12, rel=0.02)
    assert 31 * GIB < ours["peak_bytes"] < 38 * GIB  # Its weights take 31.4 GiB.
    assert [note.partition(" --")[0] for note in ours["notes"]] == ["the planner chose"]


@pytest.mark.exhaustive
def test_on_a_small_gpu_stock_diffusers_is_skipped_and_diffloom_offloads(run_benchmark):
    words = "--architecture=sdxl-full", "--dtype=fp32", "--part=generate", "--side=stock", "--side=diffloom"
    stock, ours = run_benchmark("rtx3070", *words, "--size=512", "--steps=2", "--engine=eager")[
        "generate", "SDXL"
    ].values()
    assert (stock["status"], ours["status"]) == ("skipped", "ok")
    assert any("--offload" in note for note in ours["notes"])
    assert ours["peak_bytes"] < 8 * GIB


@pytest.mark.exhaustive
def test_the_peft_loop_turns_on_checkpointing_when_memory_runs_out(run_benchmark):
    peft = run_benchmark("rtx3060", "--part=train", "--side=peft")["train", "SDXL"]["peft"]
    assert "gradient checkpointing" in peft["notes"][0]
    assert peft["peak_bytes"] < 9 * GIB


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("part", "titles"),
    [("generate", ["FLUX.1-dev", "Z-Image Turbo"]), ("train", ["SDXL", "Qwen-Image"]), ("serve", ["Z-Image Turbo"])],
)
def test_the_defaults_for_an_h100_run_every_side(part, titles, run_benchmark):
    cases = run_benchmark("h100", f"--part={part}")
    assert [title for _, title in cases] == titles
    assert reasons(cases) == {}
