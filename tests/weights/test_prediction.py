"""A single file is run with the prediction type that it was trained for, whatever its name."""

import json
import shutil

import pytest
import torch
from diffusers import UNet2DConditionModel
from safetensors.torch import save_file

import diffloom
from diffloom.families import sd2_files
from diffloom.families.shared.unet_names import unet_blocks
from diffloom.io import hub
from support.files import under_ldm_names
from support.stock import load_stock

V_YAML = 'model:\n  target: ldm.models.diffusion.ddpm.LatentDiffusion\n  params:\n    parameterization: "v"\n'


def as_single_file(unet):
    return {f"model.diffusion_model.{key}": each for key, each in under_ldm_names(unet, unet_blocks(unet)).items()}


@pytest.fixture
def sd2(tiny, tmp_path, monkeypatch):
    """A tiny UNet with the layer by which diffusers knows SD 2. Its two base models stand in for the Hub's."""
    stock = load_stock(tiny("sd"))
    changes = {"cross_attention_dim": 1024, "layers_per_block": 2, "use_linear_projection": True}
    torch.manual_seed(0)
    stock.unet = UNet2DConditionModel.from_config(dict(stock.unet.config) | changes)
    folders = {}
    for name, prediction, side in (("2-1", "v_prediction", 24), ("2-1-base", "epsilon", 16)):
        stock.scheduler.register_to_config(prediction_type=prediction)
        stock.unet.register_to_config(sample_size=side)
        stock.save_pretrained(folder := tmp_path / name)
        folders[f"sd2-community/stable-diffusion-{name}"] = folder
    monkeypatch.setattr(hub, "fetch_configs", folders.__getitem__)
    monkeypatch.setattr(hub, "fetch_file", lambda name, file, revision: folders[name] / file)
    monkeypatch.setattr(hub, "fetch_pipeline", lambda name, *rest: (folders[name], None))
    return stock.unet


@pytest.mark.parametrize(
    ("output", "name", "prediction", "side"),
    [(0.5, "v2-1_768-v", "epsilon", 16), (-2.0, "512-base", "v_prediction", 24)],
)
def test_an_sd2_file_without_marks_is_run_once_to_tell(output, name, prediction, side, sd2, tmp_path, monkeypatch):
    """The UNets answer a flat input as the two published ones do: with that input, or with a negative image."""
    sd2.conv_out.bias.data.fill_(output)
    save_file({key: each.half() for key, each in as_single_file(sd2).items()}, path := tmp_path / f"{name}.safetensors")
    pipeline = diffloom.load(path)
    assert (pipeline.scheduler.config.prediction_type, pipeline.unet.config.sample_size) == (prediction, side)
    monkeypatch.setattr(sd2_files, "_probe", None)
    assert diffloom.load(shutil.copy(path, tmp_path / "copy.safetensors")).unet.config.sample_size == side


def test_what_an_sd2_file_declares_needs_no_run(sd2, tmp_path, monkeypatch):
    monkeypatch.setattr(sd2_files, "_probe", None)
    header = {"modelspec.architecture": "stable-diffusion-v2-512"}
    save_file(as_single_file(sd2), path := tmp_path / "model.safetensors", header)
    assert diffloom.load(path).scheduler.config.prediction_type == "epsilon"
    path.with_suffix(".yaml").write_text(V_YAML)
    assert diffloom.load(path).scheduler.config.prediction_type == "v_prediction"


@pytest.mark.parametrize(
    ("name", "keys", "header", "config", "expected"),
    [
        ("sdxl", ["v_pred", "ztsnr"], {"modelspec.prediction_type": "epsilon"}, "", ("v_prediction", True)),
        ("sdxl", [], {"modelspec.prediction_type": "v"}, "", ("v_prediction", False)),
        ("sdxl", [], {}, "target: sgm.modules.diffusionmodules.denoiser_scaling.VScaling", ("v_prediction", False)),
        ("sd", [], {"ss_v_parameterization": "True", "ss_zero_terminal_snr": "True"}, "", ("v_prediction", True)),
        ("sd", [], {"modelspec.predict_key": "v"}, "", ("v_prediction", False)),
        ("sd", [], {}, V_YAML, ("v_prediction", False)),
        ("sd", [], {}, V_YAML.replace("    para", "    # para"), ("epsilon", False)),
    ],
)
def test_marks_headers_and_configs(name, keys, header, config, expected, tiny, tmp_path):
    tensors = as_single_file(load_stock(tiny(name)).unet) | {key: torch.zeros(0) for key in keys}
    save_file(tensors, path := tmp_path / "model v1.5.safetensors", header)
    path.with_suffix(".yaml").write_text(config)
    found = diffloom.load(path, base=tiny(name)).scheduler.config
    assert (found.prediction_type, found.rescale_betas_zero_snr) == expected


def test_a_flow_models_header_changes_nothing(tiny, tmp_path):
    header = {"modelspec.prediction_type": "epsilon"}
    save_file(load_stock(tiny("wan")).transformer.state_dict(), path := tmp_path / "wan.safetensors", header)
    usual = json.loads((tiny("wan") / "scheduler" / "scheduler_config.json").read_text())["prediction_type"]
    assert diffloom.load(path, base=tiny("wan")).scheduler.config.prediction_type == usual
