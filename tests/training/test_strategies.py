"""One run, however it is executed. The reference is a single process."""

import functools

import pytest
import torch

from support import jobs
from support.marks import exhaustive
from support.ranks import on_ranks
from support.runs import EVERYTHING, SMALL, losses, metrics, train, train_on, weights
from support.stock import difference

pytestmark = pytest.mark.slow
ENGINES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
WATCHED = {
    "steps": 3,
    "validation": {"count": 1, "every": 2},
    "sample": {"every": 2, "prompts": ["a", "b", "c"], "steps": 1},
}
LONG = ", ".join(f"tag {number}" for number in range(20))
CASES = {
    # The last layer of each of SDXL's first text encoder gets no gradient.
    "sdxl-lora": ("sdxl", {"lora": {"rank": 3, "targets": ["attn2.to_v"], "text_encoder": True}} | WATCHED),
    "sana-full": ("sana", {"method": "full", "lr": 1e-3, "gradient_checkpointing": True}),
    "sd-lokr": (
        "sd",
        WATCHED
        | {"method": "lokr", "noise_offset": 0.1, "data": {"max_tokens": 150, "shuffle_tags": True, "trigger": LONG}}
        | {"lora": {"rank": 1, "targets": ["attn2.to_v", "conv2"], "text_encoder": True, "text_encoder_lr": 1e-3}},
    ),
    "sd-prodigy": ("sd", {"optimizer": {"name": "prodigy", "args": {"d0": 1e-3}}, "lr": 1}),
    "sd-schedulefree": ("sd", WATCHED | {"optimizer": {"name": "adamw-schedulefree"}, "ema": {"decay": None}}),
    "flux-dora": ("flux", {"method": "dora", "steps": 2}),
    **{f"{name}-lora": (name, {"steps": 2}) for name in ("zimage", "klein", "qwen", "krea")},
}


@pytest.fixture(scope="module")
def single(tiny, photos, tmp_path_factory):
    @functools.cache
    def run(case):
        folder = tmp_path_factory.mktemp("single")
        train(tiny(CASES[case][0]), photos, folder, **EVERYTHING | CASES[case][1])
        return folder

    return run


def assert_same_run(run, reference):
    for key in ("loss", "grad_norm", "validation_loss"):
        ours, theirs = ([row[key] for row in metrics(each) if key in row] for each in (run, reference))
        assert ours == pytest.approx(theirs, rel=1e-3), key
    ours, theirs = (
        torch.cat([each[key].flatten() for key in sorted(each)]) for each in (weights(run), weights(reference))
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()
    for path in reference.glob("samples/*.png"):
        assert difference(path, run / "samples" / path.name) <= 2


@pytest.mark.parametrize(
    ("case", "engine"),
    [
        *(("sdxl-lora", engine) for engine in ("ddp", "zero3")),
        *exhaustive(("sdxl-lora", "fsdp"), ("sdxl-lora", "zero1"), ("sdxl-lora", "zero2")),
        *exhaustive(("zimage-lora", "fsdp"), ("klein-lora", "zero3"), ("qwen-lora", "ddp"), ("krea-lora", "zero2")),
        ("flux-dora", "fsdp"),
        *exhaustive(("sd-prodigy", "ddp"), ("sd-schedulefree", "ddp")),
        *exhaustive(("flux-dora", "zero3"), *(("sana-full", engine) for engine in ENGINES)),
    ],
)
def test_two_ranks_run_as_one(case, engine, single, tiny, photos, tmp_path):
    name, settings = CASES[case]
    train_on(2, tiny(name), photos, tmp_path, **EVERYTHING | settings, parallel=engine, micro_batch_size=1)
    assert {(row["parallel"], row["ranks"]) for row in metrics(tmp_path)} == {(engine, 2)}
    assert_same_run(tmp_path, single(case))


@pytest.mark.exhaustive
def test_a_lokr_with_two_rates_and_long_captions_goes_on_under_any_engine(single, tiny, photos, tmp_path):
    for steps, engine in enumerate(("fsdp", "zero3", "zero2"), 1):
        train_on(
            2, tiny("sd"), photos, tmp_path, **EVERYTHING | CASES["sd-lokr"][1] | {"steps": steps}, parallel=engine
        )
    assert losses(tmp_path) == pytest.approx(losses(single("sd-lokr")), rel=1e-3)
    torch.testing.assert_close(weights(tmp_path), weights(single("sd-lokr")), atol=1e-3, rtol=0)


@pytest.mark.exhaustive
def test_a_run_goes_on_under_any_engine_and_rank_count(single, tiny, photos, tmp_path):
    name, settings = CASES[case := "sana-full"]
    legs = [("fsdp", 3), ("zero3", 3), ("ddp", 1), ("zero2", 2), ("zero1", 1), ("fsdp", 1)]
    for steps, (engine, ranks) in enumerate(legs, 1):
        train_on(ranks, tiny(name), photos, tmp_path, **EVERYTHING | settings | {"steps": steps}, parallel=engine)
    assert [(row["parallel"], row["ranks"]) for row in metrics(tmp_path)] == legs
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in metrics(tmp_path)] == pytest.approx(
            [row[key] for row in metrics(single(case))], rel=1e-3
        )
    torch.testing.assert_close(weights(tmp_path), weights(single(case)), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("engine", "dtype"),
    [("zero2", "fp16"), *exhaustive(("ddp", "fp16"), ("fsdp", "bf16"), ("zero1", "bf16"), ("zero3", "fp16"))],
)
@pytest.mark.exhaustive
def test_engines_in_half_types(engine, dtype, tiny, photos, tmp_path):
    settings = {"dtype": dtype, "lr": 1e-3, "micro_batch_size": 1, "steps": 2, "lora": {"targets": ["attn2.to_v"]}}
    train(tiny("sd"), photos, tmp_path / "one", **settings)
    train_on(2, tiny("sd"), photos, tmp_path / "two", parallel=engine, **settings)
    for key in ("loss", "grad_norm"):
        one, two = ([row[key] for row in metrics(tmp_path / run)] for run in ("one", "two"))
        assert two == pytest.approx(one, rel=0.03)
    assert all(tensor.dtype == torch.float32 for tensor in weights(tmp_path / "two").values())


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
@pytest.mark.exhaustive
def test_no_rank_holds_the_whole_denoiser_while_loading(engine, tiny, photos, tmp_path):
    settings = SMALL | {"steps": 1, "lora": {"targets": ["attn1.to_q"]}, "parallel": engine}
    shares = on_ranks(3, functools.partial(jobs.train_counting_weights, tiny("sana"), photos, tmp_path, **settings))
    assert max(shares) < 0.55


@pytest.mark.exhaustive
def test_machines_need_not_share_a_disk(tiny, photos, tmp_path):
    train(tiny("sd"), photos, tmp_path / "one")
    for steps in (2, 4):
        settings = SMALL | {"steps": steps}
        on_ranks(2, functools.partial(jobs.train_with_own_disk, tiny("sd"), photos, tmp_path, **settings))
    assert losses(tmp_path / "machine0" / "run") == pytest.approx(losses(tmp_path / "one"), rel=1e-3)
    assert not (tmp_path / "machine1" / "run").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "zero3"])
@pytest.mark.parametrize("name", ["zimage", "klein", "qwen", "krea"])
def test_the_later_families_train_alike_on_two_ranks(name, parallel, single, tiny, photos, tmp_path):
    train_on(2, tiny(name), photos, tmp_path, **EVERYTHING | CASES[f"{name}-lora"][1], parallel=parallel)
    assert_same_run(tmp_path, single(f"{name}-lora"))
