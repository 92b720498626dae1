"""Reading adapter files into updates for named layers."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
_TEXT_ENCODER_PREFIXES = {
    "text_encoder_2.": "text_encoder_2",
    "text_encoder.": "text_encoder",
    "text_encoders.clip_l.transformer.": "text_encoder",
    "text_encoders.clip_g.transformer.": "text_encoder_2",
    "text_encoders.t5xxl.transformer.": "text_encoder_2",
    "lora_te_": "text_encoder",
    "lora_te1_": "text_encoder",
    "lora_te2_": "text_encoder_2",
    "lora_te3_": "text_encoder_2",
}
_DENOISER_PREFIX = re.compile(
    r"(?:base_model\.model\.)?(?:(?:model\.)?diffusion_model\.|unet\.|transformer\.|lora_unet_|lora_transformer_)?"
)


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
class AdapterTarget:
    """The model that an adapter is read for."""

    title: str
    denoiser: str
    networks: Mapping[str, nn.Module]
    """Undivided, and possibly without weights."""
    original_names: OriginalNames
    kohya_uses_original_names: bool
    kohya_prefixes: Mapping[str, str]
    guess_model: Callable[[Mapping[str, tuple[int, ...]]], str | None]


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
    header = read_header(path)
    layers = _group_by_layer(path, header)
    known = {name: _layers_by_spelling(network) for name, network in target.networks.items()}
    known[target.denoiser] |= {_spelling(name): pieces for name, pieces in target.original_names.items()}

    def mismatch(detail: str) -> InputError:
        guess = target.guess_model(header.shapes)
        origin = f"it seems to be for {guess}" if guess not in (None, target.title) else "it is for another model"
        return InputError(f"the adapter {path} does not fit this {target.title} model: {detail}; {origin}")

    places = {layer: _locate(layer, target.denoiser, known) for layer in layers}
    if strays := [layer for layer, (_, pieces) in places.items() if not pieces]:
        raise mismatch(f"there is no layer for {some_of(strays)}")
    tensors, settings = load_file(path), _peft_settings(path, header, target.denoiser)
    adapter: Adapter = defaultdict(dict)
    for layer, keys in layers.items():
        component, pieces = places[layer]
        parts = {role: tensors[key].float() for role, key in keys.items()}
        if not all(tensor.isfinite().all() for tensor in parts.values()):
            raise InputError(f"the adapter {path} has values that are not finite in {layer}; its training diverged")
        weights = [target.networks[component].get_parameter(f"{piece.layer}.weight") for piece in pieces]
        shape = torch.Size([sum(map(len, weights)), *weights[0].shape[1:]])
        rank = parts["down"].shape[:1].numel() or 1
        if "alpha" in parts:
            scale = float(parts["alpha"].mean()) / rank
        else:
            scale = _peft_scale(settings, component, pieces[0].layer, rank)
        update = _update_of(parts, shape, scale * choice.scale)
        if update is None or (update.magnitude_dim and len(pieces) > 1):
            sizes = ", ".join(f"{role} {tuple(tensor.shape)}" for role, tensor in parts.items() if tensor.ndim)
            raise mismatch(f"{layer} has {sizes}, but the layer is {tuple(shape)}")
        start = 0
        for piece, weight in zip(pieces, weights, strict=True):
            if f"{piece.layer}.weight" in adapter[component]:
                raise InputError(f"the adapter {path} changes {piece.layer} twice, under two names; export it again")
            adapter[component][f"{piece.layer}.weight"] = update.of_rows(piece.rows(len(weight)) + start)
            start += len(weight)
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


def _group_by_layer(path: Path, header: Header) -> dict[str, dict[str, str]]:
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    matches = {key: _KEY.fullmatch(key) for key in header.shapes}
    if (unknown := [key for key, match in matches.items() if not match]) or not matches:
        raise InputError(f"{path} is not a LoRA or DoRA adapter: it holds {some_of(unknown) or 'no tensors'}")
    for key, match in matches.items():
        assert match and match.lastgroup
        layers[match["layer"]][match.lastgroup] = key
    if halves := [layer for layer, keys in layers.items() if not {"down", "up"} <= keys.keys()]:
        raise InputError(f"the adapter {path} lacks one of the two matrices of {some_of(halves)}; export it again")
    return layers


def _spelling(name: str) -> str:
    """One form for the ways in which tools and versions write a layer's name."""
    flat = name.replace(".", "_").removeprefix("text_model_").replace("_processor_", "_")
    return re.sub(r"self_attn_to_(q|k|v|out)$", r"self_attn_\1_proj", flat).removesuffix("_0" * ("to_out" in flat))


def _layers_by_spelling(network: nn.Module) -> dict[str, tuple[Piece, ...]]:
    adaptable = (name for name, module in network.named_modules() if isinstance(module, nn.Linear | nn.Conv2d))
    return {_spelling(name): (Piece(name),) for name in adaptable}


def _locate(layer: str, denoiser: str, known: Mapping[str, OriginalNames]) -> tuple[str, tuple[Piece, ...]]:
    prefix = next((prefix for prefix in _TEXT_ENCODER_PREFIXES if layer.startswith(prefix)), None)
    component = _TEXT_ENCODER_PREFIXES[prefix] if prefix else denoiser
    rest = layer.removeprefix(prefix) if prefix else _DENOISER_PREFIX.sub("", layer, count=1)
    return component, known.get(component, {}).get(_spelling(rest), ())


def _peft_settings(path: Path, header: Header, denoiser: str) -> dict[str, Any]:
    """peft's config, with each key after its component's name, as diffusers stores it."""
    if text := header.metadata.get("lora_adapter_metadata"):
        try:
            settings = dict(json.loads(text))
        except (ValueError, TypeError):
            raise InputError(f"the header of the adapter {path} is damaged; export it again") from None
    elif path.name == "adapter_model.safetensors":
        settings = read_json(path.with_name("adapter_config.json"))
    else:
        return {}
    return {key if "." in key else f"{denoiser}.{key}": value for key, value in settings.items()}


def _peft_scale(settings: Mapping[str, Any], component: str, layer: str, rank: int) -> float:
    if f"{component}.lora_alpha" not in settings:
        return 1.0
    from peft.utils.other import get_pattern_key

    exceptions = settings.get(f"{component}.alpha_pattern") or {}
    alpha = exceptions.get(get_pattern_key(exceptions, layer), settings[f"{component}.lora_alpha"])
    return alpha / (rank**0.5 if settings.get(f"{component}.use_rslora") else rank)
