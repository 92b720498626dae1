"""FLUX.3 Klein as stock diffusers runs it, with nothing of diffloom in it."""

import dataclasses
import functools
import json
import shutil

import diffusers
import peft
import torch
import transformers

from diffloom.families import flux3
from diffloom.families.shared.seeded import save_tiny_pipeline

# With the tiny tokenizer, the second fills two of the pipeline's windows of 80 tokens, and the others one.
PROMPTS = [
    "a red fox",
    "a much longer prompt, about a small grey owl that sits in a tree as snow falls",
    "snow",
]
SIZE = 40, 56


def save_distilled(folder):
    build = functools.partial(flux3.tiny_pipeline, is_distilled=True)
    save_tiny_pipeline(dataclasses.replace(flux3.SPEC, tiny_pipeline=build), folder)
    return folder


class TextProcessor:
    """What the pipeline uses of Qwen3-VL's processor, which transformers loads only with torchvision."""

    def __init__(self, folder):
        self.tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder)
        self.apply_chat_template = self.tokenizer.apply_chat_template
        self.decode = self.tokenizer.decode


def load_stock(folder, loras=(), guidance=None):
    """The pipeline without its prompt upsampler, which is removed as diffusers documents."""
    blocks = diffusers.ModularPipeline.from_pretrained(str(folder)).blocks
    blocks.sub_blocks.pop("prompt_upsampler")
    pipeline = blocks.init_pipeline(str(folder))
    pipeline.load_components(["transformer", "vae", "text_encoder"])
    pipeline.tokenizer = TextProcessor(folder / "tokenizer")
    pipeline.set_progress_bar_config(disable=True)
    if guidance:
        pipeline.update_components(guider=diffusers.ClassifierFreeGuidance(guidance_scale=guidance))
    for index, (path, _) in enumerate(loras):
        pipeline.load_lora_weights(path.parent, weight_name=path.name, adapter_name=f"a{index}")
    if loras:
        pipeline.set_adapters([f"a{index}" for index in range(len(loras))], [scale for _, scale in loras])
    return pipeline


def draw(pipeline, prompt=PROMPTS[0], seed=0, size=SIZE, steps=3, **options):
    sides = {"width": size[0], "height": size[1]} if size else {}
    generator = torch.Generator().manual_seed(seed)
    return pipeline(prompt=prompt, generator=generator, num_inference_steps=steps, **sides, **options).images[0]


def draw_each(pipeline, **options):
    return [draw(pipeline, prompt, seed, **options) for seed, prompt in enumerate(PROMPTS)]


def draw_batch(pipeline, steps=3, **options):
    """One call of a pipeline that diffloom has loaded, whose images are those of `draw_each`."""
    generators = [torch.Generator().manual_seed(seed) for seed in range(len(PROMPTS))]
    sides = {"width": SIZE[0], "height": SIZE[1]}
    return pipeline(prompt=PROMPTS, generator=generators, num_inference_steps=steps, **sides, **options).images


def write_lora(model, folder):
    """A LoRA on every linear layer of the transformer, as peft and diffusers write it."""
    transformer = diffusers.Flux3Transformer2DModel.from_pretrained(model / "transformer")
    torch.manual_seed(0)
    layers = [name for name, module in transformer.named_modules() if isinstance(module, torch.nn.Linear)]
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=layers, init_lora_weights=False)
    peft.inject_adapter_in_model(config, transformer)
    diffusers.Flux3ModularPipeline.save_lora_weights(folder, peft.get_peft_model_state_dict(transformer))
    return folder / "pytorch_lora_weights.safetensors"


def _upsampler_config(vocabulary, width=24, layers=2, **text):
    text = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 32} | text
    text |= {"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": layers}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": width}
    return transformers.Qwen3_5Config(text_config=text, vision_config=vision)


def save_with_upsampler(model, folder):
    """Save a copy of a model with a tiny prompt upsampler, and return it as the stock pipeline with all its steps."""
    parts = load_stock(model)
    processor = parts.tokenizer
    sizes = {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    config = _upsampler_config(len(processor.tokenizer), layer_types=["linear_attention", "full_attention"], **sizes)
    config.text_config.initializer_range = 0.5
    torch.manual_seed(0)
    upsampler = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    upsampler.generation_config.eos_token_id = list(range(0, len(processor.tokenizer), 16))  # It stops soon.
    upsampler.generation_config.min_new_tokens = 8
    upsampler.generation_config._from_model_config = False
    pipeline = diffusers.Flux3ModularPipeline()
    networks = {name: getattr(parts, name) for name in ("transformer", "vae", "text_encoder", "tokenizer")}
    pipeline.update_components(**networks, prompt_upsampler=upsampler, prompt_upsampler_processor=processor)
    shutil.copytree(model, folder)
    upsampler.save_pretrained(folder / "prompt_upsampler")
    list_upsampler(folder)
    return pipeline


def list_upsampler(folder):
    """Add the upsampler in a model's folder to its index, with a copy of the text encoder's processor."""
    shutil.copytree(folder / "tokenizer", folder / "prompt_upsampler_processor")
    index = json.loads((folder / "modular_model_index.json").read_text())
    classes = {"prompt_upsampler": "Qwen3_5ForConditionalGeneration", "prompt_upsampler_processor": "Qwen3VLProcessor"}
    for name, class_name in classes.items():
        hint = ["transformers", class_name]
        index[name] = [*hint, index["tokenizer"][2] | {"subfolder": name, "type_hint": hint}]
    (folder / "modular_model_index.json").write_text(json.dumps(index))
