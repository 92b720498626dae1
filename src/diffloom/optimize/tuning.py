"""Replacing stock layers by faster subclasses. Names and weights stay, so LoRAs and saving still work."""

from collections.abc import Mapping

import torch
from diffusers.models.attention import FeedForward
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from diffloom.device.capabilities import prefers_channels_last
from diffloom.layers.layer import as_layer, is_layer
from diffloom.optimize import activations, blocks
from diffloom.optimize.portable import use_plain_layers
from diffloom.runtime.stock import Network

_TOKENS_AT_ONCE = 1024
# Wider layers would lose more by reading their weights once for each piece.
_WIDEST_IN_PIECES = 1024


class FeedForwardInPieces(FeedForward):
    """A feed-forward layer that runs a few tokens at a time, so that its hidden states stay in the CPU's cache."""

    def forward(self, states: Tensor) -> Tensor:
        stock = super().forward
        pieces = states.shape[:-1].numel() // _TOKENS_AT_ONCE
        if pieces < 2 or states.shape[-1] > _WIDEST_IN_PIECES or torch.is_grad_enabled():
            return stock(states)
        return torch.cat([stock(piece.contiguous()) for piece in states.chunk(pieces, -2)], -2)


_ON_A_CPU: dict[type, type] = {FeedForward: FeedForwardInPieces} | activations.TUNED | blocks.TUNED


def tune_layers(model: Network, device: torch.device, own: Mapping[type, type], *, channels_last: bool = True) -> None:
    """Give a network the layer classes and the weight layout that are fastest on a device.

    `own` maps further stock classes to a family's versions. Trainable weights keep their layout, for the optimizer.
    """
    channels_last = channels_last and prefers_channels_last(device)
    for module in model.modules():
        if is_layer(module) and as_layer(module).weight.ndim == 4 and channels_last and not module.weight.requires_grad:
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        if device.type == "cpu":
            module.__class__ = own.get(type(module)) or _ON_A_CPU.get(type(module), type(module))
        elif device.type == "cuda" and channels_last and type(module) is ResnetBlock2D:
            module.__class__ = blocks.TransposingResnetBlock2D
        if type(activation := getattr(module, "nonlinearity", None)) is nn.SiLU:
            activation.__class__ = activations.InPlaceSiLU
    if device.type == "cpu":
        use_plain_layers(model)


def tune_linear_layers(model: Network) -> None:
    """Give a network diffloom's linear layers and nothing else. That is safe whatever the code around them does."""
    for module in model.modules():
        if type(module) is nn.Linear:
            as_layer(module)
