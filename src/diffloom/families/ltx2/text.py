"""LTX-2's text side: Gemma, all of whose layers are read, and the connectors after it. Both skip the padding."""

import contextvars
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.families.ltx2.training import TOKENS, encode_text, hand_over
from diffloom.families.ltx2.transformer import compute_ropes_portably
from diffloom.families.shared.language_models import asked_states, divide_language_model, language_model
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Config, Network, TensorSharder
from diffloom.weights.original_layout import prefixed_places

_IN_COMFYUI = "text_encoders.gemma3_12b.transformer."
_LANGUAGE_MODEL = language_model(lambda index: [-1], encode=encode_text)
_skipped: contextvars.ContextVar[int] = contextvars.ContextVar("skipped", default=0)
"""The number of padding tokens that the running connectors have left out of their projection."""


def _tune_gemma(network: Network, index: Config) -> None:
    _LANGUAGE_MODEL.tune(network, index)
    wrap(network, "forward", functools.partial(_read_all_states, network.config.get_text_config().num_hidden_layers))


def _read_all_states(layers: int, forward: Callable[..., object], /, *args: object, **kwargs: Any) -> object:
    """Ask for every layer's states. With the tokens' positions given, the padding on their left can be skipped."""
    if kwargs.keys() == {"input_ids", "attention_mask", "output_hidden_states"}:
        tokens = kwargs["input_ids"]
        kwargs["position_ids"] = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    reset = asked_states.set(range(layers + 1))
    try:
        return forward(*args, **kwargs)
    finally:
        asked_states.reset(reset)


def _unread(network: Network, index: Config) -> list[str]:
    """List Gemma's output layer, and its networks for images and sound."""
    children = network.model.named_children() if hasattr(network, "lm_head") else ()
    others = [f"model.{name}" for name, _ in children if hasattr(network.model, "language_model")]
    return ["lm_head", *(path for path in others if path != "model.language_model")]


def _divide_gemma(network: Network, sharder: TensorSharder) -> None:
    """Apply tensor parallelism to Gemma 3. Gemma 4, some of whose layers share their keys and values, stays whole."""
    if network.config.model_type.startswith("gemma3"):
        divide_language_model(network, sharder)


GEMMA = replace(
    _LANGUAGE_MODEL,
    adapter_prefixes=(*_LANGUAGE_MODEL.adapter_prefixes, _IN_COMFYUI),
    file_keys=r"(text_encoders\.\w+\.transformer\.)?(model\.|language_model\.)*embed_tokens\.",
    places=functools.partial(prefixed_places, (_IN_COMFYUI,), {}),
    tune=_tune_gemma,
    unread=_unread,
    divide=_divide_gemma,
    most_tokens=TOKENS,
    companions=("connectors",),
    hand_over=hand_over,
)


def tune_connectors(connectors: Network, index: Config) -> None:
    """Make the connectors normalize and project only the prompt's own tokens, as learned ones replace the padding.

    Gemma's states for the padding would take gigabytes there.
    """
    compute_ropes_portably(connectors)
    halves = connectors.video_connector, connectors.audio_connector
    if all(half.learnable_registers is not None for half in halves):
        wrap(connectors, "forward", _without_padding)
        for half in halves:
            wrap(half, "forward", _with_padding)


def _without_padding(
    forward: Callable[..., object], /, text_encoder_hidden_states: Tensor, attention_mask: Tensor, **kwargs: object
) -> object:
    skipped = int(attention_mask.cpu().any(0).int().argmax())
    reset = _skipped.set(skipped)
    try:
        return forward(text_encoder_hidden_states[:, skipped:], attention_mask[:, skipped:], **kwargs)
    finally:
        _skipped.reset(reset)


def _with_padding(forward: Callable[..., object], /, states: Tensor, mask: Tensor) -> object:
    skipped = _skipped.get()
    return forward(F.pad(states, (0, 0, skipped, 0)), F.pad(mask, (skipped, 0), value=torch.finfo(mask.dtype).min))
