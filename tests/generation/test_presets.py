"""Few-step checkpoints and LoRAs get their published settings in every interface, and nothing else does."""

import json
import pickle
import runpy
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.assembly.model import Model
from diffloom.assembly.presets import lora_preset
from diffloom.errors import InputError
from diffloom.families import FAMILIES
from diffloom.media.encoding import read_record
from diffloom.options import ModelChoice
from support.commands import refusal, succeed
from support.servers import adapter_folder, decoded, record_of, serving
from support.stock import difference, draw, load_stock

SMALL = "--seed=1", "--size=32", "--dtype=fp32"
LIGHTNING = "sdxl_lightning_4step_lora"


@pytest.mark.parametrize(
    ("family", "name", "preset", "steps"),
    [
        ("sdxl", "sdxl_lightning_2step_lora.safetensors", "lightning", 2),
        ("sdxl", "ByteDance/SDXL-Lightning/sdxl_lightning_8step_lora.safetensors", "lightning", 8),
        ("sdxl", "Hyper-SDXL-1step-lora.safetensors", "hyper-1step", 1),
        ("sdxl", "Hyper-SDXL-12steps-CFG-lora.safetensors", "hyper-cfg", 12),
        ("sd", "Hyper-SD15-2steps-lora.safetensors", "hyper", 2),
        ("sdxl", "dmd2_sdxl_4step_lora_fp16.safetensors", "dmd2", 4),
        ("sdxl", "pcm_sdxl_smallcfg_16step_converted.safetensors", "pcm", 16),
        ("sd", "pcm_sd15_normalcfg_8step_converted.safetensors", "pcm-cfg", 8),
        ("sdxl", "pcm_sdxl_lcmlike_lora_converted.safetensors", "lcm", 4),
        ("sdxl", "h1t/TCD-SDXL-LoRA", "tcd", 4),
        ("sd", "latent-consistency/lcm-lora-sdv1-5", "lcm", 4),
        ("sd", "LCM_LoRA_Weights_SD15.safetensors", "lcm", 4),
        (
            "sdxl",
            "hub/models--latent-consistency--lcm-lora-sdxl/snapshots/a1/pytorch_lora_weights.safetensors",
            "lcm",
            4,
        ),
        ("sdxl", "sd_xl_turbo_lora_v1.safetensors", "turbo", 4),
        ("flux", "FLUX.1-Turbo-Alpha/diffusion_pytorch_model.safetensors", "turbo", 8),
        ("flux", "Hyper-FLUX.1-dev-16steps-lora.safetensors", "hyper", 16),
        ("flux2", "flux.2-turbo-lora.safetensors", "turbo", 8),
        ("chroma", "chroma-flash-heun_r64-fp32.safetensors", "flash", 12),
        ("qwen", "Qwen-Image-Lightning-8steps-V2.0-bf16.safetensors", "lightning", 8),
        ("qwen", "Qwen-Image-Edit-2511-Lightning-4steps-V1.0-fp32.safetensors", "lightning", 4),
        ("zimage", "Z-Image-Fun-Lora-Distill-4-Steps-2602-ComfyUI.safetensors", "distill", 4),
        ("krea", "krea2_turbo_lora_rank_64_bf16.safetensors", "turbo-lora", 8),
        ("wan", "Wan2.2-Lightning_T2V-v1.1-A14B-4steps-lora_HIGH.safetensors", "lightx2v", 4),
        ("wan", "Wan2.2-T2V-A14B-4steps-lora-250928/low_noise_model.safetensors", "lightx2v", 4),
        ("wan", "lightx2v_I2V_14B_480p_cfg_step_distill_rank128_bf16.safetensors", "lightx2v", 4),
        ("wan", "Wan21_CausVid_bidirect2_T2V_1_3B_lora_rank32.safetensors", "causvid", 8),
        ("wan", "Wan_2_1_T2V_14B_480p_rCM_lora_average_rank_83_bf16.safetensors", "lightx2v", 4),
        ("sdxl", "LCMTurboMix_Euler_A_fix.safetensors", "lcm", 4),
        ("flux2", "Flux2TurboComfyv2.safetensors", "turbo", 8),
        ("wan", "FastWan_T2V_14B_480p_lora_rank_128_bf16.safetensors", "fastwan", 3),
    ],
)
def test_published_loras_are_recognised(family, name, preset, steps):
    found = lora_preset(FAMILIES[family], name, {})
    assert (found.name, found.settings.steps) == (preset, steps)


@pytest.mark.parametrize(
    "name",
    [
        *("lightning_bolts", "sdxl_lightning_bolts", "lightning", "lightning_sdxl", "wan22_lightning_storm"),
        *(
            "lightning_2000steps",
            "lightning_v4-step00001000",
            "fox_4-step00001000",
            "lightning_v2_steps",
            "fox_1024steps",
        ),
        *("hyperrealism", "HyperDetail_sdxl", "turbo_cars", "pixel_art_sdxl_turbo", "flash_photo_chroma"),
        *("ink_z_image_turbo", "zimage_turbo_training_adapter_v2", "portrait_flux_schnell", "malcm", "2step_dance"),
        *("fox_epoch4_steps_1200", "wan_fox_epoch4_step40", "salsa_4step", "lightning_mcqueen_10steps"),
        *("turbo_granny_8_steps", "sdxl_lightning_fx"),
        *("sdxl_lightning_4step/ink", "lightx2v/ink", "lcm/loras/pytorch_lora_weights"),
    ],
)
def test_styles_are_not_taken_for_few_step_loras(name):
    assert [key for key, family in FAMILIES.items() if lora_preset(family, f"{name}.safetensors", {})] == []


def test_a_header_beats_a_name():
    sdxl = FAMILIES["sdxl"]
    assert lora_preset(sdxl, "fast.safetensors", {"ss_output_name": LIGHTNING}).name == "lightning"
    assert lora_preset(sdxl, "lcm.safetensors", {"diffloom": '{"version": 1}'}) is None
    assert lora_preset(sdxl, "sdxl_turbo.safetensors", {"ss_tag_frequency": "{}"}) is None
    assert lora_preset(sdxl, "lcm.safetensors", {"diffloom": '{"drawing": {"steps": 2}}'}).settings.given == {
        "steps": 2
    }


def renamed(model, path, **scheduler):
    shutil.copytree(model, path)
    config = path / "scheduler/scheduler_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | scheduler))
    return path


@pytest.mark.parametrize(
    ("family", "name", "scheduler", "steps"),
    [
        ("sdxl", "juggernautXL_v9Rdphoto2Lightning", {}, 4),
        ("sdxl", "dreamshaperXL_v21TurboDPMSDE", {}, 4),
        ("sdxl", "turbovisionxlSuperFastXLBasedOnNew_tvxlV431Bakedvae", {}, 4),
        ("sdxl", "realvisxlV50_v50LightningBakedvae", {}, 4),
        ("sd", "realisticVisionV60B1_v51HyperVAE", {}, 8),
        ("sd", "DreamShaper8_LCM", {}, 4),
        ("sdxl", "renamed", {"timestep_spacing": "trailing"}, 4),
        ("sdxl", "zero-snr", {"timestep_spacing": "trailing", "prediction_type": "v_prediction"}, None),
        ("sdxl", "lightning_bolts", {}, None),
        ("sdxl", "HyperRealistic", {}, None),
        ("sdxl", "turbo/base", {}, None),
        ("zimage", "renamed", {"shift": 3.0}, 8),
        ("zimage", "z_image_de_turbo_v1_bf16", {"shift": 3.0}, None),
        ("chroma", "Chroma1-HD-Flash", {}, 12),
        ("wan", "wan2.2_i2v_A14b_high_noise_lightx2v_4step_1030", {}, 4),
    ],
)
def test_checkpoints_are_recognised_by_name_or_config(family, name, scheduler, steps, tiny, tmp_path):
    model = Model.open(ModelChoice(str(renamed(tiny(family), tmp_path / name, **scheduler))))
    assert model.preset.steps == steps


def with_scheduler(stock, name, **changes):
    stock.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(stock.scheduler.config, **changes)
    return stock


TRAILING = {"timestep_spacing": "trailing"}


@pytest.mark.parametrize(
    ("family", "name", "scheduler", "call"),
    [
        ("sdxl", "sdxl_lightning_1step_x0", ("EulerDiscrete", TRAILING | {"prediction_type": "sample"}), {"steps": 1}),
        ("sdxl", "dmd2_sdxl_4step_unet", ("LCM", {}), {"steps": None, "timesteps": [999, 749, 499, 249]}),
        ("sd", "dreamshaper-tcd", ("TCD", {}), {"steps": 4, "eta": 0.3}),
        ("zimage", "Z-Image-Turbo", None, {"steps": 8}),
        (
            "flux2",
            "FLUX.2-dev-Turbo",
            None,
            {
                "steps": 8,
                "guidance_scale": 2.5,
                "sigmas": [1.0, 0.6509, 0.4374, 0.2932, 0.1893, 0.1108, 0.0495, 0.00031],
            },
        ),
    ],
)
def test_a_checkpoint_runs_as_its_model_card_says(family, name, scheduler, call, tiny, tmp_path):
    model, stock = renamed(tiny(family), tmp_path / name), load_stock(tiny(family))
    stock = with_scheduler(stock, scheduler[0], **scheduler[1]) if scheduler else stock
    expected = draw(stock, **{"guidance_scale": 0} | call)
    (image,) = succeed("generate", model, "a red fox", *SMALL, "-o", tmp_path / "out")["images"]
    assert difference(image["path"], expected) <= 2
    assert difference(by_default(diffloom.load(model, dtype="fp32")), expected) <= 2
    (again,) = succeed("generate", "--like", image["path"], "-o", tmp_path / "out")["images"]
    assert difference(again["path"], image["path"]) == 0


def by_default(pipeline, prompt="a red fox", **arguments):
    return pipeline(prompt=prompt, width=32, height=32, generator=torch.manual_seed(1), **arguments).images[0]


@pytest.fixture(scope="module")
def lightning(tiny, adapter, tmp_path_factory):
    """The LoRA's file, and the image that its model card's code gives."""
    folder = adapter_folder(tmp_path_factory.mktemp("loras"), **{LIGHTNING: adapter("sdxl"), "ink": adapter("sdxl")})
    stock = with_scheduler(load_stock(tiny("sdxl"), [(adapter("sdxl"), 1)]), "EulerDiscrete", **TRAILING)
    return folder / f"{LIGHTNING}.safetensors", draw(stock, steps=4, guidance_scale=0)


def test_generate_and_plan_follow_a_lora(lightning, tiny, tmp_path):
    (lora, expected), model = lightning, tiny("sdxl")
    command = "generate", model, *SMALL, "-o", tmp_path
    (image,) = succeed(*command, "a red fox", "--lora", lora)["images"]
    assert difference(image["path"], expected) <= 2
    assert read_record(image["path"]).items() >= {"steps": 4, "scheduler": "euler", "spacing": "trailing"}.items()
    assert succeed("plan", model, "--lora", lora)["job"].items() >= {"steps": 4, "branches": 1}.items()
    assert "without guidance" in refusal(*command, "a red fox", "--lora", lora, "--negative=blur")

    # In one batch, each prompt keeps its own settings, and what the user gives wins.
    tagged = f"a red fox <lora:{LIGHTNING}>", "a red fox <lora:ink>", f"a red fox <lora:{LIGHTNING}:0>"
    images = succeed(*command, *tagged, "--loras", lora.parent, "--steps=4", "--batch-size=3")["images"]
    assert difference(images[0]["path"], expected) <= 2
    records = [read_record(each["path"]) for each in images]
    assert [(each["guidance"], each["spacing"]) for each in records] == [(0, "trailing"), (5, None), (5, None)]
    (slower, _) = succeed(*command, *tagged[:2], "--loras", lora.parent, "--steps=3")["images"]
    assert succeed("generate", model, "--like", slower["path"], "-o", tmp_path)["settings"]["steps"] == 3
    chosen = succeed(*command, "a red fox", "--lora", lora, "--steps=2", "--scheduler=lcm")["settings"]
    assert (chosen["steps"], chosen["guidance"], chosen["scheduler"], chosen["spacing"]) == (2, 0, "lcm", None)
    plain = succeed(*command, "a red fox", "--lora", lora, "--steps=2", "--preset=none")
    assert (plain["settings"]["guidance"], plain["settings"]["spacing"]) == (5, None)

    # An ordinary image's settings give way to the preset of a LoRA that is added to it.
    (faster,) = succeed("generate", "--like", images[1]["path"], "--seed=1", "--lora", lora, "-o", tmp_path)["images"]
    assert difference(faster["path"], expected) <= 2
    assert "choose from" in refusal(*command, "a red fox", "--preset=lighting")


def test_load_follows_the_loras_that_are_on(lightning, tiny):
    (lora, expected), stock = lightning, load_stock(tiny("sdxl"))
    ordinary = draw(stock, steps=2)
    pipeline = diffloom.load(tiny("sdxl"), dtype="fp32")
    pipeline.load_lora_weights(lora.parent, weight_name=lora.name, adapter_name="fast")
    assert isinstance(pipeline, type(stock))
    for other in (pipeline, type(pipeline).from_pipe(pipeline), pickle.loads(pickle.dumps(pipeline))):
        assert difference(by_default(other), expected) <= 2
    with pytest.raises(InputError, match="made for 4 step"):
        by_default(type(stock).from_pipe(pipeline))
    pipeline.set_adapters(["fast"], [0.0])
    assert difference(draw(pipeline, steps=2), ordinary) <= 2
    pipeline.set_adapters(["fast"], [1.0])
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    assert difference(by_default(pipeline), expected) <= 2
    own = with_scheduler(pipeline, "DDIM").scheduler
    by_default(pipeline, num_inference_steps=3)
    assert (pipeline.scheduler, len(own.timesteps)) == (own, 3)

    pipeline = diffloom.load(tiny("sdxl"), dtype="fp32", loras=lora.parent)
    assert difference(by_default(pipeline, f"a red fox <lora:{LIGHTNING}>"), expected) <= 2
    assert difference(draw(pipeline, steps=2), ordinary) <= 2


def test_a_merged_folder_keeps_the_preset(lightning, tiny, tmp_path):
    lora, expected = lightning
    succeed("merge", tiny("sdxl"), "--lora", lora, "-o", tmp_path / "merged")
    diffloom.load(tiny("sdxl"), dtype="fp32", lora=lora).save_pretrained(tmp_path / "saved")
    succeed("shard", tmp_path / "merged", "--split=tensor=2", "-o", tmp_path / "shards")
    assert succeed("plan", tmp_path / "shards")["job"]["steps"] == 4
    for name in ("merged", "saved"):
        assert difference(by_default(diffloom.load(tmp_path / name, dtype="fp32")), expected) <= 2
    assert (
        difference(
            draw(
                with_scheduler(load_stock(tmp_path / "merged"), "EulerDiscrete", **TRAILING), steps=4, guidance_scale=0
            ),
            expected,
        )
        <= 2
    )


def test_a_copy_of_an_undistilled_model_stays_without_a_preset(tiny, tmp_path):
    succeed("merge", renamed(tiny("zimage"), tmp_path / "de-turbo", shift=3.0), "-o", tmp_path / "merged")
    assert succeed("plan", tmp_path / "merged")["job"]["steps"] == 50


def test_one_step_is_left_for_image_to_image(tiny, tmp_path):
    model = renamed(tiny("sdxl"), tmp_path / "sdxl_lightning_2step")
    image = succeed("generate", model, "a fox", *SMALL, "--hires=1:0.3", "-o", tmp_path / "out")["images"][0]
    assert (image["steps"], image["hires"]["steps"]) == (2, 4)
    assert (
        succeed("generate", model, "a fox", "--image", image["path"], "-o", tmp_path / "out")["settings"]["steps"] == 4
    )


def test_hyper_flux_gets_its_published_scale_unless_one_is_given(tiny, adapter, tmp_path):
    lora = tmp_path / "Hyper-FLUX.1-dev-8steps-lora.safetensors"
    save_file(load_file(adapter("flux")), lora)
    for given, scale in ((lora, 0.125), (f"{lora}:1", 1)):
        (image,) = succeed("generate", tiny("flux"), "a fox", *SMALL, "--lora", given, "-o", tmp_path)["images"]
        assert (image["steps"], image["adapters"][0]["scale"]) == (8, scale)


def test_fastwan_takes_the_steps_that_it_was_distilled_for(wan, tmp_path):
    pipeline = diffloom.load(renamed(wan(), tmp_path / "FastWan2.1-T2V-1.3B-Diffusers"), dtype="fp32")
    pipeline("a fox", width=32, height=32, num_frames=5)
    assert pipeline.scheduler.timesteps.tolist() == pytest.approx([1000, 757, 522])


@pytest.mark.slow
def test_both_apis_follow_a_request_s_lora(lightning, tiny):
    lora, expected = lightning
    with serving(tiny("sdxl"), "--loras", lora.parent, "--steps=3", "--size=32") as server:
        tagged = f"a red fox <lora:{LIGHTNING}>"
        for fields in (
            {"lora": [{"name": LIGHTNING}]},
            {"model": LIGHTNING},
            {"prompt": tagged, "prompt_syntax": "plain"},
        ):
            assert difference(server.image(**{"prompt": "a red fox", "seed": 1} | fields), expected) <= 2
        answer = server.http.post("/sdapi/v1/txt2img", json={"prompt": tagged, "seed": 1}).json()
        assert difference(decoded(answer["images"][0]), expected) <= 2
        assert (
            record_of(server.image(prompt=tagged, num_inference_steps=2)).items() >= {"steps": 2, "guidance": 0}.items()
        )
        assert record_of(server.image()).items() >= {"steps": 3, "spacing": None}.items()


def test_the_manual_shows_the_current_families_and_presets():
    root = Path(__file__).parents[2]
    page = (root / "docs/models.md").read_text()
    assert page == runpy.run_path(root / "tools/models_page.py")["with_tables"](page), "run tools/models_page.py"
