"""Stock diffusers' Anima, and its files as other programs write them."""

import re
from types import SimpleNamespace
from unittest import mock

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_cosmos
from safetensors.torch import save_file

from diffloom.runtime.pipelines import hide_progress

SIZE = 40, 56
OPTIONS = {"size": "40x56", "steps": 3, "seed": 1, "dtype": "fp32", "device": "cpu"}
_TORCHVISION = SimpleNamespace(
    InterpolationMode=SimpleNamespace(NEAREST="nearest"),
    functional=SimpleNamespace(resize=lambda mask, size, interpolation: F.interpolate(mask, size, mode=interpolation)),
)
# The reverse of diffusers' conversion, which `test_anima_files.py` checks it against.
_ORIGINAL = {
    r"^transformer_blocks": "blocks",
    r"norm1\.linear_": "adaln_modulation_self_attn.",
    r"norm2\.linear_": "adaln_modulation_cross_attn.",
    r"norm3\.linear_": "adaln_modulation_mlp.",
    r"norm_out\.linear_": "final_layer.adaln_modulation.",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_([qkv])": r"\1_proj",
    r"norm_([qk])": r"\1_norm",
    r"to_out\.0": "output_proj",
    r"ff\.net\.0\.proj": "mlp.layer1",
    r"ff\.net\.2": "mlp.layer2",
    r"^proj_out": "final_layer.linear",
    r"time_embed\.t_embedder": "t_embedder.1",
    r"time_embed\.norm": "t_embedding_norm",
    r"patch_embed\.proj": "x_embedder.proj.1",
}


def original_name(name):
    for pattern, replacement in _ORIGINAL.items():
        name = re.sub(pattern, replacement, name)
    return name


def load_stock(folder, loras=()):
    pipeline = diffusers.ModularPipeline.from_pretrained(str(folder))
    pipeline.load_components()
    hide_progress(pipeline)
    for index, (path, _) in enumerate(loras):
        pipeline.load_lora_weights(path.parent, weight_name=path.name, adapter_name=f"a{index}")
    if loras:
        pipeline.set_adapters([f"a{index}" for index in range(len(loras))], [scale for _, scale in loras])
    return pipeline


def call(pipeline, prompt="a red fox", seed=1, steps=3, size=SIZE, **options):
    options |= {"num_inference_steps": steps} if steps else {}
    generator = torch.Generator().manual_seed(seed)
    return pipeline(prompt=prompt, generator=generator, width=size[0], height=size[1], **options).images[0]


def stock_image(pipeline, *args, guidance=4.0, guider=None, **options):
    """The one function of torchvision that the transformer uses is there for this call only."""
    pipeline.update_components(guider=guider or diffusers.ClassifierFreeGuidance(guidance))
    with mock.patch.object(transformer_cosmos, "transforms", _TORCHVISION, create=True):
        return call(pipeline, *args, **options)


def lora_pairs(network, seed):
    """A down and an up matrix for each linear layer."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: tuple(0.2 * torch.randn(shape, generator=generator) for shape in [(2, columns), (rows, 2)])
        for name, layer in network.named_modules()
        if isinstance(layer, torch.nn.Linear)
        for rows, columns in [layer.weight.shape]
    }


def write_lora(pipeline, path, tool="diffusers", seed=0):
    """The same change to the transformer and the conditioner, under a tool's names."""
    tensors = {}
    for component in ("transformer", "text_conditioner"):
        for name, (down, up) in lora_pairs(getattr(pipeline, component), seed).items():
            original = original_name(name) if component == "transformer" else f"llm_adapter.{name}"
            if tool in ("kohya", "lycoris"):
                layer = ("lora_unet_" if tool == "kohya" else "lycoris_") + original.replace(".", "_")
                pair = {"lora_down.weight": down, "lora_up.weight": 2 * up, "alpha": torch.tensor(1.0)}
            else:
                layer = f"diffusion_model.{original}" if tool == "comfyui" else f"{component}.{name}"
                pair = {"lora_A.weight": down, "lora_B.weight": up}
            tensors |= {f"{layer}.{ending}": tensor for ending, tensor in pair.items()}
    save_file(tensors, path)
    return path


def checkpoint_of(pipeline, prefix="net."):
    """The transformer and the conditioner, as one file holds them."""
    tensors = {original_name(key): tensor for key, tensor in pipeline.transformer.state_dict().items()}
    tensors |= {f"llm_adapter.{key}": tensor for key, tensor in pipeline.text_conditioner.state_dict().items()}
    return {prefix + key: tensor for key, tensor in tensors.items()}
