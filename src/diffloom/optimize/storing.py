"""Keeping a layer's weight in another form or place than torch's plain parameter."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffloom.device.capabilities import prefers_channels_last
from diffloom.device.memory import release_memory
from diffloom.optimize.offload import Slot
from diffloom.optimize.quantize import Method, QuantizedWeight, quantize


def store(
    layer: Any, read: Callable[[], Tensor], device: torch.device, method: Method | None, *, is_offloaded: bool
) -> Slot | None:
    """Quantize a layer, offload it, or both. The slot is for its streamer."""
    if method is None:
        return Slot(layer, "weight", functools.partial(_laid_out, read, prefers_channels_last(device)))
    quantized = quantize(layer, None if is_offloaded else read(), device, method)
    if is_offloaded:
        return Slot(quantized, "packed", functools.partial(_encoded, quantized, read))
    release_memory(device)  # The holes that its steps leave would add up to the plain weights.
    return None


def _laid_out(read: Callable[[], Tensor], channels_last: bool) -> Tensor:
    weight = read()
    is_last = weight.ndim == 4 and channels_last
    return weight.contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format)


def _encoded(quantized: QuantizedWeight, read: Callable[[], Tensor]) -> Tensor:
    return quantized.encode(read())
