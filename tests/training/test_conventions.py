"""An imported config trains what its trainer would. Stock diffusers, peft and transformers are the references."""

import json
import shutil

import pytest
import torch
import transformers
from diffusers import DDPMScheduler
from safetensors.torch import load_file

import diffloom
from diffloom.assembly.model import Model
from diffloom.options import ModelChoice
from diffloom.training.inputs.examples import read_examples
from diffloom.training.inputs.windows import Windows
from diffloom.training.objectives.denoising import Denoising
from diffloom.training.optimizers import rate_factor
from diffloom.training.request import read_train_request
from diffloom.training.resolution import fill_in_counts, resolve
from diffloom.weights.files import read_header
from support.commands import refusal, succeed
from support.runs import losses, metrics, train, train_on
from support.stock import load_stock
from support.their_configs import FLUX, LORA, MUSUBI, adapted, job, order_of, toml

COMFYUI = "comfyui_lora_weights.safetensors"
LONG = "a red fox, " * 10 + "in ink"


def opened(folder):
    return Model.open(ModelChoice(str(folder)))


def run_of(options, model, photos, folder, **overrides):
    """Train a kohya config for one step, and return the file that kohya would go on from."""
    usual = {"resolution": 32, "max_train_steps": 1, "network_train_unet_only": True, "caption_extension": ".txt"}
    config = toml(folder.with_suffix(".toml"), usual | options)
    diffloom.train(model, photos, folder, config=config, device="cpu", **overrides)
    return load_file(folder / COMFYUI)


@pytest.mark.parametrize("caption", [LONG, "an owl", ""])
def test_kohyas_150_tokens_are_always_152_states_and_not_split_at_commas(caption, tiny, tmp_path):
    stock = load_stock(tiny("sdxl"))
    tokenizer, network = stock.tokenizer_2, stock.text_encoder_2
    ids = tokenizer(caption, padding="max_length", truncation=True, max_length=152).input_ids
    rows = torch.tensor([[ids[0], *ids[start : start + 75], ids[-1]] for start in (1, 76)])
    output = network(rows, output_hidden_states=True)
    first, second = output.hidden_states[-2]

    model = opened(tiny("sdxl"))
    windows = Windows.of_captions(model, order_of(toml(tmp_path / "a.toml", LORA | {"max_token_length": 150})).settings)
    ours = windows.encode(model, model.family.text_encoders[1], network, tokenizer, [caption])
    torch.testing.assert_close(ours["states_2"][0], torch.cat([first[:76], second[1:]]))
    torch.testing.assert_close(ours["pooled"][0], output.text_embeds[0])


def test_a_captions_end_is_learnt_unless_a_config_cuts_it_off(tiny, photos, tmp_path):
    def loss(name, prompt, **settings):
        train(tiny("sd"), photos, tmp_path / name, steps=1, **{"data.prompt": prompt}, **settings)
        return losses(tmp_path / name)

    config = toml(tmp_path / "a.toml", LORA | {"network_train_unet_only": True})
    assert loss("ink", LONG) != loss("oil", LONG.replace("ink", "oil"))
    assert loss("cut-ink", LONG, config=config) == loss("cut-oil", LONG.replace("ink", "oil"), config=config)


def test_a_caption_that_no_encoder_reads_whole_is_refused(tiny, photos, tmp_path):
    words = "train", tiny("flux"), photos, "-o", tmp_path / "run", "resolution=32", "steps=1"
    assert "data.max_tokens=null" in refusal(*words, f"data.prompt={'a red fox, ' * 400}")
    assert "sample.prompts" in refusal(*words, f"sample.prompts={'a red fox ' * 400}")
    assert not (tmp_path / "run").exists()
    model = opened(tiny("flux"))
    for overrides in ({"data.prompt": LONG}, {"data.prompt": LONG * 40, "data.max_tokens": None}):
        assert read_examples(model, str(photos), resolve(order_of(None, **overrides).settings, model, "fp32", 1))


def test_the_export_has_the_alpha_and_a_run_goes_on_from_it_as_in_kohya(tiny, photos, tmp_path):
    model = tiny("sd")
    sizes = {"network_dim": 4, "network_alpha": 1, "learning_rate": 1e-2}
    first = run_of(LORA | sizes, model, photos, tmp_path / "first")
    folded = load_file(tmp_path / "first/pytorch_lora_weights.safetensors")
    layer = "mid_block.attentions.0.proj_in"
    key = f"lora_unet_{layer.replace('.', '_')}"
    assert first[f"{key}.alpha"] == 1
    torch.testing.assert_close(first[f"{key}.lora_up.weight"] / 4, folded[f"unet.{layer}.lora_B.weight"])
    # Adam's first step moves each weight by the learning rate.
    assert first[f"{key}.lora_up.weight"].abs().max() == pytest.approx(1e-2, rel=0.01)
    header = read_header(tmp_path / "first" / COMFYUI).metadata
    expected = {"ss_network_module": "networks.lora", "ss_network_dim": "4", "ss_network_alpha": "1.0"}
    assert expected.items() <= header.items()
    assert str(tmp_path) not in json.dumps(header)

    start = {"network_weights": tmp_path / "first" / COMFYUI, "learning_rate": 1e-20, "network_args": ["conv_dim=2"]}
    of_file = run_of(LORA | start | {"dim_from_weights": True, "network_alpha": 8}, model, photos, tmp_path / "file")
    torch.testing.assert_close(of_file, first)
    of_config = run_of(LORA | start | {"network_dim": 4, "network_alpha": 2}, model, photos, tmp_path / "config")
    torch.testing.assert_close(of_config[f"{key}.lora_up.weight"], first[f"{key}.lora_up.weight"])
    assert of_config[f"{key}.alpha"] == 2
    assert len(of_config["lora_unet_mid_block_resnets_0_conv1.lora_down.weight"]) == 2

    config = toml(tmp_path / "wide.toml", LORA | start | {"network_dim": 8, "resolution": 32})
    assert "dim_from_weights" in refusal("train", model, photos, "--config", config, "-o", tmp_path / "wide")
    succeed("export", "lora", tmp_path / "first", "--model", model, "--format=kohya", "-o", tmp_path / "a.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "a.safetensors"), first)


def test_the_query_key_and_value_share_one_lora_unless_they_are_split(tiny, photos, tmp_path):
    options = FLUX | {"learning_rate": 1e-2, "scale_weight_norms": 1e-3, "network_dim": 4, "network_alpha": 2}
    fused = run_of(options, tiny("flux"), photos, tmp_path / "fused", steps=2)
    key = "lora_unet_single_blocks_0_linear1"
    up, down, alpha = (fused[f"{key}.{ending}"] for ending in ("lora_up.weight", "lora_down.weight", "alpha"))
    assert (len(down), alpha) == (4, 2)
    assert up.abs().sum(1).all()
    assert (up @ down).norm() * alpha / 4 == pytest.approx(1e-3, rel=1e-3)
    assert not order_of(toml(tmp_path / "a.toml", FLUX | {"network_args": ["split_qkv=True"]})).settings.lora.fused


def test_kohya_weights_by_the_snr_from_before_the_rescaling(tiny, tmp_path):
    options = {"zero_terminal_snr": True, "v_parameterization": True, "min_snr_gamma": 5, "min_timestep": 990}
    model = opened(tiny("sd"))
    objective = Denoising(
        model, resolve(order_of(toml(tmp_path / "a.toml", LORA | options)).settings, model, "fp32", 1)
    )
    sample = objective.add_noise(torch.zeros(4, 2, 2), torch.zeros(4, 2, 2), seed=0)
    plain = DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    assert sample.weight == pytest.approx(plain.alphas_cumprod[sample.time].item(), rel=1e-4)  # snr / (snr + 1)


@pytest.mark.parametrize("processes", [1, 3])
@pytest.mark.parametrize(
    ("name", "warmup", "arguments"),
    [
        ("constant_with_warmup", 4, {}),
        ("linear", 0.25, {}),
        ("cosine_with_restarts", 5, {"num_cycles": 2}),
        ("polynomial", 2, {"power": 2}),
        ("cosine_with_min_lr", 4, {"num_cycles": 1, "min_lr_rate": 0.1}),
    ],
)
def test_each_gpu_adds_a_batch_and_advances_the_schedule(name, warmup, arguments, processes, tiny, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "img/2_fox")
    options = {"train_data_dir": "img", "resolution": 32, "train_batch_size": 2, "max_train_epochs": 5}
    options |= {"lr_scheduler": name, "lr_warmup_steps": warmup, "learning_rate": 1e-5, "lr_scheduler_power": 2}
    options |= {"lr_scheduler_num_cycles": 2, "lr_scheduler_min_lr_ratio": 0.1}
    order = read_train_request(toml(tmp_path / "a.toml", LORA | options), ModelChoice(""), None, None, {}, processes)
    model = opened(tiny("sd"))
    settings = resolve(order.settings, model, "fp32", processes)
    fill_in_counts(settings, examples := read_examples(model, order.dataset, settings))
    assert settings.steps == 5 * -(-5 // processes)
    assert {len(examples.of_step(step)) for step in range(1, settings.steps + 1)} == {2 * processes}

    turns = settings.steps * processes
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-5)
    first = int(warmup * turns) if warmup < 1 else warmup
    [theirs] = transformers.get_scheduler(name, optimizer, first, turns, arguments).lr_lambdas
    ours = [rate_factor(settings, step + 1) for step in range(settings.steps)]
    assert ours == pytest.approx([theirs(step * processes) for step in range(settings.steps)])
    assert ours[0] == 0


@pytest.mark.exhaustive
def test_a_run_keeps_its_number_of_gpus_on_other_devices(tiny, photos, tmp_path):
    options = LORA | {"resolution": 32, "learning_rate": 1e-2, "lr_scheduler": "constant_with_warmup"}
    config = toml(tmp_path / "a.toml", options | {"lr_warmup_steps": 8, "caption_extension": ".txt"})
    for steps, devices in ((2, 2), (3, None)):
        diffloom.train(tiny("sd"), photos, tmp_path / "run", config=config, steps=steps, devices=devices, device="cpu")
    assert [row["lr"] for row in metrics(tmp_path / "run")] == pytest.approx([0, 0.0025, 0.005])


def test_a_short_last_step_of_an_epoch_weighs_less(tiny, photos, tmp_path):
    options = {"train_data_dir": photos, "resolution": 32, "gradient_accumulation_steps": 4}
    order = order_of(toml(tmp_path / "a.toml", LORA | options))
    examples = read_examples(opened(tiny("sd")), order.dataset, order.settings)
    assert [each.weight for each in examples.of_step(2)] == [0.25]


@pytest.mark.parametrize(
    ("options", "is_left_out"),
    [
        (FLUX | {"network_args": ["img_mod_dim=0"]}, lambda name: "norm1.linear" in name),
        (FLUX | {"network_args": ["train_double_block_indices=0"]}, lambda name: ".transformer_blocks.1." in name),
        (LORA | {"network_args": ["mid_lr_weight=0"]}, lambda name: "mid_block" in name),
    ],
)
@pytest.mark.parametrize("is_gui", [False, True])
def test_a_text_of_0_leaves_layers_out(options, is_left_out, is_gui, tiny, tmp_path):
    is_flux = "flux" in options["network_module"]
    model = tiny("flux" if is_flux else "sd")
    every = adapted(toml(tmp_path / "all.toml", options | {"network_args": []}), model)
    config = toml(tmp_path / "a.toml", options)
    if is_gui:
        fields = {"LoRA_type": "Flux1" if is_flux else "Standard", "model_prediction_type": "raw"}
        (config := tmp_path / "a.json").write_text(json.dumps(fields | dict([options["network_args"][0].split("=")])))
    assert adapted(config, model).keys() == {name for name in every if not is_left_out(name)} != every.keys()


@pytest.mark.parametrize("split_mode", [False, True])
def test_the_gui_passes_on_only_some_of_its_fields(split_mode, tmp_path):
    fields = {"LoRA_type": "Flux1", "model_prediction_type": "raw", "weighting_scheme": "logit_normal"}
    fields |= {"train_blocks": "double", "split_mode": split_mode, "max_grad_norm": 0, "guidance_scale": 0}
    (config := tmp_path / "a.json").write_text(json.dumps(fields))
    settings = order_of(config).settings
    assert settings.lora.ranks == ({"transformer_blocks.*": 0} if split_mode else {})
    assert (settings.timesteps.sampling, settings.max_grad_norm, settings.embedded_guidance) == ("uniform", 1, 3.5)


@pytest.mark.parametrize(
    "options",
    [
        LORA | {"t5xxl": "t5.safetensors", "apply_t5_attn_mask": True, "model_prediction_type": "additive"},
        LORA | {"learning_rate_te": 1e-5, "stop_text_encoder_training": 50, "block_lr": "1"},
        LORA | {"network_args": ["algo=loha", "conv_alpha=4", "block_alphas=1,2", "train_blocks=single"]},
        LORA | {"lr_scheduler": "polynomial", "lr_scheduler_min_lr_ratio": 5e-5, "resume_from_huggingface": True},
        LORA | {"train_data_dir": ".", "keep_tokens_separator": "|||", "caption_separator": ";"},
        FLUX | {"network_args": ["conv_dim=4", "mid_lr_weight=0"], "min_snr_gamma": 5},
        MUSUBI | {"preserve_distribution_shape": True, "network_train_unet_only": True, "noise_offset": 0.1},
        {"learning_rate": 1e-6, "network_dim": 8, "unet_lr": 1.0},
    ],
)
def test_what_a_script_would_ignore_does_not_stop_the_run(options, tmp_path):
    order = order_of(toml(tmp_path / "a.toml", options))
    assert not order.translation.unsupported
    assert order.settings.dtype == "fp32"
    assert not order.settings.lora.ranks


def test_ai_toolkits_rates_clipping_and_captions(tiny, photos, tmp_path):
    options = {"lr": 1e-4, "unet_lr": 1.0, "text_encoder_lr": 1.0, "train_text_encoder": True, "refiner_lr": 1.0}
    options |= {"optimizer": "adafactor", "max_grad_norm": 0.5, "gradient_accumulation": 2}
    process = {"model": {"arch": "sd15"}, "network": {"linear": 4}, "datasets": [{"folder_path": photos}]}
    config = job(tmp_path / "a.yaml", train=options, trigger_word="sks", **process)
    order = order_of(config, **{"data.prompt": "a fox, asleep"})
    settings = order.settings
    assert (settings.lr, settings.lora.text_encoder_lr, settings.max_grad_norm) == (1e-4, None, 0)
    batch = read_examples(opened(tiny("sd")), order.dataset, settings).of_step(1)
    assert [(each.caption, each.weight * settings.gradient_scale) for each in batch] == [("sks a fox,  asleep", 1)] * 2


def test_ai_toolkit_clips_each_network_apart(tiny, photos, tmp_path):
    options = {"lr": 1.0, "steps": 1, "train_text_encoder": True, "max_grad_norm": 1e-6}
    config = job(tmp_path / "a.yaml", train=options, network={"linear": 2}, save={"dtype": "fp32"})
    diffloom.train(tiny("sd"), photos, tmp_path / "run", config=config, resolution=32, optimizer={"name": "sgd"})
    tensors = load_file(tmp_path / "run" / COMFYUI)
    for prefix in ("lora_unet", "lora_te"):
        moved = torch.cat([each.flatten() for key, each in tensors.items() if key.startswith(prefix) and "_up." in key])
        assert moved.norm() == pytest.approx(1e-6, rel=0.02)


@pytest.mark.parametrize(("architecture", "shift"), [("flux2_klein_4b", 3.158), ("flux2", 3.158), ("zimage", 3)])
def test_ai_toolkits_shift_at_1024_px(architecture, shift, tiny, tmp_path):
    config = job(tmp_path / "a.yaml", model={"arch": architecture}, train={"timestep_type": "shift"})
    model = opened(tiny("klein"))
    objective = Denoising(model, resolve(order_of(config).settings, model, "fp32", 1))
    latent = torch.zeros(1, 128, 128)
    even = torch.rand((), generator=torch.Generator().manual_seed(0)).item()
    assert objective.add_noise(latent, latent, 0).time == pytest.approx(shift * even / (1 + (shift - 1) * even), 1e-3)


@pytest.mark.exhaustive
def test_a_shared_lora_trains_alike_when_it_is_sharded_and_resumed(tiny, photos, tmp_path):
    settings = {"lora": {"fused": True, "rank": 2, "dropout": 0.1}}
    train(tiny("flux"), photos, tmp_path / "one", **settings)
    for steps in (2, 4):
        train_on(2, tiny("flux"), photos, tmp_path / "two", parallel="fsdp", steps=steps, **settings)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-4)
