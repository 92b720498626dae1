"""The model that an adapter is read for: its layers, and the names that other tools' files give them."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from diffloom.errors import Message
from diffloom.layers.adapters.base import Update
from diffloom.runtime.stock import Shapes

Adapter = dict[str, dict[str, Update]]
"""An adapter's weight updates, by component and then by the name of the parameter that they change."""

# A language model's layer names start with some of these, depending on the tool and on transformers' version.
_LANGUAGE_MODEL_PREFIX = re.compile(r"^(?:model_|language_model_)+")


@dataclass(frozen=True)
class Piece:
    """One diffusers layer, as all or part of a possibly fused layer in the model's original code.

    For example, a fused `qkv` layer has the three pieces `to_q`, `to_k` and `to_v`.
    """

    layer: str
    """The name of the diffusers layer, or of a parameter that is no layer's weight, such as a modulation table."""
    swaps_halves: bool = False
    """Whether the original layer has the two halves of the rows in the opposite order."""

    def rows(self, count: int) -> Tensor:
        """Return the indices that reorder a weight's rows from the original code's order to diffusers', or back."""
        return torch.arange(count).roll(count // 2 if self.swaps_halves else 0)


OriginalNames = Mapping[str, tuple[Piece, ...]]
"""The diffusers layers that make up each layer of a model's original code, by the original name."""


@dataclass(frozen=True)
class AdaptedNetwork:
    """One network that adapters can change, with the names by which adapter files refer to its layers."""

    shapes: Mapping[str, torch.Size]
    """The shape of each parameter, before any split across devices."""
    prefixes: tuple[str, ...]
    """The prefixes of this network's keys in adapter files. kohya's comes first."""
    spellings: Callable[[str], list[str]]
    """Returns the names that adapter files may give a layer. The first is the one that diffloom writes."""
    original_names: OriginalNames = field(default_factory=dict)

    @functools.cached_property
    def _pieces_by_name(self) -> OriginalNames:
        """A map from each layer name that an adapter file may use to the diffusers layers that it stands for.

        The names have underscores for dots, as kohya writes them.
        """
        layers = [key.removesuffix(".weight") for key in self.shapes if key.endswith(".weight")]
        own: dict[str, tuple[Piece, ...]] = {key: (Piece(key),) for key in self.shapes if not key.endswith(".weight")}
        own |= {name: (Piece(layer),) for layer in layers for name in self.spellings(layer)}
        for attention in (layer.removesuffix(".to_q") for layer in layers if layer.endswith(".to_q")):
            own.setdefault(f"{attention}.to_qkv", tuple(Piece(f"{attention}.to_{letter}") for letter in "qkv"))
        names = {name.replace(".", "_"): pieces for name, pieces in (own | dict(self.original_names)).items()}
        aliases: dict[str, tuple[Piece, ...]] = {}
        for name, pieces in names.items():
            aliases[_LANGUAGE_MODEL_PREFIX.sub("", name)] = pieces
            if len(pieces) == 1 and f"{pieces[0].layer}.bias" in self.shapes:
                aliases[f"{name}_bias"] = (Piece(f"{pieces[0].layer}.bias"),)
            if len(pieces) == 1 and len(self.shapes.get(f"{pieces[0].layer}.weight", ())) == 1:
                aliases[f"{name}_scale"] = pieces  # The original code calls an RMS norm's weight its scale.
        return aliases | names

    def pieces_of(self, layer: str) -> tuple[Piece, ...]:
        """Return the diffusers layers that a layer name in an adapter file refers to, or () for an unknown name."""
        name = layer.replace(".", "_").lstrip("_")
        return self._pieces_by_name.get(name) or self._pieces_by_name.get(_LANGUAGE_MODEL_PREFIX.sub("", name), ())

    def key_of(self, piece: Piece) -> str:
        """Return the state dict key of a diffusers layer's weight."""
        return piece.layer if piece.layer in self.shapes else f"{piece.layer}.weight"

    def shape_of(self, pieces: Sequence[Piece]) -> torch.Size:
        """Return the shape of these diffusers layers' weights, concatenated along the first dimension."""
        shapes = [self.shapes[self.key_of(piece)] for piece in pieces]
        return torch.Size([sum(shape[0] for shape in shapes), *shapes[0][1:]])


@dataclass(frozen=True)
class AdapterTarget:
    """A description of a model's networks and layer names, as needed to read or write an adapter file for it."""

    title: str
    denoisers: tuple[str, ...]
    """The names of the denoiser components. A key that names no component belongs to the first."""
    networks: Mapping[str, AdaptedNetwork]
    kohya_uses_original_names: bool
    """Whether kohya's format names the denoiser's layers as the original code does, and not as diffusers does."""
    extras: str
    """A regular expression for layers that only related models have. An adapter's changes to them are skipped."""
    describe_file: Callable[[Shapes], Message | str | None]
    """Returns what kind of file has tensors of these shapes, for error messages."""
    input_layer: str | None = None
    """The denoiser's input layer. A LoRA that was trained on fewer input channels is padded with zeros there."""
    takes_norms: bool = False
    """Whether the model has already loaded the full norm weights of a control LoRA, so that they are skipped here."""


def parameter_shapes(network: nn.Module) -> dict[str, torch.Size]:
    """Return each parameter's shape by name, undoing the renaming and leaving out the LoRA weights that peft adds."""
    parameters = network.named_parameters(remove_duplicate=False)
    return {name.replace(".base_layer.", "."): weight.shape for name, weight in parameters if ".lora_" not in name}
