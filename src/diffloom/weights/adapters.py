"""Reading adapter files into updates for named layers."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from diffloom.core.errors import InputError, some_of
from diffloom.core.options import AdapterChoice
from diffloom.core.storage import read_json
from diffloom.weights.files import Header, read_header
from diffloom.weights.folding import Update

ADAPTER_NAME = "pytorch_lora_weights.safetensors"

Adapter = dict[str, dict[str, Update]]
"""Updates by component, then by the name of the weight that they change."""

_KEY = re.compile(
    r"(?P<layer>.+?)(?:"
    r"(?P<down>\.lora_A(?:\.\w+)?|[._]lora(?:_linear_layer)?[._]down)\.weight|"
    r"(?P<up>\.lora_B(?:\.\w+)?|[._]lora(?:_linear_layer)?[._]up)\.weight|"
    r"(?P<magnitude>\.lora_magnitude_vector(?:\.\w+){0,2})|"
    r"(?P<dora_scale>\.dora_scale)|"
    r"(?P<alpha>\.alpha))"
)
# What peft and ComfyUI put before the denoiser's layers.
_WRAPPERS = re.compile(r"(?:base_model\.model\.)?(?:(?:model\.)?diffusion_model\.)?")


@dataclass(frozen=True)
class Piece:
    """One of diffusers' layers, as the next rows of a layer of the original model."""

    layer: str
    swaps_halves: bool = False

    def rows(self, count: int) -> Tensor:
        """The order of the rows, which is the same in both directions."""
        return torch.arange(count).roll(count // 2 * self.swaps_halves)


OriginalNames = Mapping[str, tuple[Piece, ...]]


@dataclass(frozen=True)
class AdaptedNetwork:
    shapes: Mapping[str, torch.Size]
    """Of each undivided layer's weight."""
    prefixes: tuple[str, ...]
    """How adapters start its keys. kohya's comes first."""
    spellings: Callable[[str], list[str]]
    """The names of a layer in adapters. The first is the one to write."""
    original_names: OriginalNames = field(default_factory=dict)

    def pieces_by_name(self) -> OriginalNames:
        """With underscores for dots, as kohya writes them."""
        own = {name: (Piece(layer),) for layer in self.shapes for name in self.spellings(layer)}
        return {name.replace(".", "_"): pieces for name, pieces in (own | dict(self.original_names)).items()}


@dataclass(frozen=True)
class AdapterTarget:
    """The model that an adapter is read for."""

    title: str
    denoiser: str
    networks: Mapping[str, AdaptedNetwork]
    kohya_uses_original_names: bool
    guess_model: Callable[[Mapping[str, tuple[int, ...]]], str | None]


def layer_shapes(network: nn.Module) -> dict[str, torch.Size]:
    return {
        name.removesuffix(".base_layer"): module.weight.shape
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d) and ".lora_" not in name
    }


def adapter_file(name: str) -> Path:
    """The file itself, or the adapter in a run's or peft's folder."""
    path = Path(name)
    if not path.is_dir():
        return path
    for candidate in (ADAPTER_NAME, "adapter_model.safetensors"):
        if (path / candidate).is_file():
            return path / candidate
    raise InputError(f"the folder {path} holds no {ADAPTER_NAME}; give the adapter's file")


def read_adapter(choice: AdapterChoice, target: AdapterTarget) -> Adapter:
    path = adapter_file(choice.path)
    settings = _peft_settings(path, read_header(path))
    return parse_adapter(str(path), load_file(path), settings, target, choice.scale)


def parse_adapter(
    path: str, tensors: Mapping[str, Tensor], settings: Mapping[str, Any], target: AdapterTarget, strength: float = 1.0
) -> Adapter:
    """`settings` is peft's config, in which diffusers puts a component's name before each key."""
    layers = _group_by_layer(path, tensors)
    known = {name: network.pieces_by_name() for name, network in target.networks.items()}
    settings = {key if "." in key else f"{target.denoiser}.{key}": value for key, value in settings.items()}

    def mismatch(detail: str) -> InputError:
        guess = target.guess_model({key: tuple(tensor.shape) for key, tensor in tensors.items()})
        origin = f"it seems to be for {guess}" if guess not in (None, target.title) else "it is for another model"
        return InputError(f"the adapter {path} does not fit this {target.title} model: {detail}; {origin}")

    places = {layer: _locate(layer, target, known) for layer in layers}
    if strays := [layer for layer, (_, pieces) in places.items() if not pieces]:
        raise mismatch(f"there is no layer for {some_of(strays)}")
    adapter: Adapter = defaultdict(dict)
    for layer, keys in layers.items():
        component, pieces = places[layer]
        parts = {role: tensors[key].detach().to("cpu", torch.float32) for role, key in keys.items()}
        if not all(tensor.isfinite().all() for tensor in parts.values()):
            raise InputError(f"the adapter {path} has values that are not finite in {layer}; its training diverged")
        shapes = [target.networks[component].shapes[piece.layer] for piece in pieces]
        shape = torch.Size([sum(each[0] for each in shapes), *shapes[0][1:]])
        rank = parts["down"].shape[:1].numel() or 1
        if "alpha" in parts:
            scale = float(parts["alpha"].mean()) / rank
        else:
            scale = _peft_scale(settings, component, pieces[0].layer, rank)
        update = _update_of(parts, shape, scale * strength)
        if update is None or (update.magnitude_dim and len(pieces) > 1):
            sizes = ", ".join(f"{role} {tuple(tensor.shape)}" for role, tensor in parts.items() if tensor.ndim)
            raise mismatch(f"{layer} has {sizes}, but the layer is {tuple(shape)}")
        start = 0
        for piece, (rows, *_) in zip(pieces, shapes, strict=True):
            if f"{piece.layer}.weight" in adapter[component]:
                raise InputError(f"the adapter {path} changes {piece.layer} twice, under two names; export it again")
            adapter[component][f"{piece.layer}.weight"] = update.of_rows(piece.rows(rows) + start)
            start += rows
    return dict(adapter)


def _update_of(parts: Mapping[str, Tensor], shape: torch.Size, scale: float) -> Update | None:
    """The update that these tensors make to a weight of this shape, or None if they do not fit it."""
    down, up, magnitude = parts["down"], parts["up"], parts.get("magnitude", parts.get("dora_scale"))
    if min(down.ndim, up.ndim) < 2 or not len(down) or up.flatten(1).shape != (shape[0], len(down)):
        return None
    # kohya's earlier DoRA files normalise each input's column, and show it by their shape.
    dim = int("dora_scale" in parts and parts["dora_scale"].shape[:1] == (1,) and shape[0] > 1)
    if (down.shape[1], down[0].numel()) != (shape[1], shape[1:].numel()):
        return None
    if magnitude is not None and magnitude.numel() != shape[dim]:
        return None
    flat = None if magnitude is None else magnitude.flatten()
    return Update(down.reshape(-1, *shape[1:]), up.flatten(1) * scale, flat, dim)


def _group_by_layer(path: str, keys: Iterable[str]) -> dict[str, dict[str, str]]:
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    matches = {key: _KEY.fullmatch(key) for key in keys}
    if (unknown := [key for key, match in matches.items() if not match]) or not matches:
        raise InputError(f"{path} is not a LoRA or DoRA adapter: it holds {some_of(unknown) or 'no tensors'}")
    for key, match in matches.items():
        assert match and match.lastgroup
        layers[match["layer"]][match.lastgroup] = key
    if halves := [layer for layer, roles in layers.items() if not {"down", "up"} <= roles.keys()]:
        raise InputError(f"the adapter {path} lacks one of the two matrices of {some_of(halves)}; export it again")
    return layers


def _locate(layer: str, target: AdapterTarget, known: Mapping[str, OriginalNames]) -> tuple[str, tuple[Piece, ...]]:
    rest = _WRAPPERS.sub("", layer, count=1)
    for component, network in target.networks.items():
        for prefix in filter(rest.startswith, (f"{component}.", *network.prefixes)):
            return component, known[component].get(rest.removeprefix(prefix).replace(".", "_"), ())
    return target.denoiser, known.get(target.denoiser, {}).get(rest.replace(".", "_"), ())


def _peft_settings(path: Path, header: Header) -> dict[str, Any]:
    if text := header.metadata.get("lora_adapter_metadata"):
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            raise InputError(f"the header of the adapter {path} is damaged; export it again") from None
    return read_json(path.with_name("adapter_config.json")) if path.name == "adapter_model.safetensors" else {}


def _peft_scale(settings: Mapping[str, Any], component: str, layer: str, rank: int) -> float:
    if f"{component}.lora_alpha" not in settings:
        return 1.0
    from peft.utils.other import get_pattern_key

    exceptions = settings.get(f"{component}.alpha_pattern") or {}
    alpha = exceptions.get(get_pattern_key(exceptions, layer), settings[f"{component}.lora_alpha"])
    return alpha / (rank**0.5 if settings.get(f"{component}.use_rslora") else rank)
