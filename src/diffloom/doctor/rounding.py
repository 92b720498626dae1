"""How far stock diffusers itself strays from fp32 in a half type, on the CPU.

That differs many times over between models, so no fixed bound suits all: some round their timestep to the half type.
"""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffloom.assembly.model import Model
from diffloom.baseline.lora import add_lora, denoising_loss, encode_example
from diffloom.baseline.stock import load_network
from diffloom.device.memory import HOST
from diffloom.optimize.portable import use_plain_layers
from diffloom.optimize.precision import sample_noise_in_fp32
from diffloom.runtime.stock import Pipeline
from diffloom.runtime.wrapping import wrap

_NOISE_LEVELS = 0.23, 0.47, 0.71, 0.93
_LOSS_SCALE = 1024  # Small gradients would underflow in fp16.


def round_fp32_noise(pipeline: Pipeline, dtype: torch.dtype) -> None:
    """Start a stock pipeline from the noise of fp32. In a half type, a seed may give other noise altogether."""
    sample_noise_in_fp32(pipeline)
    wrap(pipeline, "prepare_latents", functools.partial(_rounded, dtype))


def _rounded(dtype: torch.dtype, prepare: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return tree_map_only(Tensor, cast, prepare(*args, **kwargs))


def gradient_error(model: Model, caption: str, size: tuple[int, int], dtype: torch.dtype) -> float:
    """Return the relative error of the gradients of a peft LoRA in `dtype`, over several noise levels."""
    exact = _gradients(model, caption, size, torch.float32)
    with warnings.catch_warnings(action="ignore"):  # torch remarks on stock norms that miss a fused kernel.
        rounded = _gradients(model, caption, size, dtype)
    return float((rounded - exact).norm() / exact.norm())


def _gradients(model: Model, caption: str, size: tuple[int, int], dtype: torch.dtype) -> Tensor:
    example = encode_example(model, caption, size, dtype, HOST)
    denoiser = load_network(model, model.family.denoiser.name, dtype)
    if torch.accelerator.is_available():  # With its plug-in installed, some stock layers fail on the CPU.
        use_plain_layers(denoiser)
    weights = add_lora(denoiser, model.family.denoiser)
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        if weight.any():  # peft draws the first matrix of each pair unseeded, and starts the second at zero.
            weight.data = torch.randn(weight.shape, generator=generator) * weight[0].numel() ** -0.5
    gradients: list[Tensor] = []
    for level in _NOISE_LEVELS:
        noise = torch.randn(example.latents.shape, generator=generator)
        loss = denoising_loss(model, denoiser, example, noise, level) * _LOSS_SCALE
        gradients += torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
    return torch.cat([each.flatten() for each in gradients])
