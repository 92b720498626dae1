"""Running Cosmos' transformer without torchvision, which it needs only to resize its padding mask."""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from diffusers.configuration_utils import FrozenDict
from torch import Tensor

from diffloom.runtime.wrapping import wrap
from diffloom.spec import Network


class _WithoutPaddingMask:
    """A view of the transformer whose config says that it takes no padding mask. Its own config is saved unchanged."""

    def __init__(self, denoiser: Network) -> None:
        self._denoiser = denoiser
        self.config = FrozenDict(denoiser.config | {"concat_padding_mask": False})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._denoiser, name)


def _with_mask_as_channel(
    denoiser: Network,
    forward: Callable[..., Any],
    /,
    hidden_states: Tensor,
    *args: object,
    padding_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Run the stock `forward` with the padding mask as `condition_mask`, which it joins to the latents as it is."""
    if padding_mask is None or kwargs.get("condition_mask") is not None or not denoiser.config.concat_padding_mask:
        return forward(hidden_states, *args, padding_mask=padding_mask, **kwargs)
    batch_size, _, frames, height, width = hidden_states.shape
    mask = F.interpolate(padding_mask.to(hidden_states), (height, width)).unsqueeze(2)
    kwargs["condition_mask"] = mask.expand(batch_size, 1, frames, height, width)
    return type(denoiser).forward(_WithoutPaddingMask(denoiser), hidden_states, *args, **kwargs)


def resize_mask_with_torch(denoiser: Network) -> None:
    """Make the transformer resize its padding mask with torch. Calling this again changes nothing."""
    wrap(denoiser, "forward")
    wrappers = vars(denoiser)["forward"].wrappers
    if not any(getattr(wrapper, "func", None) is _with_mask_as_channel for wrapper in wrappers):
        wrappers.append(functools.partial(_with_mask_as_channel, denoiser))  # It must be the innermost.
