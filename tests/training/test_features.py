import copy
import gc
import json
import logging
import shutil
import signal

import peft
import pytest
import torch
import yaml
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_snr
from PIL import Image
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.assembly.model import Model
from diffloom.families import FAMILIES
from diffloom.families.sana.instruction import usual_instruction
from diffloom.options import ModelChoice
from diffloom.training import optimizers, process, steps
from diffloom.training.config import read_settings
from diffloom.training.listeners import tracking
from diffloom.training.objectives.denoising import Denoising
from support.datasets import blotches, write_photos
from support.runs import assert_identical, losses, metrics, train, weights
from support.stock import difference, draw, load_stock


def test_steps_equal_a_plain_peft_loop(tiny, photos, tmp_path, monkeypatch):
    """Given the same inputs, the gradients, clipping and optimizer are those of the usual loop."""
    start = load_file(train(tiny("sd"), photos, tmp_path / "start", steps=1, lr=0, lora={"rank": 4}))
    inputs, targets, predict, add_noise = [], [], FAMILIES["sd"].denoiser.predict, Denoising.add_noise
    monkeypatch.setitem(
        vars(FAMILIES["sd"].denoiser), "predict", lambda unet, *rest: inputs.append(rest) or predict(unet, *rest)
    )
    monkeypatch.setattr(Denoising, "add_noise", lambda *arguments: targets.append(add_noise(*arguments)) or targets[-1])
    train(tiny("sd"), photos, tmp_path / "run", batch_size=1, max_grad_norm=0.01, lora={"rank": 4})

    unet = load_stock(tiny("sd")).unet.requires_grad_(False)
    unet.add_adapter(peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    peft.set_peft_model_state_dict(unet, {key.removeprefix("unet."): value for key, value in start.items()})
    trainable = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    optimizer, expected = torch.optim.AdamW(trainable, lr=1e-2), []
    for (noisy, time, condition), problem in zip(inputs, targets, strict=True):
        loss = torch.nn.functional.mse_loss(unet(noisy, time, condition["states"]).sample[0], problem.target)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 0.01)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses(tmp_path / "run") == pytest.approx(expected, rel=1e-4)
    theirs = {f"unet.{key}": value for key, value in peft.get_peft_model_state_dict(unet).items()}
    torch.testing.assert_close(weights(tmp_path / "run"), theirs, atol=1e-3, rtol=0)


def test_watching_does_not_disturb_a_run(tiny, photos, tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    train(tiny("sd"), photos, tmp_path / "quiet", validation={"count": 2, "every": 100})
    prompt = "${oc.env:HOME} ``` $x^$ ???"
    watched = {"validation": {"count": 2, "every": 1}, "sample": {"every": 1, "prompts": [prompt], "steps": 2}}
    train(tiny("sd"), photos, tmp_path / "watched", **watched)
    assert_identical(tmp_path / "watched", tmp_path / "quiet")
    assert metrics(tmp_path / "watched")[-1]["validation_loss"] == metrics(tmp_path / "quiet")[-1]["validation_loss"]
    assert len(list(tmp_path.glob("watched/samples/*.png"))) == 5
    assert (
        Image.open(tmp_path / "watched" / "summary.png").height > Image.open(tmp_path / "quiet" / "summary.png").height
    )
    assert read_settings(tmp_path / "watched" / "config.yaml", {}).sample.prompts == [prompt]
    assert (gc.isenabled(), signal.getsignal(signal.SIGINT)) == (True, handler)


def test_the_collector_is_scheduled_inside_a_run_only():
    gc.unfreeze()
    try:
        with process.scheduled_collection():
            assert (gc.isenabled(), gc.get_freeze_count() > 0) == (False, True)
        assert (gc.isenabled(), gc.get_freeze_count()) == (True, 0)
    finally:
        gc.freeze()


def test_validation_noise_is_fixed(tiny, photos, tmp_path):
    train(tiny("sd"), photos, tmp_path, lr=0, validation={"count": 2, "every": 1})
    assert len({row["validation_loss"] for row in metrics(tmp_path)}) == 1
    assert len(set(losses(tmp_path))) == 4


def test_the_written_config_is_resolved_and_repeats_the_run(tiny, photos, tmp_path):
    train(tiny("sana"), photos, tmp_path / "first", resolution=None, dtype="auto")
    config = yaml.safe_load((tmp_path / "first" / "config.yaml").read_text())
    assert (config["resolution"], config["lora"]["alpha"], config["timesteps"]["sampling"]) == (32, 16, "logit_normal")
    assert config["dtype"] != "auto"
    diffloom.train(tiny("sana"), photos, tmp_path / "second", config=tmp_path / "first" / "config.yaml")
    assert_identical(tmp_path / "second", tmp_path / "first")


@pytest.mark.parametrize("dora", [False, True])
def test_starting_from_an_adapter(dora, tiny, adapter, photos, tmp_path):
    start = adapter("sd", dora=dora)
    lora = {"init": start, "text_encoder": True}
    result = train(tiny("sd"), photos, tmp_path, steps=1, lr=0, lora=lora, method="dora" if dora else "lora")
    assert difference(draw(load_stock(tiny("sd"), [(result, 1)])), draw(load_stock(tiny("sd"), [(start, 1)]))) <= 1


def test_scratch_needs_no_denoiser_weights(tiny, photos, tmp_path):
    model = shutil.copytree(tiny("flux"), tmp_path / "model")
    original = load_file(next(model.glob("transformer/*.safetensors")))
    next(model.glob("transformer/*.safetensors")).unlink()
    result = train(model, photos, tmp_path / "run", method="scratch", steps=1, lr=0)
    fresh = load_stock(result).transformer.state_dict()
    key = "transformer_blocks.0.ff.net.2.weight"
    assert not fresh[key].equal(original[key])
    assert fresh[key].std().item() == pytest.approx(original[key].std().item(), rel=0.1)


def test_the_result_is_the_moving_average(tiny, photos, tmp_path):
    train(tiny("sd"), photos, tmp_path, ema={"decay": 0.2}, checkpoint={"every": 1})
    before, after = (tmp_path / "checkpoints" / f"step-00000{step}" for step in (3, 4))
    average, latest = (load_file(before / "ema/model.safetensors"), load_file(after / "weights/model.safetensors"))
    torch.testing.assert_close(weights(tmp_path), {key: 0.2 * average[key] + 0.8 * latest[key] for key in latest})


def test_fp16_overflow_skips_the_step_and_lowers_the_scale(tiny, photos, tmp_path, monkeypatch):
    from diffloom.training import state

    monkeypatch.setattr(state, "LossScale", lambda: optimizers.LossScale(2.0**26))
    train(tiny("sd"), photos, tmp_path, dtype="fp16", steps=12)
    rows = metrics(tmp_path)
    assert (rows[0]["skipped"], rows[1]["loss_scale"], rows[-1]["skipped"]) == (True, 2.0**25, False)
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_a_vae_that_overflows_fp16_runs_in_fp32(tiny, photos, tmp_path):
    model = shutil.copytree(tiny("sdxl"), tmp_path / "model")
    path = next(model.glob("vae/*.safetensors"))
    save_file({key: value * (1e5 if "conv_in" in key else 1) for key, value in load_file(path).items()}, path)
    stock = load_stock(model, dtype=torch.float16)
    assert not stock.vae.encode(torch.ones(1, 3, 32, 32).half()).latent_dist.mean.isfinite().all()
    train(model, photos, tmp_path / "run", dtype="fp16", steps=1)
    assert 0 < losses(tmp_path / "run")[0] < 10


def test_only_stale_encodings_are_recomputed(tiny, tmp_path, caplog):
    data, model = write_photos(tmp_path / "data"), shutil.copytree(tiny("sd"), tmp_path / "model")
    caplog.set_level(logging.INFO)

    def encoded(**settings):
        caplog.clear()
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        train(model, data, tmp_path / "run", steps=1, **settings)
        return [record.args[1] for record in caplog.records if "from the cache" in record.msg]

    assert encoded() == [5, 5]
    assert encoded() == [0, 0]
    blotches((48, 48), 99).save(data / "0.png")
    assert encoded() == [1, 0]
    (data / "1.txt").write_text("something else")
    assert encoded() == [0, 1]
    shutil.copytree(tiny("sd", seed=1) / "text_encoder", model / "text_encoder", dirs_exist_ok=True)
    assert encoded() == [0, 5]
    assert encoded(resolution=48) == [5, 0]
    for entry in tmp_path.glob("cache/encodings-v1/*/*.safetensors"):
        entry.write_bytes(entry.read_bytes()[:-4])
    assert encoded() == [5, 5]


def test_encoders_leave_memory_and_latents_are_drawn_anew(tiny, photos, tmp_path, monkeypatch):
    def encoders():
        gc.collect()
        return {id(each) for each in gc.get_objects() if type(each).__name__ in ("AutoencoderKL", "T5EncoderModel")}

    model, before, during, step = tiny("flux"), encoders(), [], steps.Stepper.train
    monkeypatch.setattr(steps.Stepper, "train", lambda *arguments: during.append(encoders()) or step(*arguments))
    train(model, photos, tmp_path, steps=1)
    assert during[0] <= before
    stored = [load_file(path) for path in tmp_path.glob("cache/encodings-v1/*/*.safetensors")]
    assert sum(bool(entry["std"].all()) for entry in stored if "std" in entry) == 5


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
def test_min_snr_follows_diffusers(prediction_type, tiny, tmp_path):
    folder = shutil.copytree(tiny("sd"), tmp_path / "model")
    scheduler = DDPMScheduler.from_pretrained(folder / "scheduler", prediction_type=prediction_type)
    scheduler.save_pretrained(folder / "scheduler")
    settings = read_settings(None, {"min_snr_gamma": 5, "timesteps.sampling": "uniform"})
    objective = Denoising(Model.open(ModelChoice(str(folder))), settings)
    for seed in range(20):
        problem = objective.add_noise(torch.zeros(4, 2, 2), torch.ones(4, 2, 2), seed)
        snr = compute_snr(scheduler, torch.tensor([problem.time])).item()
        assert problem.weight == pytest.approx(min(snr, 5) / (snr + (prediction_type != "epsilon")), rel=1e-3)


@pytest.mark.parametrize("name", ["sana", "flux"])
def test_flow_timesteps_are_shifted_as_in_sampling(name, tiny):
    """With no spread, the level before the shift is one half: the middle step of a two-step schedule."""
    pipeline = load_stock(tiny(name))
    draw(pipeline, size=(64, 96), steps=2)
    settings = read_settings(None, {"timesteps": {"sampling": "logit_normal", "std": 0}})
    latent = torch.zeros(4, 96 // pipeline.vae_scale_factor, 64 // pipeline.vae_scale_factor)
    problem = Denoising(Model.open(ModelChoice(str(tiny(name)))), settings).add_noise(latent, latent, 0)
    assert problem.time == pytest.approx(pipeline.scheduler.sigmas[1].item(), abs=2e-3)


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_schedules_follow_diffusers(name):
    from diffusers.optimization import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    factor = get_scheduler(name, optimizer, num_warmup_steps=4, num_training_steps=20).lr_lambdas[0]
    settings = read_settings(None, {"lr": 1, "steps": 20, "schedule": {"name": name, "warmup": 4}})
    rates = [settings.lr * optimizers.rate_factor(settings, step) for step in range(1, 21)]
    assert rates == pytest.approx([0.25, 0.5, 0.75, 1, *map(factor, range(4, 20))])


@pytest.mark.slow
def test_trackers_survive_a_resume(tiny, photos, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"tracking": {"to": ["tensorboard", "wandb"]}, "sample": {"prompts": ["a fox"], "steps": 1}}
    for count in (2, 4):
        train(tiny("sd"), photos, tmp_path, steps=count, **settings)
    events = EventAccumulator(str(tmp_path / "logs" / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses(tmp_path))
    assert [event.step for event in events.Images("sample/0")] == [0, 2, 4]
    stored = list(tmp_path.glob("logs/wandb/offline-run-*/*.wandb"))
    assert {path.name for path in stored} == {f"run-{json.loads((tmp_path / 'run.json').read_text())['id']}.wandb"}
    assert all(b"lora.rank" in path.read_bytes() and b"grad_norm" in path.read_bytes() for path in stored)


def test_a_trackers_failure_does_not_end_training(tiny, photos, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tracking._TensorBoard, "write", lambda *arguments: 1 / 0)
    train(tiny("sd"), photos, tmp_path, tracking={"to": "tensorboard"})
    assert len(metrics(tmp_path)) == 4
    assert caplog.text.count("tensorboard failed") == 1


@torch.no_grad()
def test_sanas_instruction_is_encoded_once(tiny):
    stock, (encoder,) = load_stock(tiny("sana")), FAMILIES["sana"].text_encoders
    network, lengths = copy.deepcopy(stock.text_encoder), []
    network.embed_tokens.register_forward_pre_hook(lambda module, args: lengths.append(args[0].shape[1]))
    encoder.tune(network, {})
    encoder.keep_preamble(network, stock.tokenizer)
    for caption in ("a red fox", "snow " * 400, "", "the fox"):
        instruction = usual_instruction().split("\n") if caption else None
        states, mask = stock.encode_prompt(caption, False, complex_human_instruction=instruction)[:2]
        ours = encoder.encode(network, stock.tokenizer, [caption], {})
        torch.testing.assert_close(ours["states"][ours["mask"].bool()], states[mask.bool()], atol=1e-4, rtol=1e-4)
    assert lengths[0] > 200 > 10 > lengths[-1]
