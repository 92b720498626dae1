"""What the flow transformers with joint attention have in common: FLUX.1 and all that came after it."""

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
from diffloom.runtime.interface import DenoiserInterface, Inputs, LatentSpace
from diffloom.runtime.stock import Config, Network
from diffloom.spec import Condition, Flow, Parallelism
from diffloom.spec.model import fixed_shift
from diffloom.spec.parts.attention import QKV
from diffloom.split.stages import Block
from diffloom.split.tensor import TensorSharder, scaled

PATCH = 2
ATTENTION_LAYERS = *QKV, "to_out.0", *TEXT_QKV, "to_add_out"
TOKEN_INTERFACE = functools.partial(
    DenoiserInterface, "hidden_states", "timestep", "encoder_hidden_states", Transformer2DModelOutput, branches="calls"
)


def _shift_by_size(scheduler: Config, latents: torch.Size) -> float:
    from diffusers.pipelines.flux.pipeline_flux import calculate_shift

    if not scheduler.get("use_dynamic_shifting"):
        return fixed_shift(scheduler, latents)
    names = "base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift"
    line = [scheduler[name] for name in names if name in scheduler]
    return math.exp(calculate_shift(latents[-2:].numel() // PATCH**2, *line))


FLOW = Flow(shift=_shift_by_size, shifts_by_size=True)


def patched_latents(channels: int, factor: int, temporal_factor: int | None = None) -> LatentSpace:
    return LatentSpace(channels, factor, PATCH * factor, PATCH * factor, 128 * factor, temporal_factor)


def as_latents(sample: Tensor, rows: int, columns: int) -> Tensor:
    return from_tokens(sample, sample.new_empty(0, 0, rows, columns)) if sample.ndim == 3 else sample


def read_together(module: Network) -> list[tuple[str, ...]]:
    return [names for names in (QKV, TEXT_QKV) if getattr(module, names[0], None) is not None]


def joint_blocks(denoiser: Network) -> list[Block]:
    # A double block has twice the weights of a single one, but each token meets only half of them.
    lists = "transformer_blocks", "single_transformer_blocks"
    return [Block(f"{name}.{i}", 1, unchanged) for name in lists for i in range(len(getattr(denoiser, name, ())))]


def joint_parallelism(
    text_tokens: int, blocks: Callable[[Network], list[Block]] = joint_blocks, **fields: Any
) -> Parallelism:
    """`text_tokens` is how many the denoiser gets. Where that follows the prompt, it is for a long one."""

    def traffic(denoiser: Network, grid: Sequence[int], ranks: int) -> tuple[float, int]:
        """In each block, queries, keys and values go out, and the result comes back."""
        config, count = denoiser.config, len(blocks(denoiser))
        width = config.get("dim") or config.num_attention_heads * config.attention_head_dim
        return 4 * count * (math.prod(grid) + text_tokens) * width * (ranks - 1) / ranks, 2 * count

    usual: dict[str, Any] = {
        "most_heads": lambda denoiser: denoiser.config.num_attention_heads,
        "prediction_width": lambda denoiser: denoiser.proj_out.out_features,
    }
    return Parallelism(sequence_by="tokens", sequence_traffic=traffic, **usual | fields)


def unchanged(block: Network, *args: object, **kwargs: object) -> Any:
    """A block's tokens as it returns them: joined, or the text's and then the image's."""
    if args:
        return args[0]
    text, image = kwargs.get("encoder_hidden_states"), kwargs["hidden_states"]
    return image if text is None else (text, image)


def with_reference(noisy: Tensor, condition: Condition) -> list[Tensor]:
    return [noisy, condition["reference"]] if "reference" in condition else [noisy]


def as_tokens(images: Iterable[Tensor], patch: int = PATCH) -> Tensor:
    """Turn latents of [rows, channels, height, width] into tokens, one image's after the other's."""
    return torch.cat([F.pixel_unshuffle(each, patch).flatten(2).mT for each in images], 1)


def from_tokens(tokens: Tensor, like: Tensor, patch: int = PATCH) -> Tensor:
    """Return the latents of the first image among the tokens."""
    rows, columns = (side // patch for side in like.shape[2:])
    return F.pixel_shuffle(tokens[:, : rows * columns].mT.unflatten(2, (rows, columns)), patch)


def positions(frame: int, latents: Tensor, patch: int = PATCH) -> Tensor:
    """Each token's frame, row and column."""
    grid = (torch.arange(side // patch) for side in latents.shape[2:])
    return upload(torch.cartesian_prod(torch.tensor([frame]), *grid).float(), latents.device)


def divide_joint_attention(sharder: TensorSharder, attention: Network) -> None:
    """Divide attention by heads. A single block's has no text layers, and may leave its output layer to the block."""
    heads = sharder.group.share(attention.heads)
    channels = scaled(heads, attention.to_q.out_features // attention.heads)
    for layer in filter(None, (getattr(attention, name, None) for name in (*QKV, *TEXT_QKV))):
        sharder.column_parallel(layer, channels)
    for layer in filter(None, (*getattr(attention, "to_out", [])[:1], getattr(attention, "to_add_out", None))):
        sharder.row_parallel(layer, channels)
    attention.heads = len(heads)


def without_padding(inputs: Inputs, mask_name: str) -> Inputs:
    """Each row's text tokens, moved to the front. If all rows have as many, attention needs no mask and is faster.

    The mask is read on the host, once in a pipeline call. Any part of it that follows the text is dropped.
    """
    if (mask := inputs.get(mask_name)) is None or torch.compiler.is_compiling():
        return inputs
    call, text = calls.current() or calls.Call(), inputs["encoder_hidden_states"]
    places, new_mask = call.get_or_compute(without_padding, mask, lambda: _unpadded(mask[:, : text.shape[1]]))
    kept = text.flatten(0, 1).index_select(0, places).unflatten(0, (len(text), -1))
    return inputs | {"encoder_hidden_states": kept, mask_name: new_mask}


def _unpadded(mask: Tensor) -> Sequence[Any]:
    is_token = mask.cpu().bool()
    order = is_token.logical_not().argsort(dim=1, stable=True)[:, : max(1, int(is_token.sum(1).max()))]
    left, places = is_token.gather(1, order), order + mask.shape[1] * torch.arange(len(mask))[:, None]
    return upload(places.flatten(), mask.device), None if left.all() else upload(left, mask.device)
