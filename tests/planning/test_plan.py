import functools
import sys

import published
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import diffloom
from diffloom.assembly.model import Model
from diffloom.io.amounts import parse_amount
from diffloom.options import ModelChoice
from diffloom.planning.profile import ModelProfile
from support import jobs
from support.commands import invoke, refusal, succeed
from support.marks import sampled
from support.ranks import on_ranks
from support.runs import losses, train
from support.stock import PROMPTS, SIZES, denoiser_of, difference, draw, load_stock


@pytest.fixture(scope="module")
def flux_dev(tmp_path_factory):
    """Configs without any weights."""
    folder = tmp_path_factory.mktemp("flux")
    published.save("flux-full", folder, weights=False)
    return folder


def by_options(result):
    return {plan["options"].removeprefix("--split "): plan for plan in result["plans"]}


@pytest.mark.slow
def test_flux_on_two_cards_that_this_machine_lacks(flux_dev):
    command = "plan", flux_dev, "--device=cuda", "--dtype=bf16", "--devices=2", "--max-memory=80GB"
    result = succeed(*command)
    plans = by_options(result)
    assert len(result["peak_bytes"]) == 2
    assert result["split"]["tensor"] * result["split"]["sequence"] == 2
    # The denoiser alone is 23.8 GB in bf16.
    assert plans["data=2"]["peak_bytes"][1] > 23.8e9 > plans["tensor=2"]["peak_bytes"][0]
    assert plans["stages=2"]["peak_bytes"][1] < 16e9
    assert plans["stages=2"]["seconds"] >= plans["data=2"]["seconds"] > 1.3 * plans["tensor=2"]["seconds"]
    assert succeed(*command, "--link=0.5")["split"]["data"] == 2


def test_counted_work_is_torchs_count(family, tiny, monkeypatch):
    stock, profile = load_stock(tiny(family)), ModelProfile(Model.open(ModelChoice(str(tiny(family)))))
    call = published.first_denoiser_call(stock, denoiser_of(stock), 32, guided=family != "zimage")
    if family in ("zimage", "qwen", "krea", "chroma"):  # The planner cannot know the prompt's length.
        text = call[0][2][0][None] if family == "zimage" else call[1]["encoder_hidden_states"]
        monkeypatch.setattr(sys.modules[profile.family.denoiser.blank_call.__module__], "_TEXT_TOKENS", text.shape[1])
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        rows = len(denoiser_of(stock)(*call[0], **call[1])[0])
    counted = counter.get_flop_counts()["Global"]
    in_layers = sum(counted.get(getattr(torch.ops.aten, name), 0) for name in ("mm", "addmm", "convolution"))
    assert profile.denoising(32, 32).work.total() * rows == in_layers


@pytest.mark.slow
@pytest.mark.parametrize(("name", "split"), [("sd", "tensor=2"), ("flux", "sequence=2")])
def test_traffic_is_what_ranks_send(name, split, tiny):
    sent = sum(on_ranks(2, functools.partial(jobs.bytes_of_a_step, tiny(name), split)))
    planned = succeed("plan", tiny(name), f"--split={split}", "--size=64", "--dtype=fp32")["traffic_bytes"]
    assert planned == pytest.approx(sent, rel=0.1)


def test_a_budget_turns_offloading_on_but_never_tiling(tiny, tmp_path):
    options = "--size=32", "--dtype=fp32"
    budget = f"--max-memory={succeed('plan', tiny('sana'), *options)['peak_bytes'][0] - 1}"
    result = invoke("generate", tiny("sana"), "a red fox", "-o", tmp_path, "--seed=1", "--steps=3", *options, budget)
    assert "the planner chose --split none --offload" in result.stderr
    assert difference(tmp_path / "00000.png", draw(load_stock(tiny("sana")))) <= 1

    large = "--size=2048", "--dtype=bf16"
    message = refusal("generate", tiny("flux"), "a fox", "-o", tmp_path, *large, "--max-memory=800MiB")
    assert "nothing fits in 800MiB" in message
    assert "--vae-tiling" in message
    least = message.split("needs at least ")[1].split()[0]
    assert succeed("plan", tiny("flux"), *large, f"--max-memory={least}")["plans"]


def test_an_offloaded_encoder_takes_the_prompts_together(tiny, tmp_path, monkeypatch):
    rows, forward = [], transformers.T5EncoderModel.forward
    monkeypatch.setattr(
        transformers.T5EncoderModel,
        "forward",
        lambda self, ids, **more: rows.append(len(ids)) or forward(self, ids, **more),
    )
    options = "--size=32", "--steps=3", "--seed=1", "--dtype=fp32", "--offload"
    succeed("generate", tiny("flux"), *PROMPTS, "-o", tmp_path, *options)
    assert rows == [3]
    assert difference(tmp_path / "00002.png", draw(load_stock(tiny("flux")), PROMPTS[2], 3)) <= 1


@sampled("sd", "flux", among=("sana", "zimage", "krea"))
def test_a_run_offloads_to_disk_with_the_same_losses(family, tiny, photos, tmp_path):
    for offload in (False, True):
        train(tiny(family), photos, tmp_path / str(offload), steps=2, offload=offload)
    assert losses(tmp_path / "True") == pytest.approx(losses(tmp_path / "False"), rel=1e-5)


def test_a_run_that_cannot_fit_is_refused_before_any_work(tiny, photos, tmp_path):
    assert "nothing fits in 100MiB" in refusal("train", tiny("sd"), photos, "-o", tmp_path / "run", "max_memory=100MiB")
    assert not [*tmp_path.glob("run/*"), *tmp_path.glob("cache/encodings*")]


def test_load_follows_a_budget(tiny):
    with pytest.raises(diffloom.InputError, match="nothing fits"):
        diffloom.load(tiny("sd"), max_memory="1MiB")


@pytest.mark.slow
def test_ranks_without_a_split_follow_the_planner(tiny, tmp_path):
    request = {"prompts": [{"text": "a red fox"}], "size": "40x24", "steps": 3, "seed": 1, "count": 2}
    result = on_ranks(2, functools.partial(jobs.generate, tiny("sd"), tmp_path, {"dtype": "fp32"}, request))[0]
    assert result["settings"]["split"] == "data=2"
    assert difference(tmp_path / "00000.png", draw(load_stock(tiny("sd")), size=SIZES["sd"])) <= 1


def test_a_job_that_the_system_would_kill_is_warned_first(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("diffloom.planning.hardware.free_memory", lambda device, sharing: 1 << 20)
    result = invoke("generate", tiny("sana"), "a fox", "-o", tmp_path, "--steps=1")
    assert result.exit_code == 0
    assert "memory may run out, since the job has only 1MiB" in result.stderr


def test_running_out_of_memory_says_what_would_fit(tiny, photos, tmp_path, monkeypatch):
    def allocate_too_much(*args, **kwargs):
        torch.empty(1 << 60, dtype=torch.uint8)

    monkeypatch.setattr("diffloom.generation.job.generate_images", allocate_too_much)
    result = invoke("generate", tiny("sd"), "a fox", "-o", tmp_path / "out", "--size=4096", "--dtype=fp32")
    assert result.exit_code == 1
    assert "memory ran out on cpu" in result.stderr
    assert "--size 2048x2048" in result.stderr

    monkeypatch.setattr("diffloom.training.steps.Stepper.train", allocate_too_much)
    result = invoke("train", tiny("sd"), photos, "-o", tmp_path / "run", "resolution=32")
    assert result.exit_code == 1
    assert "gradient_checkpointing=true" in result.stderr


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("12GB", 12e9),
        ("12GiB", 12 << 30),
        (" 1.5 gib ", 3 << 29),
        ("12G", 12 << 30),
        ("500Mi", 500 << 20),
        (2**33, 2**33),
    ],
)
def test_amounts(text, amount):
    assert parse_amount(text) == amount


@pytest.mark.parametrize("text", ["12", "0GB", "-1GB", "1,5GB", "GB", "12 apples", "nan", "", "1e400GB"])
def test_what_is_no_amount_is_refused(text):
    with pytest.raises(diffloom.InputError, match="12GiB"):
        parse_amount(text)
