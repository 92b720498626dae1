"""Versions of diffusers' GEGLU and RMSNorm that run on every device.

With some device plug-ins installed, the stock layers fail on any other device.
"""

import torch
from diffusers.models.activations import GEGLU
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn

from diffloom.kernels.cpu import norms
from diffloom.optimize.activations import gated


class PlainGEGLU(GEGLU):
    def forward(self, states: Tensor) -> Tensor:
        return gated(self.proj(states), "gelu")


class PlainRMSNorm(RMSNorm):
    def forward(self, states: Tensor) -> Tensor:
        return rms_norm(states, self.weight, self.bias, self.eps)


def rms_norm(states: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if norms.supports(states, states.shape[-1], weight, bias):
        return norms.rms_norm(states, weight, bias, eps, None)
    mean_square = torch.linalg.vector_norm(states.float(), dim=-1, keepdim=True).square() / states.shape[-1]
    states = (states * torch.rsqrt(mean_square + eps)).to(states.dtype)
    if weight is None:
        return states
    return states * weight if bias is None else torch.addcmul(bias, states, weight)


def use_plain_layers(network: nn.Module) -> None:
    plain: dict[type, type] = {GEGLU: PlainGEGLU, RMSNorm: PlainRMSNorm}
    for module in network.modules():
        module.__class__ = plain.get(type(module), type(module))
