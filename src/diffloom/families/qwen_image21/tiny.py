"""Qwen-Image 2.1's pipeline at a tiny size, with random weights."""

from typing import Any

import diffusers
import transformers

from diffloom.families.shared import seeded
from diffloom.families.shared.qwen_autoencoder import TINY_STATISTICS
from diffloom.spec import Pipeline
from diffloom.weights.processors import build_processor

_CHAT = "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content[0].text }}<|im_end|>\n{% endfor %}"
_SPECIAL = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}


def special_token_ids() -> dict[str, Any]:
    """Return the entries of a Qwen3-VL config that say how the tiny tokenizer marks an image."""
    tokenizer = seeded.qwen_tokenizer()
    return {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>") for name, token in _SPECIAL.items()}


def tiny_pipeline() -> Pipeline:
    tokenizer = seeded.qwen_tokenizer()
    tokenizer.chat_template = _CHAT
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 24}
    qwen = transformers.Qwen3VLConfig(
        text_config=seeded.qwen_sizes(2, head_dim=8, rope_parameters=rope),
        vision_config=vision | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4, "patch_size": 16},
        **special_token_ids(),
    )
    images = transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 32**2, "longest_edge": 4096**2})
    pipeline = diffusers.QwenImage21Pipeline(
        transformer=diffusers.QwenImage21Transformer2DModel(
            in_channels=4,
            out_channels=4,
            num_layers=4,
            num_attention_heads=5,
            attention_head_dim=8,
            axes_dims_rope=(2, 2, 4),
            context_in_dim=24,
        ),
        vae=diffusers.AutoencoderKLQwenImage21(
            base_dim=4, decoder_base_dim=4, z_dim=4, dim_mult=[1, 1, 2, 2, 2], num_res_blocks=1, **TINY_STATISTICS
        ),
        text_encoder=transformers.Qwen3VLForConditionalGeneration(qwen),
        processor=build_processor(transformers.Qwen3VLProcessor, images, tokenizer, chat_template=_CHAT),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9, shift_terminal=0.02
        ),
    )
    # As they are initialized, the blocks and the encoder are so faint that a reference would not show in the image.
    pipeline.transformer.modulation[1].weight.data *= 10
    pipeline.vae.quant_conv.weight.data *= 4
    for block in pipeline.transformer.transformer_blocks:
        block.attn.norm_q.weight.data *= 2
    return pipeline
