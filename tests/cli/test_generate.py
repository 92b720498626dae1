import json
import shutil

import diffusers
import pytest
from PIL import Image

import diffloom
from diffloom.media.output_folder import OutputFolder
from support.commands import invoke, succeed
from support.stock import difference, draw, load_stock


def test_defaults_are_the_models_own_and_a_drawn_seed_is_recorded(tiny, tmp_path):
    succeed("generate", tiny("sana"), "ein Füchslein 🦊", "-o", tmp_path / "out", "--dtype=fp32")
    record = json.loads(Image.open(tmp_path / "out" / "00000.png").text["diffloom"])
    assert (record["prompt"], record["width"], record["steps"], record["guidance"]) == ("ein Füchslein 🦊", 32, 20, 4.5)
    assert (
        difference(
            tmp_path / "out" / "00000.png", draw(load_stock(tiny("sana")), record["prompt"], record["seed"], steps=20)
        )
        <= 1
    )


def test_numbering_goes_on_and_prompts_come_from_a_file(tiny, tmp_path):
    (tmp_path / "00007.png").write_text("mine")
    (tmp_path / "prompts.txt").write_bytes("two\r\n\r\n three \r\n".encode("utf-8-sig"))
    result = succeed("generate", tiny("sd"), "one", "--prompts", tmp_path / "prompts.txt", "-o", tmp_path, "--steps=1")
    written = [(image["path"], image["prompt"]) for image in result["images"]]
    assert written == [
        (str(tmp_path / f"{8 + index:05}.png"), prompt) for index, prompt in enumerate(["one", "two", "three"])
    ]
    assert (tmp_path / "00007.png").read_text() == "mine"


def test_two_jobs_in_one_folder_overwrite_nothing(tmp_path):
    first, second = OutputFolder(tmp_path / "out"), OutputFolder(tmp_path / "out")
    paths = [first.add(b"a", ".png"), second.add(b"b", ".png"), first.add(b"c", ".png")]
    assert [path.read_bytes() for path in sorted((tmp_path / "out").iterdir())] == [b"a", b"b", b"c"]
    assert paths == sorted(paths)


def test_progress_follows_the_log_level(tiny, tmp_path):
    command = ("generate", tiny("sd"), "a fox", "-o", tmp_path, "--steps=2", "--spacing=trailing")
    assert "100%" in invoke(*command).stderr
    assert invoke(*command, "--log-level=warning").stderr == ""


@pytest.mark.parametrize(
    ("name", "scheduler", "class_name", "changes"),
    [
        ("sd", "heun", "HeunDiscreteScheduler", {}),
        ("sd", "lms", "LMSDiscreteScheduler", {}),
        ("sd", "lcm", "LCMScheduler", {}),
        ("sd", "DEISMultistepScheduler", "DEISMultistepScheduler", {}),
        ("sdxl", "dpmpp-2m-karras", "DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
        ("sana", "euler", "FlowMatchEulerDiscreteScheduler", {"shift": 3.0}),
        ("sana", "unipc", "UniPCMultistepScheduler", {}),
        ("flux", "unipc", "UniPCMultistepScheduler", {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}),
        (
            "flux",
            "dpmpp-2m",
            "DPMSolverMultistepScheduler",
            {"use_flow_sigmas": True, "prediction_type": "flow_prediction"},
        ),
    ],
)
def test_schedulers(name, scheduler, class_name, changes, tiny, tmp_path):
    stock = load_stock(tiny(name))
    stock.scheduler = getattr(diffusers, class_name).from_config(stock.scheduler.config, **changes)
    options = ("--size=32", "--steps=3", "--seed=0", "--count=2", "--dtype=fp32", "--scheduler", scheduler)
    succeed("generate", tiny(name), "a red fox", "-o", tmp_path, *options)
    assert difference(tmp_path / "00001.png", draw(stock)) <= 1


@pytest.mark.parametrize("scheduler", ["dpmpp-2m", "unipc"])
@pytest.mark.exhaustive
def test_a_fixed_shift_carries_over_as_in_schnell(scheduler, tiny, tmp_path):
    model = shutil.copytree(tiny("flux"), tmp_path / "model")
    diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0).save_pretrained(model / "scheduler")
    pipeline = diffloom.load(model, scheduler=scheduler)
    plain = type(pipeline.scheduler)(use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=2.0)
    plain.set_timesteps(3)
    draw(pipeline)
    assert pipeline.scheduler.sigmas.tolist() == pytest.approx(plain.sigmas.tolist(), abs=1e-4)
