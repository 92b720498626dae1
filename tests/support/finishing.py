"""What `--hires`, `--only-masked` and `--variation` stand for, done by hand with stock diffusers."""

import inspect

import torch
from PIL import Image

from support.stock import draw, load_stock
from support.tasks import as_task

LANCZOS = Image.Resampling.LANCZOS


def _class_for(stock, task):
    return type(stock).__name__.replace("Pipeline", f"{task}Pipeline")


def spot(size, box):
    mask = Image.new("L", size)
    mask.paste(255, box)
    return mask


def hires_by_hand(model, seed, size, strength, steps=4):
    small = draw(stock := load_stock(model), seed=seed, steps=steps).resize(size, LANCZOS)
    usual = inspect.signature(stock.__call__).parameters["guidance_scale"].default  # FLUX's differs by task.
    return draw(
        as_task(stock, _class_for(stock, "Img2Img")),
        **{"guidance_scale": usual} if usual else {},
        seed=seed,
        size=size,
        steps=steps,
        image=small,
        strength=strength,
    )


def only_masked_by_hand(model, photo, mask, box, strength):
    image, mask_image = (each.crop(box).resize((32, 32), LANCZOS) for each in (photo, mask))
    crop = draw(
        as_task(stock := load_stock(model), _class_for(stock, "Inpaint")),
        steps=4,
        image=image,
        mask_image=mask_image,
        strength=strength,
    )
    result = photo.copy()
    result.paste(crop.resize(photo.crop(box).size, LANCZOS), box, mask.crop(box))
    return result


def variation_by_hand(model, seed, other, share):
    stock = load_stock(model)
    shape = 1, stock.unet.config.in_channels, *[32 // stock.vae_scale_factor] * 2
    first, second = (torch.randn(shape, generator=torch.Generator().manual_seed(each)) for each in (seed, other))
    angle = ((first / first.norm()) * (second / second.norm())).sum().acos()
    noise = (((1 - share) * angle).sin() * first + (share * angle).sin() * second) / angle.sin()
    return draw(stock, seed=seed, steps=4, latents=noise)
