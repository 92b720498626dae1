"""Tensor parallelism for diffusers' attentions, feed-forward modules and blocks, each known by its layers' names."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from diffloom.errors import InputError
from diffloom.runtime.stock import Network
from diffloom.spec import structure
from diffloom.split.tensor import TensorSharder, divide_feed_forward, divide_grouped_heads, scaled, shifted

_LAYERS = nn.Linear, nn.Conv2d
_INPUT_LAYERS = *structure.QKV, *structure.TEXT_QKV
_OUTPUT_LAYERS = "to_out.0", "to_add_out"
_NORMS = "norm_q", "norm_k", "norm_added_q", "norm_added_k"
_FEED_FORWARDS = (
    ("net.0.proj", "net.2"),
    ("linear_in", "linear_out"),
    ("w1", "w3", "w2"),
    ("gate", "up", "down"),
    ("conv_inverted", "conv_depth", "conv_point"),
)
"""The layers of each kind of feed-forward module. The last contracts the hidden channels that the others produce."""


def divide_transformer(denoiser: Network, sharder: TensorSharder, gathered: Sequence[str] = ()) -> None:
    """Apply tensor parallelism to every block of a transformer. Refuse a block with a module of an unknown kind.

    `gathered` has the paths of large layers outside the blocks, such as modulations, whose weights are divided too.
    """
    for path in structure.attending_blocks(denoiser):
        divide_block(sharder, denoiser.get_submodule(path))
    for path in gathered:
        sharder.gathered(denoiser.get_submodule(path))


def divide_block(sharder: TensorSharder, block: Network) -> None:
    """Apply tensor parallelism to a transformer block's attentions, feed-forward modules and modulations."""
    parts = list(block.children())
    if hasattr(block, "proj_mlp"):
        parts = [part for part in parts if part not in (block.attn, block.proj_mlp, block.proj_out)]
        _divide_single_block(sharder, block)
    for part in parts:
        _divide_part(sharder, part)


def divide_attention(sharder: TensorSharder, attention: Network) -> None:
    """Apply tensor parallelism to an attention, by heads. With fewer heads than ranks, it stays whole.

    That includes its layers for the text or for an image prompt, and any RMS norm that spans all heads.
    """
    heads = sharder.share(attention.heads)
    if heads is None:
        return
    width = attention.to_q.out_features
    channels = scaled(heads, width // attention.heads)
    for name, module in attention.named_modules():
        if name in _INPUT_LAYERS:
            sharder.column_parallel(module, channels)
        elif name in _OUTPUT_LAYERS:
            sharder.row_parallel(module, channels)
        elif name in _NORMS and getattr(module, "weight", None) is not None and len(module.weight) == width:
            sharder.rms_norm(module, channels)
    attention.heads = attention.sliceable_head_dim = len(heads)


def _divide_part(sharder: TensorSharder, part: Network) -> None:
    """Divide one child of a block, according to the layers that it has. A norm with several layers stays whole."""
    layers: dict[str, Any] = {name: each for name, each in part.named_modules() if isinstance(each, _LAYERS)}
    names = {key.rpartition(".")[0] for key, _ in part.named_parameters()} - set(_NORMS)
    if feed_forward := next((kind for kind in _FEED_FORWARDS if set(kind) == names), None):
        *expanding, contracting = (layers[name] for name in feed_forward)
        divide_feed_forward(sharder, expanding, contracting)
    elif names == {"to_qkv_mlp_proj", "to_out"}:
        _divide_parallel_attention(sharder, part)
    elif names - {"to_gate"} == {*structure.QKV, "to_out.0"} and hasattr(part, "num_kv_heads"):
        _divide_grouped_attention(sharder, part)
    elif "to_out.0" in names and names <= {*_INPUT_LAYERS, *_OUTPUT_LAYERS} and _has_plain_heads(part):
        divide_attention(sharder, part)
    elif len(layers) == 1 and all(isinstance(layer, nn.Linear) for layer in layers.values()):
        sharder.gathered(*layers.values())  # A modulation. Every rank gets its whole output, so any use of it is safe.
    elif layers and "Norm" not in type(part).__name__:
        raise InputError(
            f"tensor parallelism does not know how to divide {type(part).__name__}, with its layers "
            f"{', '.join(layers)}; split the model by stages instead"
        )


def _has_plain_heads(attention: Network) -> bool:
    """Return whether an attention has a key head for each query head, and no layer norm that spans all heads."""
    width = attention.to_q.out_features
    layer_norms = [module for module in attention.children() if isinstance(module, nn.LayerNorm)]
    spans_heads = any(norm.normalized_shape == (width,) for norm in layer_norms)
    return hasattr(attention, "heads") and attention.to_k.out_features == width and not spans_heads


def _divide_grouped_attention(sharder: TensorSharder, attention: Network) -> None:
    """Divide an attention whose query heads share key heads, and which may have a gate for each query channel."""
    queries = [getattr(attention, name) for name in ("to_q", "to_gate") if getattr(attention, name, None) is not None]
    keys = [attention.to_k, attention.to_v]
    if counts := divide_grouped_heads(sharder, queries, keys, attention.to_out[0], attention.head_dim):
        attention.num_heads, attention.num_kv_heads = counts


def _side_by_side(sharder: TensorSharder, attention: Network, hidden_width: int) -> tuple[range, range]:
    """Return this rank's channels of an attention, and those of the MLP that runs beside it."""
    hidden = sharder.channel_share(hidden_width)
    assert hidden is not None
    return scaled(sharder.group.share(attention.heads), attention.head_dim), hidden


def _divide_single_block(sharder: TensorSharder, block: Network) -> None:
    """Divide a single-stream block, whose one output layer takes the heads' channels and then the MLP's."""
    channels, hidden = _side_by_side(sharder, block.attn, block.proj_mlp.out_features)
    sharder.row_parallel(block.proj_out, channels, shifted(hidden, block.attn.inner_dim))
    sharder.column_parallel(block.proj_mlp, hidden)
    divide_attention(sharder, block.attn)


def _divide_parallel_attention(sharder: TensorSharder, attention: Network) -> None:
    """Divide an attention whose input and output layers also hold a gated MLP."""
    width = attention.inner_dim
    channels, hidden = _side_by_side(sharder, attention, attention.mlp_hidden_dim)
    sharder.column_parallel(
        attention.to_qkv_mlp_proj,
        *(shifted(channels, part * width) for part in range(3)),
        *(shifted(hidden, 3 * width + half * attention.mlp_hidden_dim) for half in range(2)),
    )
    sharder.row_parallel(attention.to_out, channels, shifted(hidden, width))
    attention.heads = len(channels) // attention.head_dim
