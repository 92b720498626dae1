"""Projecting the text once for a pipeline call, instead of at every step."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from diffloom.core.wrapping import wrap

# Stages bring one text for each row. A callback that changes the text at every step must not fill memory.
_MOST_TEXTS = 32


class TextProjections:
    """Keeps the keys and values of cross-attention, by the content of the text.

    Nothing is kept outside a pipeline call, where weights may change. Adapters that peft adds later
    compute beside these layers, and so are never stale.
    """

    def __init__(self, denoiser: nn.Module) -> None:
        self._texts: list[tuple[Tensor, dict[nn.Module, Tensor]]] | None = None
        self._last: tuple[Tensor, dict[nn.Module, Tensor]] | None = None
        attentions: list[Any] = [each for each in denoiser.modules() if getattr(each, "is_cross_attention", False)]
        for layer in (layer for attention in attentions for layer in (attention.to_k, attention.to_v)):
            wrap(layer, "forward", functools.partial(self._project, layer))
        denoiser.register_forward_pre_hook(lambda module, args: setattr(self, "_last", None))

    def begin(self) -> None:
        self._texts = []

    def end(self) -> None:
        self._texts = self._last = None

    def _project(self, layer: nn.Module, forward: Callable[[Tensor], Tensor], text: Tensor) -> Tensor:
        if self._texts is None or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return forward(text)
        # All blocks get the same tensor, so its content is compared once a step.
        if self._last is None or self._last[0] is not text:
            known = next((kept for other, kept in self._texts if torch.equal(other, text)), None)
            self._last = text, {} if known is None else known
            if known is None and len(self._texts) < _MOST_TEXTS:
                self._texts.append((text.clone(), self._last[1]))
        if layer not in (projections := self._last[1]):
            projections[layer] = forward(text)
        return projections[layer].clone()  # DoRA changes a layer's result in place.
