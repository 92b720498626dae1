import functools
import json

import pytest
import torch

from diffloom.kernels import dispatch
from diffloom.optimize.precision import Cast
from support import jobs
from support.commands import invoke, refusal
from support.marks import WITH_OWN_TESTS, exhaustive, matrix
from support.ranks import on_ranks


@pytest.mark.exhaustive
def test_a_wrong_kernel_fails_its_trial_alone(monkeypatch, tmp_path):
    def wrong_when_drawing(kernel):
        return lambda *operands: kernel(*operands) * (1 if torch.is_grad_enabled() else -1)

    wrong = [(takes, wrong_when_drawing(kernel)) for takes, kernel in dispatch.TABLE["attention"]]
    monkeypatch.setitem(dispatch.TABLE, "attention", wrong)
    result = invoke("doctor", "--device=cpu", "--family=sd", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (1, False)
    assert all(trial["ok"] == trial["work"].startswith("training") for trial in report["trials"])
    assert report["packages"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert [each.name for each in (tmp_path / "cache").iterdir()] == ["native-v1"]


def trials_in_bf16(family):
    report = json.loads(invoke("doctor", "--device=cpu", "--dtype=bf16", f"--family={family}", "--json").stdout)
    return {trial["work"]: trial["ok"] for trial in report["trials"]}


@pytest.mark.parametrize("family", ["klein", *exhaustive(("chroma",), ("flux2",)), *matrix(*zip(WITH_OWN_TESTS))])
def test_a_half_type_may_round_as_much_as_stock_diffusers(family):
    """In bf16, stock diffusers strays several times as far from fp32 with these models as with the others."""
    assert list(trials_in_bf16(family).values()) == [True] * 4


@pytest.mark.parametrize(("family", "factor"), [("sd", 0.8), *exhaustive(("klein", 3), ("chroma", 3))])
def test_an_error_in_the_half_type_alone_fails_its_trials(family, factor, monkeypatch):
    predict = Cast.__call__

    def wrong_in_bf16(cast, forward, inputs):
        is_bf16 = (cast.dtype or cast.denoiser.dtype) == torch.bfloat16
        return predict(cast, forward, inputs) * (factor if is_bf16 else 1)

    monkeypatch.setattr(Cast, "__call__", wrong_in_bf16)
    trials = trials_in_bf16(family)
    assert [work for work, is_ok in trials.items() if not is_ok] == ["image, bf16", "training, bf16, ddp"]


def test_a_missing_device_is_an_error():
    assert "'tpu' is not available" in refusal("doctor", "--device=tpu")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_ranks_prove_each_split():
    report = on_ranks(2, functools.partial(jobs.examine, ["sana"]))[0]
    tried = {trial["work"].split(", ")[-1] for trial in report["trials"] if trial["ok"]}
    assert tried >= {"ddp", "fsdp", "tensor=2", "stages=2", "sequence=2", "cfg=2", "data=2"}
    assert report["ok"]
    assert report["link"]["bytes_per_second"] > 0
