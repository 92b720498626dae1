"""`diffloom benchmark` on a CPU. Most tests run its pieces in this process, which saves each of them the imports."""

import json
import os
import pkgutil
import signal
import time

import psutil
import pytest
import torch
from diffusers import DiffusionPipeline
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import diffloom
from diffloom import DiffloomError, InputError
from diffloom.assembly.model import Model
from diffloom.baseline.inputs import prompt_number
from diffloom.baseline.stock import load_network, load_pipeline
from diffloom.benchmarking import stock_sides, stopwatch
from diffloom.benchmarking.worker import Workers, as_plain_error
from diffloom.device.memory import HOST
from diffloom.families import FAMILIES
from diffloom.families.published import architectures
from diffloom.families.published.folders import save_seeded
from diffloom.optimize.precision import Cast
from diffloom.options import ModelChoice
from support import zoo
from support.commands import finish, invoke, refusal, spawn, succeed, wait_until
from support.marks import sampled
from support.stock import difference, draw, load_stock

SMALL = "--device=cpu", "--dtype=fp32", "--size=32", "--steps=2", "--rounds=1"


@pytest.fixture
def in_this_process(monkeypatch):
    def run(workers, function, *arguments):
        try:
            return pkgutil.resolve_name(function)(*arguments)
        except Exception as error:
            raise as_plain_error(error) from error

    monkeypatch.setattr(Workers, "run", run)
    monkeypatch.setattr("diffloom.benchmarking.cases.matmul_peak", lambda dtype, device: 1e11)


@pytest.fixture
def tiny_architecture(monkeypatch):
    """A small stand-in for the published FLUX."""

    def networks():
        components = FAMILIES["flux"].tiny_pipeline().components.items()
        return {name: each for name, each in components if isinstance(each, torch.nn.Module)}

    monkeypatch.setitem(architectures.ARCHITECTURES, "flux-tiny", networks)
    return "flux-tiny"


def small(model):
    is_video = Model.open(ModelChoice(str(model))).latent_space.is_video
    return (*SMALL, "--frames=9") if is_video else SMALL


def sides_of(report, part):
    (case,) = [each for each in report["cases"] if each["part"] == part]
    assert case["reference_problem"] is None
    return {each["side"]: each for each in case["sides"]}


@sampled("sdxl", among=FAMILIES)
def test_all_sides_do_the_same_work_and_agree_with_the_wider_type(family, tiny, in_this_process):
    sides = "--side=stock", "--side=peft", "--side=diffloom"
    report = succeed("benchmark", tiny(family), "--part=generate", "--part=train", *sides, *small(tiny(family)))
    for part, baseline in (("generate", "stock"), ("train", "peft")):
        theirs, ours = sides_of(report, part)[baseline], sides_of(report, part)["diffloom"]
        assert 0 < theirs["error"] < 1e-3
        assert 0 < ours["error"] < 1e-3
        assert ours["flops"] == theirs["flops"]
        assert ours["speedup"] == pytest.approx(theirs["seconds"] / ours["seconds"])
        assert ours["share_of_peak"] == pytest.approx(ours["flops"] / ours["seconds"] / 1e11)


def test_a_model_without_a_family_generates_and_skips_training(in_this_process, tmp_path):
    zoo.save(zoo.AUTO["pixart-sigma"], model := tmp_path / "model")
    words = "--part=generate", "--part=train", "--side=stock", "--side=peft", "--side=diffloom", *SMALL
    report = succeed("benchmark", model, *words)
    stock, ours = sides_of(report, "generate").values()
    assert ours["flops"] == stock["flops"] > 0
    assert ours["error"] < 1e-3
    skipped = sides_of(report, "train").values()
    assert {(side["status"], "cannot train" in side["reason"]) for side in skipped} == {("skipped", True)}


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.parametrize("name", ["flux3", "ltx2"])
def test_a_server_of_a_modular_or_a_video_model_does_the_work_of_stock(name, tiny):
    words = "--part=serve", "--side=stock", "--side=diffloom", "--clients=2", *small(tiny(name)), "--json"
    stock, ours = sides_of(json.loads(finish(spawn("benchmark", tiny(name), *words))[0]), "serve").values()
    assert (stock["reason"], ours["reason"]) == (None, None)
    assert ours["flops"] == stock["flops"]
    assert ours["error"] < 1e-3


def test_the_work_is_what_torch_counts(tiny, in_this_process):
    ours = sides_of(succeed("benchmark", tiny("flux"), "--part=generate", "--side=diffloom", *SMALL), "generate")
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter, torch.enable_grad():
        pipeline = DiffusionPipeline.from_pretrained(tiny("flux"))
        pipeline(prompt_number(0), width=32, height=32, num_inference_steps=2)
    expected = sum(counter.get_flop_counts()[type(pipeline.transformer).__name__].values())
    assert ours["diffloom"]["flops"] == pytest.approx(expected, rel=0.01)


def test_a_planted_error_and_a_planted_delay_show_on_their_side_alone(tiny, in_this_process, monkeypatch):
    predict = Cast.__call__
    delay = [0]

    def wrong_and_slow(*arguments):
        delay[0] += 100
        return 1.05 * predict(*arguments)

    class Clock:
        @staticmethod
        def perf_counter():
            return time.perf_counter() + delay[0]

    monkeypatch.setattr(Cast, "__call__", wrong_and_slow)
    monkeypatch.setattr(stopwatch, "time", Clock)
    report = succeed("benchmark", tiny("sd"), "--part=generate", "--side=stock", "--side=diffloom", *SMALL)
    stock, ours = sides_of(report, "generate").values()
    assert ours["error"] == pytest.approx(0.05, rel=0.01)
    assert stock["error"] < 1e-4
    assert 200 < ours["seconds"] < 300
    assert stock["seconds"] < 100


def test_a_side_that_fails_or_does_not_fit_is_reported_and_the_rest_goes_on(tiny, in_this_process, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("an illegal instruction")

    monkeypatch.setattr(stock_sides, "free_memory", lambda device: 1000)
    words = "benchmark", tiny("sd"), "--part=generate", "--side=stock", "--side=diffloom", *SMALL
    stock, ours = sides_of(succeed(*words), "generate").values()
    assert (stock["status"], ours["status"], ours["speedup"]) == ("skipped", "ok", None)
    assert "does not fit" in stock["reason"]

    monkeypatch.setattr(Cast, "__call__", fail)
    result = invoke(*words)
    assert result.exit_code == 1
    assert "failed: RuntimeError: an illegal instruction" in result.stdout


def test_an_architecture_runs_without_weight_files_and_writes_a_profile(tiny_architecture, in_this_process, tmp_path):
    words = "--part=generate", "--side=diffloom", f"--profile={tmp_path / 'profiles'}", *SMALL
    ours = sides_of(succeed("benchmark", "--architecture", tiny_architecture, *words), "generate")["diffloom"]
    assert ours["error"] < 1e-3  # So the reference has made the same weights.
    rows = [line.split() for line in (tmp_path / "profiles/generate-flux-tiny-diffloom.txt").read_text().splitlines()]
    milliseconds = [float(row[0]) for row in rows[1:]]
    assert len(milliseconds) > 10
    assert milliseconds == sorted(milliseconds, reverse=True)


def test_seeded_weights_give_the_image_of_the_same_weights_in_files(tiny_architecture, tmp_path):
    save_seeded(tiny_architecture, seeded := tmp_path / "seeded", HOST)
    assert not list(seeded.rglob("*.safetensors"))
    model = Model.open(ModelChoice(str(seeded)))
    load_pipeline(model, torch.float32).save_pretrained(tmp_path / "files")
    expected = draw(load_stock(tmp_path / "files"), size=(32, 32), steps=2)
    options = {"size": "32", "steps": 2, "seed": 1, "dtype": "fp32"}
    generated = diffloom.generate(seeded, "a red fox", output=tmp_path / "images", **options)
    assert difference(generated.pictures[0].path, expected) <= 1

    attention = load_network(model, "transformer", torch.float32).transformer_blocks[0].attn
    assert attention.to_q.weight.std() > 0.01
    assert not torch.equal(attention.to_q.weight, attention.to_k.weight)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["starter", "--architecture=sd"], "either that or a MODEL"),
        (["./missing"], "does not exist"),
        (["--architecture=fux"], "choose from sd, sd-full"),
        (["--part=train", "--side=stock"], "choose from peft"),
        (["--variant=fp16"], "describe a MODEL"),
        (["starter", "--size=33"], "multiples of"),
        (["starter", "--size=32x64"], "square image"),
        (["starter", "--steps=0"], "from 1 to"),
        (["starter", "--device=tpu"], "is not available"),
        (["starter", "--frames=5"], "is for video"),
        (["starter-video", "--frames=4"], "one frame more than a multiple"),
    ],
)
def test_bad_input_is_refused(words, message, in_this_process):
    assert message in refusal("benchmark", *words)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_every_side_of_every_part_runs_in_processes(tiny):
    stdout, stderr = finish(spawn("benchmark", tiny("flux"), *SMALL, "--clients=2", "--json"))
    report = json.loads(stdout)
    assert report["machine"]["peak_flops"] > 1e9
    for part in ("generate", "train", "serve"):
        sides = sides_of(report, part)
        assert [each["reason"] for each in sides.values()] == [None] * len(sides)
        assert len({each["flops"] for each in sides.values()}) == 1
        assert all(each["error"] < (0.2 if "fast" in name else 1e-3) for name, each in sides.items())
    assert sides_of(report, "serve")["diffloom"]["flops"] == sides_of(report, "generate")["diffloom"]["flops"]
    assert stderr.index("stock takes") < stderr.index("train:")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_crash_or_an_error_in_a_process_is_explained():
    with Workers() as workers:
        workers.imports_ahead = True
        with pytest.raises(DiffloomError, match="SIGKILL, as happens when memory runs out"):
            workers.run("signal:raise_signal", signal.SIGKILL)
        with pytest.raises(InputError, match="does not fit"):
            workers.run("torch:empty", 1 << 48)
        assert workers.run("os:getppid") == os.getpid()
    assert not [each for each in psutil.Process().children() if "benchmarking" in " ".join(each.cmdline())]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_command(number):
    with spawn("benchmark", "starter", "--part=generate", "--steps=1000", "--rounds=1000") as command:
        assert any(line.startswith("generate:") for line in command.stderr)
        wait_until(psutil.Process(command.pid).children)
        (worker,) = psutil.Process(command.pid).children()
        command.send_signal(number)
        wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 120)
