from pathlib import Path

import pytest

from diffloom import InputError
from diffloom.training.config import parse_overrides, read_settings, to_yaml
from diffloom.training.settings import settings_class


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
        ("dtype=fp8", "dtype is 'fp8'; choose from auto"),
        ("steps", "write key=value"),
        ("sample.prompts=[a: b]", "list of texts"),
        ("sample.every=5", "needs sample.prompts"),
        ("version=3", "format version 3"),
        ("steps=true", "steps is True"),
        ("steps=1e12", "give a number up to"),
        ("prior.own={flip: maybe}", "prior.own is 'maybe'; give true or false"),
        ("objective=nonsense", "choose from denoising, distillation"),
        ("critic.updates=2", "run `diffloom distill`"),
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


def test_a_bad_value_in_a_file_names_the_file(tmp_path):
    (tmp_path / "a.yaml").write_text("lora: {rank: 0}")
    with pytest.raises(InputError, match=r"lora\.rank in .*a\.yaml is 0; give a number from 1 to 4096"):
        read_settings(tmp_path / "a.yaml", {"steps": 5})


def test_shorthands_and_mappings_from_several_sources(tmp_path):
    (tmp_path / "a.yaml").write_text("lora: {ranks: {a: 1}}\noptimizer: {args: {eps: 1}}\ncritic: {updates: 1}")
    words = ["lora.ranks={b: 2}", "data.frames=1,33", "checkpoint.keep=true", "checkpoint.keep_adapters=false"]
    from_python = {"optimizer.args.betas": (0, 1), "lora": {"init": Path("a")}, "publish.step": 5}
    settings = read_settings(tmp_path / "a.yaml", parse_overrides(words) | from_python)
    assert (settings.lora.ranks, settings.optimizer.args) == ({"a": 1, "b": 2}, {"eps": 1, "betas": [0, 1]})
    assert (settings.checkpoint.keep, settings.checkpoint.keep_adapters) == ("all", 0)
    assert (settings.data.frames, settings.lora.init, settings.publish.step) == ([1, 33], "a", "5")


def test_an_optimizer_takes_any_number_also_from_a_stored_config(tmp_path):
    settings = read_settings(None, parse_overrides(["optimizer.args={growth_rate: .inf, horizon: 10000000000}"]))
    (tmp_path / "config.yaml").write_text(to_yaml(settings.flat()))
    assert read_settings(tmp_path / "config.yaml", {}).optimizer.args == {
        "growth_rate": float("inf"),
        "horizon": 10**10,
    }


def test_a_default_that_is_filled_in_later_does_not_count_as_given():
    settings = read_settings(None, {"lora.rank": 4}).with_values({"lora.alpha": 2, "steps": 3})
    assert [settings.was_given(key) for key in ("lora.rank", "lora.alpha", "steps")] == [True, False, False]


def test_the_json_schema_has_what_a_form_needs():
    schema = settings_class("distillation").model_json_schema()
    steps = schema["$defs"]["Student"]["properties"]["steps"]
    assert {"minimum": 1, "maximum": 8, "default": 4, "fixed_on_resuming": True}.items() <= steps.items()
    assert "Denoising steps" in steps["description"]
    assert "fsdp" in schema["properties"]["parallel"]["enum"]
    assert schema["properties"]["objective"]["enum"] == ["denoising", "distillation"]
    assert "noise" not in schema["properties"]


def test_an_empty_sample_prompt():
    assert read_settings(None, parse_overrides(["sample.prompts=['', a]"])).sample.prompts == ["", "a"]
