"""Qwen-Image's text encoder, which for the Edit models also sees the image to edit."""

from collections.abc import Sequence

import torch
from PIL.Image import Image
from torch import Tensor

from diffloom.families.shared.language_models import MAX_TOKENS, language_model
from diffloom.spec import Condition, Config, Network, Tokenizer
from diffloom.spec.parts.encoders import encode_prompt

FIRST_EDIT = "QwenImageEditPipeline"
LATER_EDITS = "QwenImageEditPlusPipeline"


def _condition(states: Tensor, mask: Tensor | None) -> Condition:
    """Name the results of `encode_prompt`, which has no mask if there is no padding."""
    return {"states": states, "mask": torch.ones_like(states[..., 0], dtype=torch.int64) if mask is None else mask}


def _encode(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    components = {"text_encoder": network, "tokenizer": tokenizer}
    return _condition(*encode_prompt("QwenImagePipeline", components, captions, max_sequence_length=MAX_TOKENS))


def _encode_edit(network: Network, processor: Tokenizer, caption: str, image: Image, index: Config) -> Condition:
    """Encode a caption together with the image to edit, resized as the model's Edit pipeline does."""
    from diffusers.image_processor import VaeImageProcessor
    from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as stock

    area = 1024 * 1024 if index["_class_name"] == FIRST_EDIT else stock.CONDITION_IMAGE_SIZE
    width, height = stock.calculate_dimensions(area, image.width / image.height)
    resized = VaeImageProcessor().resize(image, height, width)
    components = {"text_encoder": network, "processor": processor}
    return _condition(*encode_prompt(index["_class_name"], components, [caption], image=resized))


ENCODER = language_model(
    lambda index: [-1], encode=_encode, preamble_tokens=34, processor="processor", encode_with_picture=_encode_edit
)
