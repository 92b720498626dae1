"""Tensor and sequence parallelism for FLUX.1's transformer, which Chroma and FLUX.2 reuse."""

from collections.abc import Mapping

from diffloom.families.shared.joint import divide_joint_attention, layers_named
from diffloom.spec import DividedTokens, Group, Kernel, Network, TensorSharder, divide_feed_forward
from diffloom.split.tensor import scaled, shifted


def divide_tokens(denoiser: Network, group: Group, kernel: Kernel, more: Mapping[str, int] | None = None) -> Kernel:
    """Divide the text's and the image's tokens among the ranks, and return the kernel that attends across them.

    `more` names any other arguments with an entry for each token, and the dimension that counts the tokens.
    """
    if group.size == 1:
        return kernel
    divided = DividedTokens(group, kernel)
    streams = "encoder_hidden_states", "hidden_states"
    divided.divide_inputs(denoiser, {**dict.fromkeys((*streams, "img_ids", "txt_ids"), -2), **(more or {})}, streams)
    divided.gather_after(denoiser.proj_out)
    return divided


def divide_blocks(denoiser: Network, sharder: TensorSharder) -> None:
    """Apply tensor parallelism to the attention and the MLP of every double and single block."""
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
    """Apply tensor parallelism to the blocks, and divide the weights of their large modulation layers too."""
    divide_blocks(denoiser, sharder)
    norms = [norm for block in denoiser.transformer_blocks for norm in (block.norm1, block.norm1_context)]
    for norm in (*norms, *(block.norm for block in denoiser.single_transformer_blocks), denoiser.norm_out):
        sharder.gathered(norm.linear)


overflowing_layers = layers_named(
    "transformer_blocks.*.attn.to_add_out",
    "transformer_blocks.*.ff_context.net.2",
    "single_transformer_blocks.*.proj_out",
)
