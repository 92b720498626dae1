"""Weights as bitsandbytes and comfy-kitchen store them, with the values that those libraries read back."""

import json

import torch

from diffloom.runtime.importing import allow_bitsandbytes


def in_nf4(key, tensor, nested=True, kind="nf4"):
    allow_bitsandbytes()
    from bitsandbytes import functional

    if tensor.ndim != 2:
        return {key: tensor}, tensor
    codes, state = functional.quantize_4bit(tensor, blocksize=64, compress_statistics=nested, quant_type=kind)
    beside = {f"{key}.{name}": each for name, each in state.as_dict(packed=True).items()}
    return {key: codes} | beside, functional.dequantize_4bit(codes, state)


def in_comfy(key, tensor, name, **options):
    from comfy_kitchen import tensor as kitchen

    if tensor.ndim != 2 or any(side % 32 for side in tensor.shape):
        return {key: tensor}, tensor
    layouts = {"nvfp4": kitchen.TensorCoreNVFP4Layout, "mxfp8": kitchen.TensorCoreMXFP8Layout}
    layout = layouts.get(name, kitchen.TensorWiseINT8Layout)
    codes, parameters = layout.quantize(tensor, **options)
    held = {key + ending: each for ending, each in layout.state_dict_tensors(codes, parameters).items()}
    mark = json.dumps({"format": name} | {each: options[each] for each in options if each.startswith("convrot")})
    held[key.removesuffix("weight") + "comfy_quant"] = torch.tensor(list(mark.encode()), dtype=torch.uint8)
    return held, layout.dequantize(codes, parameters).float()


def in_a_mixture(key, tensor):
    """Each layer in one of all these formats, so that one model tests them all."""
    match sum(key.encode()) % 5:
        case 0:
            return in_comfy(key, tensor, "nvfp4")
        case 1:
            return in_comfy(key, tensor, "mxfp8")
        case 2:
            return in_comfy(key, tensor, "int8_tensorwise", per_channel=True, convrot=True, convrot_groupsize=16)
    return in_nf4(key, tensor)
