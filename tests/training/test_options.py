"""Captions, optimizers and LoKr, each against an independent reference."""

from collections import Counter

import prodigyopt
import pytest
import schedulefree
import torch
from lycoris import create_lycoris_from_weights
from safetensors.torch import load_file

import diffloom
from diffloom.assembly.model import Model
from diffloom.data.dataset import read_dataset
from diffloom.data.layouts import Reading
from diffloom.errors import InputError
from diffloom.families import FAMILIES
from diffloom.interop.trainers.datasets.entries import find_entries
from diffloom.options import ModelChoice
from diffloom.training.config import read_settings
from diffloom.training.inputs.examples import Examples
from diffloom.training.objectives.denoising import Denoising
from diffloom.training.strategies.pytorch import Ddp
from support.commands import succeed
from support.datasets import write_photos
from support.marks import sampled
from support.runs import assert_identical, losses, metrics, train, weights
from support.stock import difference, draw, load_stock

LONG = ", ".join(f"a thing (number {number})" for number in range(8))


def captions_drawn(folder, **data):
    settings = read_settings(None, {"resolution": 32, "data": data})
    examples = Examples(read_dataset(str(folder), Reading(), find_entries), [], settings, 8)
    drawn = Counter(examples.of_step(step)[0].caption for step in range(1, 301))
    assert drawn.keys() == {text for text, _ in examples.every_text()}
    return drawn


def test_lines_tags_and_the_trigger(tmp_path):
    folder = write_photos(tmp_path, [(32, 32)])
    (folder / "0.txt").write_bytes(b"a, b, c, d\r\n\r\n  photo of [trigger] \r\n")
    assert captions_drawn(folder).keys() == {"a, b, c, d photo of [trigger]"}
    drawn = captions_drawn(folder, captions="lines", trigger="sks")
    assert drawn.keys() == {"sks, a, b, c, d", "photo of sks"}
    assert min(drawn.values()) > 120
    drawn = captions_drawn(folder, captions="lines", trigger="sks", shuffle_tags=True, keep_tags=2, tag_orders=16)
    assert drawn.keys() == {"sks, a, b, c, d", "sks, a, b, d, c", "photo of sks"}


def test_kohyas_prefix_goes_before_each_line(tmp_path):
    (write_photos(tmp_path / "photos", [(32, 32)]) / "0.txt").write_text("one\ntwo")
    (tmp_path / "set.toml").write_text('[[datasets]]\n[[datasets.subsets]]\nimage_dir="photos"\ncaption_prefix="ink,"')
    assert captions_drawn(tmp_path / "set.toml").keys() == {"ink, one"}  # kohya reads only the first line.
    assert captions_drawn(tmp_path / "set.toml", captions="lines").keys() == {"ink, one", "ink, two"}


@pytest.mark.parametrize(("name", "trains_text"), [("sd", False), ("sdxl", True)])
def test_long_captions_are_read_as_long_prompts_are(name, trains_text, tiny, tmp_path, monkeypatch):
    data, seen, family = write_photos(tmp_path / "data", [(32, 32)] * 3), [], FAMILIES[name]
    (data / "0.txt").write_text(LONG)
    (data / "1.txt").write_text("")
    predict = family.denoiser.predict
    monkeypatch.setitem(
        vars(family.denoiser), "predict", lambda *arguments: seen.append(arguments[-1]) or predict(*arguments)
    )
    settings = {"data": {"max_tokens": 300}, "lora": {"text_encoder": trains_text}, "batch_size": 3, "steps": 2}
    train(tiny(name), data, tmp_path / "apart", micro_batch_size=1, **settings)
    longest = max(seen[:3], key=lambda each: each["states"].shape[1])
    pipeline = diffloom.load(tiny(name), dtype="fp32", prompt_syntax="a1111")
    options = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": False}
    expected = pipeline.encode_prompt(LONG.replace("(", r"\(").replace(")", r"\)"), **options)[0]
    assert expected.shape[1] > pipeline.tokenizer.model_max_length
    torch.testing.assert_close(family.pipelines.embeds(longest)["prompt_embeds"], expected, atol=1e-4, rtol=0)
    assert sum(not each["states"].any() for each in seen[:3]) == (name == "sdxl")
    train(tiny(name), data, tmp_path / "together", **settings)
    assert losses(tmp_path / "together") == pytest.approx(losses(tmp_path / "apart"), rel=1e-4)


def test_noise_offset_adds_one_value_to_each_channel(tiny):
    model, zeros = Model.open(ModelChoice(str(tiny("sd")))), torch.zeros(400, 3, 3)
    plain, offset = (
        Denoising(model, read_settings(None, {"noise_offset": each, "timesteps.sampling": "uniform"})).add_noise(
            zeros, zeros, 1
        )
        for each in (0, 0.1)
    )
    added = offset.target - plain.target
    assert (offset.time, added.std((1, 2)).max() < 1e-6) == (plain.time, True)
    assert added.std().item() == pytest.approx(0.1, rel=0.15)


def test_text_encoders_have_their_own_rate(tiny, photos, tmp_path):
    """Adam's first step moves every weight by the rate."""
    result = train(tiny("sd"), photos, tmp_path, steps=1, lora={"text_encoder": True, "text_encoder_lr": 1e-3})
    for component, rate in (("unet", 1e-2), ("text_encoder", 1e-3)):
        ups = [each for key, each in load_file(result).items() if key.startswith(component) and "lora_B" in key]
        assert max(each.abs().max() for each in ups) == pytest.approx(rate, rel=0.01)
    assert metrics(tmp_path)[0]["text_encoder_lr"] == 1e-3


@pytest.mark.parametrize(
    ("name", "cls", "lr"),
    [("prodigy", prodigyopt.Prodigy, 1), ("adamw-schedulefree", schedulefree.AdamWScheduleFree, 0.01)],
)
def test_optimizers_do_what_their_libraries_do(name, cls, lr, tiny, photos, tmp_path, monkeypatch):
    """The library is given the same gradients. A run that is watched and resumed is the same run."""
    settings = {"optimizer": {"name": name}, "lr": lr, "max_grad_norm": 0, "validation": {"count": 1}, "steps": 6}
    settings["lora"], step, own, theirs = {"targets": ["attn2.to_v"]}, Ddp.step, {}, []

    def step_both(self, learner, scale):
        if not own:
            own.update({key: each.detach().clone() for key, each in self._parameters.items()})
            theirs.append(cls(own.values(), lr=lr))
            getattr(theirs[0], "train", bool)()
        for key, each in self._parameters.items():
            own[key].grad = each.grad.clone()
        theirs[0].step()
        return step(self, learner, scale)

    with monkeypatch.context() as patch:
        patch.setattr(Ddp, "step", step_both)
        train(tiny("sd"), photos, tmp_path / "whole", **settings)
    getattr(theirs[0], "eval", bool)()
    torch.testing.assert_close(weights(tmp_path / "whole"), own, atol=0, rtol=1e-6)
    watched = {"validation": {"count": 1, "every": 1}, "sample": {"prompts": ["a"], "every": 2, "steps": 1}}
    for steps in (3, 6):
        result = train(tiny("sd"), photos, tmp_path / "broken", **settings | watched | {"steps": steps})
    assert_identical(tmp_path / "broken", tmp_path / "whole")
    expected = draw(load_stock(tiny("sd"), [(result, 1)]), "a", seed=0, steps=1)
    assert difference(tmp_path / "broken/samples/step-000006-0.png", expected) <= 1


def test_settings_that_do_not_combine_are_refused(tiny, photos, tmp_path):
    assert read_settings(None, {"optimizer.name": "Prodigy"}).lr == 1
    for name, message, settings in (
        ("sd", "one step size", {"optimizer.name": "prodigy", "lora": {"text_encoder": True, "text_encoder_lr": 0.5}}),
        ("sd", "in place of a schedule", {"optimizer.name": "adamw-schedulefree", "schedule.name": "cosine"}),
        ("sd", "use parallel=ddp", {"optimizer.name": "prodigy", "parallel": "fsdp"}),
        ("flux", "leave out data.max_tokens", {"data.max_tokens": 225}),
    ):
        with pytest.raises(InputError, match=message):
            train(tiny(name), photos, tmp_path, **settings)


@sampled("sdxl", "flux")
def test_a_lokr_draws_as_it_was_trained(family, tiny, photos, tmp_path):
    """A sample runs the factors one after the other, and loading folds in their Kronecker product."""
    settings = {"method": "lokr", "lora": {"rank": 1, "alpha": 4, "factor": 2}, "lr": 0.1, "steps": 3}
    result = train(tiny(family), photos, tmp_path / "run", sample={"prompts": ["a fox"], "steps": 2}, **settings)
    assert {key.rpartition(".")[2] for key in load_file(result)} == {"lokr_w1", "lokr_w2_a", "lokr_w2_b"}
    before, after = sorted(tmp_path.glob("run/samples/*"))
    (again,) = succeed("generate", tiny(family), "--like", after, "-o", tmp_path)["images"]
    assert difference(again["path"], after) <= 1 < difference(before, after)
    if family in ("zimage", "klein"):  # Those for which diffusers reads a LoKr.
        stock = load_stock(tiny(family), [(result, 1)])
        assert difference(draw(stock, "a fox", 0, steps=2), after) <= 1


def test_lycoris_reads_an_exported_lokr(tiny, photos, tmp_path):
    lora = {"rank": 2, "alpha": 1, "targets": ["to_q", "ff.net.0.proj", "conv1"]}
    result = train(tiny("sd"), photos, tmp_path / "run", method="lokr", lr=0.1, lora=lora)
    succeed("export", "lora", result, "--model", tiny("sd"), "--format=kohya", "-o", tmp_path / "kohya.safetensors")
    tensors = {
        key.replace("lora_unet_", "lycoris_"): each for key, each in load_file(tmp_path / "kohya.safetensors").items()
    }
    stock = load_stock(tiny("sd"))
    plain = draw(stock)
    create_lycoris_from_weights(1.0, None, stock.unet, tensors)[0].apply_to()
    assert (
        difference(draw(stock), draw(diffloom.load(tiny("sd"), dtype="fp32", lora=result)))
        <= 1
        < difference(draw(stock), plain)
    )


def test_a_lokr_trains_offloaded_and_resumes(tiny, photos, tmp_path):
    train(tiny("flux"), photos, tmp_path / "plain", method="lokr")
    for steps in (2, 4):
        train(tiny("flux"), photos, tmp_path / "offloaded", method="lokr", offload=True, steps=steps)
    assert losses(tmp_path / "offloaded") == pytest.approx(losses(tmp_path / "plain"), rel=1e-5)
