"""The commands on images, where only torch, transformers, peft, accelerate and three small wheels are installed."""

import json
import shutil
from pathlib import Path

import pillow_heif
import pytest
from PIL import Image

from support.containers import make_container, run_program
from support.datasets import blotches

pytestmark = pytest.mark.slow

# One process runs all the commands, since each would spend ten seconds on its imports.
COMMANDS = """
import json, sys
from click.testing import CliRunner
from diffloom.cli import main
from diffloom.runtime.importing import claim_process

claim_process()
results = {}
for name, words in json.loads(sys.argv[1]).items():
    result = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False)
    results[name] = {"code": result.exit_code, "printed": json.loads(result.stdout or "null"), "said": result.stderr}
print(json.dumps(results))
"""
CLIPS = Path(__file__).parents[2] / "examples" / "bounce"


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    return make_container(tmp_path_factory.mktemp("container"))


@pytest.fixture
def run_all(container):
    def run(**commands):
        return json.loads(run_program(container, COMMANDS, json.dumps(commands, default=str)).stdout)

    return run


def test_the_container_lacks_the_other_libraries(container):
    names = "av", "pillow_heif", "bitsandbytes", "matplotlib", "imagehash", "scipy", "skimage", "ftfy", "fastapi"
    program = "import importlib.util as u, sys; print(*[name for name in sys.argv[1:] if u.find_spec(name)])"
    assert run_program(container, program, "torch", "gguf", "pyarrow", *names).stdout.split() == ["torch"]


def test_commands_on_images_run_and_other_features_name_their_library(run_all, tiny, photos, tmp_path):
    model, run = tiny("flux"), tmp_path / "run"
    phone = shutil.copytree(photos, tmp_path / "phone")
    pillow_heif.from_pillow(blotches((64, 64), 0)).save(phone / "portrait.heic")
    shutil.copy(phone / "portrait.heic", phone / "no-extension")
    small = "--size=32", "--steps=2"
    training = "steps=2", "resolution=32", "--device=cpu"

    results = run_all(
        train=["train", model, photos, "-o", run, *training, "sample.prompts=[a fox]", "sample.steps=1"],
        generate=["generate", model, "a fox", "-o", tmp_path / "images", "--lora", run, *small],
        plan=["plan", model],
        doctor=["doctor", "--device=cpu", "--dtype=fp32", "--family=wan"],
        benchmark=["benchmark", model, "--part=generate", "--side=diffloom", "--device=cpu", "--rounds=1", *small],
        heif=["train", model, phone, "-o", tmp_path / "heif", *training],
        videos=["train", "starter-video", CLIPS, "-o", tmp_path / "videos", "data.skip_bad=true"],
        mp4=["generate", "starter-video", "a fox", "-o", tmp_path / "mp4"],
        optimizer=["train", model, photos, "-o", tmp_path / "optimizer", *training, "optimizer.name=adamw8bit"],
        compare=["compare", tmp_path / "images", tmp_path / "images"],
        serve=["serve", model],
    )

    for name in ("train", "generate", "plan", "doctor", "benchmark"):
        assert results[name]["code"] == 0, results[name]
    assert Image.open(results["generate"]["printed"]["images"][0]["path"]).size == (32, 32)
    assert results["benchmark"]["printed"]["cases"][0]["sides"][0]["error"] > 0
    assert (run / "summary.png").is_file()
    assert results["train"]["said"].count("pip install matplotlib") == 1

    packages = {"heif": "pillow-heif", "videos": "av", "mp4": "av", "optimizer": "bitsandbytes"}
    packages |= {"compare": "scikit-image", "serve": "fastapi uvicorn"}
    for name, package in packages.items():
        assert results[name]["code"] == 2, results[name]
        assert f"pip install {package}" in results[name]["said"]
    assert "portrait.heic" in results["heif"]["said"]
    assert "no-extension" in results["heif"]["said"]
    assert "loading" not in results["mp4"]["said"]


@pytest.mark.exhaustive
def test_every_family_and_every_part_of_the_benchmark(run_all, tiny):
    sides = "--side=stock", "--side=peft", "--side=diffloom"
    results = run_all(
        doctor=["doctor", "--device=cpu", "--dtype=bf16"],
        benchmark=["benchmark", tiny("sdxl"), *sides, "--device=cpu", "--size=32", "--steps=2", "--rounds=1"],
    )
    assert results["doctor"]["code"] == 0, results["doctor"]
    cases = results["benchmark"]["printed"]["cases"]
    unmeasured = {(case["part"], side["side"]): side for case in cases for side in case["sides"] if side["reason"]}
    assert list(unmeasured) == [("serve", "diffloom")]
    assert "pip install fastapi" in unmeasured["serve", "diffloom"]["reason"]
