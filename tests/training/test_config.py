from pathlib import Path

import pytest

from diffloom import InputError
from diffloom.training.config import parse_overrides, read_settings


def test_overrides_beat_the_file(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_bytes("lr: 1e-4\r\nsteps: 1e3\r\nlora:\r\n  rank: 4\r\n  alpha: 2\r\nsample:\r\n".encode("utf-16"))
    words = [
        "lora.rank=8",
        "optimizer.args.eps=1e-6",
        "tracking.to=[wandb]",
        "lora.targets=to_q,to_v",
        "resolution=null",
    ]
    settings = read_settings(file, parse_overrides(words))
    assert (settings.lr, settings.steps, settings.lora.rank, settings.lora.alpha) == (1e-4, 1000, 8, 2)
    assert (settings.optimizer.args, settings.tracking.to) == ({"eps": 1e-6}, ["wandb"])
    assert settings.lora.targets == ["to_q", "to_v"]


@pytest.mark.parametrize("text", ["a photo: of sks, #1", "${oc.env:HOME}", "${", "???", "007", "no", r"a \${x}"])
def test_prompts_stay_text(text):
    settings = read_settings(None, parse_overrides([f"data.prompt={text}", f"sample.prompts={text}"]))
    assert (settings.data.prompt, settings.sample.prompts) == (text, [text])


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("lora.rnak=4", "nearest known one is lora.rank"),
        ("rank=4", "nearest known one is lora.rank"),
        ("lora=4", "is a section"),
        ("steps=many", "steps is 'many'; give a whole number"),
        ("steps=0", "steps is 0"),
        ("lr=.nan", "lr is nan"),
        ("lr=${steps}", "give a number"),
        ("dtype=fp8", "unknown dtype 'fp8'"),
        ("steps", "write key=value"),
        ("sample.prompts=[a: b]", "list of texts"),
        ("sample.every=5", "needs sample.prompts"),
        ("version=2", "version is 2"),
    ],
)
def test_bad_settings_are_named(word, message):
    with pytest.raises(InputError, match=message):
        read_settings(None, parse_overrides([word]))


@pytest.mark.parametrize("content", ["- steps", "steps: [1", "just words", "steps: 1\nsteps: 2"])
def test_bad_files_are_named(content, tmp_path):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(InputError, match=r"bad\.yaml"):
        read_settings(tmp_path / "bad.yaml", {})


@pytest.mark.exhaustive
def test_each_familys_example_trains(family, tiny, photos, tmp_path):
    from support.runs import metrics, train

    example = Path(__file__).parents[2] / "examples" / f"{family}.yaml"
    train(tiny(family), photos, tmp_path, config=example, steps=1, sample={"steps": 2})
    assert metrics(tmp_path)[0]["lr"] < 1e-2, "the example's warm-up applies"


def test_text_that_looks_like_a_number_stays_as_typed(tmp_path):
    (tmp_path / "a.yaml").write_text("data:\n  prompt: 007\nsample:\n  prompts: [12:30, 1.10, no, \ufdd0]\n")
    settings = read_settings(tmp_path / "a.yaml", {})
    assert (settings.data.prompt, settings.sample.prompts) == ("007", ["12:30", "1.10", "no", "\ufdd0"])
    assert read_settings(None, parse_overrides(["sample.prompts=[1.10, no]"])).sample.prompts == ["1.10", "no"]


def test_an_empty_sample_prompt():
    assert read_settings(None, parse_overrides(["sample.prompts=['', a]"])).sample.prompts == ["", "a"]
