"""The objectives, judged by the stock pipeline and not by their own formulas."""

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from PIL import Image

from support.datasets import blotches
from support.marks import matrix
from support.runs import train
from support.stock import difference, draw, load_stock

JOINT = "flux", "zimage", "klein", "qwen", "krea"
CAPTIONS = ["aaaa aaaa aaaa aaaa aaaa aaaa", "z? z! z? z! z? z! z? z! z? z!"]


def pixels_of(images):
    return torch.from_numpy(np.stack(images)).movedim(-1, 1) / 127.5 - 1


@torch.no_grad()
def make_learnable(pipeline, images, prediction_type):
    """A seeded VAE's posterior is mostly noise. Make it sharp, centred and of unit size, as a trained one's is."""
    vae, pixels = pipeline.vae, pixels_of(images)
    pixels = pixels[:, :, None] if "z_dim" in vae.config else pixels
    if hasattr(vae, "quant_conv"):
        last = vae.quant_conv or vae.encoder.conv_out
        last.weight[4:], last.bias[4:] = 0, -20
        last.bias[:4] -= vae.encode(pixels).latent_dist.mean.movedim(1, 0).flatten(1).mean(1)
    encoded = vae.encode(pixels)
    latents = encoded.latent if hasattr(encoded, "latent") else encoded.latent_dist.mean
    spread = latents.std().item()
    if "z_dim" in vae.config:
        vae.register_to_config(
            **{name: [spread * each for each in vae.config[name]] for name in ("latents_mean", "latents_std")}
        )
    elif hasattr(vae, "bn"):
        vae.bn.running_mean *= spread
        vae.bn.running_var *= spread**2
        vae.register_to_config(batch_norm_eps=0.0)
    else:
        vae.register_to_config(scaling_factor=1 / spread)
    if prediction_type:
        pipeline.scheduler.register_to_config(prediction_type=prediction_type)
    return latents


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prediction_type"),
    [("sd", "epsilon"), ("sana", None), *matrix(("sd", "v_prediction"), *((name, None) for name in JOINT))],
)
@pytest.mark.exhaustive
def test_an_overfitted_model_returns_each_captions_latent(name, prediction_type, tiny, tmp_path):
    side = 32 if name == "sana" else 16
    images = [Image.new("RGB", (side, side), colour) for colour in ("red", "blue")]
    data = tmp_path / "data"
    data.mkdir()
    for index, (image, caption) in enumerate(zip(images, CAPTIONS, strict=True)):
        image.save(data / f"{index}.png")
        (data / f"{index}.txt").write_text(caption)
    pipeline = load_stock(tiny(name))
    latents = make_learnable(pipeline, images, prediction_type)
    pipeline.save_pretrained(tmp_path / "model")

    batch = 4 if name in JOINT else 16
    steps = {"sana": 100, "klein": 500, "qwen": 320, "krea": 320}.get(name, 200)
    settings = {"method": "full", "steps": steps, "lr": 1e-2, "resolution": side, "batch_size": batch}
    settings["optimizer"] = {"name": "muon.Muon"}  # The starter's, which needs far fewer steps than AdamW.
    settings |= {"data": {"repeats": batch // 2}, "schedule": {"name": "cosine"}, "checkpoint": {"every": 0}}
    if name in JOINT:
        settings["timesteps"] = {"sampling": "uniform", "shift": 3}  # The caption matters at high noise only.
    trained = load_stock(train(tmp_path / "model", data, tmp_path / "run", **settings))
    if prediction_type:  # A briefly trained UNet errs at high noise, and only fresh noise washes that out.
        trained.scheduler = DDPMScheduler.from_config(trained.scheduler.config, clip_sample=False)

    # What the pipeline hands to the decoder has been through its own unpacking and unscaling.
    decoded = []
    decode = trained.vae.decode
    trained.vae.decode = lambda latent, **options: decoded.append(latent[0]) or decode(latent, **options)
    apart = (latents[0] - latents[1]).norm()
    for index, caption in enumerate(CAPTIONS):
        for seed in range(2):
            draw(trained, caption, seed, (side, side), steps=20, guidance_scale=0 if name in ("zimage", "krea") else 1)
            assert (decoded[-1] - latents[index]).norm() < 0.35 * apart


def test_sdxl_latents_return_through_the_pipelines_own_scaling(tiny, tmp_path):
    from diffloom.families import sdxl

    pipeline, pixels = load_stock(tiny("sdxl")), pixels_of([blotches((32, 32), 0)])
    pipeline.vae.register_to_config(latents_mean=[0.5, -1, 0, 2], latents_std=[2, 0.5, 1, 3])
    with torch.no_grad():
        mean, _ = sdxl.SPEC.autoencoder.encode(pipeline.vae, pixels)
        expected = pipeline.image_processor.postprocess(pipeline.vae(pixels).sample)[0]
    assert difference(draw(pipeline, steps=1, callback_on_step_end=lambda *_: {"latents": mean}), expected) <= 1
