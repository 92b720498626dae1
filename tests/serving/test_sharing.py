"""Who waits for whom in the engine. Time is counted in its rounds, so that no machine's speed matters."""

import functools
import threading
from queue import SimpleQueue

import pytest

from diffloom.generation.loading import assemble
from diffloom.generation.request import GenerationRequest
from diffloom.loras.choice import AdapterChoice
from diffloom.options import LoadOptions, ModelChoice
from diffloom.planning.capacity import Capacity
from diffloom.serving.adapters import LoadedAdapters
from diffloom.serving.queue.messages import Cancel, Finished, Progress, Stop
from diffloom.serving.requests.validation import ClientRequest, RequestValidator
from diffloom.serving.settings import ServerSettings
from diffloom.serving.worker import engine as engines
from diffloom.split.world import join
from support.marks import exhaustive, sampled
from support.ranks import on_ranks
from support.servers import adapter_folder
from support.stock import difference, draw, load_stock


def wish(steps, side=32, seed=1, **more):
    return ClientRequest("a fox", {"steps": steps, "size": str(side), "seed": seed}, **more)


def run(model, wishes, split=None, loras=None, pauses=True, on_round=None, cancels=None):
    """`wishes` has each one's round of arrival and key. It returns their images, and the rounds of their ends."""
    options, defaults = LoadOptions.parse(dtype="fp32", split=split), GenerationRequest()
    assembly = assemble(ModelChoice(str(model)), options, join("cpu", 120), {}, defaults, is_server=True)[0]
    validator = RequestValidator("model", assembly, Capacity(1e9, 1, 1, False), ServerSettings(), defaults, loras)
    engine, inbox, ends, rounds = engines.Engine({"model": assembly}, 8), SimpleQueue(), {}, [0]
    engine.load("model")
    jobs = [(start, validator.make_jobs(each, key)[0]) for start, key, each in wishes]
    step, resume = engine._step, engine._resume

    def resume_with_slice(running):
        engines.SHORTEST_SLICE, engine._step_seconds = -1 if pauses else 60, -1  # Every block is then a slice.
        resume(running)

    def order():
        for start, job in jobs:
            if start == rounds[0]:
                inbox.put(job)
        if cancels and cancels[0] == rounds[0]:
            inbox.put(Cancel(jobs[cancels[1]][1].number))

    def step_and_order():
        step()
        rounds[0] += 1
        order()
        if on_round:
            on_round(rounds[0])
        if not engine._running and inbox.empty():
            inbox.put(Stop())

    engine._step, engine._resume, usual = step_and_order, resume_with_slice, engines.SHORTEST_SLICE
    order()
    try:
        engine.run(inbox, lambda news: isinstance(news, Progress) or ends.update({news.number: (news, rounds[0])}))
    finally:
        engines.SHORTEST_SLICE = usual
    done = [ends.get(job.number, (None, None)) for _, job in jobs]
    return [
        news if news is None or not isinstance(news, Finished) else (news.image, news.mean_batch_size)
        for news, _ in done
    ], [end for _, end in done]


def test_a_single_image_shares_its_steps_with_one_of_a_flood(tiny):
    wishes = [*((0, "flood", wish(20, seed=seed)) for seed in range(8)), (2, "other", wish(10))]
    results, ends = run(tiny("sd"), wishes, pauses=False)
    assert (results[8][1], ends[8]) == (2, 2 + 10 - 1)
    assert difference(results[7][0], draw(load_stock(tiny("sd")), "a fox", 7, steps=20)) <= 1


@sampled("sdxl", "sana", "qwen")
def test_images_that_pause_at_every_block_stay_the_same(family, tiny):
    stock, wishes = load_stock(tiny(family)), [(0, "", wish(2, 64)), (0, "", wish(2, 32, 2)), (0, "", wish(2, 64, 3))]
    results, ends = run(tiny(family), wishes)
    assert min(ends) > 6, "encoding and decoding did not pause"
    assert ends[0] < ends[2]
    assert ends[1] < ends[2]
    for (image, _), (seed, side) in zip(results, [(1, 64), (2, 32), (3, 64)], strict=True):
        assert difference(image, draw(stock, "a fox", seed, (side, side), 2)) <= 1


def test_others_step_while_one_encodes_and_decodes(tiny):
    [alone], (_, [_, beside]) = (
        run(tiny("sd"), [(0, "", wish(30))])[1],
        run(tiny("sd"), [(15, "", wish(1, 128)), (0, "", wish(30))]),
    )
    assert beside == alone


def test_others_step_while_an_adapter_is_read(tiny, adapter, tmp_path, monkeypatch):
    is_due, read = threading.Event(), LoadedAdapters._read
    monkeypatch.setattr(LoadedAdapters, "_read", lambda *args: is_due.wait(60) and read(*args))
    loras, inked = str(adapter_folder(tmp_path / "loras", ink=adapter("sd"))), wish(3, adapters=[AdapterChoice("ink")])
    wishes = [(0, "", inked), (0, "", wish(3)), (1, "", inked)]
    results, ends = run(
        tiny("sd"), wishes, loras=loras, on_round=lambda number: number > 100 and is_due.set(), cancels=(5, 0)
    )
    assert (ends[0], ends[1] < 100 < ends[2]) == (None, True)
    assert difference(results[2][0], draw(load_stock(tiny("sd"), [(adapter("sd"), 1)]), "a fox")) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "split"), [("flux", "tensor=2"), *exhaustive(("sd", "stages=2"), ("sana", "cfg=2"))]
)
def test_the_ranks_of_a_split_pause_together(family, split, tiny):
    wishes = [(0, "", wish(2, 64)), (0, "", wish(12, 32, 2)), (1, "", wish(2))]
    results, _ = on_ranks(2, functools.partial(run, tiny(family), wishes, split, cancels=(3, 2)))[0]
    stock = load_stock(tiny(family))
    assert difference(results[0][0], draw(stock, "a fox", 1, (64, 64), 2)) <= 1
    assert difference(results[1][0], draw(stock, "a fox", 2, steps=12)) <= 1
    assert results[2] is None
