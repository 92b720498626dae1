"""LoKr (Yeh et al. 2023, LyCORIS): a change that is the Kronecker product of two small matrices.

peft's layer would build the whole change at every step, which costs as much memory as a full fine-tune.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lokr.layer import factorization
from torch import Tensor, nn

from diffloom.assembly.model import Model
from diffloom.training.adapters.lora import adapted_layers
from diffloom.training.settings import Settings
from diffloom.weights.adapters import Adapter
from diffloom.weights.files import WeightFiles
from diffloom.weights.folding import FullRank, kronecker


class KroneckerLayer(nn.Module):
    """With LyCORIS's shapes: the second factor is of low rank, unless that would save nothing."""

    def __init__(self, layer: Any, rank: int, alpha: float, factor: int) -> None:
        super().__init__()
        self.base_layer, self.shape = layer, tuple(layer.weight.shape)
        (outer_rows, rows), (outer_columns, columns) = (factorization(side, factor) for side in self.shape[:2])
        inner, is_whole = columns * layer.weight.shape[2:].numel(), rank >= max(rows, columns) / 2
        shapes = {"lokr_w2": (rows, inner)} if is_whole else {"lokr_w2_a": (rows, rank), "lokr_w2_b": (rank, inner)}
        self.factor_names, self.scale = ("lokr_w1", *shapes), 1.0 if is_whole else alpha / rank
        for name, shape in ({"lokr_w1": (outer_rows, outer_columns)} | shapes).items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device="meta")))

    @property
    def weight(self) -> Tensor:
        return self.base_layer.weight

    def forward(self, states: Tensor) -> Tensor:
        output, (first, *second) = self.base_layer(states), (getattr(self, name) for name in self.factor_names)
        if isinstance(self.base_layer, nn.Conv2d):
            change = kronecker(first * self.scale, *second).view(self.shape)
            return output + self.base_layer._conv_forward(states, change, None)
        states = states.unflatten(-1, (first.shape[1], -1))
        for matrix in reversed(second):
            states = F.linear(states, matrix)
        return output + F.linear(states.mT, first * self.scale).mT.flatten(-2)


class KroneckerAdapters:
    def __init__(self, networks: Mapping[str, nn.Module], model: Model, settings: Settings) -> None:
        self.target, lora = model.adapter_target(dict(networks)), settings.lora
        assert lora.rank and lora.alpha
        self._layers: dict[tuple[str, str], KroneckerLayer] = {}
        for component, network in networks.items():
            for path in adapted_layers(model, component, network, settings):
                layer = KroneckerLayer(network.get_submodule(path), lora.rank, lora.alpha, lora.factor or -1)
                network.set_submodule(path, self._layers.setdefault((component, path), layer))

    def first_value(
        self, name: str, shape: torch.Size, base: Callable[[str], Tensor], generator: torch.Generator
    ) -> Tensor:
        if name.endswith(("lokr_w2", "lokr_w2_b")):
            return torch.zeros(shape)
        return torch.empty(shape).uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)

    def export(self, files: WeightFiles) -> Adapter:
        adapter: Adapter = {}
        for (component, path), layer in self._layers.items():
            first, *second = (files.read(f"{component}.{path}.{name}") for name in layer.factor_names)
            update = FullRank(kronecker, (first * layer.scale, *second), layer.shape)
            adapter.setdefault(component, {})[f"{path}.weight"] = update
        return adapter
