"""The settings that other trainers' configs use, against their libraries or their published formulas."""

import math
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler
from PIL import Image
from safetensors.torch import load_file
from scipy import stats
from transformers.optimization import get_scheduler

import diffloom
from diffloom.assembly.model import Model
from diffloom.data.dataset import Sample
from diffloom.data.files import File
from diffloom.layers.adapters.dropout import Dropout
from diffloom.media.encoding import read_record
from diffloom.options import ModelChoice
from diffloom.training import optimizers
from diffloom.training.config import read_settings
from diffloom.training.inputs.examples import Examples
from diffloom.training.objectives.denoising import Denoising
from diffloom.training.objectives.denoising_noise import sample_noise
from diffloom.training.resolution import resolve
from support.marks import exhaustive
from support.runs import assert_identical, losses, metrics, rewrite_as_version_1, train, weights
from support.stock import difference, draw, load_stock


def examples(sizes, priors=0, caption="a fox", **settings):
    def samples(prefix, shapes):
        return [Sample(File(f"{prefix}{n}", ""), caption, size, f"{prefix}{n}") for n, size in enumerate(shapes)]

    chosen = read_settings(None, {"resolution": 512} | settings)
    return Examples(samples("photo", sizes), samples("prior", [(512, 512)] * priors), chosen, 64)


def epoch(order):
    return [order.of_step(step + 1) for step in range(order.steps_per_epoch)]


def objective(folder, **settings):
    model = Model.open(ModelChoice(str(folder)))
    return Denoising(model, resolve(read_settings(None, settings), model, "fp32", 1))


def test_each_image_is_trained_at_each_size_that_it_fills():
    order = examples([(300, 300), (800, 800), (1000, 1000)], resolution=[1024, 512, 768])
    seen = Counter((each.sample.name, each.crop.size[0]) for batch in epoch(order) for each in batch)
    expected = {0: [512], 1: [512, 768], 2: [512, 768, 1024]}
    assert seen == {(f"photo{index}", side): 1 for index, sides in expected.items() for side in sides}
    assert {(each.sample, each.crop) for batch in epoch(order) for each in batch} == set(order.every_crop())


def test_an_epoch_has_kohyas_number_of_steps():
    """Its loader makes ceil(n / batch) batches of each bucket, and accumulates over those."""
    order = examples([(512, 512)] * 5 + [(800, 400)] * 3, batch_size=4, data={"bucket_batch": 2, "repeats": 3})
    assert order.steps_per_epoch == math.ceil((math.ceil(15 / 2) + math.ceil(9 / 2)) / 2)
    assert set(Counter(each.sample.name for batch in epoch(order) for each in batch).values()) == {3}
    assert [sum(each.weight for each in batch) for batch in epoch(order)] == [1] * 7


def test_mixed_class_images_double_an_epoch():
    order = examples([(512, 512)] * 6, priors=4, prior={"mixed": True, "weight": 0.5})
    drawn = [each for batch in epoch(order) for each in batch]
    assert Counter((each.sample.name[:5], each.weight) for each in drawn) == {("photo", 1): 6, ("prior", 0.5): 6}


def test_tags_are_dropped_one_by_one():
    data = {"tag_dropout": 0.3, "keep_tags": 1, "tag_orders": 500}
    order = examples([(512, 512)], caption="sks, a, b, c, d", data=data)
    captions = [order.of_step(step)[0].caption for step in range(1, 1001)]
    assert all(each.startswith("sks") and each.split(", ")[1:] == sorted(each.split(", ")[1:]) for each in captions)
    assert np.mean([each.count(",") for each in captions]) == pytest.approx(4 * 0.7, abs=0.15)
    assert set(captions) <= {text for text, _ in order.every_text()}


def test_epochs_become_steps_and_steps_override_them(tiny, photos, tmp_path):
    (config := tmp_path / "config.yaml").write_text("epochs: 2\ncheckpoint: {every_epochs: 1}\nresolution: [32, 48]")
    options = {"config": config, "batch_size": 3, "dtype": "fp32", "schedule": {"warmup_ratio": 0.5}}
    diffloom.train(tiny("sd"), photos, run := tmp_path / "run", **options)
    assert [row["lr"] for row in metrics(run)] == pytest.approx([1e-4 * min(step / 4, 1) for step in range(1, 9)])
    assert sorted(path.stem for path in (run / "adapters").iterdir()) == ["step-000004", "step-000008"]
    assert (read_settings(config, {"steps": 3}).epochs, read_settings(run / "config.yaml", {}).epochs) == (None, 2)


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("cosine_with_restarts", {"num_cycles": 3}, {"cycles": 3}),
        ("polynomial", {"power": 2.0, "lr_end": 0.1}, {"power": 2, "floor": 0.1}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.2}, {"name": "cosine", "floor": 0.2}),
    ],
)
def test_schedules_follow_transformers(name, theirs, ours):
    factor = get_scheduler(name, torch.optim.SGD([torch.zeros(1)], lr=1.0), 4, 31, theirs).lr_lambdas[0]
    settings = read_settings(None, {"steps": 31, "schedule": {"name": name, "warmup": 4} | ours})
    assert [optimizers.rate_factor(settings, step + 1) for step in range(4, 31)] == pytest.approx(
        [*map(factor, range(4, 31))]
    )


@pytest.mark.parametrize(("family", "shift"), [("klein", math.exp(1.15)), ("zimage", 2)])
def test_default_shifts_are_musubi_tuners(family, shift, tiny):
    latent = torch.zeros(1, 128, 128)
    level = objective(tiny(family), timesteps={"std": 0}).add_noise(latent, latent, 0).time
    assert level == pytest.approx(shift / (1 + shift))


def test_a_run_with_the_earlier_shift_keeps_it(tiny, photos, tmp_path):
    drawing = {"timesteps": {"shift": "drawing"}}
    train(tiny("zimage"), photos, unbroken := tmp_path / "unbroken", **drawing)
    train(tiny("zimage"), photos, run := tmp_path / "run", steps=2, **drawing)
    rewrite_as_version_1(run, {"timesteps.shift": None})
    for steps in (3, 4):
        train(tiny("zimage"), photos, run, steps=steps)
    assert_identical(run, unbroken)
    train(tiny("zimage"), photos, tmp_path / "new", steps=1)
    assert losses(tmp_path / "new")[0] != losses(run)[0]


def test_multi_resolution_noise_has_unit_variance_and_more_low_frequencies():
    def noises(**noise):
        settings, clean = read_settings(None, {"noise": noise}), torch.zeros(4, 64, 64)
        return torch.stack([sample_noise(clean, settings, torch.Generator().manual_seed(n))[0] for n in range(50)])

    plain, layered = noises(), noises(levels=6, discount=0.5)
    assert layered.flatten(1).std(1) == pytest.approx(torch.ones(50))
    assert F.avg_pool2d(plain, 16).std() == pytest.approx(1 / 16, rel=0.05)
    assert F.avg_pool2d(layered, 16).std() > 2 / 16


def test_perturbation_and_the_adaptive_offset():
    settings = read_settings(None, {"noise_offset": 0.1, "noise": {"perturbation": 0.2, "offset_adaptive": 0.5}})
    clean = torch.full((2000, 16, 16), -3.0)
    noise, added = sample_noise(clean, settings, torch.Generator().manual_seed(0))
    assert (added - noise).std() == pytest.approx(0.2, rel=0.01)
    assert noise.mean((1, 2)).std() == pytest.approx(0.1 + 0.5 * 3, rel=0.05)


def test_loss_weights_follow_their_papers(tiny):
    from diffusers.training_utils import compute_loss_weighting_for_sd3, compute_snr

    latent = torch.zeros(4, 4, 4)
    for scheme in ("sigma_sqrt", "cosmap"):
        sample = objective(tiny("flux"), loss={"weighting": scheme}).add_noise(latent, latent, 3)
        assert sample.weight == pytest.approx(compute_loss_weighting_for_sd3(scheme, torch.tensor(sample.time)).item())
    sample = objective(tiny("sd"), loss={"weighting": "debiased"}).add_noise(latent, latent, 3)
    snr = compute_snr(DDPMScheduler.from_pretrained(tiny("sd") / "scheduler"), torch.tensor([sample.time]))
    assert sample.weight == pytest.approx(snr.item() ** -0.5, rel=1e-4)
    weighted = objective(tiny("flux"), loss={"weighting": "weighted"}, timesteps={"sampling": "uniform", "shift": 1})
    assert np.mean([weighted.add_noise(latent, latent, n).weight for n in range(1000)]) == pytest.approx(1, abs=0.03)


def test_huber_lies_between_l2_and_l1(tiny, photos, tmp_path):
    def loss(name, **more):
        train(tiny("sd"), photos, run := tmp_path / f"{name}{more}", steps=1, loss={"name": name} | more)
        return losses(run)[0]

    assert loss("huber", huber_c=30) == pytest.approx(loss("l2"), rel=5e-3)
    assert loss("smooth_l1", huber_c=1e-4) == pytest.approx(2 * loss("l1"), rel=1e-3)
    assert loss("huber", huber_c=0.1) < loss("huber", huber_c=0.1, huber_schedule="snr") < loss("huber", huber_c=1)


def test_the_embedded_guidance_reaches_flux(tiny, photos, tmp_path):
    for guidance in (1, 3.5):
        train(tiny("flux"), photos, tmp_path / str(guidance), steps=1, embedded_guidance=guidance)
    assert losses(tmp_path / "1") != losses(tmp_path / "3.5")


def test_sizes_and_rates_by_layer(tiny, photos, tmp_path):
    """Adam's first step moves every weight of the second matrix by its rate."""
    lora = {"rank": 2, "targets": ["attentions.*"], "ranks": {"attn2.*": 0, "attn2.to_k": 6}, "up_lr_ratio": 4}
    lora |= {"alphas": {"attn2.to_k": 3}, "lrs": {"ff.*": 1e-3}}
    optimizer = {"args": {"eps": 1e-20}}
    train(tiny("sd"), photos, tmp_path, steps=1, lora=lora, optimizer=optimizer)
    ups = {key.removesuffix(".lora_B.weight"): each for key, each in weights(tmp_path).items() if "lora_B" in key}
    assert {key.rpartition("attn2.")[2] for key in ups if "attn2" in key} == {"to_k"}
    for key, up in ups.items():
        rank, moved = (6, 4e-2 * 3 / 6) if "attn2" in key else (2, 4e-3 if ".ff." in key else 4e-2)
        assert (up.shape[1], up.abs().max().item()) == (rank, pytest.approx(moved, rel=1e-3))
    with pytest.raises(diffloom.InputError, match=r"lora\.lrs has 'atn1\.\*'"):
        train(tiny("sd"), photos, tmp_path / "other", lora={"lrs": {"atn1.*": 1}})


def test_max_norm_limits_each_layers_change(tiny, photos, tmp_path):
    train(tiny("sd"), photos, tmp_path, lr=0.1, lora={"rank": 4, "alpha": 2, "max_norm": 0.05})
    tensors = weights(tmp_path)
    norms = [(up @ tensors[key.replace("_B", "_A")]).norm().item() for key, up in tensors.items() if "lora_B" in key]
    assert max(norms) == pytest.approx(0.05, rel=1e-4)


def test_max_norm_limits_a_lokr(tiny, photos, tmp_path):
    train(tiny("sd"), photos, tmp_path, method="lokr", lr=0.1, lora={"rank": 64, "max_norm": 0.05})
    tensors = weights(tmp_path)
    norms = [torch.kron(each, tensors[key[:-1] + "2"]).norm().item() for key, each in tensors.items() if "w1" in key]
    assert max(norms) == pytest.approx(0.05, rel=1e-4)


def test_a_full_fine_tune_can_train_the_text_encoders(tiny, photos, tmp_path):
    lora = {"text_encoder": True, "text_encoder_lr": 1e-3, "lrs": {"text_encoder_2.*": 0}}
    sample = {"prompts": ["a red fox"], "steps": 3}
    result = train(tiny("sdxl"), photos, tmp_path, method="full", steps=1, lora=lora, sample=sample)
    before, after = load_stock(tiny("sdxl")), load_stock(result)
    for name, rate in (("unet", 1e-2), ("text_encoder", 1e-3), ("text_encoder_2", 0)):
        pairs = zip(*(getattr(each, name).parameters() for each in (before, after)), strict=True)
        assert max((old - new).abs().max().item() for old, new in pairs) == pytest.approx(rate, rel=0.05)
    assert difference(Image.open(tmp_path / "samples/step-000001-0.png"), draw(after, seed=0)) <= 1


def test_dropout_has_its_rates_and_no_pattern():
    def kept(*shares, salt=5):
        dropout = Dropout(*shares, seeds=torch.arange(400))
        return dropout.thinned(torch.tensor(salt), torch.ones(400, 50, 8))

    values, ranks, layers = kept(0.2, 0, 0), kept(0, 0.5, 0), kept(0, 0, 0.25)
    assert [each.mean().item() for each in (values, ranks, layers)] == pytest.approx([1, 1, 0.75], abs=0.05)
    assert (values == 0).float().mean() == pytest.approx(0.2, abs=0.005)
    assert (ranks == ranks[:, :1]).all()
    assert (layers == layers[:, :1, :1]).all()
    for other in (*(values.roll(1, dim) for dim in range(3)), kept(0.2, 0, 0, salt=1 << 20)):
        assert abs(stats.pearsonr(values.flatten(), other.flatten())[0]) < 0.01


@pytest.mark.parametrize("family", ["sdxl", *exhaustive(("flux",), ("krea",), ("zimage",), ("sana",))])
def test_dropout_depends_on_neither_passes_nor_recomputing(family, tiny, photos, tmp_path):
    lora = {
        "dropout": 0.3,
        "rank_dropout": 0.2,
        "module_dropout": 0.2,
        "targets": ["*"],
        "text_encoder": family == "sdxl",
    }
    shared = {"steps": 3, "batch_size": 3, "data": {"buckets": False}, "optimizer": {"name": "sgd"}, "lr": 1}
    train(tiny(family), photos, tmp_path / "whole", lora=lora, **shared)
    train(
        tiny(family), photos, tmp_path / "apart", lora=lora, micro_batch_size=1, gradient_checkpointing=True, **shared
    )
    train(
        tiny(family), photos, tmp_path / "plain", lora={key: lora[key] for key in ("targets", "text_encoder")}, **shared
    )
    whole, apart, plain = (
        [row["grad_norm"] for row in metrics(tmp_path / name)] for name in ("whole", "apart", "plain")
    )
    assert apart == pytest.approx(whole, rel=1e-4)
    assert plain != pytest.approx(whole, rel=1e-2)


def test_adamw8bit_is_the_librarys():
    import bitsandbytes

    settings = read_settings(None, {"optimizer": {"name": "PagedAdamW8bit"}, "lr": 1e-2})
    ours, theirs = (torch.nn.Parameter(torch.ones(64, 128)) for _ in range(2))
    both = optimizers.make_optimizer({1e-2: [ours]}, settings), bitsandbytes.optim.AdamW8bit([theirs], lr=1e-2)
    for seed in range(3):
        ours.grad, theirs.grad = (torch.randn(64, 128, generator=torch.Generator().manual_seed(seed)) for _ in range(2))
        for optimizer in both:
            optimizer.step()
    assert ours.equal(theirs)
    assert optimizers.state_per_weight(settings) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("name", ["AdamW8bit", *exhaustive(("Lion",), ("Adafactor",), ("RAdamScheduleFree",))])
def test_kohyas_optimizers_resume_exactly(name, tiny, photos, tmp_path):
    """Only tensors of 4096 numbers or more get 8 bits. Several rates make several groups."""
    lora = {"rank": 128, "targets": ["attn1.to_q", "attn1.to_v"], "lrs": {"to_q": 1e-3}, "dropout": 0.1}
    options = {"optimizer": {"name": name}, "lora": lora}
    train(tiny("sd"), photos, tmp_path / "unbroken", **options)
    for steps in (2, 4):
        train(tiny("sd"), photos, tmp_path / "run", steps=steps, **options)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    state = load_file(next((tmp_path / "run/checkpoints/step-000004/optimizer").glob("*.safetensors")))
    assert any(each.dtype == torch.uint8 for each in state.values()) == (name == "AdamW8bit")


def test_a_loha_means_the_same_to_lycoris(tiny, photos, tmp_path):
    from lycoris.functional.loha import diff_weight

    lora = {"rank": 4, "alpha": 2, "targets": ["attn1.to_q", "conv1"]}
    train(tiny("sd"), photos, tmp_path, method="loha", lora=lora, sample={"prompts": ["a red fox"], "steps": 3})
    stock, tensors = load_stock(tiny("sd")), load_file(tmp_path / "comfyui_lora_weights.safetensors")
    before, own = draw(stock, seed=0), weights(tmp_path)
    for name in (key.removesuffix(".hada_w1_a") for key in own if key.endswith("hada_w1_a")):
        parts = [own[f"{name}.hada_w{each}"] for each in ("1_b", "1_a", "2_b", "2_a")]
        weight = stock.unet.get_submodule(name.removeprefix("unet.")).weight
        weight.data += diff_weight(*parts, None, None, gamma=torch.tensor(1.0)).view(weight.shape)
    assert {each.item() for key, each in tensors.items() if key.endswith("alpha")} == {2}
    sample = Image.open(tmp_path / "samples/step-000004-0.png")
    assert difference(draw(stock, seed=0), sample) <= 1 < difference(before, sample)


def test_sample_prompts_take_kohyas_options(tiny, photos, tmp_path):
    prompts = ["a red fox --w 48 --h 32 --d 7 --s 2 --l 3 --n blurry", "an owl"]
    train(tiny("sd"), photos, tmp_path, steps=1, sample={"prompts": prompts, "options": True, "steps": 3, "seed": 20})
    stock, (first, second) = load_stock(tiny("sd")), sorted(tmp_path.glob("samples/step-000000-*"))
    expected = draw(stock, seed=7, size=(48, 32), steps=2, guidance_scale=3, negative_prompt="blurry")
    assert difference(Image.open(first), expected) <= 1
    assert difference(Image.open(second), draw(stock, "an owl", seed=21)) <= 1
    assert (read_record(first)["prompt"], read_record(first)["negative"]) == ("a red fox", "blurry")


def test_a_changed_dataset_is_offered_lora_init(tiny, photos, tmp_path):
    train(tiny("sd"), data := shutil.copytree(photos, tmp_path / "data"), run := tmp_path / "run", steps=1)
    (data / "0.txt").write_text("another caption")
    with pytest.raises(diffloom.InputError, match=f"lora.init={run} "):
        train(tiny("sd"), data, run)
    train(tiny("sd"), data, tmp_path / "next", steps=1, lr=0, lora={"init": str(run)})
    assert all(torch.allclose(each, weights(run)[key]) for key, each in weights(tmp_path / "next").items())
