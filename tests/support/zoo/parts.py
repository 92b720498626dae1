"""Components that several tiny pipelines share, and ways to build one pipeline from another's components."""

import inspect

import diffusers
import numpy as np
import transformers
from PIL import Image

from diffloom.families import FAMILIES
from diffloom.families.shared import seeded
from diffloom.weights.processors import build_processor

HEADS = {"num_attention_heads": 3, "attention_head_dim": 8}
WIDTH = 24
"""The width of a denoiser with those heads."""
LATENTS = {"in_channels": 4, "out_channels": 4}
T5_WIDTH = 16
TEXT_WIDTH = 24
"""The width of the language models that `seeded.qwen_sizes` describes."""


_CHAT = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n"
    "{{ each.content if each.content is string else each.content[0].text }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def family(name):
    """Return the function that builds a family's tiny pipeline."""
    return lambda: FAMILIES[name].tiny_pipeline()


def recast(pipeline, cls, **changes):
    """Build a pipeline of another class from those of this one's components and settings that it takes."""
    given = dict(pipeline.config) | pipeline.components
    taken = {name: given[name] for name in inspect.signature(cls).parameters if name in given}
    return cls(**taken | changes)


def modular(cls, **components):
    """Build a modular pipeline from those of the components that its default blocks take."""
    pipeline = cls()
    names = pipeline.pretrained_component_names
    pipeline.update_components(**{name: part for name, part in components.items() if name in names and part})
    return pipeline


def as_modular(build, cls):
    """Return a function that builds a modular pipeline from a classic one's components."""
    return lambda: modular(cls, **build().components)


def as_class(build, cls):
    """Return a function that builds a pipeline of another class from a classic one's components."""
    return lambda: recast(build(), cls)


def shaped_like(model, cls, **changes):
    """Build a fresh model of this class with those of another model's settings that it takes."""
    taken = {name: model.config[name] for name in inspect.signature(cls).parameters if name in model.config}
    return cls(**taken | changes)


def vae_by_8(**config):
    """Build an autoencoder for the pipelines that assume a downsampling by 8."""
    return diffusers.AutoencoderKL(
        block_out_channels=(8,) * 4,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=4,
        **config,
    )


def flux2_vae():
    vae = seeded.vae(diffusers.AutoencoderKLFlux2, latent_channels=4)
    vae.bn.running_mean.normal_(0, 0.3)
    vae.bn.running_var.uniform_(0.5, 2)
    return vae


def qwen_image_vae():
    """Build Qwen-Image's tiny autoencoder with more contrast, so that small changes show in the image."""
    vae = family("qwen")().vae
    vae.decoder.conv_out.weight.data *= 1.8
    return vae


def picture(width=48, height=32):
    """Return a seeded image, to serve as a control image."""
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def flow(**config):
    return diffusers.FlowMatchEulerDiscreteScheduler(**config)


def t5_parts(suffix="", cls=transformers.T5EncoderModel):
    """Return a T5 encoder and its tokenizer, by their names in a pipeline."""
    return {f"text_encoder{suffix}": seeded.t5(cls), f"tokenizer{suffix}": seeded.t5_tokenizer()}


def clip_parts(suffix="", width=8, cls=transformers.CLIPTextModelWithProjection):
    """Return a CLIP text encoder and its tokenizer, by their names in a pipeline."""
    return {f"text_encoder{suffix}": seeded.clip(cls, width), f"tokenizer{suffix}": seeded.clip_tokenizer()}


def language_model(cls, layers=2, **more):
    """Build a decoder-only language model of this class for `seeded.qwen_tokenizer`."""
    config = {"head_dim": 8, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None} | more
    return cls(cls.config_class(**seeded.qwen_sizes(layers, **config)))


def gemma_parts(cls=transformers.Gemma2Model):
    """Return a language model and a tokenizer that starts even an empty prompt with a token."""
    tokenizer = seeded.gemma_tokenizer()
    return {"text_encoder": language_model(cls, 3, vocab_size=len(tokenizer)), "tokenizer": tokenizer}


def chat_tokenizer():
    """Build a Qwen tokenizer whose chat template also takes a message that is a list of parts."""
    tokenizer = seeded.qwen_tokenizer()
    tokenizer.chat_template = _CHAT
    return tokenizer


def qwen3_vl(cls, layers, **more):
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": TEXT_WIDTH}
    config = transformers.Qwen3VLConfig(
        text_config=seeded.qwen_sizes(layers, head_dim=8, rope_parameters=rope, **more),
        vision_config=vision | {"deepstack_visual_indexes": [], "num_position_embeddings": 4, "patch_size": 2},
    )
    return cls(config)


def qwen3_vl_processor():
    tokenizer = chat_tokenizer()
    images = transformers.Qwen2VLImageProcessorPil(patch_size=2)
    return build_processor(transformers.Qwen3VLProcessor, images, tokenizer, chat_template=tokenizer.chat_template)
