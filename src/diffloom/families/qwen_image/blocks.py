"""Qwen-Image's block in fused kernels. With a time of their own for the references, the stock block runs."""

from collections.abc import Sequence

from torch import Tensor

from diffloom.families.shared.fused_blocks import Stream, double_block, modulations_of, within_fp16
from diffloom.runtime.stock import Network


def double(
    block: Network,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    of_text = modulations_of(block.txt_mod(temb), 6)
    of_image = modulations_of(block.img_mod(temb), 6)
    text, image = double_block(
        block.attn,
        Stream(encoder_hidden_states, of_text, block.txt_norm1, block.txt_norm2, block.txt_mlp),
        Stream(hidden_states, of_image, block.img_norm1, block.img_norm2, block.img_mlp),
        encoder_hidden_states_mask=encoder_hidden_states_mask,
        image_rotary_emb=image_rotary_emb,
    )
    return text, within_fp16(image)
