import functools

import pytest
from torch.profiler import profile

import diffloom
from support import jobs
from support.commands import refusal
from support.ranks import on_ranks
from support.stock import SIZES, difference, draw, load_stock


@pytest.mark.parametrize("name", ["sd", "flux"])
def test_the_named_back_end_runs(name, tiny):
    pipeline = diffloom.load(tiny(name), dtype="fp32", device="cpu", attention_backend="_native_math")
    with profile() as profiled:
        image = draw(pipeline)
    assert "aten::_scaled_dot_product_attention_math" in {each.name for each in profiled.events()}
    assert difference(image, draw(load_stock(tiny(name)))) <= 1


@pytest.mark.parametrize(("name", "cause"), [("flush", "flash"), ("flash", "fails on this cpu")])
def test_one_that_cannot_is_refused(name, cause, tiny, tmp_path):
    assert cause in refusal(
        "generate", tiny("sd"), "a fox", "-o", tmp_path, "--device=cpu", "--attention-backend", name
    )


@pytest.mark.slow
def test_a_sequence_split_exchanges_twice_for_each_attention(tiny):
    work = functools.partial(jobs.count_exchanges, tiny("flux"), SIZES["flux"], attention_backend="_native_math")
    image, exchanges = on_ranks(2, work)[0]
    assert exchanges == 2 * 4
    assert difference(image, draw(load_stock(tiny("flux")), size=SIZES["flux"], steps=1)) <= 1
