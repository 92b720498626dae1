"""Facts about a stock network that follow from its modules, and from what its class declares."""

from collections.abc import Callable, Iterator

from torch import nn

from diffloom.runtime.stock import Network


def repeated_blocks(network: Network) -> list[str]:
    """Return the paths of the repeated blocks of a diffusers or transformers network, none of them inside another.

    They are the children of each `ModuleList` that holds a class in `_repeated_blocks`, or else one in
    `_no_split_modules`, or else a module with attention. The lists come in the order in which the network created
    them, which need not be that in which it runs them.
    """
    repeated = _declared(network, "_repeated_blocks")
    unsplit = _declared(network, "_no_split_modules")
    return (
        list(_listed(network, lambda module: type(module).__name__ in repeated))
        or list(_listed(network, lambda module: type(module).__name__ in unsplit))
        or list(_listed(network, _has_attention))
    )


def _declared(network: Network, attribute: str) -> set[str]:
    """Return the names of the classes that a network, or any model inside it, lists under this attribute."""
    return {name for module in network.modules() for name in getattr(module, attribute, None) or ()}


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
