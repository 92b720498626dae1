"""Sequence parallelism for FLUX.1's transformer, and the list of its layers that overflow fp16."""

from collections.abc import Mapping

from diffloom.families.shared.joint import layers_named
from diffloom.spec import DividedTokens, Group, Kernel, Network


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


overflowing_layers = layers_named(
    "transformer_blocks.*.attn.to_add_out",
    "transformer_blocks.*.ff_context.net.2",
    "single_transformer_blocks.*.proj_out",
)
