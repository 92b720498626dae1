"""Weights that are on the device only while their layer runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from diffloom.core.device import prefers_channels_last


def offloadable(network: nn.Module) -> dict[str, nn.Module]:
    """The layers that hold nearly all the weights, by name. Other modules read norms and tables directly."""
    kinds = nn.Linear | nn.Conv2d | nn.Embedding
    layers = {name: module for name, module in network.named_modules() if isinstance(module, kinds)}
    return {name: layer for name, layer in layers.items() if not name.endswith("position_embedding")}


def offload(layer: Any, read: Callable[[], Tensor], device: torch.device) -> None:
    """A CPU reads the weight from disk at each use. An accelerator copies it from the host's memory."""

    def read_laid_out() -> Tensor:
        weight = read()
        is_convolution = weight.ndim == 4 and prefers_channels_last(device)
        return weight.contiguous(memory_format=torch.channels_last) if is_convolution else weight

    on_host = None if device.type == "cpu" else read_laid_out()

    def fetch(module: Any, args: Any) -> None:
        module.weight = nn.Parameter(read_laid_out() if on_host is None else on_host.to(device), requires_grad=False)

    def release(module: Any, args: Any, output: Any) -> None:
        module.weight = nn.Parameter(module.weight.new_empty((0,) * module.weight.ndim), requires_grad=False)

    layer.register_forward_pre_hook(fetch)
    layer.register_forward_hook(release, always_call=True)
