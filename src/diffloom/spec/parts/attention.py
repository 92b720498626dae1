"""An attention processor for diffusers' `Attention` that uses diffloom's kernels, and installing processors."""

import functools
from collections.abc import Callable, Mapping

from torch import Tensor

from diffloom.kernels.attention import Kernel
from diffloom.optimize.projections import project_together
from diffloom.runtime.stock import Network
from diffloom.spec.denoiser import Tuning
from diffloom.spec.structure import (
    KV,
    QKV,
    attentions,
    interface_of,
    is_cross_attention,
    read_together,
    text_projections,
    transformer_blocks,
)
from diffloom.split.group import Group
from diffloom.split.sequence import DividedTokens

BY_TEXT_TOKEN = {"encoder_hidden_states": 1, "encoder_attention_mask": -1}
"""The dimension that counts the text's tokens, in each argument of a block with cross-attention."""


def project(attn: Network, states: Tensor, context: Tensor | None) -> list[Tensor]:
    """Compute an attention's queries, keys and values, each [batch, tokens, heads, width].

    The keys and values come from `context` if it is given, as in cross-attention.
    """
    if context is None:
        query, key, value = project_together(attn, QKV, states)
    else:
        query = attn.to_q(states)
        key, value = project_together(attn, KV, context)
    if attn.norm_q is not None:
        query = attn.norm_q(query)
        key = attn.norm_k(key)
    return [tensor.reshape(*tensor.shape[:2], attn.heads, -1) for tensor in (query, key, value)]


def project_out(attn: Network, attended: Tensor) -> Tensor:
    """Apply an attention's output layer and dropout to [batch, tokens, heads, width]."""
    return attn.to_out[1](attn.to_out[0](attended.flatten(2)))


class KernelProcessor:
    """The base of the attention processors that compute attention with one of diffloom's kernels."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel


class SoftmaxAttention(KernelProcessor):
    """The attention processor for ordinary self- or cross-attention in a transformer block."""

    def __call__(
        self,
        attn: Network,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        query, key, value = project(attn, hidden_states, encoder_hidden_states)
        mask = None if attention_mask is None else attention_mask.unsqueeze(1)
        return project_out(attn, self.kernel(query, key, value, mask))


def set_processors(network: Network, kernel: Kernel, processor: Callable[[Kernel], object] = SoftmaxAttention) -> None:
    """Give every attention within a network a processor of this class, which computes with this kernel."""
    for attention in attentions(network):
        attention.set_processor(processor(kernel))


def install_attention(
    denoiser: Network,
    sequence: Group,
    kernel: Kernel,
    processor: Callable[[Kernel], object] = SoftmaxAttention,
    by_token: Mapping[str, int] | None = None,
) -> None:
    """Install a transformer's processors, and divide the tokens in its blocks among the ranks of a sequence split.

    This implements `Tuning.set_attention`. `by_token` maps the arguments of a block that have an entry for each
    divided token to the dimension that counts the tokens. Dimension 1 of `hidden_states` is always divided. A block
    whose `encoder_hidden_states` are divided too must return the text's tokens and the image's.
    """
    set_processors(denoiser, kernel, processor)
    if sequence.size == 1:
        return
    dims = {"hidden_states": 1, **(by_token or {})}
    streams = [name for name in ("encoder_hidden_states", "hidden_states") if name in dims]
    blocks = [denoiser.get_submodule(block.name) for block in transformer_blocks(denoiser)]
    divided = DividedTokens(sequence, kernel)
    if control := interface_of(type(denoiser)).control:
        divided.divide_inputs(denoiser, dict.fromkeys(control, 1))
    divided.divide_at(blocks, dims, streams)
    divided.gather_after(blocks[-1] if len(streams) == 1 else denoiser.proj_out)
    for attention in (attention for block in blocks for attention in attentions(block)):
        if not is_cross_attention(attention):
            attention.set_processor(processor(divided))


cross_attention_tuning = functools.partial(
    Tuning, text_projections=text_projections, read_together=read_together, dynamic_dims=BY_TEXT_TOKEN
)
"""Build the `Tuning` of a denoiser that reads the text by cross-attention. It still needs `set_attention`."""
