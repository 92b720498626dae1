"""The plan's list of passes decides what is applied to a denoiser, and in which order."""

import pytest

import diffloom
from diffloom.assembly import pipeline as assembling
from diffloom.assembly.passes import DenoiserPasses
from diffloom.assembly.plan import LOADING_PASSES, Plan
from diffloom.options import Split

PASSES = [
    name for name, value in vars(DenoiserPasses).items() if callable(value) and name[0] != "_" and name != "apply"
]


def wrapper_names(pipeline):
    return [type(wrapper).__name__ for wrapper in pipeline.unet.forward.wrappers[1:-1]]


def test_the_passes_are_applied_in_the_order_that_the_plan_lists(tiny, monkeypatch):
    applied = []
    plans = []

    def record(owner, method, name):
        original = getattr(owner, method)

        def recording(first, *args):
            applied.append(name)
            if isinstance(first, DenoiserPasses):
                plans.append(first.plan)
            return original(first, *args)

        monkeypatch.setattr(owner, method, recording)

    record(assembling, "shard_network", "shard")
    record(assembling.Assembly, "_load", "load")
    for name in PASSES:
        record(DenoiserPasses, name, name)
    diffloom.load(tiny("sd"), offload=True, step_cache=0.1)
    expected = "shard", "load", "fuse", "offload", "per_prompt_loras", "cast", "text_cache", "family", "step_cache"
    assert plans[0].passes == expected
    assert applied == ["shard"] * 3 + ["load"] * 3 + list(expected[2:])


def test_another_list_gives_other_wrappers(tiny, monkeypatch):
    monkeypatch.setattr(Plan, "passes", (*LOADING_PASSES, "step_cache", "cast"))
    assert wrapper_names(diffloom.load(tiny("sd"), step_cache=0.1)) == ["Cast", "StepCache"]


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        (Plan({}, Split(cfg=2, stages=2, tensor=2)), ["protect_sums", "split_stages", "split_batch", "split_guidance"]),
        (Plan({}, Split(stages=2), engine="onnx"), ["onnx", "split_batch"]),
        (Plan({}, engine="compile", is_server=True, uses_graphs=True), ["compile", "graph", "batch_requests"]),
    ],
)
def test_a_plans_options_add_their_passes(plan, expected):
    assert [name for name in plan.passes if name not in Plan({}).passes] == expected
    assert set(expected) <= set(PASSES)
