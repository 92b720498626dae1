"""Writing adapters. Alpha goes inside the matrices, since some readers ignore it elsewhere."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from diffloom.errors import InputError
from diffloom.io.storage import atomically
from diffloom.weights.adapters import AdaptedNetwork, Adapter, AdapterTarget, Piece
from diffloom.weights.files import save_tensors
from diffloom.weights.folding import FullRank, LowRank, kronecker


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


def _save(tensors: dict[str, Tensor], path: Path, header: dict[str, str]) -> None:
    with atomically(path) as partial:  # Fused layers share their tensors.
        save_tensors({key: tensor.clone() for key, tensor in tensors.items()}, partial, header)


def _kronecker_tensors(adapter: Adapter, name_of: Callable[[str, str], str], *, has_alpha: bool) -> dict[str, Tensor]:
    """Empty unless the adapter is a plain LoKr throughout."""
    tensors: dict[str, Tensor] = {}
    for component, updates in adapter.items():
        for weight, update in updates.items():
            is_lokr = isinstance(update, FullRank) and update.product is kronecker and not update.selections
            if not is_lokr or update.magnitude is not None:
                return {}
            assert isinstance(update, FullRank)
            first, *second = update.factors
            if len(second) == 1:
                parts = {"lokr_w2": second[0].reshape(len(second[0]), -1, *update.shape[2:])}
            else:
                parts = {"lokr_w2_a": second[0], "lokr_w2_b": second[1]}
                parts |= {"alpha": torch.tensor(float(len(second[1])))} if has_alpha else {}
            tensors |= {
                f"{name_of(component, weight)}.{role}": each for role, each in ({"lokr_w1": first} | parts).items()
            }
    return tensors


def write_diffusers(path: Path, adapter: Adapter, target: AdapterTarget, header: dict[str, str]) -> None:
    def name_of(component: str, weight: str) -> str:
        return f"{component}.{_written_name(target.networks[component], weight)}"

    if tensors := _kronecker_tensors(adapter, name_of, has_alpha=False):
        return _save(tensors, path, header)
    for component, updates in low_rank(adapter).items():
        for weight, update in updates.items():
            layer, kernel = name_of(component, weight), _kernel(update)
            tensors[f"{layer}.lora_A.weight"] = update.down
            tensors[f"{layer}.lora_B.weight"] = update.up.reshape(*update.up.shape, *kernel)
            if update.magnitude is not None:
                if update.magnitude_dim:
                    raise InputError(f"{layer} has DoRA magnitudes by input, which diffusers' format cannot hold")
                magnitude = update.magnitude.reshape(1, -1, *kernel) if kernel else update.magnitude
                # Without the suffix, stock diffusers drops a text encoder's magnitudes.
                suffix = ".weight" * (component != target.denoiser)
                tensors[f"{layer}.lora_magnitude_vector{suffix}"] = magnitude
    return _save(tensors, path, header)


def write_kohya(path: Path, adapter: Adapter, target: AdapterTarget, header: dict[str, str]) -> None:
    def name_of(component: str, weight: str) -> str:
        """A LoKr cannot be fused, so where the original fuses layers it keeps diffusers', as LyCORIS does."""
        network, layer = target.networks[component], weight.removesuffix(".weight")
        if not (target.kohya_uses_original_names and component == target.denoiser):
            return (network.prefixes[0] + _written_name(network, weight)).replace(".", "_")
        name = network.prefixes[0] + originals[layer] if layer in originals else f"lycoris_{layer}"
        return name.replace(".", "_")

    names = target.networks[target.denoiser].original_names
    is_fused = any(len(pieces) > 1 for pieces in names.values())
    originals = {} if is_fused else {pieces[0].layer: name for name, pieces in names.items()}

    if tensors := _kronecker_tensors(adapter, name_of, has_alpha=True):
        return _save(tensors, path, header)
    for layer, update in _kohya_layers(adapter, target):
        layer, kernel = layer.replace(".", "_"), _kernel(update)
        tensors[f"{layer}.lora_down.weight"] = update.down
        tensors[f"{layer}.lora_up.weight"] = update.up.reshape(*update.up.shape, *kernel)
        tensors[f"{layer}.alpha"] = torch.tensor(float(len(update.down)))
        if update.magnitude is not None:
            shape = (1, -1) if update.magnitude_dim else (-1, 1)
            tensors[f"{layer}.dora_scale"] = update.magnitude.reshape(*shape, *kernel)
    return _save(tensors, path, header)


def misread_by_a1111(adapter: Adapter) -> bool:
    """Return whether it is a DoRA with a magnitude for each output. A1111 only knows one for each input."""
    return any(
        each.magnitude is not None and not each.magnitude_dim for own in adapter.values() for each in own.values()
    )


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
