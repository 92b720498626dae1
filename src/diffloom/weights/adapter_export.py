"""Writing adapters in diffusers' format or in kohya's.

In diffusers' format, alpha is multiplied into the matrices, since some of its readers ignore it elsewhere. kohya's has
the matrices as they were trained, since a trainer that continues from them scales them by its own alpha.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from diffloom.errors import InputError
from diffloom.io.storage import atomically
from diffloom.layers.adapters.base import Style, Update
from diffloom.layers.adapters.dora import Dora
from diffloom.loras.experts import EXPERT_KEY, EXPERTS
from diffloom.weights.adapter_target import AdaptedNetwork, Adapter, AdapterTarget, Piece
from diffloom.weights.alphas import ALPHA_SCALES_KEY, AlphaScales
from diffloom.weights.files import save_tensors

_SCALED_FACTORS = {
    "lora_B.weight": "lora_A.weight",
    "lora_up.weight": "lora_down.weight",
    "lokr_w1": "lokr_w2_a",
    "hada_w1_a": "hada_w1_b",
}
"""The key endings of the matrices that hold a layer's alpha / rank, each with the matrix that it is multiplied by."""
_LYCORIS_ARGUMENTS = {
    ".dora_scale": {"algo": "locon", "dora_wd": "True"},
    ".lokr_w1": {"algo": "lokr"},
    ".hada_w1_a": {"algo": "loha"},
}
"""The `network_args` with which kohya's scripts train each kind of LyCORIS adapter, by a key ending of that kind."""
_TOO_SMALL_FOR_FP16 = 2.0**-10
"""If a matrix's largest value is below this, most of its values lose precision in fp16."""


def write_tensors(path: Path, tensors: dict[str, Tensor], header: dict[str, str], dtype: torch.dtype) -> None:
    """Write an adapter's tensors atomically in `dtype`. Scalars, such as alphas, keep their own dtype."""
    if dtype == torch.float16:
        tensors = _balanced(tensors)
    stored = {key: tensor.to(dtype) if tensor.ndim else tensor for key, tensor in tensors.items()}
    if dtype == torch.float16 and (overflowed := [key for key, tensor in stored.items() if tensor.isinf().any()]):
        raise InputError(f"the LoRA's {overflowed[0]} is too large for fp16; use bf16 or fp32")
    with atomically(path) as partial:
        save_tensors(stored, partial, header)


def _balanced(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rescale a LoRA's pairs of matrices so that neither of a pair is too small for fp16.

    One is multiplied and the other divided by the same power of two, which keeps their product.
    """
    partners = {
        key: key.removesuffix(ending) + other_ending
        for key in tensors
        for ending, other_ending in _SCALED_FACTORS.items()
        if key.endswith(ending)
    }
    balanced = dict(tensors)
    for key, partner in partners.items():
        if partner in tensors and tensors[key].any() and tensors[partner].any():
            largest = tensors[key].abs().max()
            partner_largest = tensors[partner].abs().max()
            if min(largest, partner_largest) <= _TOO_SMALL_FOR_FP16:
                factor = 2.0 ** round(math.log2(partner_largest / largest) / 2)
                balanced |= {key: tensors[key] * factor, partner: tensors[partner] / factor}
    return balanced


def _written_name(network: AdaptedNetwork, weight: str) -> str:
    return network.spellings(weight.removesuffix(".weight"))[0]


def _tensors_of(layer: str, update: Update, style: Style) -> dict[str, Tensor]:
    try:
        # Fused layers share their tensors, which safetensors refuses, hence the copy.
        return {f"{layer}.{ending}": tensor.clone() for ending, tensor in update.tensors(style).items()}
    except InputError as error:
        raise InputError(
            f"the LoRA's change to {layer} cannot be exported: {error}; `diffloom merge` can add it to the model"
        ) from None


def write_diffusers(
    path: Path, adapter: Adapter, target: AdapterTarget, header: dict[str, str], dtype: torch.dtype = torch.float32
) -> None:
    """Write an adapter in the format that diffusers' `load_lora_weights` reads."""
    tensors = {}
    for component, updates in adapter.items():
        for weight, update in updates.items():
            layer = f"{component}.{_written_name(target.networks[component], weight)}"
            for key, tensor in _tensors_of(layer, update, "diffusers").items():
                # Without the suffix, stock diffusers drops a text encoder's DoRA magnitudes.
                needs_suffix = key.endswith("magnitude_vector") and component not in target.denoisers
                tensors[f"{key}.weight" if needs_suffix else key] = tensor
    write_tensors(path, tensors, _with_expert(header, adapter, target), dtype)


def _experts_in(adapter: Adapter, target: AdapterTarget) -> list[str]:
    """Return which of a model's two expert denoisers, `high` and `low` noise, an adapter changes.

    The list is empty for a model with one denoiser.
    """
    pairs = zip(EXPERTS, target.denoisers, strict=True) if len(target.denoisers) > 1 else ()
    return [expert for expert, component in pairs if component in adapter]


def _with_expert(header: dict[str, str], adapter: Adapter, target: AdapterTarget) -> dict[str, str]:
    """Return the safetensors metadata, naming the expert denoiser only if the adapter changes exactly one."""
    experts = _experts_in(adapter, target)
    header = {key: value for key, value in header.items() if key != EXPERT_KEY}
    return header | {EXPERT_KEY: experts[0]} if len(experts) == 1 else header


def kohya_files(path: Path, adapter: Adapter, target: AdapterTarget) -> list[Path]:
    """Return the paths that `write_kohya` writes.

    kohya's format cannot tell two experts apart, so each expert gets a file of its own, named as ComfyUI's are.
    """
    experts = _experts_in(adapter, target)
    return [path.with_stem(f"{path.stem}_{expert}_noise") for expert in experts] if len(experts) > 1 else [path]


def write_kohya(
    path: Path,
    adapter: Adapter,
    target: AdapterTarget,
    header: dict[str, str],
    dtype: torch.dtype = torch.float32,
    scales: AlphaScales | None = None,
) -> None:
    """Write an adapter in kohya's format. Without `scales`, each alpha equals its layer's rank."""
    paths = kohya_files(path, adapter, target)
    if len(paths) > 1:
        for expert_path, other_expert in zip(paths, reversed(target.denoisers), strict=True):
            for_expert = {component: updates for component, updates in adapter.items() if component != other_expert}
            write_kohya(expert_path, for_expert, target, header, dtype, scales)
        return
    tensors: dict[str, Tensor] = {}
    for component, updates in adapter.items():
        is_original = target.kohya_uses_original_names and component in target.denoisers
        for layer, weight, update in _kohya_layers(updates, target.networks[component], original_names=is_original):
            scale = scales.of(component, weight, target) if scales else 1.0
            tensors |= _with_alpha(_tensors_of(layer.replace(".", "_"), update, "kohya"), scale)
    header = {key: value for key, value in header.items() if key != ALPHA_SCALES_KEY}
    write_tensors(path, tensors, _with_expert(_with_network_keys(header, tensors), adapter, target), dtype)


def _with_alpha(tensors: dict[str, Tensor], scale: float) -> dict[str, Tensor]:
    """Move a scale out of one layer's matrices and into its alpha, if the layer has an alpha."""
    alphas = {key: tensor * scale for key, tensor in tensors.items() if key.endswith(".alpha")}
    matrices = {key: tensor / scale for key, tensor in tensors.items() if key.endswith(tuple(_SCALED_FACTORS))}
    return tensors | matrices | alphas if alphas else tensors


def _with_network_keys(header: Mapping[str, str], tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Add kohya's `ss_network_*` keys to a header, from which tools and users rebuild the trained network."""
    sizes: dict[str, Counter[tuple[int, float]]] = {"linear": Counter(), "conv": Counter()}
    for key, tensor in tensors.items():
        layer, _, ending = key.partition(".")
        if ending in ("lora_down.weight", "hada_w1_b", "lokr_w2_b"):
            kind = "conv" if tensor.shape[2:].numel() > 1 else "linear"
            sizes[kind][len(tensor), float(f"{tensors[f'{layer}.alpha']:.6g}")] += 1
    header = {"ss_network_module": "networks.lora", **header}
    arguments: dict[str, str] = {}
    if usual := sizes["linear"] or sizes["conv"]:
        rank, alpha = usual.most_common(1)[0][0]
        header |= {"ss_network_dim": str(rank), "ss_network_alpha": str(alpha)}
    if sizes["conv"]:
        rank, alpha = sizes["conv"].most_common(1)[0][0]
        arguments |= {"conv_dim": str(rank), "conv_alpha": str(alpha)}
    for ending, lycoris_arguments in _LYCORIS_ARGUMENTS.items():
        if any(key.endswith(ending) for key in tensors):
            header["ss_network_module"] = "lycoris.kohya"
            arguments |= lycoris_arguments
    return header | {"ss_network_args": json.dumps(arguments)} if arguments else header


def misread_by_a1111(adapter: Adapter) -> bool:
    """Return whether A1111 would apply an adapter wrongly.

    That is so for a DoRA with a magnitude for each output, since A1111 only knows one for each input.
    """
    return any(
        isinstance(update, Dora) and not update.dim for updates in adapter.values() for update in updates.values()
    )


def _kohya_layers(
    updates: Mapping[str, Update], network: AdaptedNetwork, *, original_names: bool
) -> Iterator[tuple[str, str, Update]]:
    """Yield each layer's name in a kohya file, the name of a weight that it changes, and its update.

    A LoKr cannot be fused, so where the original code fuses layers it keeps diffusers' names, as in LyCORIS.
    """
    remaining = dict(updates)
    can_fuse = all(update.stacks for update in updates.values())
    if original_names and (can_fuse or all(len(pieces) == 1 for pieces in network.original_names.values())):
        for name, pieces in network.original_names.items():
            weights = [f"{piece.layer}.weight" for piece in pieces]
            if adapted := [weight for weight in weights if weight in remaining]:
                found = [remaining.pop(weight, None) for weight in weights]
                yield network.prefixes[0] + name, adapted[0], _fused(name, pieces, found, network)
    prefix = "lycoris_" if original_names and not can_fuse else network.prefixes[0]
    for weight, update in remaining.items():
        yield prefix + _written_name(network, weight), weight, update


def _fused(name: str, pieces: Sequence[Piece], updates: Sequence[Update | None], network: AdaptedNetwork) -> Update:
    """Join the updates of separate diffusers layers into one update of the original fused layer."""
    row_counts = [network.shape_of([piece])[0] for piece in pieces]
    parts = [
        update.select(0, piece.rows(count)) if update and piece.swaps_halves else update
        for update, piece, count in zip(updates, pieces, row_counts, strict=True)
    ]
    leading = max(filter(None, parts), key=lambda update: update.needs_whole_weight)
    try:
        return leading if len(parts) == 1 else leading.stacked(parts, row_counts)
    except InputError as error:
        raise InputError.about(
            "the LoRA's change to {name} cannot be exported: {error}; use $format diffusers", name=name, error=error
        ) from None
