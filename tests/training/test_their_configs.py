"""Configs of kohya, musubi-tuner and ai-toolkit."""

import json
import math
import shutil

import numpy as np
import published
import pytest
import torch
from safetensors.torch import load_file
from scipy import special, stats

import diffloom
from diffloom.assembly.model import Model
from diffloom.families.shared.unet_names import of_unet
from diffloom.options import ModelChoice
from diffloom.training.inputs.examples import read_examples
from diffloom.training.objectives.denoising import Denoising
from diffloom.training.patterns import matches
from diffloom.training.resolution import resolve
from diffloom.weights.networks import empty_network
from support.commands import invoke, refusal, succeed
from support.runs import assert_identical, metrics, weights
from support.stock import load_stock
from support.their_configs import FLUX, LORA, MUSUBI, adapted, job, order_of, toml


def layers_within(pipeline, classes):
    """kohya adapts the layers inside modules of certain classes."""
    return {
        name: layer
        for component, network in pipeline.components.items()
        if isinstance(network, torch.nn.Module) and component != "vae"
        for path, module in network.named_modules(prefix=component)
        if type(module).__name__ in classes
        for name, layer in module.named_modules(prefix=path)
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)
    }


@pytest.fixture
def project(photos, tmp_path):
    """A folder as kohya's users have it."""
    shutil.copytree(photos, tmp_path / "img" / "2_sks fox")
    shutil.copytree(photos, tmp_path / "reg" / "1_fox", ignore=shutil.ignore_patterns("*.txt"))
    (tmp_path / "prompts.txt").write_text("# at the start\nsks fox --w 32 --h 32 --s 2 --d 1\n")
    return tmp_path


def test_a_kohya_config_runs_as_it_is_and_as_converted(tiny, project):
    options = LORA | {
        "pretrained_model_name_or_path": tiny("sdxl"),
        "output_dir": project / "out",
        "output_name": "fox",
    }
    options |= {"train_data_dir": "C:\\lora\\img", "reg_data_dir": "reg", "caption_extension": ".txt", "xformers": True}
    options |= {"resolution": "32,32", "train_batch_size": 2, "gradient_accumulation_steps": 2, "max_train_epochs": 1}
    options |= {"optimizer_type": "AdamW8bit", "optimizer_args": ["betas=0.9,0.99"], "learning_rate": 1e-3}
    options |= {"sample_prompts": "prompts.txt", "sample_every_n_epochs": 1, "save_precision": "fp16"}
    config = toml(project / "fox.toml", options | {"wandb_api_key": "s3cret", "mixed_precision": "no"})
    result = invoke("train", "--config", config)
    assert result.exit_code == 0, result.stderr
    assert "Without effect here: xformers" in result.stderr
    run = project / "out/fox"
    assert len(metrics(run)) == 2 * 10 / 2 / 2
    assert {key.partition(".")[0] for key in weights(run)} == {"unet", "text_encoder", "text_encoder_2"}
    assert {each.dtype for each in weights(run).values()} == {torch.float16}
    assert len(list(run.glob("samples/*"))) == 2

    report = succeed("convert", config, "-o", ours := project / "elsewhere" / "config.yaml")
    lists = report["translated"], report["without_effect"], list(report["unsupported"])
    assert all(sum(key in each for each in lists) == 1 for key in (*options, "wandb_api_key"))
    assert "s3cret" not in json.dumps(report) + ours.read_text() + result.stderr
    config.unlink()
    diffloom.train(config=ours, output=project / "again")
    assert_identical(project / "again", run)
    assert succeed("plan", "--train", "--config", ours)["job"]["batch_size"] == 4
    assert "exists already" in refusal("convert", ours, "-o", ours)


def test_kohyas_defaults_are_not_ours(tmp_path):
    settings = order_of(toml(tmp_path / "a.toml", LORA)).settings
    assert (settings.lr, settings.steps, settings.lora.rank, settings.lora.alpha) == (2e-6, 1600, 4, 1)
    assert settings.lora.text_encoder
    settings = order_of(toml(tmp_path / "b.toml", FLUX | {"unet_lr": 1e-3, "learning_rate": 1e-4})).settings
    assert (settings.embedded_guidance, settings.lr, settings.lora.text_encoder_lr) == (3.5, 1e-3, 1e-4)
    assert settings.sample.guidance is None


def test_without_an_extension_kohya_reads_no_txt_files(project):
    config = toml(project / "a.toml", LORA | {"train_data_dir": "img", "resolution": 32})
    [folder] = order_of(config).settings.data.folders
    assert (folder["caption_extension"], folder["class_tokens"], folder["num_repeats"]) == (".caption", "sks fox", 2)


def test_a_dataset_file_beats_the_config_and_may_have_several_resolutions(tiny, project):
    subset = "[[datasets]]\nresolution = {}\nbatch_size = 5\n[[datasets.subsets]]\nimage_dir = '{}'\n"
    (project / "data.toml").write_text(subset.format(32, "img/2_sks fox") + subset.format(48, "reg/1_fox"))
    options = {"dataset_config": "data.toml", "resolution": 64, "train_batch_size": 1, "flip_aug": True}
    config = toml(project / "a.toml", LORA | options | {"max_train_epochs": 1, "validation_split": 0.0})
    settings = order_of(config).settings
    assert (settings.resolution, settings.batch_size, settings.data.flip) == ([32, 48], 5, True)
    succeed("train", tiny("sd"), "--config", config, "-o", project / "run", "dtype=fp32")
    assert len(metrics(project / "run")) == 2


ATTENTION, CLIP = {"Transformer2DModel"}, {"CLIPAttention", "CLIPMLP"}
CONVOLUTIONS = {"ResnetBlock2D", "Downsample2D", "Upsample2D"}


@pytest.mark.parametrize(
    ("family", "options", "classes", "left_out"),
    [
        ("sdxl", LORA, ATTENTION | CLIP, ()),
        ("sd", LORA | {"network_args": ["conv_dim=2"], "network_train_unet_only": True}, ATTENTION | CONVOLUTIONS, ()),
        ("sd", LORA | {"network_train_text_encoder_only": True}, CLIP, ()),
        ("flux", FLUX, {"FluxTransformerBlock", "FluxSingleTransformerBlock"} | CLIP, ()),
        ("flux", FLUX | {"network_args": ["train_blocks=single"]}, {"FluxSingleTransformerBlock"} | CLIP, ()),
        ("flux", {"dit": "x", "network_module": "networks.lora_flux"}, {"FluxTransformer2DModel"}, ("norm", "embed")),
        ("qwen", MUSUBI, {"QwenImageTransformerBlock"}, ()),
        (
            "zimage",
            MUSUBI | {"network_module": "networks.lora_zimage"},
            {"ZImageTransformerBlock"},
            ("_mod", "_refiner"),
        ),
        ("krea", MUSUBI | {"network_module": "networks.lora_krea2"}, {"Krea2Transformer2DModel"}, ()),
    ],
)
def test_the_same_layers_are_adapted(family, options, classes, left_out, tiny, tmp_path):
    layers = layers_within(load_stock(tiny(family)), classes)
    expected = {
        name: 2 if getattr(layer, "kernel_size", None) == (3, 3) else 4
        for name, layer in layers.items()
        if not any(word in name for word in left_out) and not (left_out and name == "transformer.proj_out")
    }
    assert expected
    assert adapted(toml(tmp_path / "a.toml", options), tiny(family)) == expected


@pytest.mark.parametrize(("network", "classes"), [({}, ATTENTION), ({"conv": 2}, ATTENTION | CONVOLUTIONS)])
def test_the_same_layers_as_in_ai_toolkit(network, classes, tiny, tmp_path):
    layers = layers_within(load_stock(tiny("sd")), classes)
    expected = {name: 2 if getattr(layer, "kernel_size", None) == (3, 3) else 4 for name, layer in layers.items()}
    assert adapted(job(tmp_path / "a.yaml", network={"linear": 4} | network), tiny("sd")) == expected


@pytest.mark.parametrize(("family", "preset"), [("sd", "full"), ("sd", "attn-mlp"), ("sdxl", "full")])
def test_the_same_layers_as_in_lycoris(family, preset, tiny, tmp_path, monkeypatch):
    """In kohya's SDXL, the layers outside the blocks have names and classes that its presets do not find."""
    from lycoris.config import PRESET
    from lycoris.kohya import create_network

    # The version that kohya's GUI pins has no such class in its presets.
    classes = [each for each in PRESET[preset]["unet_target_module"] if each != "TimestepEmbedding"]
    names = PRESET[preset]["unet_target_name"] if family == "sd" else []
    monkeypatch.setitem(PRESET, preset, PRESET[preset] | {"unet_target_module": classes, "unet_target_name": names})
    stock = load_stock(tiny(family))
    network = create_network(1.0, 4, 1, None, stock.text_encoder, stock.unet, algo="locon", preset=preset, conv_dim=2)
    theirs = {each.lora_name.split("_", 2)[2]: each.lora_dim for each in network.unet_loras}
    options = {"network_module": "lycoris.kohya", "network_args": ["algo=locon", f"preset={preset}", "conv_dim=2"]}
    ours = adapted(toml(tmp_path / "a.toml", options), tiny(family))
    assert {name[5:].replace(".", "_"): rank for name, rank in ours.items() if name.startswith("unet")} == theirs


@pytest.mark.parametrize(("family", "count", "first"), [("sd", 25, 0), ("sdxl", 23, 1)])
def test_blocks_are_numbered_as_in_the_original_unet(family, count, first, tmp_path):
    published.save(family, tmp_path / "model", weights=False)
    unet = empty_network(Model.open(ModelChoice(str(tmp_path / "model")), weights=False).source, "unet")
    dims = ",".join(str(number + 1) for number in range(count))
    options = LORA | {"network_args": [f"block_dims={dims}", f"conv_block_dims={dims}"]}
    ranks = order_of(toml(tmp_path / "a.toml", options)).settings.lora.ranks
    starts = {"input_blocks": 0, "middle_block": 12, "output_blocks": 13} if family == "sd" else None
    starts, seen = starts or {"input_blocks": 0, "middle_block": 9, "output_blocks": 12}, set()
    for original, pieces in of_unet(unet).items():
        side, index, *_ = [*original.split("."), ""]
        if side in starts and original != "input_blocks.0.0":
            number = first + starts[side] + (0 if (family, side) == ("sd", "middle_block") else int(index))
            [pattern] = [each for each in ranks if matches(pieces[0].layer, each)]
            assert ranks[pattern] == number + 1
            seen.add(pattern)
    assert seen == ranks.keys()


def shifted(shift, before):
    """The distribution function of shift · t / (1 + (shift − 1) · t), from that of t."""
    return lambda level: before(level / (shift - (shift - 1) * level))


def logit_normal(mean=0.0, std=1.0):
    return lambda level: stats.norm.cdf(special.logit(level), mean, std)


def of_mode(level):
    even = np.linspace(0, 1, 1001)
    return np.interp(level, 1 - (1 - even - 1.29 * (np.cos(np.pi * even / 2) ** 2 - 1 + even)), even)


@pytest.mark.parametrize(
    ("options", "distribution"),
    [
        (FLUX, shifted(3, stats.uniform.cdf)),
        (FLUX | {"weighting_scheme": "logit_normal", "logit_mean": 1}, shifted(3, logit_normal(-1))),
        (FLUX | {"weighting_scheme": "mode"}, shifted(3, of_mode)),
        (FLUX | {"timestep_sampling": "sigmoid", "discrete_flow_shift": 3, "sigmoid_scale": 2}, logit_normal(0, 2)),
        (FLUX | {"timestep_sampling": "shift", "discrete_flow_shift": 3.16}, shifted(3.16, logit_normal())),
        (FLUX | {"timestep_sampling": "flux_shift"}, shifted(math.exp(0.63), logit_normal())),
        (MUSUBI, stats.uniform.cdf),
        (MUSUBI | {"timestep_sampling": "qwen_shift"}, shifted(math.exp(0.5387), logit_normal())),
        (MUSUBI | {"timestep_sampling": "logsnr", "logit_mean": -6, "logit_std": 2}, logit_normal(3, 1)),
        (
            MUSUBI | {"timestep_sampling": "uniform", "min_timestep": 200, "max_timestep": 700},
            stats.uniform(0.2, 0.5).cdf,
        ),
        ({}, logit_normal()),
        ({"timestep_type": "weighted"}, stats.uniform.cdf),
    ],
)
def test_noise_levels_have_their_distribution(options, distribution, tiny, tmp_path):
    """At 512 px. The options without a network are ai-toolkit's."""
    if "network_module" in options:
        config = toml(tmp_path / "a.toml", options)
    else:
        config = job(tmp_path / "a.yaml", model={"is_flux": True}, train=options)
    model, latent = Model.open(ModelChoice(str(tiny("flux")))), torch.zeros(1, 64, 64)
    objective = Denoising(model, resolve(order_of(config).settings, model, "fp32", 1))
    levels = [objective.add_noise(latent, latent, seed).time for seed in range(3000)]
    assert stats.kstest(levels, distribution).statistic < 0.03


def test_what_changes_the_result_stops_the_run(tiny, photos, tmp_path):
    options = FLUX | {"apply_t5_attn_mask": True, "color_aug": True, "from_a_fork": 3, "off_in_a_fork": False}
    config = toml(tmp_path / "a.toml", options | {"sample_sampler": "heun", "network_args": ["ggpo_beta=0.1"]})
    words = "train", tiny("flux"), photos, "--config", config, "-o", tmp_path / "run"
    message = refusal(*words)
    remedy = message.split()[-1]
    assert set(remedy.partition("=")[2].split(",")) == {
        *("apply_t5_attn_mask", "color_aug", "from_a_fork", "network_args.ggpo_beta")
    }
    assert "sample_sampler: samples use" in message
    assert not (tmp_path / "run").exists()
    assert succeed(*words, remedy, "steps=1", "resolution=32", "dtype=fp32")["steps"] == 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.toml", 'network_module = "networks.lora"\nnetwork_dim = "big"', "network_dim in"),
        ("a.toml", 'output_dir = "C:\\Users\\me"', "single quotes"),
        ("a.toml", 'network_module = "networks.oft"', "'networks.oft'"),
        ("a.toml", 'network_module = "networks.lora_flux"', "model_prediction_type"),
        ("a.toml", 'dit = "x"\nnetwork_module = "networks.lora_wan"', "'networks.lora_wan'"),
        ("a.toml", 'learning_rate = 1\noptimizer_args = ["betas=print(1)"]', "name=number"),
        ("a.toml", 'learning_rate = 1\ndataset_config = "gone.toml"', "'gone.toml'"),
        ("a.toml", "[[datasets]]\nimage_directory = 'x'", "give it as DATA"),
        ("a.sh", "python train_network.py --output_dir $HOME/out", "variable"),
        ("a.yaml", "config: {process: [{model: {arch: hidream}}]}", "'hidream'"),
        ("a.yaml", "config: {process: [&a {train: *a}]}", "levels"),
        ("a.yaml", "config: {process: []}", "one training job"),
        ("a.json", '{"LoRA_type": "Standard",}', "JSON"),
        ("a.json", '{"LoRA_type": "Standard", "lumina_checkbox": true}', "lumina_checkbox"),
    ],
)
def test_bad_configs_are_explained(name, content, cause, tmp_path):
    (tmp_path / name).write_text(content)
    assert cause in refusal("convert", tmp_path / name, "-o", tmp_path / "ours.yaml")
    assert not (tmp_path / "ours.yaml").exists()


@pytest.mark.parametrize(
    ("name", "joint"), [("run.sh", " \\\n"), ("run.bat", " ^\r\n"), ("run.ps1", " `\n"), ("a.txt", "\n")]
)
def test_a_saved_command_is_a_config(name, joint, tmp_path):
    toml(tmp_path / "base.toml", LORA | {"network_dim": 8, "seed": 3})
    words = ["accelerate launch --mixed_precision bf16 sd-scripts\\train_network.py", '--output_name="my fox"']
    words += ["--config_file base", "--network_dim 32", '--optimizer_args "eps=1e-6" "betas=0.9,0.99"', "--sdpa"]
    (tmp_path / name).write_text(f"# it's mine\ncd somewhere\n{joint.join(words)}\npause\n", newline="")
    settings = order_of(tmp_path / name).settings
    assert (settings.lora.rank, settings.seed, settings.dtype, settings.publish.title) == (32, 3, "bf16", "my fox")
    assert settings.optimizer.args == {"eps": 1e-6, "betas": [0.9, 0.99]}


@pytest.mark.parametrize(
    ("setting", "use", "ending"),
    [
        ('export NAME="my fox"', '"${NAME}"', " 2>&1 | tee train.log"),
        ("NAME='my fox' # Mine.", "$NAME", " > train.log"),
        ('set "NAME=my fox"', '"%NAME%"', " & pause"),
        ('$NAME = "my fox"', "$NAME", " # That's all.\n --sdpa; echo done"),
    ],
)
def test_a_saved_command_ends_where_the_shell_ends_it(setting, use, ending, tmp_path):
    command = f"cd here && python train_network.py --network_module networks.lora --output_name {use}"
    (script := tmp_path / "run.sh").write_text(f"{setting}\n{command}{ending}\n")
    assert order_of(script).settings.publish.title == "my fox"
    script.write_text(f"{setting}\nNAME=other\n{command}\n")
    assert "has a variable" in refusal("convert", script, "-o", tmp_path / "ours.yaml")


def test_an_override_takes_the_translated_settings_that_depend_on_it_along(tmp_path):
    options = {"optimizer_type": "Prodigy", "optimizer_args": ["decouple=True"], "train_batch_size": 3}
    options |= {"lr_scheduler": "cosine_with_restarts", "lr_scheduler_num_cycles": 3, "text_encoder_lr": [1e-5, 2e-5]}
    config = toml(tmp_path / "a.toml", LORA | options)
    changes = {"optimizer.name": "adamw", "schedule.name": "constant", "lora.text_encoder": False, "lora.init": "old"}
    flat = order_of(config, **changes, batch_size=3).settings.flat()
    expected = {
        "optimizer.args": {},
        "schedule.cycles": 1,
        "lora.lrs": {},
        "lora.targets": None,
        "data.bucket_batch": 3,
    }
    assert {key: flat[key] for key in expected} == expected


def test_an_unknown_network_never_becomes_a_full_fine_tune(tmp_path):
    config = toml(tmp_path / "a.toml", {"network_module": "networks.dylora", "network_dim": 8})
    assert order_of(config, **{"data.ignore": "network_module"}).settings.method == "lora"
    config = toml(config, MUSUBI | {"network_module": "musubi_tuner.networks.lora_qwen_image", "edit_plus": True})
    assert order_of(config).settings.lora.targets == ["transformer_blocks.*"]


def test_ai_toolkit_counts_intervals_as_it_counts_steps_and_keeps_the_trigger(tiny, photos, tmp_path):
    train = {"steps": 2000, "gradient_accumulation_steps": 4, "optimizer": "prodigy"}
    train["optimizer_params"] = {"slice_p": 11, "d0": "1e-4"}
    datasets = [{"folder_path": photos, "caption_dropout_rate": 1}]
    order = order_of(
        job(tmp_path / "a.yaml", train=train, save={"save_every": 200}, trigger_word="sks", datasets=datasets)
    )
    assert (order.settings.steps, order.settings.checkpoint.every) == (500, 50)
    assert repr(order.settings.optimizer.args) == "{'eps': 1e-06, 'd0': 0.0001, 'slice_p': 11}"
    examples = read_examples(Model.open(ModelChoice(str(tiny("sd")))), order.dataset, order.settings)
    assert {each.caption for each in examples.of_step(1)} == {"sks"}


def test_regularisation_images_keep_their_own_settings(tiny, project):
    subsets = '[[datasets]]\n[[datasets.subsets]]\nimage_dir="img/2_sks fox"\nflip_aug=true\ncaption_dropout_rate=1\n'
    priors = '[[datasets.subsets]]\nimage_dir="reg/1_fox"\nis_reg=true\nclass_tokens="fox"\n'
    (project / "d.toml").write_text(subsets + priors)
    order = order_of(toml(project / "a.toml", LORA | {"dataset_config": "d.toml", "resolution": 32}))
    examples = read_examples(Model.open(ModelChoice(str(tiny("sd")))), order.dataset, order.settings)
    drawn = {(each.caption, each.crop.flip) for step in range(1, 41) for each in examples.of_step(step)}
    assert drawn == {("", False), ("", True), ("fox", False)}


def test_trained_text_encoders_get_a_new_order_of_tags_at_each_use(tiny, photos, tmp_path):
    options = {"train_data_dir": photos, "resolution": 32, "shuffle_caption": True}
    order = order_of(toml(tmp_path / "a.toml", LORA | options), **{"data.prompt": "a, b, c, d, e, f, g, h"})
    model = Model.open(ModelChoice(str(tiny("sd"))))
    examples = read_examples(model, order.dataset, resolve(order.settings, model, "fp32", 1))
    assert len({each.caption for step in range(1, 41) for each in examples.of_step(step)}) > 35


def test_the_guis_fields_count_only_where_it_uses_them(project):
    fields = {"LoRA_type": "Standard", "conv_dim": 8, "factor": -1, "sdxl": True, "clip_skip": "3", "seed": ""}
    fields |= {"train_data_dir": "img", "reg_data_dir": "reg", "max_resolution": "32,32", "epoch": 3, "lr_warmup": "10"}
    fields |= {"train_batch_size": 4, "max_train_steps": "", "optimizer": "Adafactor", "text_encoder_lr": 0.0}
    fields |= {"optimizer_args": 'relative_step=False "scale_parameter=False"', "unet_lr": "0.0003", "learning_rate": 1}
    fields |= {"noise_offset_type": "Multires", "noise_offset": 0.1, "multires_noise_iterations": 6}
    fields |= {"lr_scheduler": "cosine_with_restarts", "lr_scheduler_num_cycles": "", "max_token_length": "150"}
    fields |= {"additional_parameters": "--max_grad_norm=0 --loss_type huber", "sample_prompts": "a fox\nan owl"}
    fields |= {"anima_discrete_flow_shift": 1.0, "hunyuan_attn_mode": "torch", "show_timesteps_resolution": "1024"}
    (config := project / "gui.json").write_text(json.dumps(fields | {"sample_every_n_steps": 5}))
    order = order_of(config)
    flat, found = order.settings.flat(), order.translation
    expected = {"steps": math.ceil(10 / 4 * 3 * 2), "lr": 3e-4, "schedule.warmup_ratio": 0.1, "schedule.cycles": 3}
    expected |= {"lora.targets": ["attentions.*"], "lora.text_encoder": False, "clip_skip": None, "max_grad_norm": 0}
    expected |= {"noise_offset": 0, "noise.levels": 6, "loss.huber_schedule": "snr", "data.max_tokens": 150}
    expected |= {"sample.prompts": ["a fox", "an owl"], "optimizer.name": "adafactor", "prior.mixed": True}
    assert {key: flat[key] for key in expected} == expected
    lists = found.translated, found.without_effect, found.unsupported
    assert {key: sum(key in each for each in lists) for key in fields} == dict.fromkeys(fields, 1)


def test_kohyas_options_for_chroma(tiny, photos, tmp_path):
    options = {
        "model_type": "chroma",
        "guidance_scale": 0.0,
        "apply_t5_attn_mask": True,
        "timestep_sampling": "sigmoid",
    }
    options |= {"pretrained_model_name_or_path": tiny("chroma"), "t5xxl": tiny("chroma") / "text_encoder"}
    config = toml(tmp_path / "chroma.toml", FLUX | options | {"resolution": "32", "max_train_steps": 1})
    succeed("train", "--config", config, tiny("chroma"), photos, "-o", tmp_path / "run")
    assert "transformer.single_transformer_blocks.0.proj_mlp.lora_A.weight" in weights(tmp_path / "run")


def test_an_ai_toolkit_job_runs(tiny, photos, tmp_path):
    config = job(
        tmp_path / "job.yaml",
        training_folder=tmp_path / "output",
        trigger_word="sks",
        network={"type": "lora", "linear": 4, "linear_alpha": 1, "network_kwargs": {"ignore_if_contains": ["norm"]}},
        datasets=[{"folder_path": photos, "caption_ext": "txt", "resolution": [32, 48], "token_dropout_rate": 0.1}],
        train={"steps": 4, "gradient_accumulation_steps": 2, "lr": "1e-3", "ema_config": {"use_ema": True}},
        model={"name_or_path": tiny("flux"), "is_flux": True, "quantize": True},
        sample={"prompts": ["[trigger] fox"], "width": 32, "height": 32, "sample_steps": 2, "seed": 42},
    )
    settings = order_of(config).settings
    assert (settings.lora.alpha, settings.ema.warmup, settings.optimizer.args) == (None, False, {"eps": 1e-6})
    assert (settings.steps, settings.batch_size, settings.resolution, settings.quantize) == (2, 2, [32, 48], "int8")
    path = diffloom.train(config=config)
    assert path.parent == tmp_path / "output/fox"
    assert 'prompt="sks fox"' in (path.parent / "README.md").read_text()
    layers = layers_within(load_stock(tiny("flux")), {"FluxTransformerBlock", "FluxSingleTransformerBlock"})
    assert {key.partition(".lora_")[0] for key in load_file(path)} == {name for name in layers if "norm" not in name}


def test_our_own_config_may_name_the_model_and_the_data(tiny, photos, tmp_path):
    (config := tmp_path / "ours.yaml").write_text(f"model: {tiny('sd')}\ndataset: {photos}\nresolution: 32\nsteps: 9")
    assert "give a folder with --output" in refusal("train", "--config", config)
    assert succeed("train", "--config", config, "steps=1", "-o", tmp_path / "run")["steps"] == 1
    assert "give DATA" in refusal("train", tiny("sd"), "-o", tmp_path / "run")
