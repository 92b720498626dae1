"""Softmax attention by torch's and diffusers' kernels, and ways to call any kernel."""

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
MEASURED_WIDTHS = 64, 128
_FEWEST_MEASURED_KEYS = 1024
_IN_TORCH = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


def in_slices(
    heads_at_once: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """Fewer heads at a time need less memory where torch has no fused kernel, and so holds all scores."""
    queries, keys, values = (tensor.split(heads_at_once, 2) for tensor in (query, key, value))
    has_heads = mask is not None and mask.ndim > 2 and mask.shape[-3] > 1
    masks = mask.split(heads_at_once, -3) if mask is not None and has_heads else [mask] * len(queries)
    return torch.cat(list(map(kernel, queries, keys, values, masks)), 2)


def sliced(kernel: Kernel, heads_at_once: int | None) -> Kernel:
    return kernel if heads_at_once is None else functools.partial(in_slices, heads_at_once, kernel)


def once_for_both_branches(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Attend once for both guidance branches, if they are still the same because no text has come yet."""
    half, operands = len(query) // 2, (query, key, value)
    if mask is None and not torch.compiler.is_compiling() and all(each[:half].equal(each[half:]) for each in operands):
        return kernel(query[:half], key[:half], value[:half], None).repeat(2, 1, 1, 1)
    return kernel(*operands, mask)


def attend_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    query, key, value = (tensor.to(value.dtype).transpose(1, 2) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, attn_mask=mask).transpose(1, 2)


@dataclass(frozen=True)
class Backend:
    """One of diffusers' back ends, or without a name the one that diffusers is set to. A mask goes to torch's."""

    name: Any = None
    needs_half: bool = False

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        is_suited = mask is None and not (self.needs_half and value.dtype == torch.float32)
        backend = self.name if is_suited else AttentionBackendName.NATIVE
        return dispatch_attention_fn(query.to(value.dtype), key.to(value.dtype), value, mask, backend=backend)


def attend_preferring(first: SDPBackend, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Attend with one of torch's kernels. torch falls back to another for operands that this one cannot take."""
    with sdpa_kernel([first, *(each for each in _IN_TORCH if each != first)], set_priority=True):
        return Backend()(query, key, value, mask)


def is_like_measured(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Return whether these operands are of the kind on which the GPU's back ends are checked and timed."""
    return mask is None and query.shape[-1] in MEASURED_WIDTHS and key.shape[1] >= _FEWEST_MEASURED_KEYS
