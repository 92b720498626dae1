"""Builders for FLUX.3 Klein's networks at their published sizes. Call them under `init_empty_weights`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import transformers

from diffloom.spec import Network


def _flux3(*, is_whole: bool = False, is_distilled: bool = False) -> dict[str, Network]:
    # The transformer's sizes are diffusers' defaults, which equal those in ComfyUI's comfy/ldm/flux3/model.py. They
    # make 5.54B weights, and Black Forest Labs state 5.6B. The text encoder is Qwen3-VL-4B, as in Krea 2.
    text: dict[str, Any] = {
        "hidden_size": 2560,
        "num_hidden_layers": 36,
        "head_dim": 128,
        "intermediate_size": 9728 if is_whole else 64,
        "num_attention_heads": 32 if is_whole else 1,
        "num_key_value_heads": 8 if is_whole else 1,
        "vocab_size": 151936 if is_whole else 512,
        "rope_parameters": {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True},
    }
    vision = {
        "depth": 24 if is_whole else 1,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "out_hidden_size": 2560,
        "deepstack_visual_indexes": [5, 11, 17] if is_whole else [],
    }
    qwen = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True)
    depth = {} if is_whole else {"num_layers": 1, "num_single_layers": 7}
    return {
        "transformer": diffusers.Flux3Transformer2DModel(flow_map=is_distilled, **depth),
        "vae": diffusers.AutoencoderKLFlux2(),
        "text_encoder": transformers.Qwen3VLForConditionalGeneration(qwen),
    }


ARCHITECTURES: dict[str, Callable[[], dict[str, Network]]] = {
    "flux3": _flux3,
    "flux3-full": partial(_flux3, is_whole=True),
    "flux3-distilled-full": partial(_flux3, is_whole=True, is_distilled=True),
}
INDEX_CHANGES = {
    "flux3-distilled-full": {
        "_class_name": "Flux3DistilledModularPipeline",
        "_blocks_class_name": "Flux3DistilledAutoBlocks",
    }
}
