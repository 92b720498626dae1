"""A model's networks and pipeline as stock diffusers runs them, for comparing diffloom with.

Only the weights are read by diffloom, so that any model that it opens has a baseline.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from diffloom.assembly.builder import open_weights
from diffloom.assembly.model import Model
from diffloom.device.memory import HOST
from diffloom.runtime.stock import Network, Pipeline
from diffloom.weights.files import WeightFiles
from diffloom.weights.networks import assign, dtype_of_weight, empty_network, load_by_library


class StockWeights:
    """Fills an unchanged stock network with its weights, all at once or a part at a time."""

    def __init__(self, model: Model, name: str, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self.network = empty_network(model.source, name)
        self._reader = open_weights(model, name, self.network)
        if isinstance(self._reader, WeightFiles):
            self.network = load_by_library(model.source, name, self._reader, dtype, device)
        self._shapes = {key: each.shape for key, each in self.network.state_dict().items()}
        for key, buffer in list(self.network.named_buffers(remove_duplicate=False)):
            if not buffer.is_meta:
                assign(self.network, key, buffer.to(device))

    @property
    def keys(self) -> list[str]:
        return list(self._shapes)

    def fill(self, keys: Iterable[str]) -> None:
        reader = self._reader
        if isinstance(reader, WeightFiles):  # Its library has filled it.
            return
        by_stored_key: dict[str, Tensor] = {}  # Tied layers share their weight.
        for key in keys:
            dtype = dtype_of_weight(self.network, key, self._dtype)
            if key not in reader.keys:  # A file may lack layers whose results no pipeline reads.
                assign(self.network, key, torch.zeros(self._shapes[key], dtype=dtype, device=self._device))
                continue
            if reader.keys[key] not in by_stored_key:
                by_stored_key[reader.keys[key]] = reader.read(key, dtype).to(self._device)
            assign(self.network, key, by_stored_key[reader.keys[key]])

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            assign(self.network, key, torch.empty(self._shapes[key], device="meta"))


def load_network(model: Model, name: str, dtype: torch.dtype, device: torch.device = HOST) -> Network:
    weights = StockWeights(model, name, dtype, device)
    weights.fill(weights.keys)
    return weights.network


def load_pipeline(model: Model, dtype: torch.dtype, device: torch.device = HOST) -> Pipeline:
    components: dict[str, Any] = {}
    for name in model.source.components:
        is_network = name in model.source.networks
        components[name] = load_network(model, name, dtype, device) if is_network else model.load_helper(name)
    pipeline = model.pipeline_of(components)
    model.family.pipelines.mend_stock(pipeline)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
