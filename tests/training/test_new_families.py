"""Training the families that have companions, modular pipelines or transparency. LTX-2 is in `test_sound_training`."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import diffloom
from diffloom.assembly.model import Model
from diffloom.data.resampling import FILTERS, resized
from diffloom.errors import InputError
from diffloom.families import FAMILIES, qwen_image21
from diffloom.options import ModelChoice
from diffloom.training.inputs.encodings import Encodings
from diffloom.training.objectives.distillation import Distillation
from support.datasets import blotches
from support.marks import sampled
from support.qwen21 import load_qwen21
from support.runs import assert_identical, losses, train, train_on
from support.stock import difference

NEW = "anima", "flux3", "qwen21"
# The prompts differ in length by more than FLUX.3 pads them.
PROMPT, NEGATIVE = "a red fox " * 12, "blurry"
SAMPLE = {"prompts": [PROMPT], "steps": 2, "seed": 0}


def generated(model, run, tmp_path, **options):
    result = diffloom.generate(
        model, PROMPT, output=tmp_path / "out", lora=run, seed=0, size="64", dtype="fp32", **options
    )
    return result.pictures[0].path


def cutout(seed):
    image = blotches((64, 64), seed)
    image.putalpha(Image.linear_gradient("L").resize((64, 64)))
    return image


@sampled("anima", "flux3", among=NEW)
def test_a_sample_is_what_generate_makes_with_the_result(family, tiny, photos, tmp_path, monkeypatch):
    """`generate` runs the whole pipeline, and a sample runs it without the text encoder and its companions."""
    run = tmp_path / "run"
    guided = {} if family == "qwen21" else {"guidance": 3, "negative": NEGATIVE}
    train(tiny(family), photos, run, steps=2, resolution=64, lr=0.05, sample=SAMPLE | guided)
    before, after = sorted(run.glob("samples/*.png"))
    assert difference(after, generated(tiny(family), run, tmp_path, steps=2, **guided)) <= 1
    assert difference(after, before) > 2
    program = re.search(r"```python\n(.*?)```", (run / "README.md").read_text(), re.DOTALL)[1]
    monkeypatch.setenv("BASE_MODEL", str(tiny(family)))
    monkeypatch.setattr("diffloom.device.capabilities.has_fast_matmul", lambda dtype, device: False)  # Auto is fp32.
    monkeypatch.chdir(run)
    exec(program, {})
    assert difference(run / "image.png", after) <= 1


@sampled("anima", among=NEW)
def test_a_student_is_sampled_at_the_levels_that_it_has_learnt(family, tiny, tmp_path, monkeypatch):
    run, prompts, objectives = tmp_path / "run", tmp_path / "prompts.txt", []
    prompts.write_text("a red fox\na blue whale in the deep sea")
    read_examples = Distillation.read_examples
    monkeypatch.setattr(
        Distillation, "read_examples", lambda self, data: objectives.append(self) or read_examples(self, data)
    )
    options = {"steps": 2, "resolution": 64, "batch_size": 2, "dtype": "fp32", "device": "cpu"}
    diffloom.distill(tiny(family), prompts, run, **options, student={"steps": 3}, sample={"prompts": [PROMPT]})
    assert difference(max(run.glob("samples/*.png")), generated(tiny(family), run, tmp_path)) <= 1
    pipeline = diffloom.load(tiny(family), lora=run, dtype="fp32")
    pipeline(prompt=PROMPT, width=64, height=64, num_inference_steps=3)
    learnt = [level.noise for level in objectives[0].steps]
    assert pipeline.scheduler.sigmas.tolist() == pytest.approx(learnt, abs=1e-3)


@pytest.mark.matrix
@pytest.mark.parametrize("family", NEW)
def test_it_is_the_same_run_after_resuming_and_on_two_ranks(family, tiny, photos, tmp_path):
    options = {"resolution": 64, "batch_size": 3, "checkpoint": {"every": 2}}
    train(tiny(family), photos, tmp_path / "whole", **options)
    for steps in (2, 4):
        train(tiny(family), photos, tmp_path / "resumed", **options, steps=steps)
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    train_on(2, tiny(family), photos, tmp_path / "split", **options, micro_batch_size=1)
    assert losses(tmp_path / "split") == pytest.approx(losses(tmp_path / "whole"), rel=1e-4)


@pytest.mark.matrix
@pytest.mark.parametrize("family", [*NEW, "ltx2"])
def test_a_sharded_fine_tune_gives_a_model_that_generates_its_sample(family, tiny, photos, tmp_path):
    options = {"method": "full", "steps": 2, "lr": 1e-3, "resolution": 64, "sample": SAMPLE}
    video = {"frames": 1, "format": "png"} if family == "ltx2" else {}
    options |= {"data": {"frames": [1]}} if video else {}
    train(tiny(family), photos, tmp_path / "whole", **options)
    train_on(2, tiny(family), photos, run := tmp_path / "sharded", **options, parallel="fsdp")
    assert losses(run) == pytest.approx(losses(tmp_path / "whole"), rel=1e-3)
    image = generated(run / "model", None, tmp_path, steps=2, **video)
    sample = Image.open(max(run.glob("samples/*.png"))).crop((0, 0, 64, 64))
    assert difference(sample, image / "0000.png" if video else image) <= 2


def test_a_changed_companion_encodes_the_captions_anew(tiny, photos, tmp_path):
    model = shutil.copytree(tiny("anima"), tmp_path / "model")
    train(model, photos, tmp_path / "first", steps=1)
    shutil.copytree(tiny("anima", 1) / "text_conditioner", model / "text_conditioner", dirs_exist_ok=True)
    train(model, photos, tmp_path / "second", steps=1)
    assert losses(tmp_path / "first") != losses(tmp_path / "second")
    with pytest.raises(InputError, match="text_conditioner"):
        train(model, photos, tmp_path / "first", steps=2)


def test_transparency_goes_from_an_edits_dataset_to_its_sample(tiny, tmp_path, monkeypatch):
    data, sources, run = tmp_path / "data", tmp_path / "sources", tmp_path / "run"
    images = {data / "a.png": cutout(0), sources / "a.png": cutout(1), data / "b.png": blotches((64, 64), 2)}
    images[sources / "b.png"] = blotches((64, 64), 3)
    for path, image in images.items():
        path.parent.mkdir(exist_ok=True)
        image.save(path)
    monkeypatch.setattr(qwen_image21, "REFERENCE_SIDE", 64)
    means, posterior = {}, Encodings.posterior

    def recording(self, sample, crop):
        means[sample.stored.path] = posterior(self, sample, crop)[0]
        return posterior(self, sample, crop)

    monkeypatch.setattr(Encodings, "posterior", recording)
    options = {"data": {"references": str(sources), "prompt": "make it red"}, "sample": SAMPLE}
    train(tiny("qwen21"), data, run, steps=1, resolution=64, **options)

    pipeline = load_qwen21(tiny("qwen21"))
    for path, image in images.items():
        pixels = pipeline.image_processor.preprocess(image.convert("RGBA"))[:, :, None]
        with torch.no_grad():
            expected = pipeline._encode_vae_image(pixels, None)
        torch.testing.assert_close(means[str(path)].flatten(), expected.flatten(), atol=1e-4, rtol=1e-4)
    sample = Image.open(max(run.glob("samples/*.png")))
    assert sample.mode == "RGBA"
    assert sample.getchannel("A").getextrema()[0] < 255

    transparent = dict(means)
    train(tiny("qwen21"), data, tmp_path / "opaque", steps=1, resolution=64, data=options["data"] | {"alpha": False})
    assert [means[str(path)].equal(transparent[str(path)]) for path in images] == [False, False, True, True]


@pytest.mark.parametrize("name", FILTERS)
def test_hidden_colours_do_not_bleed_into_a_resized_cutout(name):
    values = np.zeros((16, 16, 4), np.uint8)
    values[:, :7] = 255, 0, 0, 255
    values[:, 7:] = 0, 255, 0, 0
    small = np.asarray(resized(Image.fromarray(values), (5, 5), name))
    assert small[:, 0, 3].min() > 250
    assert not small[small[..., 3] > 0, 1].any()


@pytest.mark.parametrize("lacking", [{"lora_targets": ()}, {"predict": None}])
def test_a_model_that_does_not_say_how_it_learns_is_refused(lacking, tiny, photos, tmp_path, monkeypatch):
    model = Model.open(ModelChoice(str(tiny("sd"))))
    denoiser = model.family.denoiser
    components = tuple(replace(spec, **lacking) if spec is denoiser else spec for spec in model.family.components)
    monkeypatch.setitem(FAMILIES, "sd", replace(model.family, components=components))
    for command in (diffloom.train, diffloom.distill):
        with pytest.raises(InputError, match=rf"{tiny('sd').name}.* cannot train or distil"):
            command(tiny("sd"), photos, tmp_path / "run", device="cpu")
    with pytest.raises(InputError, match="cannot train or distil"):
        diffloom.plan(tiny("sd"), train=True)
    assert not (tmp_path / "run").exists()
