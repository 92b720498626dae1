"""Redrawing, inpainting and editing, against each task's stock pipeline."""

import functools
import hashlib
import inspect
import itertools

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import diffloom
from diffloom.media.encoding import read_record
from diffloom.options import InputFiles, Split
from support.commands import invoke, refusal, succeed
from support.datasets import blotches
from support.marks import matrix
from support.ranks import on_ranks
from support.stock import difference, draw, load_stock
from support.tasks import (
    SIZE,
    as_task,
    assert_as_stock,
    box_mask,
    generate_on_this_rank,
    generated,
    write_image,
    write_variant,
)

PREFIXES = {
    "sd": "StableDiffusion",
    "sdxl": "StableDiffusionXL",
    "flux": "Flux",
    "zimage": "ZImage",
    "qwen": "QwenImage",
}


@pytest.fixture
def photo(tmp_path):
    return write_image(tmp_path / "photo.png")


@pytest.fixture
def mask(tmp_path):
    box_mask().save(tmp_path / "mask.png")
    return tmp_path / "mask.png"


def kept_outside(photo):
    return lambda image: Image.composite(image, Image.open(photo), box_mask())


@pytest.mark.parametrize("name", PREFIXES)
def test_redrawing_at_a_larger_size(name, tiny, adapter, photo, tmp_path):
    words = "--image", photo, "--strength=0.7", "--size=64x80", "--lora", adapter(name)
    images = generated(tiny(name), tmp_path / "out", *words)
    stock = as_task(load_stock(tiny(name), [(adapter(name), 1)]), f"{PREFIXES[name]}Img2ImgPipeline")
    larger = Image.open(photo).resize((64, 80), Image.Resampling.LANCZOS)
    assert_as_stock(images, stock, (64, 80), image=larger, strength=0.7)
    record = read_record(tmp_path / "out" / "00001.png")
    digest = hashlib.sha256(photo.read_bytes()).hexdigest()
    assert (record["task"], record["strength"]) == ("redraw", 0.7)
    assert record["inputs"] == [{"role": "image", "path": photo.name, "sha256": digest}]


@pytest.mark.parametrize(
    ("name", "class_name", "changes"),
    [
        *((name, f"{prefix}InpaintPipeline", {}) for name, prefix in (PREFIXES | {"klein": "Flux2Klein"}).items()),
        ("sd", "StableDiffusionInpaintPipeline", {"in_channels": 9}),
        ("sdxl", "StableDiffusionXLInpaintPipeline", {"in_channels": 9}),
        ("flux", "FluxFillPipeline", {"in_channels": 2 * 16 + 64, "out_channels": 16}),
    ],
)
def test_inpainting(name, class_name, changes, tiny, photo, mask, tmp_path):
    model = write_variant(tiny(name), tmp_path / "model", class_name, **changes) if changes else tiny(name)
    images = generated(model, tmp_path / "out", "--image", photo, "--mask", mask)
    stock = as_task(load_stock(model), class_name)
    assert_as_stock(images, stock, finish=kept_outside(photo), image=Image.open(photo), mask_image=box_mask())
    is_changed = (np.asarray(Image.open(images[0]["path"])) != np.asarray(Image.open(photo))).any(-1)
    assert is_changed.any()
    assert not is_changed[np.asarray(box_mask()) == 0].any()
    if changes:
        assert type(diffloom.load(model)).__name__ == class_name
        assert "this model is for inpainting" in refusal("generate", model, "a fox", "-o", tmp_path / "none")


@pytest.mark.parametrize(("name", "count"), [("flux", 1), ("klein", 2), ("qwen", 2)])
def test_editing(name, count, editor, adapter, tmp_path):
    model, load = editor(name)
    files = [write_image(tmp_path / f"{n}.png", size, n) for n, size in enumerate([(64, 96), (96, 72)][:count])]
    images = generated(model, tmp_path / "out", "--lora", adapter(name), *(f"--reference={each}" for each in files))
    stock, more = load([(adapter(name), 1)]), {"max_area": 64 * 96} if name == "flux" else {}
    assert_as_stock(images, stock, (64, 96), image=[Image.open(each) for each in files], **more)
    assert type(diffloom.load(model, task="edit")) is type(stock)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split"),
    [
        *(("qwen", "cfg=2,sequence=2"), ("klein", "tensor=2")),
        *matrix(("flux", "stages=2,sequence=2"), ("qwen", "tensor=2,stages=2"), ("klein", "cfg=2,sequence=2")),
    ],
)
def test_editing_on_a_split(name, split, editor, tmp_path):
    (model, load), reference = editor(name), write_image(tmp_path / "reference.png", (64, 96))
    request = {"inputs": InputFiles(references=(str(reference),)), "size": "40x56"}
    work = functools.partial(generate_on_this_rank, model, tmp_path / "out", {"split": split}, request)
    more = {"max_area": 40 * 56} if name == "flux" else {}
    assert_as_stock(on_ranks(Split.parse(split).ranks, work)[0], load(), image=[Image.open(reference)], **more)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split"),
    [("sdxl", "cfg=2,stages=2"), *matrix(("zimage", "tensor=2,sequence=2"), ("qwen", "data=2,cfg=2"))],
)
def test_inpainting_on_a_split(name, split, tiny, photo, mask, tmp_path):
    request = {"inputs": InputFiles(str(photo), str(mask))}
    work = functools.partial(generate_on_this_rank, tiny(name), tmp_path / "out", {"split": split}, request)
    stock = as_task(load_stock(tiny(name)), f"{PREFIXES[name]}InpaintPipeline")
    inputs = {"image": Image.open(photo), "mask_image": box_mask()}
    assert_as_stock(on_ranks(4, work)[0], stock, finish=kept_outside(photo), **inputs)


@pytest.mark.parametrize("name", ["sdxl", "flux", "zimage", "klein", "qwen"])
def test_a_half_type_inpaints_and_keeps_its_autoencoder(name, tiny):
    pipeline = diffloom.load(tiny(name), task="inpaint", dtype="bf16")
    image = draw(pipeline, size=SIZE, steps=4, image=blotches(SIZE, 0), mask_image=box_mask())
    assert np.asarray(image).std() > 1
    assert (pipeline.vae.dtype, pipeline.vae.config.get("force_upcast", True)) == (torch.bfloat16, True)


def erased():
    image = blotches(SIZE, 3)
    image.putalpha(ImageOps.invert(box_mask()))
    return image


MASKS = {
    "a hole in a copy of the image": erased,
    "white strokes on nothing": lambda: Image.merge("LA", (box_mask(), box_mask())),
    "16 bits": lambda: Image.fromarray(np.asarray(box_mask(), np.uint16) * 257),
    "one bit": lambda: box_mask().convert("1"),
    "twice the size": lambda: box_mask().resize((80, 112), Image.Resampling.NEAREST).convert("RGB"),
}


def test_masks_and_images_as_people_save_them(tiny, photo, mask, tmp_path):
    turned, rows = Image.Exif(), ["prompt,image,mask,seed", "a fox,photo.png,mask.png,1"]
    turned[0x0112] = 6
    Image.open(photo).rotate(90, expand=True).save(tmp_path / "turned.png", exif=turned)
    for index, make in enumerate(MASKS.values()):
        make().save(tmp_path / f"mask{index}.png")
        rows.append(f"a fox,turned.png,mask{index}.png,1")
    (table := tmp_path / "prompts.csv").write_text("\n".join(rows))
    clean, *others = (
        each["path"] for each in generated(tiny("sd"), tmp_path / "out", "--prompts", table, prompts=("x",))[1:]
    )
    assert [difference(clean, each) for each in others] == [0] * len(MASKS)


def test_a_size_that_the_model_cannot_take_is_fitted_and_said(tiny, tmp_path):
    photo, soft = write_image(tmp_path / "odd.png", (45, 37)), box_mask((45, 37)).point(lambda value: value * 3 // 4)
    soft.save(tmp_path / "soft.png")
    words = "generate", tiny("flux"), "a fox", "--steps=2", "--dtype=fp32", "-o", tmp_path / "out", "--image", photo
    assert "cannot take 45x37, so it generates at 48x40" in invoke(*words).stderr
    assert Image.open(tmp_path / "out" / "00000.png").size == (48, 40)
    result = Image.open(succeed(*words, "--mask", tmp_path / "soft.png")["images"][0]["path"])
    is_changed = (np.asarray(result) != np.asarray(Image.open(photo))).any(-1)
    assert is_changed.any()
    assert not is_changed[np.asarray(soft) == 0].any()


def test_a_table_mixes_tasks(tiny, photo, tmp_path):
    (table := tmp_path / "prompts.jsonl").write_text('{"prompt": "snow", "image": "photo.png", "strength": 0.5}')
    images = generated(tiny("sd"), tmp_path / "out", "--prompts", table, prompts=("a red fox",))
    stock = load_stock(tiny("sd"))
    assert difference(images[0]["path"], draw(stock, "a red fox", 0, steps=4)) <= 1
    redrawing = as_task(stock, "StableDiffusionImg2ImgPipeline")
    assert (
        difference(images[1]["path"], draw(redrawing, "snow", 1, None, 4, image=Image.open(photo), strength=0.5)) <= 1
    )


@pytest.mark.parametrize(
    ("name", "words", "message"),
    [
        ("krea", "--image photo.png", "no pipeline for img2img (--image) with"),
        ("krea", "--image photo.png --mask mask.png", "(Krea 2); this model is for generating from a prompt alone"),
        ("sd", "--reference large.png", "no pipeline for editing by instruction"),
        ("qwen", "--reference large.png", "no pipeline for editing by instruction"),
        ("flux", "--reference large.png --reference large.png", "takes at most 1 reference"),
        ("klein", "--reference photo.png", "sides of 64 or more"),
        ("sd", "--mask mask.png", "add --image"),
        ("sd", "--strength 0.5", "add --image"),
        ("sd", "--image photo.png --strength 1.5", "above 0, up to 1"),
        ("sd", "--image photo.png --strength 0.1 --steps 4", "leaves none of the 4 steps"),
        ("sd", "--image absent.png", "the image absent.png cannot be read"),
        ("sd", "--image broken.png", "the image broken.png is cut off"),
        ("sd", "--image large.png --mask mask.png", "give a mask of the same shape"),
        ("sd", "--image photo.png --mask black.png", "marks nothing"),
        ("sd", "--control photo.png", "--control needs --controlnet"),
        ("qwen", "--steps 1", "--steps 2 or more"),
    ],
)
def test_refusals(name, words, message, tiny, photo, mask, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "large.png", (64, 64))
    (tmp_path / "broken.png").write_bytes(photo.read_bytes()[:200])
    Image.new("L", SIZE).save("black.png")
    assert message in refusal("generate", tiny(name), "a fox", "-o", "out", *words.split())
    assert not (tmp_path / "out").exists()


def test_the_planner_counts_references(tiny, tmp_path):
    def planned(*words):
        return succeed("plan", tiny("klein"), "--size=256", "--tflops=0.001", *words)

    reference = "--reference", write_image(tmp_path / "reference.png", (256, 256))
    plain, one, two = planned(), planned(*reference), planned(*reference * 2)
    assert 1.5 * plain["seconds"] < one["seconds"] < two["seconds"] / 1.3


@pytest.mark.parametrize("is_masked", [False, True])
def test_sana_redraws_as_a_plain_euler_loop(is_masked, tiny, tmp_path):
    """diffusers has no pipeline for it, so the reference is written out."""
    size, stock = (64, 96), load_stock(tiny("sana"))
    photo, mask = Image.open(write_image(tmp_path / "photo.png", size)), Image.new("L", size)
    mask.paste(255, (0, 0, 33, 32))
    mask.save(tmp_path / "mask.png")
    words = "--image", tmp_path / "photo.png", "--strength=0.75", "--scheduler=euler", "--guidance=1"
    images = generated(tiny("sana"), tmp_path / "out", *words, *["--mask", tmp_path / "mask.png"] * is_masked)
    scheduler, factor = diffloom.load(tiny("sana"), scheduler="euler").scheduler, stock.vae_scale_factor
    scheduler.set_timesteps(4)
    instruction = inspect.signature(stock.__call__).parameters["complex_human_instruction"].default
    with torch.no_grad():
        clean = stock.vae.encode(stock.image_processor.preprocess(photo)).latent * stock.vae.config.scaling_factor
        kept = torch.full(clean.shape, is_masked)
        kept[..., : 32 // factor, : 32 // factor + 1] = False
        noise = torch.randn(clean.shape, generator=torch.manual_seed(1))
        text, text_mask, *_ = stock.encode_prompt("snow", False, complex_human_instruction=instruction)
        levels = scheduler.sigmas[1:]
        latents = (1 - levels[0]) * clean + levels[0] * noise
        for level, after in itertools.pairwise(levels):
            flow = stock.transformer(latents, text, 1000 * level[None], encoder_attention_mask=text_mask).sample
            latents = torch.where(kept, (1 - after) * clean + after * noise, latents + (after - level) * flow)
        expected = stock.image_processor.postprocess(stock.vae.decode(latents / stock.vae.config.scaling_factor)[0])[0]
    assert difference(images[1]["path"], Image.composite(expected, photo, mask) if is_masked else expected) <= 1


def test_sana_at_full_strength_draws_as_from_a_prompt(tiny, tmp_path):
    pipeline, photo = diffloom.load(tiny("sana"), task="redraw", dtype="fp32"), blotches((32, 32), 0)
    draw(pipeline, image=photo, strength=0.5)
    pipeline.save_pretrained(tmp_path / "saved")
    assert difference(draw(pipeline, size=None, image=photo, strength=1), draw(load_stock(tmp_path / "saved"))) <= 1
