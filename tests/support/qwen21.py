"""Qwen-Image 2.1 as stock diffusers runs it, and inputs for it."""

from unittest import mock

import numpy as np
import peft
import torch
import transformers
from PIL import Image

from diffloom.families import qwen_image21
from diffloom.weights.processors import load_processor
from support.stock import load_stock

SIZE = 96, 160
REFERENCE_SIDE = 96
"""In place of 1024, so that a reference has a few dozen tokens."""


def load_qwen21(folder, adapters=()):
    # Without torchvision, transformers cannot load the processor by itself.
    return load_stock(folder, adapters, processor=load_processor(transformers.Qwen3VLProcessor, folder / "processor"))


def draw21(pipeline, prompt="a red fox", seed=1, size=SIZE, steps=3, **options):
    options |= {"width": size[0], "height": size[1], "output_resolution": REFERENCE_SIDE}
    generator = torch.Generator().manual_seed(seed)
    return pipeline(prompt, generator=generator, num_inference_steps=steps, **options).images[0]


def cutout(seed=0, size=(128, 64)):
    """Blotches of colour and opacity, whose top left corner is wholly transparent."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 4), np.uint8)
    coarse[0, 0, 3] = 0
    return Image.fromarray(coarse).resize(size, Image.Resampling.NEAREST)


def write_lora(model, folder, seed=0):
    """A LoRA on every linear layer, which peft and diffusers wrote."""
    pipeline = load_qwen21(model)
    torch.manual_seed(seed)
    targets = [name for name, each in pipeline.transformer.named_modules() if isinstance(each, torch.nn.Linear)]
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False)
    peft.inject_adapter_in_model(config, pipeline.transformer)
    type(pipeline).save_lora_weights(folder, peft.get_peft_model_state_dict(pipeline.transformer))
    return folder / "pytorch_lora_weights.safetensors"


def with_small_references(work, *args, **kwargs):
    """For another process, which a test's patches do not reach."""
    with mock.patch.object(qwen_image21, "REFERENCE_SIDE", REFERENCE_SIDE):
        return work(*args, **kwargs)


def on_white(image):
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
