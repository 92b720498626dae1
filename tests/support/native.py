"""Quantized files whose weights a device multiplies without unpacking them."""

import collections
import functools

import torch

import diffloom
from support import files
from support.four_bits import in_comfy
from support.stock import draw, load_stock

STORES = {
    "fp8": ("fp8", files.in_fp8),
    "int8": ("int8", functools.partial(in_comfy, name="int8_tensorwise")),
    "int8 by row": ("int8", functools.partial(in_comfy, name="int8_tensorwise", per_channel=True)),
    "rotated int8": (
        "int8",
        functools.partial(in_comfy, name="int8_tensorwise", per_channel=True, convrot=True, convrot_groupsize=16),
    ),
    "mxfp8": ("mxfp8", functools.partial(in_comfy, name="mxfp8")),
    "nvfp4": ("nvfp4", functools.partial(in_comfy, name="nvfp4")),
}
"""By a file's name: the format that it is multiplied in, and how it stores a tensor."""


def write_flux(tiny, folder, store):
    """Return the file, its base folder, and the stock pipeline with the values that the file stands for."""
    base = files.wide_flux(tiny, folder / "base", 0)
    stock = load_stock(base)
    torch.manual_seed(0)  # MXFP8 needs widths that 128 divides.
    stock.transformer = type(stock.transformer).from_config(stock.transformer.config, num_attention_heads=16)
    stock.save_pretrained(base)
    tensors = files.stored_denoiser(stock.transformer, store)
    return files.write_safetensors(folder / "flux.safetensors", **{"": tensors}), base, stock


def generate_fast(path, base, **options):
    """Return the image, and how many layers are multiplied in each format."""
    pipeline = diffloom.load(path, base=base, dtype="fp32", fast=True, step_cache=0, **options)
    formats = (getattr(getattr(each, "stored", None), "kind", None) for each in pipeline.transformer.modules())
    return draw(pipeline, max_sequence_length=16), collections.Counter(filter(None, formats))
