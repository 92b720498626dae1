"""The names of a UNet's layers in Stable Diffusion's original code, which kohya's and ComfyUI's LoRAs use."""

import itertools

from diffloom.spec import Network, OriginalNames
from diffloom.weights.adapter_target import Piece

_RESIDUAL_BLOCK = {
    "norm1": "in_layers.0",
    "norm2": "out_layers.0",
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}


def unet_blocks(unet: Network) -> dict[str, str]:
    """Map the original name of each part of a UNet to diffusers' name."""
    names = {
        "input_blocks.0.0": "conv_in",
        "out.0": "conv_norm_out",
        "out.2": "conv_out",
        "time_embed.0": "time_embedding.linear_1",
        "time_embed.2": "time_embedding.linear_2",
        "label_emb.0.0": "add_embedding.linear_1",
        "label_emb.0.2": "add_embedding.linear_2",
        "middle_block.0": "mid_block.resnets.0",
        "middle_block.1": "mid_block.attentions.0",
        "middle_block.2": "mid_block.resnets.1",
    }
    for side, original, numbers in (("down", "input", itertools.count(1)), ("up", "output", itertools.count())):
        for level, block in enumerate(getattr(unet, f"{side}_blocks")):
            own = f"{side}_blocks.{level}"
            for index in range(len(block.resnets)):
                step = f"{original}_blocks.{next(numbers)}"
                names[f"{step}.0"] = f"{own}.resnets.{index}"
                if hasattr(block, "attentions"):
                    names[f"{step}.1"] = f"{own}.attentions.{index}"
            if getattr(block, "downsamplers", None):
                names[f"input_blocks.{next(numbers)}.0.op"] = f"{own}.downsamplers.0.conv"
            if getattr(block, "upsamplers", None):
                position = 2 if hasattr(block, "attentions") else 1
                names[f"{step}.{position}.conv"] = f"{own}.upsamplers.0.conv"
    return names


def of_unet(unet: Network) -> OriginalNames:
    """Map the original name of each of a UNet's layers to diffusers' layer."""
    modules = dict(unet.named_modules())
    return {
        f"{original}.{_RESIDUAL_BLOCK.get(inner, inner)}".rstrip("."): (Piece(f"{own}.{inner}".rstrip(".")),)
        for original, own in unet_blocks(unet).items()
        if own in modules
        for inner, module in modules[own].named_modules()
        if hasattr(module, "weight")
    }
