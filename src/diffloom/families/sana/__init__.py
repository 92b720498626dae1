"""Sana (Xie et al. 2024) and Sana 1.5."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import diffusers
import torch
from torch import Tensor

from diffloom.families.attention import LinearAttention, SoftmaxAttention
from diffloom.families.base import Condition, Family, Geometry, TextEncoder
from diffloom.families.encoders import divide_gemma, tokenize
from diffloom.families.sana.padding import skip_padding_in_denoiser, skip_padding_in_encoder
from diffloom.kernels.attention import Kernel
from diffloom.split.group import Group
from diffloom.split.sequence import exchange_border_rows, require_enough
from diffloom.split.stages import Layer
from diffloom.split.tensor import TensorSharder, divide_attention, divide_feed_forward
from diffloom.weights.source import Source

_KEPT_TOKENS = 300


def _encode(network: Any, tokenizer: Any, captions: Sequence[str], index: Mapping[str, Any]) -> Condition:
    """The pipeline puts an instruction before the prompt, then keeps the first token and the last ones."""
    defaults = inspect.signature(diffusers.SanaPipeline.__call__).parameters
    # An empty caption stands for the unconditional branch, which gets no instruction.
    instruction = "\n".join(defaults["complex_human_instruction"].default) if any(captions) else ""
    kept = _KEPT_TOKENS
    tokenizer.padding_side = "right"
    texts = [instruction + caption.lower().strip() for caption in captions]
    length = len(tokenizer.encode(instruction)) + kept - 2 if instruction else kept
    tokens = tokenize(tokenizer, texts, length, network.device)
    states = network(tokens.input_ids, attention_mask=tokens.attention_mask).last_hidden_state
    positions = [0, *range(1 - kept, 0)]
    mask = tokens.attention_mask[:, positions]
    used = int(mask.sum(1).max()) or kept
    return {"states": states[:, positions[:used]], "mask": mask[:, :used]}


class Sana(Family):
    title = "Sana"
    pipeline = "SanaPipeline"
    denoiser = "transformer"
    text_encoders = (
        TextEncoder(
            "text_encoder",
            "tokenizer",
            _encode,
            most_tokens=_KEPT_TOKENS,
            overflows_fp16=True,
            divide=divide_gemma,
            tune=skip_padding_in_encoder,
        ),
    )
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0")
    kohya_prefix = "lora_transformer"
    is_flow = True
    axes = (*Family.axes, "sequence")
    fixed_arguments: ClassVar = {"use_resolution_binning": False}

    def geometry(self, source: Source) -> Geometry:
        config = source.config_of("transformer")
        factor = 2 ** (len(source.config_of("vae")["encoder_block_out_channels"]) - 1)
        stride = factor * config["patch_size"]
        return Geometry(config["sample_size"] * factor, math.lcm(32, stride), stride, factor)

    def recognises_adapter(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        return any("transformer_blocks_0_attn1" in key and "attentions" not in key for key in shapes)

    def encode_image(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        latent = vae.encode(pixels).latent.float() * vae.config.scaling_factor
        return latent, torch.zeros_like(latent)

    def pipeline_embeds(self, condition: Condition) -> Condition:
        return {"prompt_embeds": condition["states"], "prompt_attention_mask": condition["mask"]}

    def predict(self, denoiser: Any, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
        prediction = denoiser(
            noisy,
            encoder_hidden_states=condition["states"],
            encoder_attention_mask=condition["mask"],
            timestep=time * 1000 * denoiser.config.timestep_scale,
        ).sample
        return prediction[:, : noisy.shape[1]]  # Any further channels are a learnt variance.

    def tune(self, denoiser: Any, sequence: Group, device: torch.device, kernel: Kernel) -> None:
        for block in denoiser.transformer_blocks:
            block.attn1.set_processor(LinearAttention(sequence.sum))
            block.attn2.set_processor(SoftmaxAttention(kernel))
        if sequence.size > 1:
            _divide_into_bands(denoiser, sequence)

    def skip_needless_work(self, denoiser: Any, device: torch.device) -> None:
        skip_padding_in_denoiser(denoiser)

    def blank_call(self, config: Any, rows: int, height: int, width: int) -> dict[str, Any]:
        return {
            "hidden_states": torch.zeros(rows, config.in_channels, height, width),
            "encoder_hidden_states": torch.zeros(rows, _KEPT_TOKENS, config.caption_channels),
            "encoder_attention_mask": torch.zeros(rows, _KEPT_TOKENS),
            "timestep": torch.zeros(rows),
        }

    def sequence_traffic(self, denoiser: Any, rows: int, columns: int, ranks: int) -> tuple[float, int]:
        config = denoiser.config
        width = config.num_attention_heads * config.attention_head_dim
        state, borders = width * (config.attention_head_dim + 1), 2 * columns * 2 * int(config.mlp_ratio * width)
        return config.num_layers * (ranks - 1) * (2 * state + ranks * borders), 2 * config.num_layers

    def divide(self, denoiser: Any, sharder: TensorSharder) -> None:
        for block in denoiser.transformer_blocks:
            divide_attention(sharder, block.attn1)
            divide_attention(sharder, block.attn2)
            divide_feed_forward(sharder, [block.ff.conv_inverted, block.ff.conv_depth], block.ff.conv_point)

    def most_heads(self, denoiser: Any) -> int:
        return max(denoiser.config.num_attention_heads, denoiser.config.num_cross_attention_heads)

    def sequence_units(self, rows: int, columns: int) -> int:
        return rows

    def layers(self, denoiser: Any) -> list[Layer]:
        names = (f"transformer_blocks.{index}" for index in range(len(denoiser.transformer_blocks)))
        return [Layer(name, 1, lambda block, states, *args: states) for name in names]


def _divide_into_bands(denoiser: Any, group: Group) -> None:
    """Each rank takes whole rows of the picture, from the patch embedding to the last projection."""
    lengths: list[int] = []

    def own_band(module: Any, args: Any, tokens: Tensor) -> Tensor:
        height, width = (side // denoiser.config.patch_size for side in args[0].shape[2:])
        require_enough(height, "token rows", group.size)
        lengths[:] = [rows * width for rows in group.lengths(height)]
        return group.own_part(tokens.unflatten(1, (height, width)), 1).flatten(1, 2)

    def band_height(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        *others, height, width = args
        return (*others, len(group.share(height)), width)

    denoiser.patch_embed.register_forward_hook(own_band)
    for block in denoiser.transformer_blocks:
        block.register_forward_pre_hook(band_height)
        exchange_border_rows(block.ff.conv_depth, group)
    denoiser.proj_out.register_forward_hook(lambda module, args, band: group.concatenate(band, 1, lengths))
