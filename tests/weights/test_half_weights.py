"""A CPU computes in fp32 from matrices that stay in their half type. The reference is stock diffusers in fp32."""

import functools

import pytest
import torch

import diffloom
from diffloom.assembly import model
from diffloom.layers.formats.half import Half
from support import jobs
from support.commands import succeed
from support.marks import sampled
from support.ranks import on_ranks
from support.stock import denoiser_of, difference, draw, load_stock


@pytest.fixture
def halved(tiny, tmp_path, monkeypatch):
    def folder(name, dtype=torch.bfloat16):
        load_stock(tiny(name), dtype=dtype).save_pretrained(tmp_path / "half")
        return tmp_path / "half"

    monkeypatch.setattr(model, "_FEWEST_KEPT_HALF", 1)
    return folder


def held_bytes(network):
    return sum(each.nbytes for each in network.state_dict().values())


@sampled("sdxl", "flux")
def test_the_same_image_with_adapters_folded_and_switched(family, halved, adapter):
    folder = halved(family, torch.float16 if family == "sdxl" else torch.bfloat16)
    adapters = [(adapter(family), 0.7), (adapter(family, seed=1), 1)]
    ours, stock = (
        diffloom.load(folder, dtype="fp32", lora=adapters[0]),
        load_stock(folder, adapters, dtype=torch.float32),
    )
    assert any(isinstance(each, Half) for each in denoiser_of(ours).modules())
    ours.load_lora_weights(adapters[1][0])
    assert difference(draw(ours), draw(stock)) <= 1


def test_half_the_memory_as_the_planner_says_and_saving_works(halved, tiny, tmp_path):
    ours, stock = diffloom.load(folder := halved("flux"), dtype="fp32"), load_stock(folder, dtype=torch.float32)
    assert held_bytes(ours.transformer) < 0.55 * held_bytes(stock.transformer)
    half, plain = (
        succeed("plan", each, "--dtype=fp32", "--device=cpu", "--size=32")["peak_bytes"][0]
        for each in (folder, tiny("flux"))
    )
    assert half < plain - 0.4 * held_bytes(stock.transformer)
    ours.save_pretrained(tmp_path / "saved")
    assert difference(draw(load_stock(tmp_path / "saved")), draw(stock)) <= 1


@pytest.mark.slow
def test_split_and_offloaded_with_a_dora(halved, adapter):
    folder, dora = halved("flux"), adapter("flux", dora=True)
    ours = on_ranks(2, functools.partial(jobs.draw_from_halves, folder, lora=dora, offload=True))[0]
    assert difference(ours, draw(load_stock(folder, [(dora, 1)], dtype=torch.float32))) <= 1
