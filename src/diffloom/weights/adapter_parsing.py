"""Turning an adapter's tensors into updates of a model's parameters, scaled by their alphas."""

import itertools
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffloom.errors import InputError, some_of
from diffloom.io.logs import log
from diffloom.io.storage import read_json
from diffloom.layers.adapters import rank_of, updates_of
from diffloom.layers.adapters.dora import scales_inputs
from diffloom.weights.adapter_keys import KeyLayout
from diffloom.weights.adapter_target import Adapter, AdapterTarget
from diffloom.weights.training_record import refusing_damaged_header


def parse_adapter(
    path: str,
    tensors: Mapping[str, Tensor],
    settings: Mapping[str, object],
    target: AdapterTarget,
    strength: float = 1.0,
) -> Adapter:
    """Convert an adapter's state dict, in any tool's format, to updates of the model's parameters.

    `settings` is peft's config, in which diffusers puts a component's name before each key. `path` is for messages.
    """
    layout = KeyLayout(path, {key: tuple(tensor.shape) for key, tensor in tensors.items()}, target)
    settings = {key if "." in key else f"{target.denoisers[0]}.{key}": value for key, value in settings.items()}
    adapter: Adapter = defaultdict(dict)
    for layer, (component, pieces) in layout.matches.items():
        parts = {role: tensors[key].detach().to("cpu", torch.float32) for role, key in layout.keys[layer].items()}
        rank = rank_of(parts)
        if not all(tensor.isfinite().all() for role, tensor in parts.items() if role != "alpha" or rank):
            raise InputError(
                f"the LoRA {path} has values that are not finite in {layer}; its training diverged, "
                "so use an earlier step"
            )
        if rank and "alpha" in parts:
            scale = float(parts["alpha"].mean()) / rank
        else:
            scale = _peft_scale(settings, component, pieces[0].layer, rank)

        network = target.networks[component]
        shape = network.shape_of(pieces)
        if "diff" in parts and pieces[0].layer in network.shapes and parts["diff"].numel() == shape.numel():
            parts["diff"] = parts["diff"].reshape(shape)  # The original code may hold a table in another shape.
        if pieces[0].layer == target.input_layer and "down" in parts and parts["down"].shape[-1] < shape[1]:
            parts["down"] = torch.nn.functional.pad(parts["down"], (0, shape[1] - parts["down"].shape[-1]))
        try:
            updates = updates_of(parts, shape, scale, strength)
        except KeyError as error:
            raise InputError(
                f"the LoRA {path} lacks one of the matrices of {layer}, {error}; export it again"
            ) from None
        except ValueError:
            sizes = ", ".join(f"{role} {tuple(tensor.shape)}" for role, tensor in parts.items() if tensor.ndim)
            raise layout.mismatch(f"{layer} has {sizes}, but the layer is {tuple(shape)}") from None

        # The update of a fused layer is divided by rows among diffusers' separate layers.
        row_counts = [network.shape_of([piece])[0] for piece in pieces]
        for (parameter, update), (index, piece) in itertools.product(updates.items(), enumerate(pieces)):
            key = network.key_of(piece) if parameter == "weight" else f"{piece.layer}.{parameter}"
            if key not in network.shapes or (scales_inputs(update) and len(pieces) > 1):
                raise layout.mismatch(f"{piece.layer} cannot take the change to the {parameter} of {layer}")
            if key in adapter[component]:
                raise InputError(f"the LoRA {path} changes {piece.layer} twice, under two names; export it again")
            is_whole = len(pieces) == 1 and not piece.swaps_halves
            rows = piece.rows(row_counts[index]) + sum(row_counts[:index])
            try:
                adapter[component][key] = update if is_whole else update.select(0, rows)
            except ValueError:
                raise layout.mismatch(f"{layer} mixes the outputs of layers that diffusers keeps apart") from None
    if layout.left_out:
        log.warning(
            "the LoRA %s has weights that this model does not use, which are left out: %s",
            path,
            some_of(layout.left_out),
        )
    return dict(adapter)


def read_peft_config(path: Path, header: Mapping[str, str]) -> dict[str, Any]:
    """Return peft's config from an adapter's header or from the `adapter_config.json` beside it, or else {}."""
    if text := header.get("lora_adapter_metadata"):
        with refusing_damaged_header(path):
            return dict(json.loads(text))
    return read_json(path.with_name("adapter_config.json")) if path.name == "adapter_model.safetensors" else {}


def _peft_scale(config: Mapping[str, Any], component: str, layer: str, rank: int | None) -> float:
    """Return the factor, usually alpha / rank, that peft's config gives a layer, or 1 if it gives none."""
    if not rank or f"{component}.lora_alpha" not in config:
        return 1.0
    from peft.utils.other import get_pattern_key

    alphas = config.get(f"{component}.alpha_pattern") or {}
    alpha = alphas.get(get_pattern_key(alphas, layer), config[f"{component}.lora_alpha"])
    return alpha / (rank**0.5 if config.get(f"{component}.use_rslora") else rank)
