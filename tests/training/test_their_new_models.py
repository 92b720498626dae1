"""Other trainers' configs for Qwen-Image 2.1, FLUX.3 Klein, Anima and LTX-2."""

import json
import math
import re
from fnmatch import fnmatchcase

import numpy as np
import pytest
import torch
from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_anima_lora_to_diffusers
from PIL import Image
from scipy import special, stats

from diffloom.assembly.model import Model
from diffloom.interop.trainers import translate
from diffloom.interop.trainers.layer_names import by_pattern
from diffloom.options import ModelChoice
from diffloom.training.inputs.examples import read_samples
from diffloom.training.objectives.denoising import Denoising
from diffloom.training.patterns import value_for
from diffloom.training.resolution import resolve
from diffloom.weights.networks import empty_network
from support.clips import write_clip
from support.commands import succeed
from support.marks import matrix
from support.runs import weights
from support.sounds import beeps, write_sounding_clip
from support.their_configs import adapted, job, order_of, toml

ANIMA = {"network_module": "networks.lora_anima", "network_train_unet_only": True}
QWEN = {"dit": "x", "network_module": "networks.lora_qwen_image_21"}
LTX = {"ltx2_checkpoint": "x", "network_module": "networks.lora_ltx2", "ltx2_mode": "av", "ltx_version": "2.0"}
LTX |= {"ltx2_first_frame_conditioning_p": 0}
FORM = {
    "anima": {"model": {"name_or_path": "circlestone-labs/Anima-Base-v1.0-Diffusers", "quantize": False, "qtype": ""}},
    "flux3": {
        "model": {
            "name_or_path": "black-forest-labs/flux-3-image-klein-base",
            "model_kwargs": {"match_target_res": True},
        },
        "train": {"timestep_type": "shift"},
    },
    "qwen_image_2": {
        "model": {"name_or_path": "Comfy-Org/Qwen-Image-2.1", "model_kwargs": {"rgba": False}},
        "train": {"timestep_type": "shift"},
        "dataset": {"control_path_1": None, "control_path_2": None, "control_path_3": None},
    },
    "ltx2": {
        "model": {"name_or_path": "Lightricks/LTX-2"},
        "train": {"audio_loss_multiplier": 1.0},
        "dataset": {"do_i2v": False, "do_audio": True, "fps": 24, "auto_frame_count": False},
        "sample": {"num_frames": 121, "fps": 24},
    },
}
"""What choosing an architecture changes in ai-toolkit's form."""


def from_form(folder, arch, **changes):
    """A job as ai-toolkit's web UI writes it."""
    dataset = {"folder_path": folder, "mask_path": None, "mask_min_value": 0.1, "default_caption": "", "controls": []}
    dataset |= {"caption_ext": "txt", "caption_dropout_rate": 0.05, "network_weight": 1, "resolution": [32]}
    dataset |= {"shrink_video_to_frames": True, "num_frames": 1, "flip_x": False, "flip_y": False, "num_repeats": 1}
    train = {"steps": 3000, "optimizer": "adamw", "lr": 1e-4, "timestep_type": "weighted", "dtype": "bf16"}
    train |= {"noise_scheduler": "flowmatch", "content_or_style": "balanced", "bypass_guidance_embedding": False}
    usual = {
        "model": {"arch": arch, "quantize": True, "qtype": "convrot8", "quantize_te": True, "low_vram": True},
        "network": {"type": "lora", "linear": 4, "linear_alpha": 4, "network_kwargs": {"ignore_if_contains": []}},
        "train": train,
        "dataset": dataset,
        "sample": {"samples": [{"prompt": "a fox"}], "width": 32, "height": 32, "sample_steps": 2, "num_frames": 1},
    }
    chosen = FORM[re.sub(r"[.:].*", "", arch)]
    sections = {name: values | chosen.get(name, {}) | changes.get(name, {}) for name, values in usual.items()}
    return job(folder / "job.yaml", datasets=[sections.pop("dataset")], **sections)


def linear_layers(folder):
    network = empty_network(Model.open(ModelChoice(str(folder))).source, "transformer")
    return [name for name, each in network.named_modules(prefix="transformer") if isinstance(each, torch.nn.Linear)]


@pytest.mark.parametrize(
    ("arch", "given", "model"),
    [
        ("anima", None, "circlestone-labs/Anima-Base-v1.0-Diffusers"),
        ("flux3", None, "black-forest-labs/flux-3-image-klein-base"),
        ("qwen_image_2", None, "Qwen/Qwen-Image-2.1"),
        ("ltx2", None, "Lightricks/LTX-2"),
        ("ltx2.3", "Lightricks/LTX-2.3/ltx-2.3-22b-dev.safetensors", "diffusers/LTX-2.3-Diffusers"),
    ],
)
def test_the_forms_defaults_are_supported(arch, given, model, tmp_path):
    request = order_of(from_form(tmp_path, arch, model={"name_or_path": given} if given else {}))
    assert request.model.name == model
    assert not request.translation.unsupported


def test_ltx_25_is_not_trained_on_the_distilled_transformer(tmp_path):
    model = {"name_or_path": "Lightricks/LTX-2.5"}
    assert "transformer_full" in translate(from_form(tmp_path, "ltx2.5", model=model)).summary()
    files = {"dit_path": "dev.safetensors", "video_vae_path": "video.safetensors", "audio_vae_path": "a.safetensors"}
    choice = order_of(from_form(tmp_path, "ltx2.5", model=model | {"model_kwargs": files})).model
    assert (choice.name, choice.vae) == ("Lightricks/LTX-2.5-Diffusers", "video.safetensors")
    assert dict(choice.parts) == {"transformer": "dev.safetensors", "audio_vae": "a.safetensors"}


@pytest.mark.parametrize(
    ("family", "arch", "choice", "expected"),
    [
        ("anima", "anima", {}, r"\.transformer_blocks\."),
        ("flux3", "flux3", {}, r"blocks\."),
        ("flux3", "flux3", {"only_if_contains": ["single_blocks.1.", "attn_out"]}, r"r_blocks\.1\.|to_out"),
        ("flux3", "flux3", {"ignore_if_contains": ["mode_blocks", "mlp_"]}, r"single_transformer_blocks.*attn"),
        ("qwen21", "qwen_image_2", {}, r"\.transformer_blocks\."),
        ("qwen21", "qwen_image_2", {"only_if_contains": ["gate_up"]}, r"img_mlp\.(gate_layer|proj)"),
        ("ltx2", "ltx2", {"ignore_if_contains": ["audio"]}, r"\.transformer_blocks\.\d+\.(attn[12]|ff)\."),
    ],
)
def test_the_same_layers_as_in_ai_toolkit(family, arch, choice, expected, tiny, tmp_path):
    config = from_form(tmp_path, arch, network={"network_kwargs": choice}, model={"quantize": False})
    layers = {name: 4 for name in linear_layers(tiny(family)) if re.search(expected, name)}
    assert layers
    assert adapted(config, tiny(family)) == layers


def test_layers_are_chosen_in_any_block():
    def rank_of(name):
        return 8 if re.fullmatch(r"blocks\.(1\d|2[0-7]|5)\.q", name) else 0

    ranks = by_pattern({"layers.{}.to_q": "blocks.{}.q"}, rank_of, 4)
    chosen = [number for number in range(48) if value_for(f"transformer.layers.{number}.to_q", ranks, 4)]
    assert chosen == [5, *range(10, 28)]


def in_diffusers(original):
    """The name that diffusers' own converter has for one of Anima's layers."""
    [key] = _convert_non_diffusers_anima_lora_to_diffusers({f"diffusion_model.{original}.lora_A.weight": None})
    return key.removesuffix(".lora_A.weight")


ATTENTION = [f"{kind}_attn.{name}_proj" for kind in ("self", "cross") for name in ("q", "k", "v", "output")]
MLP = ["mlp.layer1", "mlp.layer2"]
MODULATION = [f"adaln_modulation_{kind}.{number}" for kind in ("self_attn", "cross_attn", "mlp") for number in (1, 2)]
OUTSIDE = ["x_embedder.proj.1", "t_embedder.1.linear_1", "t_embedder.1.linear_2", "final_layer.linear"]
OUTSIDE += ["final_layer.adaln_modulation.1", "final_layer.adaln_modulation.2"]


@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [
        ([], {"*_attn.*_proj": 4, "*.mlp.*": 4}),
        (["include_patterns=['.*']"], {"*": 4}),
        (["exclude_patterns=['.*']", "include_patterns='.*final_layer.*'"], {"final_layer.*": 4}),
        (
            ["exclude_patterns=['.*cross_attn.*']", r"network_reg_dims=blocks\.1\..*=2,.*mlp.*=0"],
            {"*.self_attn.*": 4, "blocks.1.self_attn.*": 2, "blocks.1.mlp.*": 2},
        ),
    ],
)
def test_the_same_layers_as_in_kohyas_anima(arguments, ranks, tiny, tmp_path):
    blocks = Model.open(ModelChoice(str(tiny("anima")))).source.config_of("transformer")["num_layers"]
    names = [f"blocks.{number}.{name}" for number in range(blocks) for name in (*ATTENTION, *MLP, *MODULATION)]
    expected = {
        in_diffusers(name): rank
        for pattern, rank in ranks.items()
        for name in (*names, *OUTSIDE)
        if fnmatchcase(name, pattern)
    }
    assert adapted(toml(tmp_path / "a.toml", ANIMA | {"network_args": arguments}), tiny("anima")) == expected


def test_animas_learning_rates(tmp_path):
    options = ANIMA | {"learning_rate": 1e-4, "self_attn_lr": 1, "network_args": ["network_reg_lrs=.*cross.*=5e-5"]}
    rates = order_of(toml(tmp_path / "a.toml", options)).settings.lora.lrs
    assert [value_for(in_diffusers(f"blocks.3.{name}"), rates, None) for name in ATTENTION] == [None] * 4 + [5e-5] * 4
    settings = order_of(
        toml(tmp_path / "a.toml", {"qwen3": "x", "learning_rate": 1e-5, "mlp_lr": 2e-5, "llm_adapter_lr": 0})
    ).settings
    assert settings.method == "full"
    assert [
        value_for(in_diffusers(f"blocks.3.{name}"), settings.lora.lrs, None) for name in (*MLP, MODULATION[-1])
    ] == [2e-5, 2e-5, None]


def test_the_gui_takes_animas_own_fields(tmp_path):
    fields = {"LoRA_type": "Kohya LoKr", "factor": 8, "anima_checkbox": True, "unet_lr": 1e-4, "text_encoder_lr": 0}
    fields |= {"pretrained_model_name_or_path": "anima.safetensors", "vae": "sdxl.safetensors", "fp8_base": True}
    fields |= {"anima_qwen3": "qwen3.safetensors", "anima_vae": "vae.safetensors", "anima_llm_adapter_path": ""}
    fields |= {"timestep_sampling": "uniform", "discrete_flow_shift": 3, "anima_attn_mode": "flash", "clip_skip": 1}
    fields |= {"anima_timestep_sampling": "shift", "anima_discrete_flow_shift": 2, "anima_sigmoid_scale": 1.3}
    (config := tmp_path / "a.json").write_text(json.dumps(fields | {"anima_t5_max_token_length": 512}))
    request = order_of(config)
    settings = request.settings
    assert (request.model.vae, dict(request.model.parts)) == ("vae.safetensors", {"text_encoder": "qwen3.safetensors"})
    assert (settings.method, settings.lora.factor, settings.quantize) == ("lokr", 8, None)
    assert (settings.timesteps.sampling, settings.timesteps.shift, settings.timesteps.std) == ("logit_normal", 2, 1.3)
    assert "anima_vae" in request.translation.translated


@pytest.mark.parametrize(
    ("script", "words", "expected"),
    [
        ("anima_train.py", "--llm_adapter_lr 0 --timestep_sampling shift", {"method": "full", "timesteps.shift": 1}),
        (
            "anima_train_network.py",
            "--network_module networks.loha --cache_text_encoder_outputs --weighting_scheme cosmap",
            {"method": "loha", "lora.text_encoder": False, "loss.weighting": "cosmap"},
        ),
        ("qwen_image_21_train_network.py", "--dit x --fp8_vl", {"method": "lora", "conventions": "musubi"}),
    ],
)
def test_a_scripts_name_tells_the_model(script, words, expected, tmp_path):
    (config := tmp_path / "run.sh").write_text(f"accelerate launch {script} {words}\n")
    assert order_of(config).settings.flat().items() >= expected.items()


def test_musubis_transformer_may_be_a_folder(tmp_path):
    (tmp_path / "dit").mkdir()
    (tmp_path / "dit/config.json").write_text("{}")
    choice = order_of(toml(tmp_path / "a.toml", QWEN | {"dit": "dit"})).model
    assert (choice.name, dict(choice.parts)) == ("Qwen/Qwen-Image-2.1", {"transformer": str(tmp_path / "dit")})


def logit_normal(mean):
    return lambda level: stats.norm.cdf(special.logit(level), mean)


def shifted_uniform(shift, lowest=0.0):
    def distribution(level):
        level = (level - lowest) / (1 - lowest)
        return level / (shift - (shift - 1) * level)

    return distribution


@pytest.mark.parametrize(
    ("family", "options", "shape", "distribution"),
    [
        ("anima", ANIMA | {"discrete_flow_shift": 3}, (64, 64), logit_normal(0)),
        ("anima", "anima", (64, 64), shifted_uniform(3)),
        ("flux3", "flux3", (32, 32), shifted_uniform(6.93)),
        ("qwen21", "qwen_image_2", (64, 128), shifted_uniform(math.exp(0.9), 0.02)),
        ("qwen21", QWEN | {"timestep_sampling": "qwen_shift"}, (64, 128), logit_normal(0.9)),
        ("ltx2", LTX | {"timestep_sampling": "shifted_logit_normal"}, (4, 16, 16), logit_normal(0.95)),
        ("ltx2", LTX | {"shifted_logit_shift": 2}, (4, 16, 16), logit_normal(2)),
    ],
)
def test_noise_levels_have_their_distribution(family, options, shape, distribution, tiny, tmp_path):
    if isinstance(options, str):
        config = from_form(tmp_path, options, train={"timestep_type": "shift"})
    else:
        config = toml(tmp_path / "a.toml", options)
    model = Model.open(ModelChoice(str(tiny(family))))
    objective = Denoising(model, resolve(order_of(config).settings, model, "fp32", 1))
    latent = torch.zeros(1, *shape)
    levels = [objective.add_noise(latent, latent, seed).time for seed in range(1000)]
    assert stats.kstest(levels, distribution).statistic < 0.05


@pytest.mark.parametrize(
    ("options", "refused"),
    [
        ({"network_module": "networks.lora_anima"}, "network_train_unet_only"),
        (ANIMA | {"network_args": ["train_llm_adapter=True"]}, "network_args.train_llm_adapter"),
        (ANIMA | {"network_args": ["exclude_patterns=['(']"]}, "network_args.exclude_patterns"),
        (ANIMA | {"network_args": ["exclude_patterns=['.*']"]}, "network_args.exclude_patterns"),
        (ANIMA | {"network_args": ["network_reg_dims=.*mlp.*"]}, "network_args.network_reg_dims"),
        (ANIMA | {"network_module": "lycoris.kohya", "qwen3": "x"}, "network_module"),
        (ANIMA | {"qwen3_max_token_length": 256}, "qwen3_max_token_length"),
        (ANIMA | {"loss_type": "huber", "huber_schedule": "exponential"}, "huber_schedule"),
        ({"qwen3": "x", "learning_rate": 1e-5}, "llm_adapter_lr"),
        (LTX | {"ltx_version": "2.3"}, "shifted_logit_mode"),
        (LTX | {"ltx2_mode": "audio"}, "ltx2_mode"),
        (LTX | {"lora_target_preset": "av_ic"}, "lora_target_preset"),
        ({key: value for key, value in LTX.items() if "first_frame" not in key}, "ltx2_first_frame_conditioning_p"),
        (
            ("anima", {"model": {"model_kwargs": {"train_text_conditioner": True}}}),
            "model.model_kwargs.train_text_conditioner",
        ),
        (
            ("flux3", {"model": {"model_kwargs": {"match_target_res": False}}, "dataset": {"control_path_1": "."}}),
            "model.model_kwargs.match_target_res",
        ),
        (("ltx2", {"train": {"timestep_type": "shift"}}), "train.timestep_type"),
        (("ltx2", {"dataset": {"num_frames": 9, "do_i2v": True}}), "do_i2v"),
        (("ltx2", {"dataset": {"num_frames": 9, "audio_normalize": True}}), "audio_normalize"),
        (("ltx2", {"dataset": {"auto_frame_count": True}}), "auto_frame_count"),
    ],
)
def test_what_diffloom_cannot_do_is_refused_until_it_is_ignored(options, refused, tmp_path):
    if isinstance(options, dict):
        config = toml(tmp_path / "a.toml", options)
    else:
        config = from_form(tmp_path, options[0], **options[1])
    assert translate(config).blocking == [refused]
    assert refused in order_of(config, **{"data.ignore": [refused]}).translation.unsupported


@pytest.mark.parametrize("has_sound", [True, False])
def test_ai_toolkits_sound_options(has_sound, tmp_path):
    dataset = {"num_frames": 17, "fps": 25, "do_audio": has_sound}
    changes = {"dataset": dataset, "train": {"audio_loss_multiplier": 0.5}, "sample": {"num_frames": 50}}
    settings = order_of(from_form(tmp_path, "ltx2", **changes)).settings
    assert (settings.data.frames, settings.data.fps, settings.sample.frames) == ([17], 25, 49)
    assert (settings.data.audio, settings.loss.audio_weight) == (has_sound, 0.5 if has_sound else 1)


@pytest.mark.parametrize("is_rgba", [True, False])
def test_ai_toolkit_learns_transparency_only_if_asked(is_rgba, tmp_path):
    config = from_form(tmp_path, "qwen_image_2", model={"model_kwargs": {"rgba": is_rgba}})
    assert order_of(config).settings.data.alpha == is_rgba


@pytest.mark.parametrize(("rate", "last"), [(24, 16), (50, 32)])
def test_the_fork_of_musubi_finds_each_videos_rate(rate, last, tmp_path):
    """It keeps every frame of a video near 25 a second, and has lengths of 8 n + 1 frames."""
    write_clip(tmp_path / "a.mp4", [Image.new("RGB", (64, 64), (4 * number,) * 3) for number in range(61)], rate)
    (tmp_path / "a.txt").write_text("a fade")
    (tmp_path / "data.toml").write_text("[[datasets]]\nvideo_directory = '.'\nresolution = 32\ntarget_frames = [21]")
    request = order_of(toml(tmp_path / "a.toml", LTX | {"dataset_config": "data.toml"}))
    [sample], _ = read_samples(request.dataset, request.settings)
    [window] = sample.windows()
    numbers = [round(np.mean(frame) / 4) for frame in window.images()]
    assert (request.settings.data.fps, len(numbers), numbers[-1]) == (25, 17, last)


def test_with_one_frame_ai_toolkit_reads_no_videos(tmp_path):
    write_clip(tmp_path / "a.mp4", [Image.new("RGB", (64, 64))] * 9)
    Image.new("RGB", (64, 64)).save(tmp_path / "b.png")
    request = order_of(from_form(tmp_path, "ltx2", dataset={"default_caption": "black"}))
    samples, _ = read_samples(request.dataset, request.settings)
    assert [sample.name.rpartition("/")[2] for sample in samples] == ["b.png"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("anima", ANIMA),
        *matrix(("anima", "anima"), ("flux3", "flux3"), ("qwen21", "qwen_image_2"), ("qwen21", QWEN)),
        *matrix(("ltx2", "ltx2"), ("ltx2", LTX)),
    ],
)
def test_a_translated_config_trains(family, options, tiny, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.txt").write_text("a fox")
    frames = [Image.new("RGB", (64, 64), (9 * number, 80, 200)) for number in range(9)]
    if family == "ltx2":
        write_sounding_clip(data / "a.mp4", frames, 24, beeps({0: 440}, 9 / 24, 16_000))
        source = "video_directory = 'data'\ntarget_frames = [9]"
    else:
        frames[0].save(data / "a.png")
        source = "image_directory = 'data'"
    if isinstance(options, str):
        dataset = {"folder_path": data, "num_frames": 9 if family == "ltx2" else 1}
        config = from_form(tmp_path, options, dataset=dataset, sample={"num_frames": 9})
    else:
        (tmp_path / "data.toml").write_text(f"[[datasets]]\nresolution = 32\ncaption_extension = '.txt'\n{source}")
        config = toml(tmp_path / "a.toml", options | {"dataset_config": "data.toml"})
    succeed("train", tiny(family), "--config", config, "-o", tmp_path / "run", "steps=1", "dtype=fp32")
    trained = {key.partition(".lora_")[0]: each for key, each in weights(tmp_path / "run").items() if "lora_B" in key}
    assert trained.keys() == adapted(config, tiny(family)).keys()
    assert all(each.any() for key, each in trained.items() if re.search(r"(?<!cond)\.0\.(audio_)?attn", key))
