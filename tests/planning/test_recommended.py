"""`plan --card`, and that what `plan` recommends is what the job then does."""

import re
import shlex

import pytest

from diffloom.io.amounts import exact_amount, parse_amount
from diffloom.planning.gpus import GPUS
from support.commands import invoke, refusal, succeed
from support.fitting import save_wide_pipeline


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    save_wide_pipeline("flux", folder := tmp_path_factory.mktemp("wide"))
    return folder


def test_help_lists_the_cards():
    assert {line.split()[0] for line in invoke("plan", "--card", "help").stdout.splitlines()[1:]} == GPUS.keys()


def test_a_card_brings_its_abilities(tiny):
    old, new = (succeed("plan", tiny("sd"), "--card", each)["hardware"] for each in ("T4", "GeForce RTX 4090"))
    assert (old["dtype"], old["products"], old["compiles"]) == ("fp16", [], False)
    assert (new["dtype"], new["products"], new["compiles"]) == ("bf16", ["int8", "fp8"], True)
    assert 0.9 * 24 * 2**30 < new["memory"] < 0.95 * 24 * 2**30
    assert old["speed"] < new["speed"] < 165.2e12


def test_mixed_cards_count_as_the_weakest_of_each_figure(tiny):
    mixed, t4, small = (succeed("plan", tiny("sd"), "--card", each) for each in ("t4,rtx3060", "t4", "rtx3060"))
    assert len(mixed["peak_bytes"]) == 2
    assert mixed["hardware"]["memory"] == small["hardware"]["memory"]
    assert mixed["hardware"]["offload_rate"] == t4["hardware"]["offload_rate"]
    assert mixed["options"].endswith("--dtype fp16")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--card=rtx4099"], "try rtx4090"),
        (["--card="], "is not known"),
        (["--card=t4,t4", "--devices=3"], "2 GPUs for 3 device"),
        (["--card=t4", "--device=cpu"], "leave out --device"),
        (["--card=rtx3090", "--quantize=fp8"], "cannot multiply in fp8"),
        (["--card=rtx3090", "--quantize=fp8"], "use --quantize int8"),
    ],
)
def test_bad_cards_are_refused(words, message, tiny):
    assert message in refusal("plan", tiny("sd"), *words)


@pytest.mark.parametrize("amount", [1, 1536, 7313 << 20, 24 * 10**9, 23 << 30, 12_345_678_901])
def test_a_budget_is_written_exactly(amount):
    assert parse_amount(exact_amount(amount)) == amount


def between(least, most):
    return f"{(max(least['peak_bytes']) + max(most['peak_bytes'])) // 2048}KiB"


def chosen_by(result):
    assert result.exit_code == 0, result.stderr
    return re.search(r"the planner chose (.*), which needs", result.stderr)[1]


def test_generate_follows_the_recommended_line(wide, tmp_path):
    given = "--quantize=int8", "--size=32", "--steps=2", "--dtype=fp32", "--device=cpu"
    budget = between(succeed("plan", wide, *given, "--offload"), succeed("plan", wide, *given))
    plan = succeed("plan", wide, *given, "--max-memory", budget)
    line = shlex.split(plan["options"])
    assert plan["offload"]
    assert succeed("plan", wide, *line) == plan
    done = invoke("generate", wide, "a fox", "-o", tmp_path, *line)
    assert plan["options"].startswith(chosen_by(done))
    assert "--quantize int8" in plan["options"]


@pytest.mark.exhaustive
def test_train_follows_the_recommended_line(wide, photos, tmp_path):
    (config := tmp_path / "my config.yaml").write_text("resolution: 32\n")
    given = "--train", "--config", config, "--quantize=int8", "--steps=1", "dtype=fp32", "device=cpu"
    ends = (succeed("plan", wide, *given, each) for each in ("offload=true", "gradient_checkpointing=true"))
    plan = succeed("plan", wide, *given, f"max_memory={between(*ends)}")
    line = shlex.split(plan["options"])
    assert plan["offload"]
    assert succeed("plan", wide, "--train", *line) == plan
    assert plan["options"].startswith(chosen_by(invoke("train", wide, photos, "-o", tmp_path / "run", *line)))
    assert "quantize: int8" in (tmp_path / "run" / "config.yaml").read_text()
