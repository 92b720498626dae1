"""Softmax attention through torch's and diffusers' kernels, and wrappers that work with any attention kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""An attention function. It takes a query, a key and a value of shape [batch, tokens, heads, width], and a mask."""
MEASURED_WIDTHS = 64, 128
"""The head widths at which a GPU's attention backends are checked and timed."""
_MIN_MEASURED_KEYS = 1024
_TORCH_FALLBACKS = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


def _attend_in_slices(
    heads_at_once: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    queries, keys, values = (tensor.split(heads_at_once, 2) for tensor in (query, key, value))
    has_heads = mask is not None and mask.ndim > 2 and mask.shape[-3] > 1
    masks = mask.split(heads_at_once, -3) if mask is not None and has_heads else [mask] * len(queries)
    return torch.cat(list(map(kernel, queries, keys, values, masks)), 2)


def sliced(kernel: Kernel, heads_at_once: int | None) -> Kernel:
    """Wrap an attention kernel so that it computes a few heads at a time. With None, return it unchanged.

    This saves memory where torch has no fused kernel, and so holds all attention scores at once.
    """
    return kernel if heads_at_once is None else functools.partial(_attend_in_slices, heads_at_once, kernel)


def once_for_both_branches(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Compute attention only once if both guidance branches have equal inputs, as they do before any text is read."""
    half = len(query) // 2
    may_compare = mask is None and not torch.compiler.is_compiling()
    if may_compare and all(tensor[:half].equal(tensor[half:]) for tensor in (query, key, value)):
        return kernel(query[:half], key[:half], value[:half], None).repeat(2, 1, 1, 1)
    return kernel(query, key, value, mask)


def attend_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute attention with torch's `scaled_dot_product_attention`, in the dtype of the values."""
    query, key, value = (tensor.to(value.dtype).transpose(1, 2) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, attn_mask=mask).transpose(1, 2)


@dataclass(frozen=True)
class Backend:
    """An attention kernel that calls one of diffusers' attention backends, or without a `name` the active one.

    Calls with a mask go to torch's own kernel instead, and so do fp32 calls if the backend `needs_half` precision.
    """

    name: Any = None
    needs_half: bool = False

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        is_supported = mask is None and not (self.needs_half and value.dtype == torch.float32)
        backend = self.name if is_supported else AttentionBackendName.NATIVE
        return dispatch_attention_fn(query.to(value.dtype), key.to(value.dtype), value, mask, backend=backend)


def attend_preferring(first: SDPBackend, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Compute attention with the torch kernel `first`, or with another if that one does not support the inputs."""
    with sdpa_kernel([first, *(other for other in _TORCH_FALLBACKS if other != first)], set_priority=True):
        return Backend()(query, key, value, mask)


def is_like_measured(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Return whether these attention inputs resemble those on which the GPU's backends are checked and timed."""
    return mask is None and query.shape[-1] in MEASURED_WIDTHS and key.shape[1] >= _MIN_MEASURED_KEYS
