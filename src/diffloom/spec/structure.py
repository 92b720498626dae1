"""Facts about a stock network that follow from its modules, and from what its class declares."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import nn

from diffloom.runtime.interface import DenoiserInterface
from diffloom.runtime.stock import Network
from diffloom.split.stages import Block

QKV = "to_q", "to_k", "to_v"
KV = "to_k", "to_v"
TEXT_QKV = "add_q_proj", "add_k_proj", "add_v_proj"
_ARGUMENTS = {
    "embeddings": ("pooled_projections", "timestep_cond", "encoder_hidden_states_image"),
    "exact": (
        "encoder_hidden_states_mask",
        "encoder_attention_mask",
        "attention_mask",
        "guidance",
        "class_labels",
        "additional_t_cond",
        "added_cond_kwargs",
        "cross_attention_kwargs",
        "joint_attention_kwargs",
    ),
    "control": (
        "controlnet_block_samples",
        "controlnet_single_block_samples",
        "down_block_additional_residuals",
        "mid_block_additional_residual",
        "down_intrablock_additional_residuals",
    ),
    "listed": ("img_shapes",),
}
"""For each kind of argument in a `DenoiserInterface`, the names that diffusers' denoisers give to such arguments."""


def interface_of(cls: Any, **fields: Any) -> DenoiserInterface:
    """Return the interface of a denoiser class, from the names of its `forward`'s arguments. `fields` override it.

    An argument whose name is not one of diffusers' usual ones counts as the same for the whole batch.
    """
    _, latents, *others = inspect.signature(cls.forward).parameters
    derived: dict[str, Any] = {
        "latents": latents,
        "time": "timestep",
        "text": "encoder_hidden_states",
        "output": Transformer2DModelOutput,
        **{kind: tuple(name for name in names if name in others) for kind, names in _ARGUMENTS.items()},
    }
    interface = DenoiserInterface(**derived | fields)
    for kind, name in {"time": interface.time, "text": interface.text}.items():
        if name not in others:
            raise ValueError(f"{cls.__name__}.forward takes no {name}; name its argument for the {kind} with {kind}=")
    return interface


def repeated_blocks(network: Network) -> list[str]:
    """Return the paths of the repeated blocks of a diffusers or transformers network, none of them inside another.

    They are the children of each `ModuleList` that holds a class in `_repeated_blocks`, or else one in
    `_no_split_modules`, or else a module with attention. The lists come in the order in which the network created
    them, which need not be that in which it runs them.
    """
    return (
        _declared_blocks(network, "_repeated_blocks")
        or _declared_blocks(network, "_no_split_modules")
        or attending_blocks(network)
    )


def attending_blocks(network: Network) -> list[str]:
    """Return the paths of all blocks that have attention, including any that only refine the text."""
    return list(_listed(network, _has_attention))


def _declared_blocks(network: Network, attribute: str) -> list[str]:
    """Return the paths of the blocks whose classes a network, or any model inside it, lists under this attribute."""
    classes = {type(module) for module in _without_repeats(network)}
    names = {name for cls in classes for name in getattr(cls, attribute, None) or ()}
    declared = {cls for cls in classes if any(base.__name__ in names for base in cls.__mro__)}
    return list(_listed(network, lambda module: type(module) in declared))


def _without_repeats(module: Network) -> Iterator[Network]:
    """Yield a module and those within it, but only one child of each class in a list. That is far faster than all."""
    yield module
    children = list(module.children())
    if isinstance(module, nn.ModuleList):
        children = list({type(child): child for child in children}.values())
    for child in children:
        yield from _without_repeats(child)


def _has_attention(block: nn.Module) -> bool:
    names = (type(module).__name__ for module in block.modules())
    return not isinstance(block, nn.ModuleList) and any("Attention" in name or "Attn" in name for name in names)


def _listed(module: nn.Module, is_block: Callable[[nn.Module], bool], prefix: str = "") -> Iterator[str]:
    """Yield the paths of the children of each outermost `ModuleList` that holds a block."""
    holds_blocks = isinstance(module, nn.ModuleList) and any(map(is_block, module.children()))
    for name, child in module.named_children():
        if holds_blocks:
            yield prefix + name
        else:
            yield from _listed(child, is_block, f"{prefix}{name}.")


def transformer_blocks(denoiser: Network) -> list[Block]:
    """List the blocks in a transformer's own lists, in the order in which it created them.

    Blocks that lie deeper, such as those of a text refiner, count as part of the embeddings.
    """
    # All cost the same: a double block has twice the weights of a single one, but each token meets only half of them.
    return [Block(path, 1, input_tokens) for path in repeated_blocks(denoiser) if path.count(".") == 1]


def input_tokens(block: Network, *args: object, **kwargs: object) -> Any:
    """Return a block's input hidden states, arranged like its output: one tensor, or a (text, image) pair."""
    if args:
        return args[0]
    if kwargs.get("encoder_hidden_states") is None:
        return kwargs["hidden_states"]
    return kwargs["encoder_hidden_states"], kwargs["hidden_states"]


def is_attention(module: Network) -> bool:
    """Return whether a module is one of diffusers' attentions, all of which take a processor."""
    return hasattr(type(module), "set_processor")


def is_cross_attention(module: Network) -> bool:
    return getattr(module, "is_cross_attention", False)


def attentions(network: Network) -> list[Network]:
    """List the attention modules within a network."""
    return list(filter(is_attention, network.modules()))


def most_heads(denoiser: Network) -> int:
    """Return the largest number of heads in a denoiser's attentions. One block of a class stands for its whole list."""
    found = filter(is_attention, _without_repeats(denoiser))
    return max((getattr(attention, "heads", None) or attention.num_heads for attention in found), default=1)


def read_together(module: Network) -> list[tuple[str, ...]]:
    """List the groups of an attention's layers that read the same input. Any other module has none."""
    if is_cross_attention(module):
        return [KV]
    own = (*QKV, "to_gate") if getattr(module, "to_gate", None) is not None else QKV
    return [names for names in (own, TEXT_QKV) if getattr(module, names[0], None) is not None]


def text_projections(denoiser: Network) -> list[Network]:
    """List the key and value layers of a denoiser's cross-attentions, whose outputs depend only on the text."""
    return [getattr(attention, name) for attention in filter(is_cross_attention, denoiser.modules()) for name in KV]


def token_traffic(
    text_tokens: int, blocks: Callable[[Network], list[Block]], denoiser: Network, grid: Sequence[int], ranks: int
) -> tuple[float, int]:
    """Return how many elements a sequence split by tokens sends for one image, and in how many rounds."""
    # In each block, the queries, keys and values go out in one exchange, and the result comes back in another.
    count = len(blocks(denoiser))
    width = denoiser.config.get("dim") or denoiser.config.num_attention_heads * denoiser.config.attention_head_dim
    return 4 * count * (math.prod(grid) + text_tokens) * width * (ranks - 1) / ranks, 2 * count
