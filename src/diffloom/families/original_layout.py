"""Finding diffusers' parameters in a file that has the original names and fused layers."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from diffloom.core.slicing import Slice
from diffloom.weights.adapters import OriginalNames
from diffloom.weights.loose import Place

_DENOISER = re.compile(r"(?:model\.)?(?:diffusion_model\.)?")


def denoiser_places(network: Any, names: OriginalNames, keys: Collection[str]) -> dict[str, Place]:
    # The original code calls an RMS norm's weight its scale.
    stored = {re.sub(r"norm\.scale$", "norm.weight", _DENOISER.sub("", key, count=1)): key for key in keys}
    places: dict[str, Place] = {name: (stored[name], None) for name in network.state_dict() if name in stored}
    for original, pieces in names.items():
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


def encoder_places(keys: Collection[str], prefixes: tuple[str, ...], renamed: Mapping[str, str]) -> dict[str, Place]:
    """From an encoder's own file, or from its part of a whole checkpoint."""
    prefix = next((each for each in prefixes if any(key.startswith(each) for key in keys)), "")
    places: dict[str, Place] = {}
    for key in (key for key in keys if key.startswith(prefix)):
        name = ".".join(renamed.get(word, word) for word in key.removeprefix(prefix).split("."))
        places[name] = key, None
    return places
