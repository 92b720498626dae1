"""A run is never lost or changed. The reference is an unbroken run."""

import errno
import functools
import json
import os
import shutil
import signal

import pytest
from safetensors.torch import load_file

import diffloom
from diffloom.training import samples
from diffloom.training.run import checkpoints
from support.commands import wait_until
from support.datasets import write_photos
from support.marks import exhaustive
from support.ranks import RankFailure
from support.runs import ADAPTER, EVERYTHING, assert_identical, losses, metrics, start_training, train, train_on

LONG = EVERYTHING | {"steps": 9, "lora": {"targets": ["attn2.to_v"]}, "schedule": {"name": "cosine", "warmup": 2}}


@pytest.fixture(scope="module")
def unbroken(tiny, photos, tmp_path_factory):
    @functools.cache
    def run(ranks, engine, dtype="fp32"):
        folder = tmp_path_factory.mktemp("unbroken")
        train_on(ranks, tiny("sd"), photos, folder, **LONG | {"parallel": engine, "dtype": dtype})
        return folder

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "engine", "dtype"),
    [
        (1, "ddp", "fp16"),
        (2, "fsdp", "bf16"),
        *exhaustive((2, "ddp", "bf16")),
        *exhaustive((3, "ddp", "fp32"), (2, "zero1", "fp32"), (2, "zero2", "fp16"), (2, "zero3", "fp32")),
    ],
)
@pytest.mark.exhaustive
def test_kills_change_nothing(ranks, engine, dtype, unbroken, tiny, photos, tmp_path):
    expected, run = unbroken(ranks, engine, dtype), tmp_path / "run"
    start = functools.partial(
        start_training, ranks, tiny("sd"), photos, run, **LONG | {"parallel": engine, "dtype": dtype}
    )
    between_saves = lambda: len(metrics(run)) >= 3  # noqa: E731
    inside_a_save = lambda: any(run.glob("checkpoints/.step-00000[68].*"))  # noqa: E731
    for moment in (between_saves, inside_a_save):
        job = start()
        wait_until(lambda job=job, moment=moment: moment() or not job.is_running)
        job.kill()
        assert not (run / ADAPTER).exists()
    start().results()
    assert_identical(run, expected)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-000008", "step-000009"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_any_rank_saves_and_exits(number, unbroken, tiny, photos, tmp_path):
    settings = LONG | {"checkpoint": {"every": 0}}
    job = start_training(2, tiny("sd"), photos, tmp_path, **settings)
    wait_until(lambda: metrics(tmp_path))
    os.kill(job.processes[1].pid, number)
    with pytest.raises(RankFailure, match=f"stopped by {number.name}"):
        job.results()
    assert (tmp_path / "checkpoints" / f"step-{len(metrics(tmp_path)):06}").is_dir()
    train_on(2, tiny("sd"), photos, tmp_path, **settings)
    assert_identical(tmp_path, unbroken(2, "ddp"))


@pytest.mark.slow
def test_a_second_process_is_refused(tiny, photos, tmp_path):
    job = start_training(1, tiny("sd"), photos, tmp_path, steps=10**6)
    try:
        wait_until(lambda: metrics(tmp_path))
        with pytest.raises(diffloom.InputError, match="in use by another process"):
            train(tiny("sd"), photos, tmp_path, steps=10**6)
    finally:
        job.kill()


@pytest.fixture
def finished(tiny, photos, tmp_path):
    """A run at step 4 with a checkpoint at step 2, and the call that resumes it."""
    resume = functools.partial(train, tiny("sd"), photos, tmp_path / "run", checkpoint={"every": 2})
    resume()
    return tmp_path / "run", resume


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("victim", ["weights/model.safetensors", "optimizer/model.safetensors", "state.json"])
@pytest.mark.exhaustive
def test_a_damaged_checkpoint_falls_back(victim, finished, tmp_path, caplog):
    run, resume = finished
    shutil.copytree(run, tmp_path / "before")
    flip_a_bit(run / "checkpoints" / "step-000004" / victim)
    resume()
    assert "step-000004 is damaged" in caplog.text
    assert_identical(run, tmp_path / "before")


def test_nothing_is_overwritten_when_every_checkpoint_is_damaged(finished):
    run, resume = finished
    for path in run.glob("checkpoints/*/state.json"):
        path.write_text("")
    with pytest.raises(diffloom.InputError, match="every checkpoint"):
        resume()
    assert len(metrics(run)) == 4


def test_a_result_without_checkpoints_is_not_overwritten(finished):
    run, resume = finished
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(diffloom.InputError, match="would overwrite"):
        resume()
    assert len(metrics(run)) == 4


def test_a_failure_in_sampling_loses_no_step(tiny, photos, tmp_path, monkeypatch):
    resume = functools.partial(train, tiny("sd"), photos, tmp_path / "run", sample={"prompts": ["a fox"], "steps": 1})
    with monkeypatch.context() as patch:
        patch.setattr(samples.Sampler, "generate", lambda *arguments: 1 / 0 if metrics(tmp_path / "run") else [])
        with pytest.raises(ZeroDivisionError):
            resume()
    before = metrics(tmp_path / "run")
    resume()
    assert metrics(tmp_path / "run") == before  # Their times would differ if they had run again.
    assert (tmp_path / "run/samples/step-000004-0.png").exists()


def test_a_changed_starting_adapter_is_refused(tiny, adapter, photos, tmp_path):
    start = shutil.copyfile(adapter("sd"), tmp_path / "start.safetensors")
    lora = {"init": str(start), "text_encoder": True}
    train(tiny("sd"), photos, tmp_path / "run", steps=1, lora=lora)
    shutil.copyfile(adapter("sd", seed=1), start)
    with pytest.raises(diffloom.InputError, match="starting adapter"):
        train(tiny("sd"), photos, tmp_path / "run", steps=2, lora=lora)


def test_a_full_disk_leaves_the_last_checkpoint_whole(finished, tiny, photos, tmp_path, monkeypatch):
    run, resume = finished

    def no_space(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_manifest", no_space)
        with pytest.raises(OSError, match="No space"):
            resume(steps=6, checkpoint={"keep": 1})
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000004"]
    resume(steps=6)
    train(tiny("sd"), photos, tmp_path / "unbroken", steps=6)
    assert_identical(run, tmp_path / "unbroken")


def test_changed_settings_are_applied_and_logged(finished):
    run, resume = finished
    before = load_file(run / ADAPTER)
    resume(steps=6, lr=0.0)
    assert [row["lr"] for row in metrics(run)] == [1e-2] * 4 + [0.0] * 2
    assert all(each.equal(before[key]) for key, each in load_file(run / ADAPTER).items())
    log = "".join(path.read_text() for path in run.glob("logs/*.log"))
    assert "changed lr from 0.01 to 0.0" in log
    assert "changed steps from 4 to 6" in log


def test_changes_that_cannot_apply_are_refused_by_name(finished, tiny, photos, tmp_path):
    run, resume = finished
    stored = {path: path.read_bytes() for path in run.glob("[!.]*.*")}
    for settings, name in [({"lora": {"rank": 8}}, r"lora\.rank"), ({"seed": 1}, "seed"), ({"steps": 3}, "steps")]:
        with pytest.raises(diffloom.InputError, match=name):
            resume(**settings)
    with pytest.raises(diffloom.InputError, match="the model"):
        train(tiny("sd", seed=1), photos, run)
    moved = write_photos(tmp_path / "moved")
    (moved / "0.txt").write_text("another caption")
    with pytest.raises(diffloom.InputError, match="the data"):
        train(tiny("sd"), moved, run)
    assert stored == {path: path.read_bytes() for path in stored}
    train(shutil.copytree(tiny("sd"), tmp_path / "copy"), write_photos(moved), run)  # Moving is no change.


def test_a_lora_checkpoint_is_versioned_and_holds_no_base_weights(finished):
    folder = finished[0] / "checkpoints" / "step-000004"
    assert json.loads((folder / "state.json").read_text())["version"] == 2
    keys = [key for path in folder.rglob("*.safetensors") for key in load_file(path)]
    assert keys
    assert all(".lora_" in key for key in keys)


def test_a_non_finite_loss_names_the_samples(tiny, photos, tmp_path):
    with pytest.raises(diffloom.DiffloomError, match=r"loss at step \d is not finite for .*\d\.png"):
        train(tiny("sd"), photos, tmp_path, lr=1e29, checkpoint={"every": 1})
    assert all(loss < 1e30 for loss in losses(tmp_path))
    assert not (tmp_path / ADAPTER).exists()


@pytest.mark.parametrize("name", ["torch.optim.Adafactor", "sgd"])
@pytest.mark.exhaustive
def test_other_optimizers_resume_exactly(name, tiny, photos, tmp_path):
    optimizer = {"name": name, "args": {"momentum": 0.9} if name == "sgd" else {}}
    for run, steps in [("broken", 2), ("broken", 4), ("unbroken", 4)]:
        train(tiny("sd"), photos, tmp_path / run, steps=steps, optimizer=optimizer)
    assert_identical(tmp_path / "broken", tmp_path / "unbroken")
