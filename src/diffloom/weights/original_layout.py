"""Finding diffusers' parameters in a file that has the original names and fused layers."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping

from diffloom.io.slicing import Slice
from diffloom.runtime.stock import Network
from diffloom.weights.adapter_target import OriginalNames, Piece
from diffloom.weights.loose import Place

_DENOISER = re.compile(r"(?:model\.)?(?:diffusion_model\.)?")


def original_places(
    network: Network,
    keys: Collection[str],
    names_of: Callable[[Network], OriginalNames] = lambda network: {},
    renamed: Mapping[str, str] | None = None,
) -> dict[str, Place]:
    """`renamed` has the parameters that are no layer's weight or bias. Those may be stored in another shape."""
    # The original code calls an RMS norm's weight its scale.
    stored = {re.sub(r"\.scale$", ".weight", _DENOISER.sub("", key, count=1)): key for key in keys}
    places: dict[str, Place] = {name: (stored[name], None) for name in network.state_dict() if name in stored}
    for original, name in (renamed or {}).items():
        places |= {name: (stored[original], network.get_parameter(name).shape)} if original in stored else {}
    for original, pieces in names_of(network).items():
        for leaf in (leaf for leaf in ("weight", "bias") if f"{original}.{leaf}" in stored):
            start = 0
            for piece in pieces:
                stop = start + len(network.get_submodule(piece.layer).weight)
                middle = (start + stop) // 2
                rows = Slice(0, ((middle, stop), (start, middle)) if piece.swaps_halves else ((start, stop),))
                places[f"{piece.layer}.{leaf}"] = (
                    stored[f"{original}.{leaf}"],
                    rows if len(pieces) > 1 or piece.swaps_halves else None,
                )
                start = stop
    return places


def renamed_layers(
    network: Network, ends: Mapping[str, str], lists: Mapping[str, tuple[str, Mapping[str, str]]]
) -> dict[str, tuple[Piece, ...]]:
    """Read tables of original names, each with the diffusers layers that it fuses, separated by spaces.

    `lists` has the original name of each list of blocks, with diffusers' name and the table for one block.
    """
    modules, table = dict(network.named_modules()), dict(ends)
    for original, (own, layers) in lists.items():
        for index, (name, parts) in itertools.product(range(len(modules.get(own, ()))), layers.items()):
            table[f"{original}.{index}.{name}"] = " ".join(f"{own}.{index}.{part}" for part in parts.split())
    return {name: tuple(map(Piece, own.split())) for name, own in table.items() if own.split()[0] in modules}


def prefixed_places(
    prefixes: tuple[str, ...], renamed: Mapping[str, str], network: Network, keys: Collection[str]
) -> dict[str, Place]:
    """Place the keys of a network's own file or its part of a checkpoint. `renamed` has the words that differ."""
    prefix = next((each for each in prefixes if any(key.startswith(each) for key in keys)), "")
    places: dict[str, Place] = {}
    for key in (key for key in keys if key.startswith(prefix)):
        name = ".".join(renamed.get(word, word) for word in key.removeprefix(prefix).split("."))
        places[name] = key, None
    return places
