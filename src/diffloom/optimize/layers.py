"""Faster forms of stock layers. Names and weights stay, so adapters and saving work."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention import FeedForward
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from diffloom.device.capabilities import prefers_channels_last
from diffloom.kernels import dispatch, products
from diffloom.kernels.frozen import apply_frozen
from diffloom.optimize import activations, blocks
from diffloom.optimize.portable import use_plain_layers

_TOKENS_AT_ONCE = 1024
# Wider layers would lose more by reading their weights once for each piece.
_WIDEST_IN_PIECES = 1024


def _forward(layer: Any, states: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if not torch.compiler.is_compiling():  # A user's own torch.compile needs plain operators.
        if not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
            return dispatch.apply(layer, states, weight, bias)
        learns = weight.requires_grad or (bias is not None and bias.requires_grad)
        if not learns and getattr(layer, "padding_mode", "zeros") == "zeros":
            return apply_frozen(layer, states, weight)
    if products.is_pointwise(layer):
        return products.by_position(layer, states, lambda rows: F.linear(rows, weight.flatten(1), bias))
    return layer._conv_forward(states, weight, bias)


class TunedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, input)


class TunedConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, input)


class FeedForwardInPieces(FeedForward):
    """A few tokens at a time, so that the wide hidden states stay in a CPU's cache."""

    def forward(self, states: Tensor) -> Tensor:
        pieces, stock = states.shape[:-1].numel() // _TOKENS_AT_ONCE, super().forward
        if pieces < 2 or states.shape[-1] > _WIDEST_IN_PIECES or torch.is_grad_enabled():
            return stock(states)
        return torch.cat([stock(piece.contiguous()) for piece in states.chunk(pieces, -2)], -2)


_ON_A_CPU: dict[type, type] = {nn.Linear: TunedLinear, nn.Conv2d: TunedConv2d, FeedForward: FeedForwardInPieces}
_ON_A_CPU |= activations.TUNED | blocks.TUNED


def tune_layers(
    model: nn.Module, device: torch.device, own: Mapping[type, type], *, channels_last: bool = True
) -> None:
    """`own` has a family's further classes. Trainable weights keep their layout, which optimizers rely on."""
    channels_last = channels_last and prefers_channels_last(device)
    for module in model.modules():
        if type(module) is nn.Conv2d and channels_last and not module.weight.requires_grad:
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        if device.type == "cpu":
            module.__class__ = own.get(type(module)) or _ON_A_CPU.get(type(module), type(module))
        elif device.type == "cuda" and channels_last and type(module) is ResnetBlock2D:
            module.__class__ = blocks.TransposingResnetBlock2D
        if type(activation := getattr(module, "nonlinearity", None)) is nn.SiLU:
            activation.__class__ = activations.InPlaceSiLU
    if device.type == "cpu":
        use_plain_layers(model)
