"""Finding diffusers' parameters in a file that has the original code's key names and fused layers."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping

from diffloom.io.slicing import Slice
from diffloom.runtime.stock import Network
from diffloom.weights.adapter_target import OriginalNames, Piece
from diffloom.weights.loose import Place

_DENOISER_PREFIX = re.compile(r"(?:model\.)?(?:diffusion_model\.)?")


def original_places(
    network: Network,
    keys: Collection[str],
    names_of: Callable[[Network], OriginalNames] = lambda network: {},
    renamed: Mapping[str, str] | None = None,
) -> dict[str, Place]:
    """Map each diffusers parameter name to its key, and its slice or shape, in a checkpoint with the original names.

    `names_of` gives the original names of the layers. `renamed` maps the original names of other parameters, which may
    be stored in another shape, to diffusers' names.
    """
    # The original code calls an RMS norm's weight its scale.
    stored = {re.sub(r"\.scale$", ".weight", _DENOISER_PREFIX.sub("", key, count=1)): key for key in keys}
    places: dict[str, Place] = {name: (stored[name], None) for name in network.state_dict() if name in stored}
    for original, name in (renamed or {}).items():
        if original in stored:
            places[name] = stored[original], network.get_parameter(name).shape
    for (original, pieces), parameter in itertools.product(names_of(network).items(), ("weight", "bias")):
        if key := stored.get(f"{original}.{parameter}"):
            start = 0
            for piece in pieces:
                stop = start + len(network.get_submodule(piece.layer).weight)
                middle = (start + stop) // 2
                rows = Slice(0, ((middle, stop), (start, middle)) if piece.swaps_halves else ((start, stop),))
                places[f"{piece.layer}.{parameter}"] = key, rows if len(pieces) > 1 or piece.swaps_halves else None
                start = stop
    return places


def renamed_layers(
    network: Network, ends: Mapping[str, str], lists: Mapping[str, tuple[str, Mapping[str, str]]]
) -> dict[str, tuple[Piece, ...]]:
    """Map each layer name in the model's original code to the diffusers layers that it stands for.

    A table maps an original name to the diffusers layers that it fuses, separated by spaces. `ends` is the table for
    the layers outside the blocks. `lists` maps each original list of blocks to diffusers' name and one block's table.
    """
    modules = dict(network.named_modules())
    table = dict(ends)
    for original, (own, layers) in lists.items():
        for index, (name, parts) in itertools.product(range(len(modules.get(own, ()))), layers.items()):
            table[f"{original}.{index}.{name}"] = " ".join(f"{own}.{index}.{part}" for part in parts.split())
    return {name: tuple(map(Piece, own.split())) for name, own in table.items() if own.split()[0] in modules}


def prefixed_places(
    prefixes: tuple[str, ...], renamed: Mapping[str, str], network: Network, keys: Collection[str]
) -> dict[str, Place]:
    """Map each parameter name to its key in a checkpoint whose keys differ only by a prefix and some renamed words.

    The first of `prefixes` that the file uses is removed. A file of the network alone may use none.
    """
    prefix = next((prefix for prefix in prefixes if any(key.startswith(prefix) for key in keys)), "")
    return {
        ".".join(renamed.get(word, word) for word in key.removeprefix(prefix).split(".")): (key, None)
        for key in keys
        if key.startswith(prefix)
    }
