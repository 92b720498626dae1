"""LoRA layers for training. peft's take six steps of the backward pass, most over tensors of the full width."""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from diffloom.kernels.cpu import products as cpp


class _FusedLinear(lora.Linear):
    def forward(self, states: Tensor) -> Tensor:
        (name,), base = self.active_adapters, self.base_layer
        down, up = self.lora_A[name].weight, self.lora_B[name].weight
        given = states.to(base.weight.dtype)
        # The gradients' products run over the ranks, the outputs and the tokens, each in pairs.
        is_even = len(down) % 2 == len(up) % 2 == 0
        if name in self.lora_variant or not is_even or not cpp.takes(given, base.weight, base.bias, fewest_rows=1):
            return super().forward(states)
        return _Adapted.apply(given.contiguous(), base.weight, base.bias, down, up, self.scaling[name])


class _LeanLinear(lora.Linear):
    """For an accelerator. peft would copy the input to fp32 and back, and scale and add in further passes."""

    def forward(self, states: Tensor) -> Tensor:
        (name,) = self.active_adapters
        if name in self.lora_variant:
            return super().forward(states)
        output = self.base_layer(states)
        down, up = (each[name].weight.to(output.dtype) for each in (self.lora_A, self.lora_B))
        narrow = F.linear(states.to(output.dtype), down).flatten(0, -2)
        return torch.addmm(output.flatten(0, -2), narrow, up.T, alpha=self.scaling[name]).view(output.shape)


def _weight_gradient(gradient: Tensor, states: Tensor) -> Tensor:
    """`gradient.T @ states`, for a narrow gradient."""
    gradient, states = gradient.flatten(0, -2), states.flatten(0, -2)
    return gradient.T @ states if len(states) % 2 else cpp.linear(gradient.T, states.T, None)


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        down, up = down.to(states.dtype), (up * scale).to(states.dtype)
        narrow = cpp.linear(states, down, None)
        ctx.save_for_backward(states, narrow, weight, down, up)
        ctx.scale = scale
        return cpp.linear(narrow, up, None, cpp.linear(states, weight, bias))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, narrow, weight, down, up = ctx.saved_tensors
        gradient, of_states = gradient.contiguous(), None
        of_narrow = cpp.linear(gradient, up.T, None)
        if ctx.needs_input_grad[0]:
            of_states = cpp.linear(of_narrow, down.T, None, cpp.linear(gradient, weight.T, None))
        of_up = _weight_gradient(narrow, gradient).T.to(torch.float32, memory_format=torch.contiguous_format)
        return of_states, None, None, _weight_gradient(of_narrow, states).float(), of_up.mul_(ctx.scale), None


def fuse_adapters(network: nn.Module, device: torch.device) -> None:
    """Their inner layers are then not called, so this is not for engines that gather weights in hooks."""
    for module in network.modules():
        if type(module) is lora.Linear:
            module.__class__ = _FusedLinear if device.type == "cpu" else _LeanLinear
