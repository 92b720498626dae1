"""Tokenizers and networks for the families' tiny test pipelines, which have seeded random weights.

A tiny pipeline generates only noise, but runs the same code as the real one. Head counts are odd and biases are not
zero, so that a wrong split or a bias that is added twice changes the result.
"""

import inspect
import string
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn

from diffloom.spec import ModelSpec, Tokenizer

_CHARACTERS = string.ascii_letters + string.digits + string.punctuation
_TEMPLATE_WORDS = (
    "the image by detailing color shape size texture quantity text spatial relationships of objects and background"
)
_CHAT = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
)


def clip_tokenizer() -> Tokenizer:
    tokens = [*_CHARACTERS, *(f"{character}</w>" for character in _CHARACTERS), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def t5_tokenizer() -> Tokenizer:
    vocabulary = [(token, -1.0) for token in ("<pad>", "</s>", "<unk>", "▁", *_CHARACTERS)]
    return transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0, model_max_length=512)


def gemma_tokenizer() -> Tokenizer:
    """Build a tiny Gemma tokenizer that merges letters, so that Sana's long instruction takes fewer tokens."""
    letters = string.ascii_lowercase
    merges = [(first, second) for first in ("▁", *letters) for second in letters]
    merges += [(first + second, third) for first in "▁et" for second in letters for third in letters]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", "\n", *_CHARACTERS, *map("".join, merges)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return transformers.GemmaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)


def qwen_tokenizer() -> Tokenizer:
    """Build a tiny Qwen tokenizer. It knows the words of Qwen-Image's template, whose length the pipeline assumes."""
    vocabulary = {token: number for number, token in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template=_CHAT)
    special = "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"
    tokenizer.add_tokens([f"<|{name}|>" for name in special], special_tokens=True)
    tokenizer.add_tokens(["system", "user", "assistant", "Describe", *(f" {word}" for word in _TEMPLATE_WORDS.split())])
    return tokenizer


def qwen_sizes(layers: int, **more: object) -> dict[str, Any]:
    """Return the config of a tiny language model for `qwen_tokenizer`."""
    sizes = {"hidden_size": 24, "intermediate_size": 37, "num_attention_heads": 4, "num_key_value_heads": 2}
    return {"vocab_size": len(qwen_tokenizer()), "num_hidden_layers": layers, **sizes, **more}


def clip(cls: Any, width: int) -> Any:
    """Build a tiny CLIP text encoder of this class."""
    tokenizer = clip_tokenizer()
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    sizes = {"hidden_size": width, "intermediate_size": 37, "num_hidden_layers": 2, "num_attention_heads": 2}
    return cls(transformers.CLIPTextConfig(vocab_size=len(tokenizer), projection_dim=width, **sizes, **ids))


def t5(cls: Any = transformers.T5EncoderModel) -> Any:
    """Build a tiny T5 text encoder of this class."""
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 37, "num_layers": 2, "num_heads": 5}
    return cls(cls.config_class(vocab_size=len(t5_tokenizer()), feed_forward_proj="gated-gelu", **sizes))


def transformer(cls: Any, **changes: object) -> Any:
    """Build a tiny transformer of this class, with those of the usual sizes that it takes, and these changes."""
    sizes = {
        "in_channels": 16,
        "num_layers": 2,
        "num_single_layers": 2,
        "num_attention_heads": 5,
        "attention_head_dim": 8,
        "axes_dims_rope": (2, 2, 4),
        "joint_attention_dim": 16,
    }
    accepted = inspect.signature(cls.__init__).parameters
    return cls(**{name: size for name, size in sizes.items() if name in accepted} | changes)


def vae(cls: Any = diffusers.AutoencoderKL, **config: object) -> Any:
    """Build a tiny autoencoder of this class, which downsamples by 4."""
    return cls(
        block_out_channels=(8, 8, 16),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=4,
        sample_size=32,
        **config,
    )


def flux_vae() -> Any:
    """Build a tiny autoencoder with FLUX.1's scaling."""
    return vae(scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False)


def save_tiny_pipeline(family: ModelSpec, folder: Path, seed: int = 0) -> None:
    """Build a family's tiny pipeline with seeded weights, and save it as a diffusers folder."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        pipeline = family.tiny_pipeline()
        for component in pipeline.components.values():
            for parameter in component.parameters() if isinstance(component, nn.Module) else ():
                # Fresh biases are 0, fresh norms are 1, and fresh text encoders barely depend on the text.
                if parameter.ndim == 1 or not parameter.any() or isinstance(component, transformers.PreTrainedModel):
                    parameter.add_(0.1 * torch.randn_like(parameter))
    pipeline.save_pretrained(str(folder))
