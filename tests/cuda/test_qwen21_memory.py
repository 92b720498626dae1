"""Qwen-Image 2.1 at its published size, against torch's own allocator."""

import functools

import null_jobs
import published
import pytest
import torch
from null_card import CONTEXT_BYTES, GPUS
from torch.utils._pytree import tree_map_only

from support.qwen21 import cutout
from support.ranks import on_ranks

pytestmark = pytest.mark.matrix


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    published.save("qwen21-full", path := tmp_path_factory.mktemp("qwen21"), hollow=True)
    return path


def _on_host(function, *args, **kwargs):
    args = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, function(*args, **kwargs))


def _integers_on_host(tensor, method, *args, **kwargs):
    run = functools.partial(_on_host, method) if tensor.is_cuda and not tensor.is_floating_point() else method
    return run(tensor, *args, **kwargs)


def with_vision(*words):
    """The vision tower takes its shapes from integer operators that the null card does not compute by itself."""
    from transformers.models.qwen3_vl import modeling_qwen3_vl as stock

    for name in [name for name in vars(stock) if name.startswith("get_vision_")]:
        setattr(stock, name, functools.partial(_on_host, getattr(stock, name)))
    stock.torch_compilable_check = lambda *args: None  # It counts the slots with another such operator.
    for method in ("prod", "__floordiv__", "index_select"):
        setattr(torch.Tensor, method, functools.partialmethod(_integers_on_host, getattr(torch.Tensor, method)))
    return null_jobs.without_reading(*words)


def assert_fits(card, *words, run=null_jobs.without_reading):
    (job,) = on_ranks(1, functools.partial(run, card, *words))
    print(f"{words[0]} on {card}: {job.counts.peak / 2**30:.2f} GiB of {job.planned / 2**30:.2f}")
    assert (job.counts.refused, "could not" in job.said) == (0, False)
    assert job.counts.peak + CONTEXT_BYTES <= 0.95 * GPUS[card][0] * 2**30
    assert job.planned == pytest.approx(job.counts.peak, rel=0.15)


def test_it_generates_in_8_gb(hollow, tmp_path):
    assert_fits("rtx3070", "generate", hollow, "a fox", "--steps=4", "-o", tmp_path)


def test_it_edits_in_8_gb_beside_its_cache(hollow, tmp_path):
    cutout(size=(1024, 1024)).save(reference := tmp_path / "reference.png")
    words = "generate", hollow, "a fox", "--steps=4", "--reference", reference, "-o", tmp_path / "out"
    assert_fits("rtx3070", *words, run=with_vision)


def test_it_trains_a_lora_in_12_gb(hollow, photos, tmp_path):
    assert_fits("rtx3060", "train", hollow, photos, "steps=2", "-o", tmp_path / "run")
