"""Qwen-Image 2.1's networks at their published sizes. Call the builders under `init_empty_weights`.

The transformer's and the autoencoder's sizes are the defaults of diffusers' classes. The text encoder's are those of
Qwen3-VL-8B, from the copy of its config.json in kohya-ss/musubi-tuner.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import transformers

from diffloom.families.qwen_image21.tiny import special_token_ids
from diffloom.spec import Network

_ROPE = {"rope_type": "default", "rope_theta": 5_000_000, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
_TEXT: dict[str, Any] = {
    "hidden_size": 4096,
    "num_hidden_layers": 36,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "rope_parameters": _ROPE,
}
_VISION: dict[str, Any] = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "out_hidden_size": 4096,
    "patch_size": 16,
    "deepstack_visual_indexes": [8, 16, 24],
}
_THIN_TEXT = {"num_hidden_layers": 1, "intermediate_size": 128, "num_attention_heads": 8, "vocab_size": 512}
_THIN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "deepstack_visual_indexes": []}


def _networks(is_whole: bool = False) -> dict[str, Network]:
    qwen = transformers.Qwen3VLConfig(
        text_config=_TEXT if is_whole else _TEXT | _THIN_TEXT,
        vision_config=_VISION if is_whole else _VISION | _THIN_VISION,
        **special_token_ids(),
    )
    return {
        "transformer": diffusers.QwenImage21Transformer2DModel(num_layers=32 if is_whole else 2),
        "vae": diffusers.AutoencoderKLQwenImage21(),
        "text_encoder": transformers.Qwen3VLForConditionalGeneration(qwen),
    }


ARCHITECTURES: dict[str, Callable[[], dict[str, Network]]] = {
    "qwen21": _networks,
    "qwen21-full": partial(_networks, is_whole=True),
}
