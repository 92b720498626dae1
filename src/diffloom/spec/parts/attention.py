"""An attention processor for diffusers' `Attention` that uses diffloom's kernels, and its tensor parallelism."""

import functools

from torch import Tensor

from diffloom.kernels.attention import Kernel
from diffloom.optimize.projections import project_together
from diffloom.runtime.stock import Network
from diffloom.spec.denoiser import Tuning
from diffloom.split.tensor import TensorSharder, scaled

QKV = "to_q", "to_k", "to_v"
_KV = "to_k", "to_v"


def project(attn: Network, states: Tensor, context: Tensor | None) -> list[Tensor]:
    """Compute an attention's queries, keys and values, each [batch, tokens, heads, width].

    The keys and values come from `context` if it is given, as in cross-attention.
    """
    if context is None:
        query, key, value = project_together(attn, QKV, states)
    else:
        query = attn.to_q(states)
        key, value = project_together(attn, _KV, context)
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


def _text_projections(denoiser: Network) -> list[Network]:
    attentions = (module for module in denoiser.modules() if getattr(module, "is_cross_attention", False))
    return [layer for attention in attentions for layer in (attention.to_k, attention.to_v)]


def _read_together(module: Network) -> list[tuple[str, ...]]:
    if not hasattr(module, "is_cross_attention"):
        return []
    return [_KV if module.is_cross_attention else QKV]


cross_attention_tuning = functools.partial(
    Tuning,
    text_projections=_text_projections,
    read_together=_read_together,
    dynamic_dims={"encoder_hidden_states": 1, "encoder_attention_mask": -1},
)
"""Build the `Tuning` of a denoiser that reads the text by cross-attention. It still needs `set_attention`."""


def divide_attention(sharder: TensorSharder, attention: Network) -> None:
    """Apply tensor parallelism to diffusers' `Attention`, by heads. With fewer heads than ranks, it stays whole."""
    heads = sharder.share(attention.heads)
    if heads is None:
        return
    channels = scaled(heads, attention.to_q.out_features // attention.heads)
    for projection in (attention.to_q, attention.to_k, attention.to_v):
        sharder.column_parallel(projection, channels)
    for norm in (attention.norm_q, attention.norm_k):
        if norm is not None and norm.weight is not None and len(norm.weight) == attention.inner_dim:
            sharder.rms_norm(norm, channels)
    sharder.row_parallel(attention.to_out[0], channels)
    attention.heads = attention.sliceable_head_dim = len(heads)
