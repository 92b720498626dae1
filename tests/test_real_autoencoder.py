"""A published autoencoder on real photographs. Seeded weights have none of the large activations of trained ones."""

import json
import shutil

import numpy as np
import pytest
import skimage.data
import torch
from diffusers import AutoencoderKL
from PIL import Image
from safetensors.torch import load_file

import diffloom
from support.commands import succeed
from support.hub import download
from support.marks import exhaustive
from support.stock import draw, load_stock
from support.tasks import as_task, box_mask

pytestmark = pytest.mark.slow
NAME, FILES = "stabilityai/sd-vae-ft-mse", ("config.json", "diffusion_pytorch_model.safetensors")
SIZE = 96, 64
# Against stock diffusers in fp32: the largest difference of a pixel out of 255, and the latents' relative error.
BOUNDS = {"fp32": (1, 1e-4), "fp16": (3, 4e-3), "bf16": (16, 3e-2)}
every_dtype = pytest.mark.parametrize("dtype", BOUNDS)


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    """A copy that allows fp16, which the published config does not."""
    config, weights = map(download(NAME, FILES, "335 MB").joinpath, FILES)
    shutil.copy(weights, folder := tmp_path_factory.mktemp("vae"))
    (folder / config.name).write_text(json.dumps(json.loads(config.read_text()) | {"force_upcast": False}))
    return folder


@pytest.fixture(scope="module")
def stock(vae):
    return AutoencoderKL.from_pretrained(vae).requires_grad_(False)


def photograph(name, size=SIZE):
    return Image.fromarray(getattr(skimage.data, name)()).resize(size, Image.Resampling.LANCZOS)


def pixels_of(image):
    return torch.from_numpy(np.array(image)).movedim(-1, 0)[None] / 127.5 - 1


def relative_error(found, expected):
    return float((found.float() - expected).norm() / expected.norm())


def largest_gap(found, expected):
    return float((found.float() - expected).abs().max() * 127.5)


@every_dtype
@torch.no_grad()
def test_the_kernels_encode_and_decode_as_stock(dtype, vae, stock, tiny):
    ours, pixels = (
        diffloom.load(tiny("sd"), vae=vae, dtype=dtype).vae,
        pixels_of(photograph("astronaut", (512, 512)).crop((176, 80, 272, 144))),
    )
    latents = stock.encode(pixels).latent_dist.mean
    expected = stock.decode(latents).sample
    assert (expected - pixels).abs().mean() < 0.25, "only trained weights give the photograph back"
    assert relative_error(ours.encode(pixels).latent_dist.mean, latents) <= BOUNDS[dtype][1]
    assert largest_gap(ours.decode(latents).sample, expected) <= BOUNDS[dtype][0]


@pytest.mark.parametrize("dtype", ["fp32", *exhaustive(("fp16",), ("bf16",))])
@torch.no_grad()
def test_tiles_are_those_of_stock(dtype, vae, tiny):
    (tiled := AutoencoderKL.from_pretrained(vae)).enable_tiling()
    latents = tiled.encode(pixels_of(photograph("coffee", (288, 32)))).latent_dist.mean
    ours, expected = diffloom.load(tiny("sd"), vae=vae, dtype=dtype, vae_tiling=True).vae, tiled.decode(latents).sample
    assert largest_gap(ours.decode(latents).sample, expected) <= BOUNDS[dtype][0]
    tiled.disable_tiling()
    assert largest_gap(tiled.decode(latents).sample, expected) > BOUNDS[dtype][0]


@every_dtype
def test_the_latent_cache_holds_stocks_latents(dtype, vae, stock, tiny, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    (image := photograph("chelsea", (64, 64))).save(photos / "cat.png")
    (photos / "cat.txt").write_text("a cat")
    succeed(
        "train", tiny("sd"), photos, "-o", tmp_path / "run", "--vae", vae, "steps=1", "resolution=64", "--dtype", dtype
    )
    entries = map(load_file, (tmp_path / "cache").glob("encodings-v1/*/*.safetensors"))
    (cached,) = (each for each in entries if "mean" in each)
    expected = stock.encode(pixels_of(image)).latent_dist.mean[0] * stock.config.scaling_factor
    assert relative_error(cached["mean"], expected) <= BOUNDS[dtype][1]


@pytest.mark.parametrize("dtype", ["fp32", *exhaustive(("fp16",), ("bf16",))])
def test_inpainting_is_that_of_stock(dtype, vae, stock, tiny, tmp_path):
    (image := photograph("rocket")).save(tmp_path / "rocket.png")
    (mask := box_mask(SIZE)).save(tmp_path / "mask.png")
    inputs = "--image", tmp_path / "rocket.png", "--mask", tmp_path / "mask.png", "--strength=0.25", "--vae", vae
    words = "a red fox", "-o", tmp_path / "out", "--seed=1", "--steps=8", "--dtype", dtype
    found = Image.open(succeed("generate", tiny("sd"), *words, *inputs)["images"][0]["path"])
    pipeline = as_task(load_stock(tiny("sd"), vae=stock), "StableDiffusionInpaintPipeline")
    expected = Image.composite(
        draw(pipeline, size=SIZE, steps=8, image=image, mask_image=mask, strength=0.25), image, mask
    )
    gaps = np.abs(np.asarray(found, int) - np.asarray(expected, int))
    # In a half type the denoiser rounds too, which moves single edges.
    assert (gaps.max() if dtype == "fp32" else gaps.mean()) <= BOUNDS[dtype][0]
    assert not gaps[np.asarray(mask) == 0].any()
