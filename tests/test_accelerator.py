"""Generating, training and resuming on a simulated accelerator, against the CPU."""

import os

import pytest
import torch

from diffloom.options import Split
from support import jobs
from support.commands import finish, spawn
from support.datasets import blotches
from support.marks import exhaustive
from support.npu import on_npus
from support.ranks import RankFailure
from support.runs import SMALL, losses, train
from support.stock import SIZES, difference, draw, load_stock

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "split", "more"),
    [
        *(("flux", "tensor=2", {}), ("sana", "tensor=1", {"offload": True, "step_cache": 1e-9})),
        *exhaustive(("sd", "stages=2", {}), ("sdxl", "tensor=1", {}), ("sana", "sequence=2", {})),
        *exhaustive(("sd", "tensor=1", {"quantize": "int8"})),
    ],
)
def test_images_agree_with_stock(name, split, more, tiny, tmp_path):
    request = {"prompts": [{"text": "a red fox"}], "size": "{}x{}".format(*SIZES[name]), "steps": 2, "seed": 1}
    options = {"dtype": "fp32", "split": split, **more}
    result = on_npus(Split.parse(split).ranks, jobs.generate, tiny(name), tmp_path, options, request)[0]
    assert result["settings"]["device"] == "npu"
    expected = draw(load_stock(tiny(name)), size=SIZES[name], steps=2)
    assert difference(tmp_path / "00000.png", expected) <= (16 if "quantize" in more else 1)


@pytest.mark.parametrize(
    ("name", "dtype"), [("sdxl", "fp32"), ("sana", "bf16"), *exhaustive(("sd", "fp16"), ("flux", "fp32"))]
)
def test_a_resumed_run_agrees_with_the_cpu(name, dtype, tiny, tmp_path):
    settings = SMALL | {"steps": 2, "batch_size": 1, "ema": {"decay": 0.5}, "lora": {"targets": ["to_v"]}}
    (photos := tmp_path / "photos").mkdir()
    blotches((32, 32), 0).save(photos / "fox.png")
    (photos / "fox.txt").write_text("a fox")
    on_device = {"device": "npu", "dtype": dtype, "sample": {"prompts": ["a fox"] * (name == "flux"), "steps": 1}}
    on_npus(1, jobs.train_in_two_legs, tiny(name), photos, tmp_path / "npu", **settings | on_device)
    train(tiny(name), photos, tmp_path / "cpu", **settings)
    assert losses(tmp_path / "npu") == pytest.approx(losses(tmp_path / "cpu"), rel=1e-3 if dtype == "fp32" else 0.03)


def test_the_simulation_refuses_what_the_device_would():
    with pytest.raises(RankFailure, match=r"has no torch\.float64"):
        on_npus(1, torch.ones, 2, dtype=torch.float64, device="npu")
    with pytest.raises(RankFailure, match="got a cpu tensor"):
        on_npus(1, jobs.add_a_stray_tensor)


def test_a_broken_torch_npu_is_explained(tmp_path):
    """Installed as the real one is, and failing as it does without Huawei's toolkit."""
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (info := tmp_path / "torch_npu-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    _, message = finish(spawn("doctor", env=os.environ | {"PYTHONPATH": str(tmp_path)}), code=1)
    assert all(words in message for words in ("libhccl.so", "CANN", "pip uninstall torch_npu"))
    assert "Traceback" not in message
