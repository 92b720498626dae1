"""How Qwen-Image's pipelines read a prompt, and the images that it is to edit."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import diffusers
import torch
import transformers
from PIL.Image import Image

from diffloom.families.shared.language_models import language_model
from diffloom.runtime.stock import Config, Network, Tokenizer
from diffloom.spec import Condition

FIRST_EDIT, LATER_EDITS = "QwenImageEditPipeline", "QwenImageEditPlusPipeline"
_MOST_TOKENS = 512


def _by_pipeline(cls: Any, prompts: Sequence[str], components: Mapping[str, Any], **more: object) -> Condition:
    pipeline = cls(**dict.fromkeys(cls._get_signature_keys(cls)[0]) | dict(components))
    states, mask = pipeline.encode_prompt(list(prompts), device=components["text_encoder"].device, **more)
    return {"states": states, "mask": torch.ones_like(states[..., 0], dtype=torch.int64) if mask is None else mask}


def _encode(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    components = {"text_encoder": network, "tokenizer": tokenizer}
    return _by_pipeline(diffusers.QwenImagePipeline, captions, components, max_sequence_length=_MOST_TOKENS)


def _encode_edit(network: Network, processor: Tokenizer, caption: str, image: Image, index: Config) -> Condition:
    from diffusers.image_processor import VaeImageProcessor
    from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as later

    area = 1024 * 1024 if index["_class_name"] == FIRST_EDIT else later.CONDITION_IMAGE_SIZE
    width, height = later.calculate_dimensions(area, image.width / image.height)
    shown, components = VaeImageProcessor().resize(image, height, width), {"text_encoder": network}
    cls = getattr(diffusers, index["_class_name"])
    return _by_pipeline(cls, [caption], components | {"processor": processor}, image=shown)


ENCODER = language_model(
    lambda index: [-1], encode=_encode, preamble_tokens=34, processor="processor", encode_with_picture=_encode_edit
)


@functools.cache
def _without_video() -> Any:
    class Stills(transformers.Qwen2VLProcessor):
        @classmethod
        def get_attributes(cls) -> list[str]:
            return ["image_processor", "tokenizer"]

    return Stills


def processor_of(image_processor: object, tokenizer: Tokenizer) -> Any:
    """Build the stock processor without its video part, whose torchvision seldom fits a vendor's torch."""
    processor = _without_video()(image_processor, tokenizer)
    processor.__class__ = transformers.Qwen2VLProcessor
    processor.get_attributes = _without_video().get_attributes
    return processor
