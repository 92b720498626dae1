"""What a run shows while it trains, what it keeps, and what it tells other people."""

import json
import os
import re
import runpy
import shlex
import shutil
import signal
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from diffloom.cli.settings_help import described_settings
from diffloom.loras.choice import AdapterChoice
from diffloom.training import steps
from diffloom.training.objectives import objective_names
from diffloom.training.settings import settings_class
from support.commands import invoke, refusal, succeed
from support.datasets import blotches, write_photos
from support.runs import ADAPTER, train
from support.stock import difference

DOCS = Path(__file__).parents[2] / "docs"
WORDS = "resolution=32", "dtype=fp32", "lora.rank=2"


def scored(monkeypatch, *values):
    monkeypatch.setattr(steps.Stepper, "validate", lambda self, held_out: values[self._state.step - 1])
    return {"validation": {"count": 1, "every": 1}}


def names_in(folder):
    return sorted(path.name.removeprefix("step-00000").removesuffix(".safetensors") for path in folder.iterdir())


def header_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def test_adapters_outlive_checkpoints_and_the_best_is_saved_and_marked(tiny, photos, tmp_path, monkeypatch):
    settings = scored(monkeypatch, 5, 6, 3, 4, 4, 4, 4, 4) | {"checkpoint": {"every": 2, "keep": 1}}
    train(tiny("sd"), photos, run := tmp_path / "run", steps=6, **settings)
    assert (names_in(run / "adapters"), names_in(run / "checkpoints")) == (["1", "2", "3", "4", "6", "best"], ["6"])
    train(tiny("sd"), photos, tmp_path / "short", steps=3, **settings)
    for path in (
        AdapterChoice.parse(f"{run}@best").path,
        AdapterChoice.parse(f"{run}@3:0.5").path,
        run / "adapters/best.safetensors",
    ):
        assert all(each.equal(load_file(path)[key]) for key, each in load_file(tmp_path / "short" / ADAPTER).items())
    assert "step 6: loss" in (log := next(run.glob("logs/*")).read_text())
    assert "validation loss 4 (best 3 at step 3)" in log
    assert "it has 1, 2, 3, 4, 6" in refusal("generate", tiny("sd"), "a", "--lora", f"{run}@5", "-o", tmp_path)

    train(
        tiny("sd"), photos, run, steps=8, **settings | {"checkpoint": {"every": 1, "keep": "all", "keep_adapters": 1}}
    )
    assert (names_in(run / "adapters"), names_in(run / "checkpoints")) == (["3", "8", "best"], ["6", "7", "8"])
    train(tiny("sd"), photos, run, steps=8, publish={"step": "best", "title": "New"}, **settings)
    assert {header_of(path)["modelspec.title"] for path in (run / ADAPTER, *run.glob("adapters/*"))} == {"New"}
    assert (header_of(run / ADAPTER)["ss_steps"], "weights of step 3" in (run / "README.md").read_text()) == ("3", True)
    shutil.rmtree(run / "checkpoints")
    (run / ADAPTER).unlink()
    assert "overwrite its adapters" in refusal("train", tiny("sd"), photos, "-o", run, *WORDS)


def test_falling_back_loses_no_adapter_and_samples_show_the_average(tiny, photos, tmp_path):
    settings = {"ema": {"decay": 0.9}, "lr": 0.1, "sample": {"prompts": ["a fox"], "every": 2, "steps": 2}}
    train(tiny("sd"), photos, tmp_path, **settings)
    (again,) = succeed(
        "generate", tiny("sd"), "--like", sample := tmp_path / "samples/step-000004-0.png", "-o", tmp_path / "again"
    )["images"]
    assert difference(again["path"], sample) <= 1
    shutil.rmtree(tmp_path / "checkpoints/step-000004")
    train(tiny("sd"), photos, tmp_path, steps=3, **settings)
    assert names_in(tmp_path / "adapters") == ["2", "3", "abandoned-step-000004"]


def test_a_stop_is_no_error_and_leaves_a_summary_and_a_whole_log(tmp_path, monkeypatch):
    data, step = write_photos(tmp_path / "data", [(64, 64)] * 2), steps.Stepper.train
    (data / "0.txt").write_text("a zebraa")
    (data / "gone.txt").write_text("a cat")
    monkeypatch.setattr(
        steps.Stepper, "train", lambda *arguments: os.kill(os.getpid(), signal.SIGINT) or step(*arguments)
    )
    result = invoke(
        "train", "starter", data, "-o", run := tmp_path / "run", *WORDS, "sample.prompts=a fox", "sample.steps=1"
    )
    log = next(run.glob("logs/*")).read_text()
    assert result.exit_code == 130
    for text in (result.stderr, log):
        assert all(each in text for each in ("gone.txt", "unknown word 'zebraa'", "step 1 is saved"))
        assert not re.search(r"\berror\b", text, re.IGNORECASE)
    assert [path.name for path in run.glob("samples/*")] == ["step-000000-0.png"]
    assert Image.open(run / "summary.png").height > 400
    assert f"as in {run}@1" in refusal("generate", "starter", "a", "--lora", run, "-o", tmp_path)


@pytest.mark.parametrize("kind", ["folder", "hub", "starter", "full"])
def test_the_cards_command_and_snippet_draw_the_first_sample(kind, tiny, photos, tmp_path, monkeypatch):
    model = "starter" if kind == "starter" else tiny("sd")
    if kind == "hub":
        cached = tmp_path / "hub/models--someone--base"
        model = shutil.copytree(model, cached / "snapshots" / ("0" * 40))
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text("0" * 40)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    sample = {"prompts": ['a fox\'s ``` "$HOME"'], "steps": 2}
    train(model, photos, run := tmp_path / "run", sample=sample, seed=3, method="full" if kind == "full" else "lora")
    card = ModelCard.load(run / "README.md")
    assert card.data.base_model == ("someone/base" if kind == "hub" else None)
    assert card.data.widget == [{"text": sample["prompts"][0], "output": {"url": "samples/step-000004-0.png"}}]
    command, program = (
        re.search(rf"````{language}\n(.*?)\n````", card.text, re.DOTALL)[1] for language in ("sh", "python")
    )
    monkeypatch.chdir(run)
    monkeypatch.setenv("BASE_MODEL", str(model))
    monkeypatch.setattr(
        "diffloom.device.capabilities.has_fast_matmul", lambda dtype, device: False
    )  # So that auto is fp32.
    succeed(*shlex.split(command.replace('"$BASE_MODEL"', str(model)))[1:])
    exec(program, {})
    for path in ("images/00000.png", "image.png"):
        assert difference(Path(path), Path("samples/step-000004-0.png")) <= 1


def test_the_header_and_the_card_tell_the_history_and_no_path(tiny, adapter, photos, tmp_path):
    private = tmp_path / "private-folder"
    model, prior = shutil.copytree(tiny("sdxl"), private / "base"), shutil.copytree(photos, private / "class")
    start = shutil.copy(adapter("sdxl"), private / "start.safetensors")
    settings = {"lora": {"init": start, "text_encoder": True}, "prior": {"data": prior}, "data": {"trigger": "sks"}}
    settings["sample"], run = {"prompts": ["a"], "steps": 1}, private / "ink"
    for count, lr in ((1, 0.01), (2, 0.002), (2, 0.5)):  # The last start trains nothing.
        train(model, photos, run, steps=count, lr=lr, publish={"title": f"Ink {count}"}, **settings)
    succeed("export", "lora", f"{run}@2", "--model", model, "--format=kohya", "-o", run / "kohya.safetensors")
    header, card = header_of(run / ADAPTER), (run / "README.md").read_text()
    assert (run / ADAPTER).read_bytes() == (run / "adapters/step-000002.safetensors").read_bytes()
    assert header.items() - header_of(run / "kohya.safetensors").items() == {
        ("diffloom_alpha_scales", '{"usual": 0.5, "others": {}}')
    }
    shown = [header[f"modelspec.{key}"] for key in ("architecture", "title", "trigger_phrase", "resolution")]
    assert shown == ["stable-diffusion-xl-v1-base/lora", "Ink 2", "sks", "32x32"]
    about = json.loads(header["diffloom"])
    assert (about["base_model"], about["step"], about["settings"]["lr"]) == ("base", 2, 0.002)
    assert header_of(run / "adapters/step-000001.safetensors")["ss_learning_rate"] == "0.01"
    assert all(
        each in card
        for each in ("# Ink 2", "`sks`", "\nlr=0.002\n", "After step 1, `lr` changed from `0.01` to `0.002`")
    )
    assert "0.5" not in card
    for path in (run / "README.md", *run.glob("*.safetensors"), *run.glob("adapters/*"), *run.glob("samples/*")):
        assert b"private-folder" not in path.read_bytes()


def test_other_trainers_names_are_answered_with_ours(tiny, photos, tmp_path):
    (tmp_path / "mixed.yaml").write_text("steps: 9\nshuffle_caption: true\n")
    for word, answer in {
        "network_dim=8": "for network_dim use lora.rank",
        "--max_train_steps=9": "for max_train_steps use steps",
        "resolution=512,512": "give a whole number",
        "--steps=9": "write steps=VALUE",
        f"--config={tmp_path}/mixed.yaml": "for shuffle_caption use data.shuffle_tags",
    }.items():
        assert answer in refusal("train", tiny("sd"), photos, "-o", tmp_path / "run", word)


def test_the_help_lists_each_setting():
    for command, objective in (("train", "denoising"), ("distill", "distillation")):
        shown = "".join(invoke(command, "--help").stdout.split())
        for row in (row for rows in described_settings(objective).values() for row in rows):
            assert f"{row.key}{row.mark}{row.meaning}.[{row.default}]".replace(" ", "") in shown


def test_the_page_of_settings_is_current():
    page = (DOCS / "settings.md").read_text()
    with_tables = runpy.run_path(DOCS.parent / "tools" / "settings_page.py")["with_tables"]
    assert page == with_tables(page), "run tools/settings_page.py"
    for objective in objective_names():
        assert all(f"| `{key}`" in page for key in settings_class(objective).by_key())


def test_data_names_what_needs_a_look(tmp_path):
    folder = write_photos(tmp_path, [(128, 128)] * 3 + [(40, 40)])
    blotches((128, 128), 1).resize((100, 100)).save(folder / "copy.jpg", quality=70)
    shutil.copy(folder / "2.png", folder / "twin.png")
    for name in ("gone.txt", "README.txt"):
        (folder / name).write_text("a cat")
    report = succeed("data", folder, "--resolution=64")
    assert (report["enlarged_images"], report["stray_captions"]) == (["3.png"], ["gone.txt"])
    assert (report["near_duplicates"], report["duplicates"]) == ([["1.png", "copy.jpg"]], [["2.png", "twin.png"]])
    assert all(
        each in invoke("data", folder, "--resolution=64").stdout
        for each in ("3.png (40x40)", "gone.txt", "1.png ≈ copy.jpg")
    )
