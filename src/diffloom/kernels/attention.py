"""Softmax attention by torch's fused kernel, and ways to call any kernel."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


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
