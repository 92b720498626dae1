"""Dividing FLUX.1's transformer over devices. Chroma has the same blocks, and FLUX.2 takes its tokens alike."""

from collections.abc import Mapping

from diffloom.families.shared.joint import divide_joint_attention
from diffloom.kernels.attention import Kernel
from diffloom.runtime.stock import Network
from diffloom.split.group import Group
from diffloom.split.sequence import DividedTokens
from diffloom.split.tensor import TensorSharder, divide_feed_forward, scaled, shifted


def divide_tokens(denoiser: Network, group: Group, kernel: Kernel, more: Mapping[str, int] | None = None) -> Kernel:
    """`more` has any further arguments with an entry for each token, and the dimension that counts them."""
    if group.size == 1:
        return kernel
    divided, streams = DividedTokens(group, kernel), ("encoder_hidden_states", "hidden_states")
    divided.divide_inputs(denoiser, {**dict.fromkeys((*streams, "img_ids", "txt_ids"), -2), **(more or {})}, streams)
    divided.gather_after(denoiser.proj_out)
    return divided


def divide_blocks(denoiser: Network, sharder: TensorSharder) -> None:
    channels = scaled(sharder.group.share(denoiser.config.num_attention_heads), denoiser.config.attention_head_dim)
    for block in (*denoiser.transformer_blocks, *denoiser.single_transformer_blocks):
        divide_joint_attention(sharder, block.attn)
    for block in denoiser.transformer_blocks:
        for feed_forward in (block.ff, block.ff_context):
            divide_feed_forward(sharder, [feed_forward.net[0].proj], feed_forward.net[2])
    for block in denoiser.single_transformer_blocks:
        hidden = sharder.channel_share(block.mlp_hidden_dim)
        assert hidden is not None
        sharder.column_parallel(block.proj_mlp, hidden)
        # One projection takes the heads' channels and then the MLP's.
        sharder.row_parallel(block.proj_out, channels, shifted(hidden, denoiser.inner_dim))


def divide_with_modulation(denoiser: Network, sharder: TensorSharder) -> None:
    divide_blocks(denoiser, sharder)
    norms = [norm for block in denoiser.transformer_blocks for norm in (block.norm1, block.norm1_context)]
    for norm in (*norms, *(block.norm for block in denoiser.single_transformer_blocks), denoiser.norm_out):
        sharder.gathered(norm.linear)


def overflowing_layers(denoiser: Network) -> list[Network]:
    double = [
        layer for block in denoiser.transformer_blocks for layer in (block.attn.to_add_out, block.ff_context.net[2])
    ]
    return double + [block.proj_out for block in denoiser.single_transformer_blocks]
