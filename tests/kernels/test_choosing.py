"""Choosing kernels by measurement, on a CPU that passes for a GPU. Each candidate's time is given."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F

from diffloom import DiffloomError, InputError
from diffloom.kernels import choices, measuring, trials
from diffloom.kernels.measuring import Outcome, choose_kernels

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


def one_wrong_row(states):
    output = F.silu(states)
    output[-1] *= 1.02
    return output


def broken(states):
    raise RuntimeError("no kernel image is available")


def without_room(states):
    raise torch.OutOfMemoryError


class Bench:
    """It stands in for the trial of `activate`, and for the GPU's clock."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.timed, self.gpu = monkeypatch, 0, "one GPU"
        monkeypatch.delenv(measuring.PIN, raising=False)
        monkeypatch.setattr(measuring, "Operands", lambda device, dtype: trials.Operands(CPU, dtype, 300, 128))
        monkeypatch.setattr(measuring, "has_compiler", lambda device: False)
        monkeypatch.setattr(measuring, "release_memory", lambda device: None)
        monkeypatch.setattr(measuring, "device_name", lambda device: self.gpu)
        monkeypatch.setattr(measuring, "_identity", measuring._identity.__wrapped__)
        monkeypatch.setattr(measuring, "_seconds", self._seconds)

    def _seconds(self, run, kernel, case, device):
        self.timed += 1
        return getattr(kernel, "seconds", [1, 1])[len(case[0]) > 10]

    def offer(self, **candidates):
        kernels = {"torch": F.silu}
        for name, (kernel, *seconds) in candidates.items():
            kernels[name] = functools.partial(kernel)
            kernels[name].seconds = seconds * 2
        trial = trials.Trial(lambda make: [(make.matrix(10),), (make.matrix(make.tokens),)], kernels)
        self.monkeypatch.setitem(trials.TRIALS, "activate", trial)

    def choose(self, dtype=torch.float32, others=(), earlier=""):
        """As a new process would."""
        with choices.apart():
            choose_kernels(["activate"], GPU, dtype, lambda own: [own, *others], earlier)
            return choices.winner("activate", GPU, dtype)


@pytest.fixture
def bench(monkeypatch):
    return Bench(monkeypatch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fastest_right_kernel_wins(dtype, bench):
    bench.offer(
        wrong=(one_wrong_row, 0.1),
        nan=(lambda states: states * torch.nan, 0.1),
        broken=(broken, 0.1),
        good=(F.silu, 0.8),
        best=(lambda states: states * states.sigmoid(), 0.5),
    )
    assert bench.choose(dtype) == "best"


@pytest.mark.parametrize("seconds", [(1.5, 1.5), (0.99, 0.99), (1.2, 0.1)], ids=["slower", "noise", "in one case"])
def test_a_kernel_that_is_not_faster_is_never_used(seconds, bench):
    bench.offer(other=(F.silu, *seconds))
    assert bench.choose() == "torch"


def test_outcomes_are_cached_by_gpu_and_dtype(bench, tmp_path):
    bench.offer(good=(F.silu, 0.5))
    assert (bench.choose(), bench.choose(), bench.timed) == ("good", "good", 4)
    (path,) = tmp_path.glob("cache/kernels-v1/*.json")
    path.write_text(path.read_text()[:40])
    assert (bench.choose(), bench.timed) == ("good", 8)
    bench.choose(torch.float16)
    bench.gpu = "another GPU"
    bench.choose()
    assert bench.timed == 16


def test_a_lack_of_memory_is_not_remembered(bench):
    bench.offer(good=(without_room, 0.5))
    assert bench.choose() == "torch"
    bench.offer(good=(F.silu, 0.5))
    assert bench.choose() == "good"


def test_a_lack_of_memory_does_not_turn_a_run_in_8_bits_into_a_plain_one(bench):
    bench.offer(native=(without_room, 0.5))
    with pytest.raises(DiffloomError, match="could not be checked"):
        bench.choose(earlier="activate=native")


def test_ranks_take_a_kernel_that_suits_them_all(bench):
    bench.offer(good=(F.silu, 0.8), best=(F.silu, 0.5))
    assert bench.choose(others=[{"activate": ["good", "best", "torch"]}]) == "best"
    assert bench.choose(others=[{"activate": ["good", "torch"]}]) == "good"
    assert bench.choose(others=[{}]) == "torch"


def test_a_run_that_resumes_keeps_its_kernels_unless_they_are_wrong_here(bench):
    bench.offer(slow=(F.silu, 2), best=(F.silu, 0.5), wrong=(one_wrong_row, 0.1))
    found = [bench.choose(earlier=f"normalize=triton,activate={name}") for name in ("slow", "torch", "wrong")]
    assert found == ["slow", "torch", "best"]
    assert bench.choose(earlier="avx2") == "best"


@pytest.mark.parametrize(("pin", "expected"), [("activate=slow", "slow"), ("torch", "torch"), ("cudnn,slow", "slow")])
def test_a_pinned_kernel_is_not_measured(pin, expected, bench, monkeypatch):
    bench.offer(slow=(F.silu, 2), best=(F.silu, 0.5))
    monkeypatch.setenv(measuring.PIN, pin)
    assert (bench.choose(), bench.timed) == (expected, 0)


@pytest.mark.parametrize("pin", ["activte=torch", "activate=cudnn", "trition", "normalize=triton"])
def test_a_bad_pin_is_refused(pin, bench, monkeypatch):
    monkeypatch.setenv(measuring.PIN, pin)
    with pytest.raises(InputError, match=measuring.PIN):
        bench.choose()


def test_a_format_that_lost_is_not_multiplied_and_the_faster_one_is_preferred():
    formats = "int8", "fp8", "nvfp4"
    with choices.apart():
        assert choices.faster_formats(formats, GPU, torch.bfloat16) == formats
        choices.adopt(GPU, torch.bfloat16, {"int8": "native", "fp8": "native", "nvfp4": "torch", "8_bits": "int8"})
        assert choices.faster_formats(formats, GPU, torch.bfloat16) == ("fp8", "int8")
        choices.adopt(GPU, torch.bfloat16, {"int8_backward": "torch"})
        assert choices.faster_formats(formats, GPU, torch.bfloat16) == ("fp8",)


@pytest.mark.parametrize("operation", trials.TRIALS)
def test_right_kernels_pass_each_real_trial_and_a_planted_error_does_not(operation, bench, monkeypatch):
    kernels = trials.kernels_of(operation)
    right = {name: kernels[name] for name in kernels.keys() & {"torch", "native", "int8", "fp8", "flash"}}

    def planted(*operands):
        result = kernels["torch"](*operands)
        first, *rest = [result] if torch.is_tensor(result) else result
        rolled = first.view(torch.int8).roll(1, -1).view(first.dtype) if first.itemsize == 1 else first.roll(1, -1)
        return rolled if torch.is_tensor(result) else [rolled, *rest]

    trial = dataclasses.replace(trials.TRIALS[operation], kernels=right | {"planted": planted})
    monkeypatch.setitem(trials.TRIALS, operation, trial)
    outcomes = measuring.measure(operation, trials.Operands(CPU, torch.float32, tokens=40, width=384))
    assert "its error is" in outcomes.pop("planted").failure
    assert all(each == Outcome(seconds=each.seconds) and each.seconds for each in outcomes.values()), outcomes
