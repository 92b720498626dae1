"""Matching the keys of an adapter file, whichever tool wrote it, to a model's layers. No tensor is read here."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from diffloom.errors import InputError, Message, some_of
from diffloom.layers.adapters import KEY
from diffloom.runtime.stock import Shapes
from diffloom.weights.adapter_target import AdapterTarget, Piece
from diffloom.weights.files import read_header

WHOLE_NORM = re.compile(r"_norm\.scale$|\.norm_(added_)?[qk]\.weight$")
"""Matches the keys of the full norm weights that a control LoRA's file holds beside its low-rank matrices."""
# What peft, ComfyUI and LyCORIS put before the denoiser's layer names.
_TOOL_PREFIX = re.compile(r"(?:base_model\.model\.)?(?:(?:model\.)?diffusion_model\.|lycoris_)?")
# ComfyUI's prefix for any text encoder. It is tried only if none of the family's own prefixes matches.
_ANY_TEXT_ENCODER = re.compile(r"text_encoders\.(?:\w+\.)?transformer\.")
# Bundled textual inversions and a trainer's settings.
_IGNORED = re.compile(r"^(bundle_emb\.|emb_params|string_to_param\.)|\.config$")


class _Match(NamedTuple):
    """The component and the diffusers layers that one layer of an adapter file changes."""

    component: str
    pieces: tuple[Piece, ...]


class KeyLayout:
    """An adapter file's keys, grouped by layer and matched to a model. Keys that do not match raise `InputError`."""

    def __init__(self, path: str, shapes: Shapes, target: AdapterTarget) -> None:
        shapes = {key: shape for key, shape in shapes.items() if not (target.takes_norms and WHOLE_NORM.search(key))}
        self._path = path
        self._title = target.title
        self._kind = target.describe_file(shapes)
        self.left_out = [key for key in shapes if _IGNORED.search(key)]
        """The keys and layers of the file that are skipped."""
        self.keys = _group_by_layer(path, shapes.keys() - self.left_out or shapes, self._kind)
        """The keys of each layer of the file, by role, such as `down`, `up` or `alpha`."""

        matches = {layer: match for layer in self.keys if (match := _find_layer(layer, target))}
        optional = {layer for layer in self.keys if re.search(target.extras, layer.replace(".", "_"))}
        unmatched = [layer for layer in self.keys if layer not in matches]
        missing = [layer for layer in unmatched if layer not in optional]
        if missing or not matches:
            raise self.mismatch(f"there is no layer for {some_of(missing or unmatched)}")
        self.left_out += unmatched
        for layer, (component, pieces) in matches.items():
            if layer in optional:
                self._skip_if_inputs_differ(layer, shapes, target.networks[component].shape_of(pieces))
        self.matches = _without_duplicates({layer: match for layer, match in matches.items() if self.keys[layer]})
        """Where each layer of the file is in the model."""

    def _skip_if_inputs_differ(self, layer: str, shapes: Shapes, shape: torch.Size) -> None:
        """Leave out an adapter's update of a layer's weight if it has another number of input channels than the layer.

        Such an update was trained on a related model. Its change to the bias is kept.
        """
        keys = self.keys[layer]
        weight_key = keys.get("diff") or keys.get("down")
        if weight_key and len(shapes[weight_key]) == len(shape) and shapes[weight_key][1:2] != shape[1:2]:
            self.left_out += [key for role, key in keys.items() if role != "diff_b"]
            self.keys[layer] = {role: key for role, key in keys.items() if role == "diff_b"}

    def mismatch(self, detail: str) -> InputError:
        """Return the error for an adapter that does not fit the model, with a guess at what the file is."""
        is_other_kind = self._kind and not str(self._kind).endswith((self._title, "adapter", "LoRA"))
        origin = Message("it seems to be {kind}", kind=self._kind) if is_other_kind else "it is for another model"
        return InputError.about(
            "the LoRA {path} does not fit this {title} model: {detail}; {origin}; use a LoRA for this model",
            path=self._path,
            title=self._title,
            detail=detail,
            origin=origin,
        )


def check_header(path: Path, target: AdapterTarget) -> None:
    """Refuse an adapter file whose key names or tensor shapes do not fit the model, reading only its header."""
    shapes = read_header(path).shapes
    layout = KeyLayout(str(path), shapes, target)
    for layer, (component, pieces) in layout.matches.items():
        keys = layout.keys[layer]
        shape = target.networks[component].shape_of(pieces)
        if "diff" in keys:
            fits = math.prod(shapes[keys["diff"]]) == shape.numel()
        elif keys.keys() >= {"down", "up"}:
            down = shapes[keys["down"]]
            inputs_fit = down[1:2] == shape[1:2] or down[1:] == (shape[1:].numel(),)
            fits = shapes[keys["up"]][:1] == shape[:1] and (inputs_fit or pieces[0].layer == target.input_layer)
        else:
            continue
        if not fits:
            raise layout.mismatch(f"{layer} does not fit the model's layer, whose shape is {tuple(shape)}")


def _group_by_layer(path: str, keys: Iterable[str], kind: Message | str | None) -> dict[str, dict[str, str]]:
    """Group an adapter file's keys by layer, and then by the tensor's role, such as `down`, `up` or `alpha`.

    `kind` says what else the file seems to be, for the error if it is no adapter.
    """
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    keys = sorted(keys)
    unknown = []
    for key in keys:
        match = KEY.fullmatch(key)
        if not (match and match.lastgroup):
            unknown.append(key)
        elif match.lastgroup == "diff_m":  # lightx2v's name for the change to a block's modulation table
            layers[f"{match['layer']}.modulation"]["diff"] = key
        else:
            layers[match["layer"]][match.lastgroup] = key
    if unknown or not keys:
        if kind and len(unknown) > len(keys) / 2:
            raise InputError.about(
                "{path} is not a LoRA that diffloom can read: it seems to be {kind}", path=path, kind=kind
            )
        raise InputError(
            f"{path} is not a LoRA that diffloom can read: it holds {some_of(unknown) or 'no tensors'}; "
            "give a LoRA in diffusers', peft's or kohya's format"
        )
    return layers


def _find_layer(layer: str, target: AdapterTarget) -> _Match | None:
    """Find the model's layers for a layer name in an adapter file, whichever tool's prefixes the name has."""
    name = _TOOL_PREFIX.sub("", layer, count=1)
    for component, network in target.networks.items():
        for prefix in filter(name.startswith, (f"{component}.", *network.prefixes)):
            if pieces := network.pieces_of(_TOOL_PREFIX.sub("", name.removeprefix(prefix), count=1)):
                return _Match(component, pieces)
    if text_prefix := _ANY_TEXT_ENCODER.match(name):
        candidates = [component for component in target.networks if component not in target.denoisers]
        name = name[text_prefix.end() :]
    else:
        candidates = [component for component in target.denoisers[:1] if component in target.networks]
    for component in candidates:
        if pieces := target.networks[component].pieces_of(name):
            return _Match(component, pieces)
    return None


def _without_duplicates(matches: Mapping[str, _Match]) -> dict[str, _Match]:
    """Keep only one entry for each layer that a file has under two names.

    A fused `to_qkv` wins over the separate layers, which were never trained beside it. Then diffusers' name wins over
    the original one, as it does in stock diffusers.
    """
    fused = {
        (component, piece.layer)
        for layer, (component, pieces) in matches.items()
        for piece in pieces
        if layer.endswith("to_qkv")
    }
    matches = {
        layer: match
        for layer, match in matches.items()
        if len(match.pieces) > 1 or (match.component, match.pieces[0].layer) not in fused
    }
    with_diffusers_name = {
        (component, pieces[0].layer)
        for layer, (component, pieces) in matches.items()
        if len(pieces) == 1 and _is_diffusers_name(layer, pieces[0])
    }
    return {
        layer: match
        for layer, match in matches.items()
        if _is_diffusers_name(layer, match.pieces[0])
        or any((match.component, piece.layer) not in with_diffusers_name for piece in match.pieces)
    }


def _is_diffusers_name(layer: str, piece: Piece) -> bool:
    return layer.replace(".", "_").endswith(piece.layer.replace(".", "_"))
