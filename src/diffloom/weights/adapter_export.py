"""Writing adapters. Alpha goes inside the matrices, since some readers ignore it elsewhere."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from diffloom.core.errors import InputError
from diffloom.core.storage import atomically
from diffloom.weights.adapters import AdaptedNetwork, Adapter, AdapterTarget, Piece
from diffloom.weights.files import save_tensors
from diffloom.weights.folding import LowRank


def _written_name(network: AdaptedNetwork, weight: str) -> str:
    return network.spellings(weight.removesuffix(".weight"))[0]


def low_rank(adapter: Adapter) -> dict[str, dict[str, LowRank]]:
    for weight in (
        key for updates in adapter.values() for key, each in updates.items() if not isinstance(each, LowRank)
    ):
        raise InputError(f"the change to {weight} is no LoRA or DoRA; `diffloom merge` can add it to the model instead")
    return adapter  # type: ignore[return-value]


def _kernel(update: LowRank) -> tuple[int, ...]:
    return (1,) * (update.down.ndim - 2)


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    with atomically(path) as partial:
        save_tensors({key: tensor.clone() for key, tensor in tensors.items()}, partial)  # Fused layers share theirs.


def write_diffusers(path: Path, adapter: Adapter, target: AdapterTarget) -> None:
    tensors = {}
    for component, updates in low_rank(adapter).items():
        for weight, update in updates.items():
            layer, kernel = f"{component}.{_written_name(target.networks[component], weight)}", _kernel(update)
            tensors[f"{layer}.lora_A.weight"] = update.down
            tensors[f"{layer}.lora_B.weight"] = update.up.reshape(*update.up.shape, *kernel)
            if update.magnitude is not None:
                if update.magnitude_dim:
                    raise InputError(f"{layer} has DoRA magnitudes by input, which diffusers' format cannot hold")
                magnitude = update.magnitude.reshape(1, -1, *kernel) if kernel else update.magnitude
                # Without the suffix, stock diffusers drops a text encoder's magnitudes.
                suffix = ".weight" * (component != target.denoiser)
                tensors[f"{layer}.lora_magnitude_vector{suffix}"] = magnitude
    _save(tensors, path)


def write_kohya(path: Path, adapter: Adapter, target: AdapterTarget) -> None:
    tensors = {}
    for layer, update in _kohya_layers(adapter, target):
        layer, kernel = layer.replace(".", "_"), _kernel(update)
        tensors[f"{layer}.lora_down.weight"] = update.down
        tensors[f"{layer}.lora_up.weight"] = update.up.reshape(*update.up.shape, *kernel)
        tensors[f"{layer}.alpha"] = torch.tensor(float(len(update.down)))
        if update.magnitude is not None:
            shape = (1, -1) if update.magnitude_dim else (-1, 1)
            tensors[f"{layer}.dora_scale"] = update.magnitude.reshape(*shape, *kernel)
    _save(tensors, path)


def _kohya_layers(adapter: Adapter, target: AdapterTarget) -> Iterator[tuple[str, LowRank]]:
    for component, updates in low_rank(adapter).items():
        network, left = target.networks[component], dict(updates)
        if target.kohya_uses_original_names:
            for name, pieces in network.original_names.items():
                if present := {f"{piece.layer}.weight" for piece in pieces} & left.keys():
                    yield network.prefixes[0] + name, _fused(name, pieces, updates, network)
                    for weight in present:
                        del left[weight]
        yield from ((network.prefixes[0] + _written_name(network, weight), update) for weight, update in left.items())


def _fused(name: str, pieces: Sequence[Piece], updates: Mapping[str, LowRank], network: AdaptedNetwork) -> LowRank:
    """One update for stacked layers. Unless they share `down`, `up` is block-diagonal and the ranks add up."""
    counts = [network.shapes[f"{piece.layer}.weight"][0] for piece in pieces]
    found = [updates.get(f"{piece.layer}.weight") for piece in pieces]
    parts = [
        part and part.select(0, piece.rows(count)) for part, piece, count in zip(found, pieces, counts, strict=True)
    ]
    present = [part for part in parts if part]
    first, magnitudes = present[0], [part.magnitude for part in present if part.magnitude is not None]
    if len(pieces) == 1:
        return first
    if magnitudes and (len(magnitudes) < len(pieces) or first.magnitude_dim):
        raise InputError(f"kohya's format fuses {name}, but this DoRA covers only part of it; use --format diffusers")
    is_shared = all(part.down.equal(first.down) for part in present)
    ups = [
        part.up if part else torch.zeros(count, len(first.down) * is_shared)
        for part, count in zip(parts, counts, strict=True)
    ]
    return LowRank(
        first.down if is_shared else torch.cat([part.down for part in present]),
        torch.cat(ups) if is_shared else torch.block_diag(*ups),
        magnitude=torch.cat(magnitudes) if magnitudes else None,
    )
