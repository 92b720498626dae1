"""Jobs on a simulated accelerator that is too small for them, against stock diffusers and the CPU."""

import functools

import pytest
import torch

from diffloom.loras.choice import AdapterChoice
from diffloom.options import Split
from diffloom.serving.requests.validation import ClientRequest
from support import fitting, jobs
from support.datasets import blotches
from support.marks import matrix, sampled
from support.npu import on_npus
from support.ranks import RankFailure
from support.runs import SMALL, assert_identical, losses, train, weights
from support.servers import adapter_folder
from support.stock import (
    GUIDED_IN_TWO_CALLS,
    PROMPTS,
    denoiser_of,
    difference,
    draw,
    draw_all,
    load_stock,
    write_stock_adapter,
)

pytestmark = pytest.mark.slow
REQUEST = {"prompts": [{"text": text} for text in PROMPTS], "size": "32", "steps": 2, "seed": 1}


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    @functools.cache
    def folder(family):
        fitting.save_wide_pipeline(family, path := tmp_path_factory.mktemp(family))
        return path

    return folder


@pytest.fixture
def photo(tmp_path):
    (folder := tmp_path / "photo").mkdir()
    blotches((32, 32), 0).save(folder / "fox.png")
    (folder / "fox.txt").write_text("a fox")
    return folder


@sampled("sd", "flux", "zimage")
@pytest.mark.exhaustive
def test_a_job_stays_within_the_memory_that_it_finds(family, wide, tmp_path):
    jobs_run = on_npus(1, fitting.generate_within, wide(family), tmp_path, {"dtype": "fp32"}, REQUEST, (0.5, 1))[0]
    stock = load_stock(wide(family))
    expected = [draw(stock, prompt, 1 + index, steps=2) for index, prompt in enumerate(PROMPTS)]
    for job in jobs_run:
        assert job["peak"] <= job["plan"]["peak_bytes"][0] <= job["budget"]
        assert job["streamed"] == job["plan"]["moved_bytes"]
        assert max(map(difference, (each["path"] for each in job["result"]["images"]), expected)) <= 1
        assert any(line.startswith("the planner chose") for line in job["said"])
    tight, ample = jobs_run
    assert (ample["streamed"], ample["result"]["settings"]["offload"]) == (0, False)
    assert ample["peak"] > tight["peak"]
    runs = 2 if family in GUIDED_IN_TWO_CALLS else 1
    assert 0 < tight["plan"]["streamed_bytes"] < runs * sum(each.nbytes for each in denoiser_of(stock).parameters())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("flux", {"quantize": "fp8", "quantize_text": True}), ("sd", {"split": "tensor=2"})),
        *matrix(("sana", {"split": "stages=2"}), ("flux", {"split": "sequence=2"}), ("sdxl", {"quantize": "int8"})),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_streaming_combines(name, options, wide, tmp_path):
    options = options | {"dtype": "fp32", "lora": write_stock_adapter(wide(name), tmp_path / "adapter")}
    request, ranks = REQUEST | {"prompts": REQUEST["prompts"][:1]}, Split.parse(options.get("split")).ranks
    work = fitting.generate_within, wide(name), tmp_path, options, request, (0.3, 1)
    by_rank = on_npus(ranks, *work, traits={"products": ("int8", "fp8")})
    assert all(job["peak"] <= job["budget"] for own in by_rank for job in own)
    tight, ample = by_rank[0]
    assert tight["streamed"] == tight["plan"]["moved_bytes"] > 0 == ample["streamed"]
    assert difference(*(job["result"]["images"][0]["path"] for job in (tight, ample))) == 0
    expected = draw(load_stock(wide(name), [(options["lora"], 1)]), steps=2)
    assert difference(tight["result"]["images"][0]["path"], expected) <= (24 if "quantize" in options else 1)


@pytest.mark.parametrize("options", [{}, *matrix(({"offload": True, "quantize": "int8"},))], ids=str)
@pytest.mark.exhaustive
def test_no_step_waits_for_the_host(family, options, tiny, adapter):
    """The first may send tables of positions. In it, Krea 2 and Chroma read each branch's mask."""
    runs = 2 if family in GUIDED_IN_TWO_CALLS else 1
    counts = on_npus(1, fitting.count_by_step, tiny(family), lora=adapter(family), **options)[0]
    assert counts[runs:] == [(0, 0)] * 2 * runs
    assert [reads for reads, _ in counts[:runs]] == [family in ("krea", "chroma")] * runs


def test_the_device_notices_a_step_that_does(tiny):
    assert on_npus(1, fitting.count_by_step, tiny("sana"), step_cache=0.1)[0][-1][0] > 0


@pytest.mark.parametrize(
    "name", ["flux", *matrix(("sd",), ("sdxl",), ("sana",), ("zimage",), ("klein",), ("qwen",), ("krea",))]
)
def test_replayed_and_streamed_blocks_with_adapters_by_row(name, tiny, adapter):
    variants = [{"engine": "compile"}, {"engine": "compile", "offload": True}]
    (replayed, replays), (streamed, streamed_replays) = on_npus(
        1, fitting.draw_each, tiny(name), variants, adapter(name)
    )[0]
    # Z-Image and Krea 2 run these rows apart.
    assert replays == streamed_replays == {"klein": 6, "zimage": 12, "krea": 12, "qwen": 6}.get(name, 3)
    for row, scale in enumerate((1, 0.5)):
        expected = draw_all(load_stock(tiny(name), [(adapter(name), scale)]), 2, steps=4)[row]
        assert max(difference(each[row], expected) for each in (replayed, streamed)) <= 1


@sampled("sd", among=("sd", "qwen", "zimage", "krea"))
@pytest.mark.exhaustive
def test_a_server_replays_with_mixed_adapters_and_changing_batches(family, tiny, adapter, tmp_path):
    folder = adapter_folder(tmp_path / "loras", ink=adapter(family), oil=adapter(family, seed=1, dora=family == "sd"))
    # The last two draw alone in turn, with one graph and two scales.
    cases = [(4, [("ink", 0.7)]), (6, []), (8, [("oil", 0.5)]), (14, [("ink", -0.4)]), (20, [("ink", 1)])]
    settings = [{"seed": seed, "steps": steps, "size": "32x32"} for seed, (steps, _) in enumerate(cases)]
    wishes = [
        ClientRequest("a red fox", own, [AdapterChoice(*each) for each in adapters])
        for own, (_, adapters) in zip(settings, cases, strict=True)
    ]
    for images, replays in on_npus(1, fitting.serve_with_graphs, tiny(family), str(folder), wishes)[0]:
        assert replays >= 10
        for seed, (image, (steps, adapters)) in enumerate(zip(images, cases, strict=True)):
            stock = load_stock(tiny(family), [(folder / f"{name}.safetensors", scale) for name, scale in adapters])
            assert difference(image, draw(stock, seed=seed, steps=steps)) <= 1


def test_a_host_that_refuses_to_pin_gives_the_same_image(tiny, tmp_path):
    path, said = on_npus(1, fitting.generate_with_little_pinning, tiny("flux"), tmp_path, REQUEST)[0]
    assert any("refuses to pin" in line for line in said)
    assert difference(path, draw(load_stock(tiny("flux")), steps=2)) <= 1


def test_offloading_that_nobody_asked_for_breaks_no_method(wide, tmp_path):
    adapter = write_stock_adapter(wide("sd"), tmp_path)
    was_offloaded, stored, image = on_npus(1, fitting.fuse_after_offloading, wide("sd"), adapter)[0]
    assert was_offloaded
    torch.testing.assert_close(stored, dict(load_stock(wide("sd")).unet.state_dict()), rtol=0, atol=0)
    assert difference(image, draw(load_stock(wide("sd"), [(adapter, 1)]))) <= 1


def test_a_full_host_leaves_weights_on_disk(tiny, tmp_path):
    path, pinned, said = on_npus(1, fitting.generate_with_a_full_host, tiny("flux"), tmp_path, REQUEST)[0]
    assert pinned == 0
    assert any("read from disk" in line for line in said)
    assert difference(path, draw(load_stock(tiny("flux")), steps=2)) <= 1


def test_fp8_needs_the_hardware(tiny, tmp_path):
    with pytest.raises(RankFailure, match=r"cannot multiply in fp8.*`quantize` int8"):
        on_npus(1, jobs.generate, tiny("sd"), tmp_path, {"quantize": "fp8"}, REQUEST)


def test_a_decoder_that_runs_out_of_memory_is_explained(tiny, tmp_path):
    with pytest.raises(RankFailure, match=r"DiffloomError: memory ran out on npu.*VAE tiling"):
        on_npus(1, fitting.decode_without_room, tiny("sana"), tmp_path)


@pytest.mark.parametrize("more", [{}, *matrix(({"quantize": "int8"},), ({"method": "dora"},))], ids=str)
@sampled("sana", "flux", "qwen")
@pytest.mark.exhaustive
def test_a_run_stays_within_the_memory_that_it_finds(family, more, wide, photo, tmp_path):
    settings = SMALL | {"steps": 2, "batch_size": 1, "lora": {"rank": 2}, **more}
    train(wide(family), photo, tmp_path / "cpu", **settings)
    (run,) = on_npus(1, fitting.train_within, wide(family), photo, tmp_path, settings | {"device": "npu"}, [0.005])[0]
    assert (run["plan"]["gradient_checkpointing"], run["plan"]["offload"]) == (True, True)
    assert run["peak"] <= run["plan"]["peak_bytes"][0] <= run["budget"]
    assert run["streamed"] == pytest.approx(2 * run["plan"]["streamed_bytes"], rel=0.05)
    assert losses(tmp_path / "0.005") == pytest.approx(losses(tmp_path / "cpu"), rel=1e-3)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.exhaustive
def test_two_ranks_train_and_resume(parallel, tiny, photos, tmp_path):
    settings = SMALL | {"steps": 2, "lora": {"targets": ["to_v"]}, "ema": {"decay": 0.5}, "lr": 1e-3}
    on_device = {"device": "npu", "parallel": parallel}
    on_npus(2, jobs.train_in_two_legs, tiny("sana"), photos, tmp_path / "npu", **settings | on_device)
    train(tiny("sana"), photos, tmp_path / "cpu", **settings)
    assert losses(tmp_path / "npu") == pytest.approx(losses(tmp_path / "cpu"), rel=1e-4)
    torch.testing.assert_close(weights(tmp_path / "npu"), weights(tmp_path / "cpu"), atol=1e-4, rtol=1e-3)


def test_deterministic_resumes_exactly_where_kernels_vary(tiny, photo, tmp_path):
    settings = SMALL | {"steps": 2, "batch_size": 1, "device": "npu"}
    work = fitting.train_with_and_without_a_break, tiny("sana"), photo, tmp_path
    assert on_npus(1, *work, traits={"is_erratic": True}, **settings) == [False]
    assert_identical(tmp_path / "resumed-True", tmp_path / "unbroken-True")
    with pytest.raises(AssertionError):
        assert_identical(tmp_path / "resumed-False", tmp_path / "unbroken-False")
