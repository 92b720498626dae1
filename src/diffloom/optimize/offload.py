"""Weights that are on the device only while their layer runs."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from diffloom.core.device import prefers_channels_last
from diffloom.core.wrapping import wrap


def offloadable(network: nn.Module) -> dict[str, nn.Module]:
    """The layers that hold nearly all the weights, by name. Other modules read norms and small tables directly."""
    return {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d) or (isinstance(module, nn.Embedding) and "position" not in name)
    }


def offload(layer: Any, read: Callable[[], Tensor], device: torch.device) -> None:
    layer.offloaded = OffloadedWeight(read, device)
    wrap(layer, "forward", layer.offloaded)


class OffloadedWeight(nn.Module):
    """A CPU reads the weight from disk at each use. An accelerator copies it from the host's memory.

    The layer's own `weight` is empty. It follows `to`, and so says in which dtype and where the weight is wanted.
    """

    def __init__(self, read: Callable[[], Tensor], device: torch.device) -> None:
        super().__init__()
        self._read, self._channels_last, self._on_host = read, prefers_channels_last(device), None
        self._on_host = None if device.type == "cpu" else self._fetch()

    def _fetch(self) -> Tensor:
        weight = self._read() if self._on_host is None else self._on_host
        return (
            weight.contiguous(memory_format=torch.channels_last) if weight.ndim == 4 and self._channels_last else weight
        )

    def forward(self, stock: Any, *args: Any, **kwargs: Any) -> Tensor:
        twin = copy.copy(stock.args[0])  # Other threads may be using the layer.
        twin._parameters = twin._parameters | {"weight": self._fetch().to(twin.weight)}
        return type(twin).forward(twin, *args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix.removesuffix("offloaded.") + "weight"] = self._fetch()
