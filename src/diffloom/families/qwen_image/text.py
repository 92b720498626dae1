"""Qwen-Image's text encoder, which for the Edit models also sees the image to edit."""

from collections.abc import Mapping, Sequence
from typing import Any

import diffusers
import torch
from PIL.Image import Image

from diffloom.families.shared.language_models import MAX_TOKENS, language_model
from diffloom.spec import Condition, Config, Network, Tokenizer

FIRST_EDIT = "QwenImageEditPipeline"
LATER_EDITS = "QwenImageEditPlusPipeline"


def _encode_with(cls: Any, prompts: Sequence[str], components: Mapping[str, Any], **more: object) -> Condition:
    """Encode prompts with the `encode_prompt` of a stock pipeline that has only these components."""
    pipeline = cls(**dict.fromkeys(cls._get_signature_keys(cls)[0]) | dict(components))
    states, mask = pipeline.encode_prompt(list(prompts), device=components["text_encoder"].device, **more)
    return {"states": states, "mask": torch.ones_like(states[..., 0], dtype=torch.int64) if mask is None else mask}


def _encode(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    components = {"text_encoder": network, "tokenizer": tokenizer}
    return _encode_with(diffusers.QwenImagePipeline, captions, components, max_sequence_length=MAX_TOKENS)


def _encode_edit(network: Network, processor: Tokenizer, caption: str, image: Image, index: Config) -> Condition:
    """Encode a caption together with the image to edit, resized as the model's Edit pipeline does."""
    from diffusers.image_processor import VaeImageProcessor
    from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as stock

    area = 1024 * 1024 if index["_class_name"] == FIRST_EDIT else stock.CONDITION_IMAGE_SIZE
    width, height = stock.calculate_dimensions(area, image.width / image.height)
    resized = VaeImageProcessor().resize(image, height, width)
    cls = getattr(diffusers, index["_class_name"])
    return _encode_with(cls, [caption], {"text_encoder": network, "processor": processor}, image=resized)


ENCODER = language_model(
    lambda index: [-1], encode=_encode, preamble_tokens=34, processor="processor", encode_with_picture=_encode_edit
)
