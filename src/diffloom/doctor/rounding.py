"""Measuring stock diffusers' own rounding error in fp16 or bf16 on the CPU, as the yardstick for diffloom's.

No fixed bound suits all models, since that error differs many times over: some even round their timestep.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffloom.assembly.model import Model
from diffloom.baseline.lora import add_lora, denoising_loss, encode_example
from diffloom.baseline.stock import load_network
from diffloom.device.memory import HOST
from diffloom.optimize.portable import use_plain_layers

_NOISE_LEVELS = 0.23, 0.47, 0.71, 0.93
_LOSS_SCALE = 1024  # Small gradients would underflow in fp16.


class RoundedNoise(TorchFunctionMode):
    """A context in which noise is sampled in fp32 and then rounded, as a half type may give a seed other noise."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.randn and kwargs.get("dtype"):
            return function(*args, **kwargs | {"dtype": torch.float32}).to(kwargs["dtype"])
        return function(*args, **kwargs)


def gradient_error(model: Model, caption: str, size: tuple[int, int], dtype: torch.dtype) -> float:
    """Return the relative error against fp32 of a peft LoRA's gradients in `dtype`, over several noise levels."""
    exact = _gradients(model, caption, size, torch.float32)
    with warnings.catch_warnings(action="ignore"):  # torch warns about stock norms that miss a fused kernel.
        rounded = _gradients(model, caption, size, dtype)
    return float((rounded - exact).norm() / exact.norm())


def _gradients(model: Model, caption: str, size: tuple[int, int], dtype: torch.dtype) -> Tensor:
    example = encode_example(model, caption, size, dtype, HOST)
    denoiser = load_network(model, model.family.denoiser.name, dtype)
    if torch.accelerator.is_available():  # With an accelerator's plug-in installed, some stock layers fail on the CPU.
        use_plain_layers(denoiser)
    weights = add_lora(denoiser, model.family.denoiser)
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        if weight.any():  # peft initializes each A matrix without a seed, and each B matrix to zero.
            weight.data = torch.randn(weight.shape, generator=generator) * weight[0].numel() ** -0.5
    gradients: list[Tensor] = []
    for level in _NOISE_LEVELS:
        noise = torch.randn(example.latents.shape, generator=generator)
        loss = denoising_loss(model, denoiser, example, noise, level) * _LOSS_SCALE
        gradients += torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])
