"""Learning an edit from pairs, weighting the loss by masks, and training beside a helper adapter."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageOps

import diffloom
from diffloom.assembly.model import Model
from diffloom.data.dataset import scan_dataset
from diffloom.data.layouts import Reading
from diffloom.families import FAMILIES
from diffloom.options import ModelChoice
from diffloom.training.objectives.denoising import Denoising
from support.datasets import blotches, encoded, write_photos
from support.runs import ADAPTER, EVERYTHING, assert_identical, losses, train, train_on, weights
from support.stock import denoiser_of, difference, draw, load_stock

EDITORS = "flux", "klein", "qwen"
SIZES = [(64, 96), (150, 70), (80, 80)]


def write_pairs(folder, sizes=SIZES):
    """Each reference is its image again, in another format."""
    write_photos(folder, sizes)
    (folder / "before").mkdir()
    for index, size in enumerate(sizes):
        blotches(size, index).save(folder / "before" / f"{index}.bmp")
    return folder


def record_predictions(monkeypatch, name):
    calls, denoiser = [], FAMILIES[name].denoiser
    predict = denoiser.predict
    monkeypatch.setitem(
        vars(denoiser), "predict", lambda *args: calls.append((*args[1:], predict(*args))) or calls[-1][-1]
    )
    return calls


@pytest.mark.parametrize("name", EDITORS)
def test_an_edit_is_conditioned_as_the_stock_pipeline_does_it(name, editor):
    folder, load = editor(name)
    stock, calls, (width, height) = load(), [], SIZES[0]
    reference, model = blotches(SIZES[0], 3), Model.open(ModelChoice(str(folder)))
    stock.transformer.register_forward_hook(
        lambda _, args, kwargs, output: calls.append((kwargs, output[0])), with_kwargs=True
    )
    area = {"max_area": width * height} if name == "flux" else {}
    draw(stock, "make it red", size=(width, height), image=reference, guidance_scale=1, **area)
    (inputs, expected), factor = calls[1], 2 * model.latent_space.factor

    def unpack(tokens):
        grid = tokens[:, : width * height // factor**2].mT.unflatten(2, (height // factor, -1))
        return torch.pixel_shuffle(grid, 2)

    pixels = stock.image_processor.preprocess(reference)
    with torch.no_grad():
        condition = {"reference": model.family.autoencoder.encode(stock.vae, pixels)[0]}
        for encoder in model.family.text_encoders:
            network, index = getattr(stock, encoder.name), model.source.index
            if encoder.encode_with_picture:
                condition |= encoder.encode_with_picture(network, stock.processor, "make it red", reference, index)
            else:
                condition |= encoder.encode(network, getattr(stock, encoder.tokenizer), ["make it red"], index)
        ours = model.family.denoiser.predict(
            stock.transformer, unpack(inputs["hidden_states"]), inputs["timestep"], condition
        )
    torch.testing.assert_close(ours, unpack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", EDITORS)
@pytest.mark.exhaustive
def test_an_edit_resumes_exactly_and_loads_in_stock(name, editor, tmp_path):
    (model, load), data = editor(name), write_pairs(tmp_path / "data")
    settings = EVERYTHING | {"steps": 2, "resolution": 80, "batch_size": 2}
    settings["data"] = {"flip": True, "caption_dropout": 0.3, "references": "before"}
    result = train(model, data, tmp_path / "unbroken", **settings, sample={"prompts": ["make it red"], "steps": 2})
    train(model, data, tmp_path / "run", **settings | {"steps": 1})
    train(model, data, tmp_path / "run", **settings)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    assert list(tmp_path.glob("unbroken/samples/*.png"))
    inputs = {"size": SIZES[0], "image": blotches(SIZES[0], 3)} | ({"max_area": 64 * 96} if name == "flux" else {})
    ours = draw(diffloom.load(model, task="edit", lora=result, dtype="fp32"), **inputs)
    assert difference(ours, draw(load([(result, 1)]), **inputs)) <= 1 < difference(ours, draw(load(), **inputs))
    blotches(SIZES[0], 9).save(data / "before" / "0.bmp")
    with pytest.raises(diffloom.InputError, match="data"):
        train(model, data, tmp_path / "run", **settings | {"steps": 3})


def test_pairs_are_cropped_and_flipped_alike(tiny, tmp_path, monkeypatch):
    calls, means, add_noise = record_predictions(monkeypatch, "klein"), [], Denoising.add_noise
    monkeypatch.setattr(
        Denoising, "add_noise", lambda self, mean, *rest: means.append(mean) or add_noise(self, mean, *rest)
    )
    data = {"flip": True, "crop": "random", "crop_positions": 2, "references": "before"}
    train(tiny("klein"), write_pairs(tmp_path / "data", SIZES[1:2]), tmp_path / "run", data=data, batch_size=1, steps=8)
    assert all(mean.equal(condition["reference"][0]) for mean, (_, _, condition, _) in zip(means, calls, strict=True))
    assert len({mean.sum().item() for mean in means}) > 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_edit_is_the_same_run_on_two_ranks(tiny, tmp_path):
    data, settings = write_pairs(tmp_path / "data"), {"data": {"references": "before"}, "batch_size": 3}
    train(tiny("klein"), data, tmp_path / "one", **settings)
    train_on(2, tiny("klein"), data, tmp_path / "two", **settings, parallel="fsdp")
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-4)


def test_references_from_a_folder_a_column_or_parquet(tmp_path):
    folder, names = write_pairs(tmp_path / "folder"), range(len(SIZES))

    def pairs(data, references):
        samples, findings = scan_dataset(str(data), Reading(references=references))
        assert not findings.problems
        return [(each.image().tobytes(), each.reference.image().tobytes()) for each in samples]

    expected = [(blotches(size, index).tobytes(),) * 2 for index, size in enumerate(SIZES)]
    assert pairs(folder, "before") == expected
    rows = [{"file_name": f"{n}.png", "source": f"before/{n}.bmp", "text": f"Photo {n}" + " of it" * n} for n in names]
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert pairs(folder, "source") == expected
    images = [{"bytes": encoded(blotches(size, index)), "path": None} for index, size in enumerate(SIZES)]
    pq.write_table(pa.table({"input": images, "edited": images, "text": ["red"] * 3}), tmp_path / "edits.parquet")
    assert pairs(tmp_path / "edits.parquet", "input") == expected


def test_pairs_that_cannot_be_used(tiny, tmp_path):
    data = write_pairs(tmp_path / "data")
    (data / "before" / "1.bmp").unlink()
    for name, references, message in (("klein", "before", r"1\.png"), ("klein", "x", "x"), ("sd", "before", "edit")):
        with pytest.raises(diffloom.InputError, match=message):
            train(tiny(name), data, tmp_path / "run", data={"references": references})


def test_masks_weight_the_loss(tiny, tmp_path, monkeypatch):
    calls, problems, add_noise = record_predictions(monkeypatch, "sd"), [], Denoising.add_noise
    monkeypatch.setattr(Denoising, "add_noise", lambda *args: problems.append(add_noise(*args)) or problems[-1])
    data, mask = write_photos(tmp_path / "data", [(64, 64)]), Image.new("L", (128, 128))
    mask.paste(255, (0, 0, 64, 128))
    mask.save(data / "0-masklabel.png")
    settings = {"batch_size": 1, "steps": 1, "resolution": 64}
    train(tiny("sd"), data, tmp_path / "masked", data={"masks": True}, **settings)
    errors = (calls[0][-1][0] - problems[0].target).square()
    half = errors.shape[-1] // 2
    assert losses(tmp_path / "masked")[0] == pytest.approx(errors[..., :half].sum().item() / errors.numel(), rel=0.02)
    ImageOps.invert(mask).save(data / "0-masklabel.png")
    train(tiny("sd"), data, tmp_path / "inverted", data={"masks": True}, **settings)
    train(tiny("sd"), data, tmp_path / "whole", **settings)
    assert losses(tmp_path / "masked")[0] + losses(tmp_path / "inverted")[0] == pytest.approx(
        losses(tmp_path / "whole")[0], rel=1e-3
    )


def test_a_helper_adapter_is_there_for_training_only(tiny, adapter, photos, tmp_path):
    merged = load_stock(tiny("zimage"), [(adapter("zimage"), 1)])
    merged.fuse_lora()
    merged.unload_lora_weights()
    shutil.copytree(tiny("zimage"), tmp_path / "merged")
    denoiser_of(merged).save_pretrained(tmp_path / "merged" / "transformer")
    train(tmp_path / "merged", photos, tmp_path / "expected", lr=1e-3)
    run, sample = tmp_path / "run", {"prompts": ["a red fox"], "steps": 3}
    helped = {"helper_adapter": str(adapter("zimage")), "gradient_checkpointing": True}
    train(tiny("zimage"), photos, run, lr=1e-3, sample=sample, **helped)
    assert losses(run) == pytest.approx(losses(tmp_path / "expected"), rel=1e-4)
    assert weights(run).keys() == weights(tmp_path / "expected").keys()
    without = draw(load_stock(tiny("zimage"), [(run / ADAPTER, 1)]), seed=0)
    assert difference(run / "samples" / "step-000004-0.png", without) <= 1
