"""`--vary`, `--like`, and what a PNG says of its files."""

import hashlib
import shutil
from pathlib import Path

import pytest
from PIL import Image

from diffloom.media.encoding import encode_png, read_record
from support.commands import invoke, refusal, succeed
from support.runs import train
from support.stock import difference, draw, load_stock
from support.tasks import box_mask, write_image

SMALL = "--size=32", "--steps=3", "--dtype=fp32", "--seed=1"


def paths_of(result):
    return [Path(each["path"]) for each in result["images"]]


@pytest.fixture(scope="module")
def run(tiny, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "ink"
    watched = {"validation": {"count": 1, "every": 2}, "sample": {"prompts": ["a red fox"], "every": 2, "steps": 3}}
    train(tiny("sd"), photos, folder, lr=0.05, checkpoint={"every": 2}, **watched)
    return folder


def test_each_cell_is_the_image_drawn_alone_and_is_in_its_place(tiny, adapter, run, tmp_path):
    varied = "--vary=lora-scale=0.5,1", "--vary=checkpoint=all"
    result = succeed(
        "generate", tiny("sd"), "a red fox", "--lora", adapter("sd"), "--lora", run, *varied, *SMALL, "-o", tmp_path
    )
    grid = Image.open(result["grid"])
    for row, scale in enumerate((0.5, 1)):
        for column, step in enumerate((2, 4)):
            file = run / f"adapters/step-00000{step}.safetensors"
            expected = draw(load_stock(tiny("sd"), [(adapter("sd"), 1), (file, scale)]))
            (path,) = (
                each["path"] for each in result["images"] if each["adapters"][1] == {"path": str(file), "scale": scale}
            )
            assert difference(path, expected) <= 1
            left, top = 12 + 140 * column, 48 + 194 * row
            assert (
                difference(
                    grid.crop((left, top, left + 128, top + 128)), Image.open(path).resize((128, 128), Image.LANCZOS)
                )
                == 0
            )
    labels = [each["label"].split(" + ")[1] for each in succeed("compare", tmp_path)["columns"]]
    assert labels == ["ink-2:0.5", "ink-2:1", "ink-4:0.5", "ink-4:1"]


@pytest.mark.parametrize(
    ("name", "values", "other", "others"),
    [
        ("scheduler", "euler,ddim", "seed", "7,3"),
        ("steps", "2,3", "guidance", "1,4"),
        ("strength", "0.4,1", "lora", "none,{}:0.5"),
    ],
)
def test_every_setting_can_vary(name, values, other, others, tiny, adapter, tmp_path):
    write_image(tmp_path / "photo.png")
    words, others = ["generate", tiny("sd"), "a fox", *SMALL, "--count=2", "-o", tmp_path], others.format(adapter("sd"))
    words += ["--image", tmp_path / "photo.png"] * (name == "strength")
    cells = paths_of(succeed(*words, f"--vary={name}={values}", f"--vary={other}={others}"))
    alone = paths_of(succeed(*words, f"--{name}={values.split(',')[1]}", f"--{other}={others.split(',')[1]}"))
    assert len({Image.open(each).tobytes() for each in cells}) == 8
    assert max(map(difference, cells[-2:], alone)) <= 1


def test_bad_grids_are_refused(tiny, run, tmp_path):
    for message, words in {
        "choose from seed": ["--vary=colour=1"],
        "whole numbers": ["--vary=steps=1.5"],
        "from 1 to 1000": ["--vary=steps=0,2"],
        "has no values": ["--vary=seed"],
        "one or two different": ["--vary=seed=1", "--vary=seed=2"],
        "needs --lora RUN": ["--vary=checkpoint=all"],
        "no LoRA of step 3": ["--vary=checkpoint=2,3", "--lora", run],
        "but no image": ["--vary=strength=0.5"],
        "no scheduler 'x'": ["--vary=scheduler=euler,x"],
    }.items():
        assert message in refusal("generate", tiny("sd"), "a", *SMALL, *words, "-o", tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_like_draws_the_very_same_pixels(tiny, adapter, run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "somebody"))
    model, loras = shutil.copytree(tiny("sd"), home / "model"), shutil.copytree(adapter("sd").parent, home / "loras")
    (loras / adapter("sd").name).rename(loras / "oil.safetensors")
    Image.open(write_image(home / "photo.png") or home / "photo.png").resize((43, 59)).save(home / "photo.png")
    box_mask().resize((43, 59)).save(home / "mask.png")
    for words in (
        [
            "a fox",
            "--size=40x24",
            "--negative=blurry",
            "--guidance=0",
            "--spacing=trailing",
            "--clip-skip=2",
            "--step-cache=0.4",
        ],
        [
            "a (fox:1.2)<lora:oil:0.5>",
            "--prompt-syntax=a1111",
            "--loras",
            loras,
            "--lora",
            f"{run}@2:0.7",
            "--scheduler=euler-a",
        ],
        ["a fox", "--dtype=bf16", "--lora", run, "--vary=lora-scale=0.3,1"],
        ["a fox", "--image", home / "photo.png", "--mask", home / "mask.png", "--strength=0.8", "--vae", model / "vae"],
    ):
        first = paths_of(succeed("generate", model, "--steps=3", "--dtype=fp32", *words, "-o", tmp_path))[-1]
        (again,) = paths_of(succeed("generate", "--like", first, "-o", tmp_path))
        assert (difference(first, again), read_record(first)) == (0, read_record(again))
        assert b"somebody" not in first.read_bytes()
    bare = succeed(
        "generate",
        "--like",
        paths_of(succeed("generate", model, "a", *SMALL, "--lora", run, "-o", tmp_path))[0],
        "--vary=lora=none",
        "-o",
        tmp_path,
    )
    assert bare["images"][0]["adapters"] == []
    (varied,) = paths_of(succeed("generate", model, "an owl", "--like", first, "--seed=5", "-o", tmp_path))
    assert read_record(varied) == read_record(first) | {"prompt": "an owl", "seed": 5}


def test_changed_files_are_named(tiny, adapter, tmp_path):
    model, file = (
        shutil.copytree(tiny("sd"), tmp_path / "model"),
        shutil.copy(adapter("sd"), tmp_path / "ink.safetensors"),
    )
    (first,) = paths_of(succeed("generate", model, "a fox", "--lora", file, *SMALL, "-o", tmp_path / "a"))
    assert "has changed" not in invoke("generate", "--like", first, "-o", tmp_path / "same").stderr
    shutil.copy(adapter("sd", seed=1), file)
    shutil.copytree(tiny("sd", seed=1) / "unet", model / "unet", dirs_exist_ok=True)
    changed, again = ["the unet of model", "the LoRA ink.safetensors"], ("--like", first, "-o", tmp_path / "b")
    assert f"{changed[0]} has changed" in refusal("generate", *again)
    assert f"{changed[1]} has changed" in refusal("generate", model, *again)
    succeed("generate", model, "--lora", file, *again)
    assert succeed("compare", tmp_path / "a", tmp_path / "b")["changed_files"] == changed


def test_what_is_no_image_of_ours_is_refused(tiny, tmp_path):
    blank, ours = Image.new("RGB", (8, 8)), {"prompt": "a", "seed": 1}
    blank.save(tmp_path / "plain.png")
    assert "no record" in refusal("generate", "--like", tmp_path / "plain.png", "-o", tmp_path)
    for message, record in (
        ("does not name a model", {"model": "http://127.0.0.1:1"}),
        ("is damaged", {"model": "starter", "steps": "many"}),
        ("is damaged", {"model": "starter", "adapters": 3}),
        ("upgrade diffloom", {"version": 3}),
    ):
        (tmp_path / "odd.png").write_bytes(encode_png(blank, ours | record))
        assert message in refusal("generate", "--like", tmp_path / "odd.png", "-o", tmp_path)


def test_the_parameters_text_is_as_a1111_writes_it(tiny, run, tmp_path):
    words = "a (red) fox", "--negative=blurry", "--scheduler=dpmpp-2m-karras", "--guidance=5", "--lora", f"{run}@2:0.8"
    (path,) = paths_of(succeed("generate", tiny("sd"), *words, *SMALL, "-o", tmp_path))
    digest = hashlib.sha256((run / "adapters/step-000002.safetensors").read_bytes()).hexdigest()[:10]
    assert Image.open(path).text["parameters"].split("\n") == [
        r"a \(red\) fox <lora:ink-2:0.8>",
        "Negative prompt: blurry",
        "Steps: 3, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 5.0, Seed: 1, Size: 32x32, "
        f'Model: {tiny("sd").name}, RNG: CPU, Lora hashes: "ink-2: {digest}", Version: diffloom',
    ]


def test_compare_takes_a_runs_samples_and_several_folders(tiny, run, tmp_path):
    for name, words in {"a": [], "b": ["--guidance=2"], "c": ["--guidance=3", "--lora", run]}.items():
        succeed("generate", tiny("sd"), "a red fox", *SMALL, "--seed=0", *words, "-o", tmp_path / name)
    report = succeed("compare", *(tmp_path / name for name in "abc"), "-o", tmp_path / "sheet.png")
    labels = [each["label"] for each in report["columns"]]
    assert labels == ["no LoRA, guidance 7.5", "no LoRA, guidance 2.0", "ink:1, guidance 3.0"]
    assert Image.open(tmp_path / "sheet.png").width == 3 * 140 + 12
    assert [each["label"] for each in succeed("compare", run)["columns"]] == ["step 0", "step 2", "step 4"]
    _, baseline, _, trained = succeed("compare", tmp_path / "a", run)["columns"]
    assert (baseline["label"], baseline["largest_difference"] <= 1 < trained["largest_difference"]) == ("step 0", True)
