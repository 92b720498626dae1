"""A running job does what a caller asks of it, and learns the same."""

import pytest

from diffloom.errors import StoppedError
from diffloom.training.run.control import request_action
from support.runs import assert_identical, metrics, train


def test_a_caller_asks_for_a_save_samples_and_a_stop(tiny, photos, tmp_path):
    run = tmp_path / "run"
    settings = {"steps": 6, "checkpoint": {"keep": "all"}, "sample": {"prompts": ["a fox"], "steps": 1}}

    def ask(row):
        if action := {1: "save", 3: "sample", 4: "stop"}.get(row["step"]):
            request_action(run, action)

    with pytest.raises(StoppedError, match="stopped on request; step 5 is saved"):
        train(tiny("sd"), photos, run, on_step=ask, **settings)
    assert sorted(path.name[-1] for path in run.glob("checkpoints/*")) == ["2", "4", "5"]
    assert sorted(path.stem for path in run.glob("samples/*")) == ["step-000000-0", "step-000004-0"]
    assert len(metrics(run)) == 5

    request_action(run, "stop")  # No job is running, so the next one must ignore this.
    train(tiny("sd"), photos, run, **settings | {"steps": 7})
    train(tiny("sd"), photos, tmp_path / "unbroken", steps=7)
    assert_identical(run, tmp_path / "unbroken")
