"""Leaving out text padding that a mask would hide anyway."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from diffloom.runtime import calls
from diffloom.runtime.interface import Forward, Inputs, map_inputs
from diffloom.runtime.wrapping import wrap


def _used_length(mask: Tensor | None) -> int | None:
    """The length that covers every unmasked token, or None if cutting there could change the result."""
    # A row without any token attends to all of its padding.
    if mask is None or mask.ndim != 2 or not mask.any(1).all():
        return None
    return int(mask.any(0).nonzero().max()) + 1


def skip_padding_in_denoiser(forward: Forward, inputs: Inputs) -> Tensor:
    mask, call = inputs.get("encoder_attention_mask"), calls.current() or calls.Call()
    length = call.get_or_compute(skip_padding_in_denoiser, mask, lambda: _used_length(mask))
    names = ("encoder_hidden_states", "encoder_attention_mask") if length else ()
    return forward(map_inputs(lambda text: text[:, :length], inputs, names))


def skip_padding_in_encoder(encoder: nn.Module, index: object) -> None:
    wrap(encoder, "forward", _encode_up_to_padding)


def _encode_up_to_padding(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The states of the padding come back as zeros."""
    if len(args) != 1 or kwargs.keys() != {"attention_mask"}:
        return forward(*args, **kwargs)
    tokens, mask = args[0], kwargs["attention_mask"]
    length = _used_length(mask) or tokens.shape[1]
    output = forward(tokens[:, :length], attention_mask=mask[:, :length], use_cache=False)
    output.last_hidden_state = F.pad(output.last_hidden_state, (0, 0, 0, tokens.shape[1] - length))
    return output
