"""The independent reference: diffusers and peft, with nothing of diffloom in them."""

from collections import defaultdict

import numpy as np
import peft
import torch
from diffusers import DiffusionPipeline
from PIL import Image

# Odd numbers of tokens and rows, and sides that the UNet's stride does not divide.
SIZES = defaultdict(lambda: (48, 80), sd=(40, 24), sdxl=(40, 24), sana=(32, 160), flux=(40, 56))
SIZES |= dict.fromkeys(("zimage", "klein", "qwen", "krea", "chroma", "flux2"), (40, 56))
GUIDED_IN_TWO_CALLS = "klein", "qwen", "krea", "chroma"
PROMPTS = ["a red fox", "a longer prompt about an owl", "snow"]


def load_stock(folder, adapters=(), **options):
    pipeline = DiffusionPipeline.from_pretrained(folder, **options)
    pipeline.set_progress_bar_config(disable=True)
    if type(pipeline).__name__.startswith("Chroma"):  # diffusers gives its mask as numbers, which hide nothing.
        pipeline.transformer.register_forward_pre_hook(_with_boolean_mask, with_kwargs=True)
    for index, (path, _) in enumerate(adapters):
        pipeline.load_lora_weights(path.parent, weight_name=path.name, adapter_name=f"a{index}")
    if adapters:
        pipeline.set_adapters([f"a{index}" for index in range(len(adapters))], [scale for _, scale in adapters])
    return pipeline


def _with_boolean_mask(module, args, kwargs):
    mask = kwargs.get("attention_mask")
    return args, kwargs | {"attention_mask": None if mask is None else mask.bool()}


def denoiser_of(pipeline):
    return getattr(pipeline, "unet", None) or pipeline.transformer


def draw(pipeline, prompt="a red fox", seed=1, size=(32, 32), steps=3, **options):
    if type(pipeline).__name__.startswith("Sana"):
        options["use_resolution_binning"] = False
    # As the global generator, it also feeds the pipelines that do not pass theirs to the scheduler.
    generator = options.pop("generator", None) or torch.manual_seed(seed)
    sides = {"width": size[0], "height": size[1]} if size else {}
    options = {"generator": generator, "num_inference_steps": steps, **sides, **_guided(pipeline, options, 1)}
    return pipeline(prompt=prompt, **options).images[0]


def _guided(pipeline, options, count):
    """Qwen-Image names its guidance otherwise and needs a negative prompt for it. klein takes that as embeddings."""
    name, options = type(pipeline).__name__, dict(options)
    if name.startswith("QwenImage"):
        options["true_cfg_scale"] = options.pop("guidance_scale", 4.0)
        options.setdefault("negative_prompt", [""] * count)
    if name.startswith("Flux2Klein") and (negative := options.pop("negative_prompt", None)):
        with torch.no_grad():
            options["negative_prompt_embeds"] = pipeline.encode_prompt(negative)[0]
    return options


def draw_all(pipeline, count, size=(32, 32), steps=3, seeds=None, **options):
    """One batch, whose image `index` is that of `draw(pipeline, PROMPTS[index], index)`."""
    if type(pipeline).__name__.startswith("Sana"):
        options["use_resolution_binning"] = False
    generators = [torch.Generator().manual_seed(seed) for seed in seeds or range(count)]
    sides = {"width": size[0], "height": size[1]}
    options = {"generator": generators, "num_inference_steps": steps, **sides, **_guided(pipeline, options, count)}
    return pipeline(prompt=PROMPTS[:count], **options).images


def difference(first, second):
    """The largest difference between two images or image files, out of 255."""
    first, second = (each if isinstance(each, Image.Image) else Image.open(each) for each in (first, second))
    assert first.size == second.size
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()


def write_stock_adapter(model, folder, seed=0, dora=False):
    """Every linear layer and plain convolution of the denoiser, and CLIP, with alpha unlike the rank."""
    pipeline = load_stock(model)
    torch.manual_seed(seed)
    denoiser = "unet" if hasattr(pipeline, "unet") else "transformer"
    clips = [name for name, component in pipeline.components.items() if type(component).__name__.startswith("CLIPText")]
    arguments = {}
    for name in (denoiser, *clips):
        network = getattr(pipeline, name)
        targets = ["q_proj", "v_proj", "out_proj"]
        if name == denoiser:
            kinds = torch.nn.Linear | torch.nn.Conv2d
            targets = [
                key
                for key, each in network.named_modules()
                if isinstance(each, kinds) and getattr(each, "groups", 1) == 1
            ]
        config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False, use_dora=dora)
        peft.inject_adapter_in_model(config, network)
        layers = peft.get_peft_model_state_dict(network)
        layers = {key: value * (1 + 0.1 * torch.randn_like(value)) for key, value in layers.items()}
        if name in clips:  # The only spelling in which diffusers loads a text encoder's magnitudes.
            layers = {key.replace("_vector", "_vector.weight"): value for key, value in layers.items()}
        arguments |= {f"{name}_lora_layers": layers, f"{name}_lora_adapter_metadata": config.to_dict()}
    type(pipeline).save_lora_weights(folder, **arguments)
    return folder / "pytorch_lora_weights.safetensors"
