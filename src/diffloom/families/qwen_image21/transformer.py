"""Qwen-Image 2.1's transformer, run from a `Layout`.

The stock `forward` works its layout out from the values of tensors at every step. That waits for the GPU, and cannot be
planned, recorded as a graph or divided. It also counts a prompt's padding as positions, so that an image would depend
on the other prompts of its batch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21TransformerBlock
from diffusers.utils import apply_lora_scale
from torch import Tensor

from diffloom.families.qwen_image21.attention import BlockCausalAttention, Tokens
from diffloom.families.qwen_image21.layout import Layout
from diffloom.families.qwen_image21.prefix_cache import PrefixCache
from diffloom.families.shared.fused_blocks import swiglu, within_fp16
from diffloom.families.shared.joint import replace_class
from diffloom.families.shared.joint_attention import additive_mask
from diffloom.kernels.attention import attend_fused
from diffloom.kernels.dispatch import run_fused
from diffloom.runtime.wrapping import forbid, wrap
from diffloom.spec import Config, Group, Kernel, Network
from diffloom.split.sequence import require_enough


class Modulation(NamedTuple):
    """The scale and the gate of a block's attention or MLP, each [batch, 1, width], for this many tokens."""

    length: int
    scale: Tensor
    gate: Tensor


Modulations = tuple[Sequence[Modulation], Sequence[Modulation]]
"""A block's modulations for its attention and for its MLP.

Each lists one for the text and reference tokens, unless those are cached, and then one for the image's tokens.
"""


class Block(QwenImage21TransformerBlock):
    """A block that modulates the prefix and the image apart, without a scale and a gate for every token."""

    def forward(self, hidden_states: Tensor, modulations: Modulations, tokens: Tokens, cache: Any) -> Tensor:
        return _run_block(self, _scaled, self.img_mlp, hidden_states, modulations, tokens, cache)


def fused_block(block: Network, hidden_states: Tensor, modulations: Modulations, tokens: Tokens, cache: Any) -> Tensor:
    """Run a block with fused kernels."""
    mlp = functools.partial(swiglu, block.img_mlp.gate_layer, block.img_mlp.proj, block.img_mlp.out)
    return _run_block(block, _scaled_in_one_kernel, mlp, hidden_states, modulations, tokens, cache)


def _scaled(norm: Network, states: Tensor, scale: Tensor) -> Tensor:
    return norm(states) * (1 + scale)


def _scaled_in_one_kernel(norm: Network, states: Tensor, scale: Tensor) -> Tensor:
    return run_fused("normalize", states, None, scale, None, None, None, norm.eps, True)


def _run_block(
    block: Any,
    scaled: Callable[[Network, Tensor, Tensor], Tensor],
    mlp: Callable[[Tensor], Tensor],
    states: Tensor,
    modulations: Modulations,
    tokens: Tokens,
    cache: Any,
) -> Tensor:
    def attend(normalized: Tensor) -> Tensor:
        return block.attn(normalized, tokens=tokens, cache=cache)

    lengths = [each.length for each in modulations[0]]
    parts = _split(states, lengths)
    for norm, layer, own in zip((block.img_norm1, block.img_norm2), (attend, mlp), modulations, strict=True):
        normalized = _joined([scaled(norm, part, each.scale) for part, each in zip(parts, own, strict=True)])
        changes = _split(layer(normalized), lengths)
        parts = [torch.addcmul(part, change, each.gate) for part, change, each in zip(parts, changes, own, strict=True)]
    return within_fp16(_joined(parts))


def _split(states: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    return states.split(lengths, 1) if len(lengths) > 1 else [states]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), 1) if len(parts) > 1 else parts[0]


def tune(denoiser: Network, index: Config) -> None:
    """Make a stock transformer run from a `Layout`, unless `set_attention` has done so already, as in training."""
    if is_stock(denoiser):
        set_attention(denoiser, Group(), attend_fused)


def set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    """Install the attention processors, and the `forward` that calls them."""
    if is_stock(denoiser):
        replace_class(denoiser, QwenImage21TransformerBlock, Block)
        wrap(denoiser, "forward", functools.partial(_instead_of_stock, denoiser))
        forbid(denoiser, ["set_attn_processor"], "this model needs its own attention; give attention_backend= instead")
    for block in denoiser.transformer_blocks:
        block.attn.set_processor(BlockCausalAttention(kernel, sequence))


def is_stock(denoiser: Network) -> bool:
    """Return whether a transformer still has diffusers' own `forward`."""
    return not isinstance(denoiser.transformer_blocks[0], Block)


def _instead_of_stock(denoiser: Network, stock: object, /, *, return_dict: bool = True, **inputs: Any) -> Any:
    prediction = _denoise(denoiser, **inputs)
    return Transformer2DModelOutput(prediction) if return_dict else (prediction,)


@apply_lora_scale("attention_kwargs")
def _denoise(
    denoiser: Network,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states_mask: Tensor | None = None,
    layout: Layout | None = None,
    prefix_cache: PrefixCache | None = None,
    **stock: Any,
) -> Tensor:
    """Return the prediction, shaped like `hidden_states`. It is zero for the references, which lead those."""
    layout = layout or Layout.of_mask(encoder_hidden_states.shape[1], stock["img_shapes"][0], stock["img_mask"][0])
    blocks = denoiser.transformer_blocks
    group = blocks[0].attn.processor.group
    require_enough(layout.image_length, "tokens", group.size)
    is_causal = denoiser.config.causal_condition
    cache = prefix_cache if is_causal else None
    has_prefix = not (cache and cache.is_filled)

    parts = [denoiser.img_in(group.own_part(hidden_states[:, -layout.image_length :], 1))]
    times = [denoiser.time_text_embed(timestep, parts[0])]
    if has_prefix:
        parts.insert(0, group.own_part(_embed_prefix(denoiser, layout, hidden_states, encoder_hidden_states), 1))
        times.insert(0, denoiser.time_text_embed(torch.zeros_like(timestep), parts[0]) if is_causal else times[0])
    modulations = _modulations(denoiser, parts, times)
    tokens = _tokens(denoiser, group, layout, encoder_hidden_states_mask, parts[0], has_prefix=has_prefix)
    caches = cache.of_running_rows(len(blocks)).layer_caches if cache else [None] * len(blocks)

    states = _joined(parts)
    del parts
    for block, own_cache in zip(blocks, caches, strict=True):
        states = block(states, modulations, tokens, own_cache)
    image = states[:, -len(group.share(layout.image_length)) :]
    prediction = denoiser.proj_out(denoiser.norm_out(image, times[-1]))
    if group.size > 1:
        prediction = group.concatenate(prediction, 1, group.lengths(layout.image_length))
    return F.pad(prediction, (0, 0, hidden_states.shape[1] - layout.image_length, 0))


def _embed_prefix(denoiser: Network, layout: Layout, latents: Tensor, text: Tensor) -> Tensor:
    """Project the text and the references to the blocks' width, in their order."""
    embedded = [
        denoiser.img_in(latents.narrow(1, run.start, run.length))
        if run.grid
        else denoiser.txt_in(text.narrow(1, run.start, run.length))
        for run in layout.prefix
    ]
    return _joined(embedded)


def _modulations(denoiser: Network, parts: Sequence[Tensor], times: Sequence[Tensor]) -> Modulations:
    """Compute the modulations that all blocks share, from each part's embedded time."""
    of_attention = []
    of_mlp = []
    for part, time in zip(parts, times, strict=True):
        attention_scale, attention_gate, mlp_scale, mlp_gate = denoiser.modulation(time)[:, None].chunk(4, -1)
        of_attention.append(Modulation(part.shape[1], attention_scale, attention_gate.tanh()))
        of_mlp.append(Modulation(part.shape[1], mlp_scale, mlp_gate.tanh()))
    return of_attention, of_mlp


def _tokens(
    denoiser: Network, group: Group, layout: Layout, text_mask: Tensor | None, like: Tensor, *, has_prefix: bool
) -> Tokens:
    """Describe this rank's tokens for attention."""
    prefix_length = layout.prefix_length
    padding = None
    is_seen = None
    if text_mask is not None:
        padding = text_mask.logical_not().sum(1)
        in_prefix = torch.arange(prefix_length, device=like.device) < prefix_length - padding[:, None]
        is_seen = F.pad(in_prefix, (0, layout.image_length), value=True)

    def own_rows(table: Tensor) -> Tensor:
        prefix, image = (group.own_part(part, -2) for part in table.split([prefix_length, layout.image_length], -2))
        if not has_prefix:
            return image
        return table if group.size == 1 else torch.cat([prefix, image], -2)

    cos, sin = layout.rope(denoiser.config.axes_dims_rope, like.device, padding)
    runs = tuple((run.length, run.grid is None) for run in layout.prefix if has_prefix)
    return Tokens(runs, layout.image_length, (own_rows(cos), own_rows(sin)), additive_mask(is_seen, like))
