"""Builders for Anima's networks at their published sizes.

The sizes are those of diffusers' scripts/convert_anima_to_diffusers.py, which takes the transformer's from
Cosmos-Predict2 2B in convert_cosmos_to_diffusers.py. The text encoder's are those of ComfyUI's Qwen3_06BConfig.
"""

from collections.abc import Callable
from functools import partial

import diffusers
import transformers

from diffloom.spec import Network


def _anima(*, is_whole: bool = False) -> dict[str, Network]:
    qwen = transformers.Qwen3Config(
        vocab_size=151936 if is_whole else 512,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28 if is_whole else 1,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
    )
    conditioner = {} if is_whole else {"num_layers": 1, "target_vocab_size": 128}
    return {
        "transformer": diffusers.CosmosTransformer3DModel(
            num_attention_heads=16,
            num_layers=28 if is_whole else 2,
            rope_scale=(1.0, 4.0, 4.0),
            extra_pos_embed_type=None,
        ),
        "vae": diffusers.AutoencoderKLQwenImage(),
        "text_encoder": transformers.Qwen3Model(qwen),
        "text_conditioner": diffusers.AnimaTextConditioner(**conditioner),
    }


ARCHITECTURES: dict[str, Callable[[], dict[str, Network]]] = {
    "anima": _anima,
    "anima-full": partial(_anima, is_whole=True),
}
