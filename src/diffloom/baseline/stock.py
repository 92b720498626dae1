"""A baseline for generating: a model's networks and pipeline, run by stock diffusers.

Only the weights are read by diffloom, so that any model that it opens has a baseline.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from diffloom.assembly.arguments import call_arguments
from diffloom.assembly.builder import open_weights
from diffloom.assembly.model import Model
from diffloom.device.memory import HOST
from diffloom.runtime.pipelines import hide_progress
from diffloom.runtime.stock import Network, Pipeline
from diffloom.spec import Sampling
from diffloom.weights.files import WeightFiles
from diffloom.weights.networks import assign, dtype_of_weight, empty_network, load_by_library, shapes_of


class StockWeights:
    """A stock network on the meta device, whose weights can be loaded and dropped a few at a time."""

    def __init__(self, model: Model, name: str, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device
        self.network = empty_network(model.source, name)
        self._reader = open_weights(model, name, self.network)
        if isinstance(self._reader, WeightFiles):
            self.network = load_by_library(model.source, name, self._reader, dtype, device)
        self.shapes = shapes_of(self.network)
        for key, buffer in list(self.network.named_buffers(remove_duplicate=False)):
            if not buffer.is_meta:
                assign(self.network, key, buffer.to(device))

    def fill(self, keys: Iterable[str]) -> None:
        """Load these weights into the network."""
        reader = self._reader
        if isinstance(reader, WeightFiles):  # `from_pretrained` has loaded them all already.
            return
        by_stored_key: dict[str, Tensor] = {}  # Tied layers share their weight.
        for key in keys:
            dtype = dtype_of_weight(self.network, key, self._dtype)
            if key not in reader.keys:  # A file may lack layers whose results no pipeline reads.
                assign(self.network, key, torch.zeros(self.shapes[key], dtype=dtype, device=self._device))
                continue
            if reader.keys[key] not in by_stored_key:
                by_stored_key[reader.keys[key]] = reader.read(key, dtype).to(self._device)
            assign(self.network, key, by_stored_key[reader.keys[key]])

    def drop(self, keys: Iterable[str]) -> None:
        """Free these weights, by moving them back to the meta device."""
        for key in keys:
            assign(self.network, key, torch.empty(self.shapes[key], device="meta"))


def load_network(model: Model, name: str, dtype: torch.dtype, device: torch.device = HOST) -> Network:
    """Load one component as a stock module, with none of diffloom's changes."""
    weights = StockWeights(model, name, dtype, device)
    weights.fill(weights.shapes)
    return weights.network


def load_pipeline(model: Model, dtype: torch.dtype, device: torch.device = HOST) -> Pipeline:
    """Load a model as a stock pipeline, with only its family's fixes for stock diffusers' bugs."""
    components = {
        name: load_network(model, name, dtype, device) if name in model.source.networks else model.load_helper(name)
        for name in model.source.components
    }
    pipeline = model.pipeline_of(components)
    model.family.pipelines.mend_stock(pipeline)
    hide_progress(pipeline)
    return pipeline


def call_with_seeds(
    pipeline: Pipeline, model: Model, sampling: Sampling, prompts: Sequence[str], first_seed: int, **more: object
) -> Any:
    """Call a pipeline with a seed for each prompt, counting up from `first_seed`, and return its output."""
    arguments = call_arguments(model.family, pipeline, sampling, len(prompts))
    generators = [torch.Generator().manual_seed(first_seed + index) for index in range(len(prompts))]
    # Some pipelines refuse a list, even of one prompt. Others want the prompt and the negative one to be of one type.
    takes_list = len(prompts) > 1 or isinstance(arguments.get("negative_prompt"), list)
    return pipeline(prompt=list(prompts) if takes_list else prompts[0], generator=generators, **arguments, **more)
