"""Activations in one pass, and the layers that are made of them."""

import torch
import torch.nn.functional as F
from diffusers.models.activations import GELU
from torch import Tensor, nn

from diffloom.kernels import choices
from diffloom.kernels.cpu import activations as cpp
from diffloom.kernels.cpu import library
from diffloom.kernels.dispatch import run_fused
from diffloom.kernels.fused import ACTIVATIONS

_BY_APPROXIMATION = {"none": "gelu", "tanh": "gelu_tanh"}


def _activate(states: Tensor, kind: str, *, is_disposable: bool) -> Tensor:
    in_place = is_disposable and not torch.is_grad_enabled()
    if library.takes(states):
        channels = 1 if states.ndim == 4 and states.stride(1) == 1 else -1
        return cpp.activate(states.movedim(channels, -1), kind, is_gated=False, in_place=in_place).movedim(-1, channels)
    return F.silu(states, inplace=in_place) if kind == "silu" else ACTIVATIONS[kind](states)


def gated(states: Tensor, kind: str) -> Tensor:
    """The first half of the last dimension, times the activated second half."""
    is_fused = choices.fuses("activate", states)
    if not is_fused and library.takes(states):
        return cpp.activate(states, kind, is_gated=True, in_place=False)
    value, gate = states.chunk(2, -1)
    return run_fused("activate", gate, value, None, kind) if is_fused else value * ACTIVATIONS[kind](gate)


class InPlaceSiLU(nn.SiLU):
    """A SiLU for a block's own feature maps, which are large and read by nothing else. Its time embedding is shared."""

    def forward(self, input: Tensor) -> Tensor:
        return _activate(input, "silu", is_disposable=input.ndim == 4)


class TunedGELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return _activate(input, _BY_APPROXIMATION[self.approximate], is_disposable=False)


class InPlaceGELU(nn.GELU):
    """A GELU for a block's own wide states, which nothing else reads."""

    def forward(self, input: Tensor) -> Tensor:
        return _activate(input, _BY_APPROXIMATION[self.approximate], is_disposable=True)


class TunedProjectedGELU(GELU):
    def gelu(self, gate: Tensor) -> Tensor:
        return _activate(gate, _BY_APPROXIMATION[self.approximate], is_disposable=True)


TUNED: dict[type, type] = {nn.GELU: TunedGELU, GELU: TunedProjectedGELU}
