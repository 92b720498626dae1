"""Projecting the text once for a pipeline call, instead of at every step."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from diffloom.runtime import calls
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs
from diffloom.runtime.wrapping import wrap


class TextCache:
    """A wrapper that caches the keys and values of cross-attention, which depend only on the text."""

    def __init__(self, interface: DenoiserInterface, layers: Iterable[nn.Module]) -> None:
        self._interface = interface
        for index, layer in enumerate(layers):
            wrap(layer, "forward", functools.partial(self._project, index))

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        if (call := calls.current()) and call.loop is not None and not call.has_callback:
            call.caches[self] = call.get_or_compute(self, inputs[self._interface.text], dict)
        return forward(inputs)

    def _project(self, index: int, forward: Callable[..., Tensor], text: Tensor, **adapters: object) -> Tensor:
        call = calls.current()
        if call is None or self not in call.caches or torch.is_grad_enabled():
            return forward(text, **adapters)
        if (key := (index, call.rows)) not in call.caches[self]:
            call.caches[self][key] = forward(text, **adapters)
        return call.caches[self][key]
