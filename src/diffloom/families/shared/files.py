"""Helpers for a family's single files: recognising them by their keys, and translating their layers' names."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import diffusers

from diffloom.spec import Config, Network, OriginalNames, Place, Shapes
from diffloom.weights.adapter_target import Piece
from diffloom.weights.original_layout import original_places, renamed_layers


def has_key(pattern: str, keys: Collection[str]) -> bool:
    """Return whether the regular expression is found in any of a file's keys."""
    return any(re.search(pattern, key) for key in keys)


def last_dim(pattern: str, shapes: Shapes) -> int | None:
    """Return the last dimension of the first tensor in whose key the regular expression is found, or None."""
    return next((shape[-1] for key, shape in shapes.items() if re.search(pattern, key)), None)


def count_blocks(keys: Collection[str], prefix: str) -> int:
    """Count the blocks in a file, from its keys of the form `prefix.N.`."""
    return len({key.split(".")[1] for key in keys if key.startswith(f"{prefix}.")})


def config_like(class_name: str, other: Config, **changes: object) -> dict[str, object]:
    """Return a config for a diffusers class, with every value of another network's config that the class accepts."""
    accepted = inspect.signature(getattr(diffusers, class_name).__init__).parameters
    return {key: value for key, value in other.items() if key in accepted} | changes | {"_class_name": class_name}


@dataclass(frozen=True, kw_only=True)
class NameTable:
    """The diffusers name for each layer's name in a denoiser's original code, which kohya and ComfyUI also use.

    A fused layer maps to several names, separated by spaces. Layers that a network lacks are left out.
    """

    layers: Mapping[str, str]
    """The names of the layers outside the blocks."""
    blocks: Mapping[str, tuple[str, Mapping[str, str]]]
    """For each list of blocks, diffusers' name of the list and the names of the layers within one block."""
    swapped: Mapping[str, str] = field(default_factory=dict)
    """The names of the modulation layers whose shift and scale diffusers stores in the opposite order."""
    parameters: Callable[[Network], Mapping[str, str]] = lambda network: {}
    """`(network)`: Return the names of the parameters that are not a layer's weight or bias."""

    def original_names(self, network: Network) -> OriginalNames:
        """Map the original names to the network's layers and parameters, for `AdaptedSpec.original_names`."""
        modules = dict(network.named_modules())
        return {
            **renamed_layers(network, self.layers, self.blocks),
            **{original: (Piece(own, swaps_halves=True),) for original, own in self.swapped.items() if own in modules},
            **{original: (Piece(own),) for original, own in self.parameters(network).items()},
        }

    def places(self, network: Network, keys: Collection[str]) -> dict[str, Place]:
        """Map each of the network's parameters to its key in a checkpoint that uses the original code's names.

        This implements `ComponentSpec.places`.
        """
        return original_places(network, keys, self.original_names, self.parameters(network))
