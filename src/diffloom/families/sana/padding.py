"""Leaving out text padding that a mask would hide anyway."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from diffloom.core.wrapping import wrap


def _used_length(mask: Tensor | None) -> int | None:
    """The length that covers every unmasked token, or None if cutting there could change the result."""
    # A row without any token attends to all of its padding.
    if mask is None or mask.ndim != 2 or not mask.any(1).all():
        return None
    return int(mask.any(0).nonzero().max()) + 1


def skip_padding_in_denoiser(denoiser: nn.Module) -> None:
    def trim(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        length = _used_length(kwargs.get("encoder_attention_mask"))
        if length is None or "encoder_hidden_states" not in kwargs:
            return None
        names = "encoder_hidden_states", "encoder_attention_mask"
        return args, kwargs | {name: kwargs[name][:, :length] for name in names}

    denoiser.register_forward_pre_hook(trim, with_kwargs=True)


def skip_padding_in_encoder(encoder: nn.Module) -> None:
    """Encode up to the last real token. The states of the padding come back as zeros."""

    def trimmed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_plain_call = len(args) == 1 and kwargs.keys() == {"attention_mask"}
        if not is_plain_call:
            return forward(*args, **kwargs)
        tokens, mask = args[0], kwargs["attention_mask"]
        length = _used_length(mask) or tokens.shape[1]
        output = forward(tokens[:, :length], attention_mask=mask[:, :length], use_cache=False)
        output.last_hidden_state = F.pad(output.last_hidden_state, (0, 0, 0, tokens.shape[1] - length))
        return output

    wrap(encoder, "forward", trimmed)
