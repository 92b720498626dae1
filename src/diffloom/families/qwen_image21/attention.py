"""Qwen-Image 2.1's block-causal attention: a token sees those before it, and all of the image that it belongs to."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffloom.families.shared.joint_attention import Heads, Rope, attention_inputs
from diffloom.kernels.attention import attend_fused
from diffloom.optimize.projections import project_together
from diffloom.spec import Group, Kernel, Network
from diffloom.spec.parts.attention import QKV, KernelProcessor, project_out
from diffloom.split.sequence import attend_across


class Tokens(NamedTuple):
    """What attention needs to know about the tokens that pass through the blocks."""

    runs: tuple[tuple[int, bool], ...]
    """The length of each run of the prefix, and whether it is text. It is empty if the prefix is cached."""
    image_length: int
    rope: Rope
    """The rotary embedding of this rank's tokens."""
    mask: Tensor | None
    """The additive mask of the text's padding, over the whole sequence."""


class BlockCausalAttention(KernelProcessor):
    """The attention processor. In a sequence split, each rank holds a share of the prefix and a share of the image."""

    def __init__(self, kernel: Kernel, group: Group) -> None:
        super().__init__(kernel)
        self.group = group

    def __call__(self, attn: Network, hidden_states: Tensor, tokens: Tokens, cache: Any) -> Tensor:
        """Attend, and store the prefix's keys and values in the layer's `cache`, or read them if it is absent."""
        heads = Heads.split(project_together(attn, QKV, hidden_states), attn.norm_q, attn.norm_k)
        query, key, value = attention_inputs([heads], tokens.rope)
        attend = self._attend if self.group.size == 1 else self._attend_on_all_ranks
        return project_out(attn, attend(tokens, cache, query, key.to(value.dtype), value))

    def _attend(self, tokens: Tokens, cache: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not tokens.runs:
            return self.kernel(query, torch.cat([cache.k, key], 1), torch.cat([cache.v, value], 1), tokens.mask)
        *queries, image = query.split([*(length for length, _ in tokens.runs), tokens.image_length], 1)
        attended = []
        stop = 0
        # The padding ends the prefix, so no other token of the prefix sees it.
        for part, (length, is_text) in zip(queries, tokens.runs, strict=True):
            stop += length
            attend = _attend_causally if is_text else self.kernel
            attended.append(attend(part, key[:, :stop], value[:, :stop], None))
        if cache is not None:
            cache.store(key[:, :stop].clone(), value[:, :stop].clone())
        return torch.cat([*attended, self.kernel(image, key, value, tokens.mask)], 1)

    def _attend_on_all_ranks(self, tokens: Tokens, cache: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        group = self.group
        prefixes = group.lengths(sum(length for length, _ in tokens.runs))
        images = group.lengths(tokens.image_length)
        counts = [prefix + image for prefix, image in zip(prefixes, images, strict=True)]
        attend = functools.partial(self._attend_in_order, tokens, cache, prefixes, images)
        return attend_across(group, counts, attend, query, key, value)

    def _attend_in_order(
        self, tokens: Tokens, cache: Any, prefixes: list[int], images: list[int], *gathered: Tensor
    ) -> Tensor:
        """Attend over queries, keys and values in which the ranks' shares of the prefix and of the image alternate."""
        if not tokens.runs:
            return self._attend(tokens, cache, *gathered)
        by_rank = [length for pair in zip(prefixes, images, strict=True) for length in pair]
        pieces = (tensor.split(by_rank, 1) for tensor in gathered)
        attended = self._attend(tokens, cache, *(torch.cat([*each[::2], *each[1::2]], 1) for each in pieces))
        shares = attended.split([*prefixes, *images], 1)
        return torch.cat([share for rank in range(len(images)) for share in shares[rank :: len(images)]], 1)


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, mask: None) -> Tensor:
    """Attend from the last tokens of a sequence, each of which sees only itself and those before it."""
    is_seen = query.new_ones(query.shape[1], key.shape[1], dtype=torch.bool)
    return attend_fused(query, key, value, is_seen.tril(key.shape[1] - query.shape[1]))
