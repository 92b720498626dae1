"""What the original code calls a UNet's layers. kohya's and ComfyUI's adapters use these names."""

import itertools

from diffloom.runtime.stock import Network
from diffloom.weights.adapters import OriginalNames, Piece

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
            own, has_attention = f"{side}_blocks.{level}", hasattr(block, "attentions")
            for index in range(len(block.resnets)):
                step = f"{original}_blocks.{next(numbers)}"
                names[f"{step}.0"] = f"{own}.resnets.{index}"
                if has_attention:
                    names[f"{step}.1"] = f"{own}.attentions.{index}"
            if getattr(block, "downsamplers", None):
                names[f"input_blocks.{next(numbers)}.0.op"] = f"{own}.downsamplers.0.conv"
            if getattr(block, "upsamplers", None):
                names[f"{step}.{1 + has_attention}.conv"] = f"{own}.upsamplers.0.conv"
    return names


def of_unet(unet: Network) -> OriginalNames:
    modules, names = dict(unet.named_modules()), {}
    for original, own in unet_blocks(unet).items():
        for inner, module in modules[own].named_modules() if own in modules else ():
            if hasattr(module, "weight"):
                name = f"{original}.{_RESIDUAL_BLOCK.get(inner, inner)}".rstrip(".")
                names[name] = (Piece(f"{own}.{inner}".rstrip(".")),)
    return names
