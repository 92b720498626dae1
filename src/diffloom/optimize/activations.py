"""Faster activation layers, which use the C++ kernels on a CPU, and overwrite their input where that is safe."""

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
    """Apply a SiLU or a GELU. With `is_disposable`, nothing else reads the input, so it may be overwritten."""
    in_place = is_disposable and not torch.is_grad_enabled()
    if library.supports(states):
        channels = 1 if states.ndim == 4 and states.stride(1) == 1 else -1
        return cpp.activate(states.movedim(channels, -1), kind, is_gated=False, in_place=in_place).movedim(-1, channels)
    return F.silu(states, inplace=in_place) if kind == "silu" else ACTIVATIONS[kind](states)


def gated(states: Tensor, kind: str) -> Tensor:
    """Return the first half of the last dimension, times the activated second half."""
    is_fused = choices.fuses("activate", states)
    if not is_fused and library.supports(states):
        return cpp.activate(states, kind, is_gated=True, in_place=False)
    value, gate = states.chunk(2, -1)
    return run_fused("activate", gate, value, None, kind) if is_fused else value * ACTIVATIONS[kind](gate)


class InPlaceSiLU(nn.SiLU):
    """A SiLU that overwrites a ResNet block's feature maps. It leaves the time embedding, which other blocks read."""

    def forward(self, input: Tensor) -> Tensor:
        return _activate(input, "silu", is_disposable=input.ndim == 4)


class TunedGELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return _activate(input, _BY_APPROXIMATION[self.approximate], is_disposable=False)


class InPlaceGELU(nn.GELU):
    """A GELU that overwrites its input. Use it only where nothing else reads that input."""

    def forward(self, input: Tensor) -> Tensor:
        return _activate(input, _BY_APPROXIMATION[self.approximate], is_disposable=True)


class TunedProjectedGELU(GELU):
    def gelu(self, gate: Tensor) -> Tensor:
        return _activate(gate, _BY_APPROXIMATION[self.approximate], is_disposable=True)


TUNED: dict[type, type] = {nn.GELU: TunedGELU, GELU: TunedProjectedGELU}
