"""What the flow transformers since FLUX.1 share: packing latents into tokens, their blocks, and splitting them."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from diffloom.device.streams import upload
from diffloom.families.shared.joint_attention import TEXT_QKV
from diffloom.runtime import calls
from diffloom.spec import (
    Block,
    Condition,
    Config,
    DenoiserInterface,
    Flow,
    Inputs,
    LatentSpace,
    Network,
    Parallelism,
    TensorSharder,
)
from diffloom.spec.model import fixed_shift
from diffloom.spec.parts.attention import QKV
from diffloom.split.tensor import scaled

PATCH = 2
"""The side of the square of latents that one token holds."""
ATTENTION_LAYERS = *QKV, "to_out.0", *TEXT_QKV, "to_add_out"
transformer_interface = functools.partial(
    DenoiserInterface, "hidden_states", "timestep", "encoder_hidden_states", Transformer2DModelOutput, branches="calls"
)
"""Build the `DenoiserInterface` of a transformer whose arguments have diffusers' usual names."""


def _shift_by_size(scheduler: Config, latents: torch.Size) -> float:
    """Return the shift that FLUX.1's pipeline computes from the number of image tokens."""
    from diffusers.pipelines.flux.pipeline_flux import calculate_shift

    if not scheduler.get("use_dynamic_shifting"):
        return fixed_shift(scheduler, latents)
    names = "base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift"
    settings = [scheduler[name] for name in names if name in scheduler]
    return math.exp(calculate_shift(latents[-2:].numel() // PATCH**2, *settings))


FLOW = Flow(shift=_shift_by_size, shifts_by_size=True)


def patched_latents(channels: int, factor: int, temporal_factor: int | None = None) -> LatentSpace:
    """Return the latent space of a model that packs 2×2 latents into a token, and was trained on 128×128 latents."""
    stride = PATCH * factor
    return LatentSpace(
        channels, factor, stride=stride, multiple=stride, native_side=128 * factor, temporal_factor=temporal_factor
    )


def with_reference(noisy: Tensor, condition: Condition) -> list[Tensor]:
    """Return the noisy latents, followed by those of the image to edit if the condition has one."""
    return [noisy, condition["reference"]] if "reference" in condition else [noisy]


def pack_latents(images: Iterable[Tensor]) -> Tensor:
    """Pack latents of [batch, channels, height, width] into one sequence of tokens, one image after the other."""
    return torch.cat([F.pixel_unshuffle(latents, PATCH).flatten(2).mT for latents in images], 1)


def unpack_latents(tokens: Tensor, height: int, width: int) -> Tensor:
    """Return the latents of the first image in a sequence of tokens. Latents that are not packed pass unchanged."""
    if tokens.ndim != 3:
        return tokens
    grid = height // PATCH, width // PATCH
    return F.pixel_shuffle(tokens[:, : math.prod(grid)].mT.unflatten(2, grid), PATCH)


def positions(frame: int, latents: Tensor) -> Tensor:
    """Return the frame, row and column of each of an image's tokens, for the rotary embedding."""
    grid = (torch.arange(side // PATCH) for side in latents.shape[2:])
    return upload(torch.cartesian_prod(torch.tensor([frame]), *grid).float(), latents.device)


def blank_token_call(
    config: Any, batch_size: int, height: int, width: int, text_tokens: int, position_axes: int, **conditions: Any
) -> Inputs:
    """Return dummy all-zero arguments for a transformer that takes tokens and position ids as FLUX.1 does."""
    image_tokens = height * width // PATCH**2
    return {
        "hidden_states": torch.zeros(batch_size, image_tokens, config.in_channels),
        "encoder_hidden_states": torch.zeros(batch_size, text_tokens, config.joint_attention_dim),
        **conditions,
        "img_ids": torch.zeros(image_tokens, position_axes),
        "txt_ids": torch.zeros(text_tokens, position_axes),
    }


def read_together(module: Network) -> list[tuple[str, ...]]:
    """List a joint attention's Q, K and V layers for the image, and those for the text if it has them."""
    return [names for names in (QKV, TEXT_QKV) if getattr(module, names[0], None) is not None]


def transformer_blocks(denoiser: Network) -> list[Block]:
    """List the blocks of a transformer that keeps them under diffusers' usual names."""
    # All cost the same: a double block has twice the weights of a single one, but each token meets only half of them.
    return [
        Block(f"{name}.{index}", 1, input_tokens)
        for name in ("blocks", "transformer_blocks", "single_transformer_blocks")
        for index in range(len(getattr(denoiser, name, ())))
    ]


def input_tokens(block: Network, *args: object, **kwargs: object) -> Any:
    """Return a block's input hidden states, arranged like its output: one tensor, or a (text, image) pair."""
    if args:
        return args[0]
    if kwargs.get("encoder_hidden_states") is None:
        return kwargs["hidden_states"]
    return kwargs["encoder_hidden_states"], kwargs["hidden_states"]


def token_parallelism(
    text_tokens: int, blocks: Callable[[Network], list[Block]] = transformer_blocks, **fields: Any
) -> Parallelism:
    """Describe how to run a transformer on several devices, with its tokens divided for sequence parallelism.

    `text_tokens` is the number of text tokens in its self-attention. If that varies, give it for a long prompt.
    """

    def traffic(denoiser: Network, grid: Sequence[int], ranks: int) -> tuple[float, int]:
        # In each block, the queries, keys and values go out in one exchange, and the result comes back in another.
        count = len(blocks(denoiser))
        width = denoiser.config.get("dim") or denoiser.config.num_attention_heads * denoiser.config.attention_head_dim
        return 4 * count * (math.prod(grid) + text_tokens) * width * (ranks - 1) / ranks, 2 * count

    defaults: dict[str, Any] = {
        "most_heads": lambda denoiser: denoiser.config.num_attention_heads,
        "prediction_width": lambda denoiser: denoiser.proj_out.out_features,
    }
    return Parallelism(sequence_by="tokens", sequence_traffic=traffic, **defaults | fields)


def divide_joint_attention(sharder: TensorSharder, attention: Network) -> None:
    """Apply tensor parallelism to a joint attention, by heads. A single block's may lack the text and output layers."""
    heads = sharder.group.share(attention.heads)
    channels = scaled(heads, attention.to_q.out_features // attention.heads)
    for layer in filter(None, (getattr(attention, name, None) for name in (*QKV, *TEXT_QKV))):
        sharder.column_parallel(layer, channels)
    for layer in filter(None, (*getattr(attention, "to_out", [])[:1], getattr(attention, "to_add_out", None))):
        sharder.row_parallel(layer, channels)
    attention.heads = len(heads)


def layers_named(*patterns: str) -> Callable[[Network], list[Network]]:
    """Return a function that lists a denoiser's layers at these paths, in which `*` stands for each block's number."""
    paths = [pattern.split(".*.") for pattern in patterns]
    return lambda denoiser: [block.get_submodule(layer) for name, layer in paths for block in getattr(denoiser, name)]


def replace_class(network: Network, stock: type, subclass: type) -> None:
    """Turn every module of exactly the `stock` class within a network into an instance of the subclass."""
    for module in network.modules():
        if type(module) is stock:
            module.__class__ = subclass


def without_padding(inputs: Inputs, mask_name: str) -> Inputs:
    """Return a denoiser's arguments with the text's padding dropped, as far as the batch's longest prompt allows.

    If all prompts then have one length, the mask becomes None, and attention is faster. The mask is copied to the CPU
    once for each pipeline call. Any part of it that follows the text is dropped.
    """
    if (mask := inputs.get(mask_name)) is None or torch.compiler.is_compiling():
        return inputs
    text = inputs["encoder_hidden_states"]
    call = calls.current() or calls.Call()
    indices, new_mask = call.get_or_compute(without_padding, mask, lambda: _unpadded(mask[:, : text.shape[1]]))
    kept = text.flatten(0, 1).index_select(0, indices).unflatten(0, (len(text), -1))
    return inputs | {"encoder_hidden_states": kept, mask_name: new_mask}


def _unpadded(mask: Tensor) -> Sequence[Any]:
    """Return the indices of the text tokens that remain after dropping padding, and their new attention mask.

    The indices are into the flattened batch. The mask is None if it would hide nothing.
    """
    is_token = mask.cpu().bool()
    order = is_token.logical_not().argsort(dim=1, stable=True)[:, : max(1, int(is_token.sum(1).max()))]
    new_mask = is_token.gather(1, order)
    indices = order + mask.shape[1] * torch.arange(len(mask))[:, None]
    return upload(indices.flatten(), mask.device), None if new_mask.all() else upload(new_mask, mask.device)
