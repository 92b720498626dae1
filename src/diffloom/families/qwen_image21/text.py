"""Qwen-Image 2.1's text encoder, Qwen3-VL, which also sees the reference images.

For training, the states of a reference's slots are dropped, since the denoiser puts the latents in their place. The
states before them are kept as `lead`, and those after them as `states`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from diffloom.families.qwen_image21.layout import TOKENS_PER_SLOT
from diffloom.families.shared.language_models import language_model
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Condition, Config, Network, Pipeline, Tokenizer

_MOST_TOKENS = 2048
"""The longest prompt, which the planner makes room for. The pipeline has no limit of its own."""


def _stock_states(network: Network, processor: Tokenizer, captions: Sequence[str], images: list[Image] | None) -> Any:
    pipeline = diffusers.QwenImage21Pipeline(None, None, network, processor, None)
    return pipeline.encode_prompt(list(captions), images, network.device)


def _with_mask(states: Tensor, mask: Tensor | None = None) -> Condition:
    return {"states": states, "mask": torch.ones_like(states[..., 0], dtype=torch.int64) if mask is None else mask}


def _encode(network: Network, processor: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    states, mask, _ = _stock_states(network, processor, captions, None)
    return _with_mask(states, mask)


def _encode_edit(network: Network, processor: Tokenizer, caption: str, image: Image, index: Config) -> Condition:
    states, _, is_slot = _stock_states(network, processor, [caption], [image])
    slots = is_slot[0].nonzero()[:, 0].tolist()
    return {"lead": states[:, : slots[0]], **_with_mask(states[:, slots[-1] + 1 :])}


def _hand_over(pipeline: Pipeline, condition: Condition, negative: Condition) -> Mapping[str, object]:
    """Return a sample's prompts as the pipeline's arguments. For an edit, it gets them with room for the reference."""
    if "lead" in condition:
        wrap(pipeline, "encode_prompt", functools.partial(_add_slots, condition["lead"], pipeline.vae_scale_factor))
    return {"prompt_embeds": condition["states"], "negative_prompt_embeds": negative["states"]}


def with_slots(lead: Tensor, count: int, states: Tensor) -> tuple[Tensor, Tensor]:
    """Join the states before and after a reference around `count` empty slots. Return them, and a mask of the slots."""
    joined = torch.cat([F.pad(lead, (0, 0, 0, count)), states], 1)
    is_slot = torch.zeros_like(joined[..., 0], dtype=torch.bool)
    is_slot.narrow(1, lead.shape[1], count).fill_(True)
    return joined, is_slot


def _add_slots(lead: Tensor, factor: int, encode: Callable[..., object], /, **arguments: Any) -> object:
    """Put the states before the reference, and empty slots for it, in front of the embeddings in `encode_prompt`.

    Both prompts have the same `lead`, since it comes before their words and the encoder is causal.
    """
    (image,) = arguments["image"]
    slots = image.width * image.height // factor**2 // TOKENS_PER_SLOT
    states, is_slot = with_slots(lead, slots, arguments["prompt_embeds"])
    return encode(**arguments | {"prompt_embeds": states, "image_pad_mask": is_slot})


_QWEN = language_model(
    lambda index: [-1],
    tokenizer="processor",
    processor="processor",
    encode=_encode,
    encode_with_picture=_encode_edit,
    hand_over=_hand_over,
)


def _tune(network: Network, index: Config) -> None:
    _QWEN.tune(network, index)
    wrap(network.model, "forward", _last_state_only)


def _last_state_only(forward: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Run the encoder without keeping every layer's output, which takes 300 MB for each reference."""
    if not kwargs.get("output_hidden_states"):
        return forward(*args, **kwargs)
    output = forward(*args, **kwargs | {"output_hidden_states": False})
    output.hidden_states = (output.last_hidden_state,)
    return output


ENCODER = replace(_QWEN, most_tokens=_MOST_TOKENS, tune=_tune)
