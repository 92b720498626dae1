"""Sampling a training example's noise and noise level. That happens on the CPU in fp32, so no device changes it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.training.objectives.denoising_settings import DenoisingSettings, Timesteps

# The logarithm of the shift is a line from 0.5 at 256 tokens to this number of tokens and this value.
_SHIFT_LINES = {"flux": (4096, 1.15), "qwen": (8192, 0.9), "krea": (6400, 1.15)}


def shift_by_size(rule: str, shape: torch.Size, patch: int) -> float:
    """Return the shift that a named rule gives a latent of this shape."""
    most, highest = _SHIFT_LINES[rule]
    tokens = (shape[-2] // patch) * (shape[-1] // patch)
    return math.exp(0.5 + (highest - 0.5) * (tokens - 256) / (most - 256))


def sample_level(timesteps: Timesteps, shift: float, generator: torch.Generator) -> float:
    """Sample a level from 0, clean, to 1, pure noise. The distributions and the shift are from Esser et al. 2024."""
    if timesteps.sampling == "logit_normal":
        level = torch.sigmoid(timesteps.mean + timesteps.std * torch.randn((), generator=generator)).item()
    else:
        level = torch.rand((), generator=generator).item()
    if timesteps.sampling == "mode":
        level += timesteps.mode_scale * (math.cos(math.pi * level / 2) ** 2 - 1 + level)
    return timesteps.min + (timesteps.max - timesteps.min) * shift * level / (1 + (shift - 1) * level)


def sample_noise(clean: Tensor, settings: DenoisingSettings, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the noise to predict, and the noise to add. Stored runs depend on the order of these random numbers."""
    options = settings.noise
    noise = torch.randn(clean.shape, generator=generator)
    if settings.noise_offset:  # Guttenberg 2023. One value for each channel.
        offset = _strength(settings.noise_offset, options.offset_random, generator)
        brightness = clean.mean(tuple(range(1, clean.ndim)), keepdim=True).abs()
        spread = (offset + options.offset_adaptive * brightness).clamp(min=0)
        noise += spread * torch.randn(spread.shape, generator=generator)
    if options.levels:
        noise = _with_coarser_layers(noise, options.levels, options.discount, generator)
    if not options.perturbation:
        return noise, noise
    strength = _strength(options.perturbation, options.perturbation_random, generator)  # Ning et al. 2023.
    return noise, noise + strength * torch.randn(clean.shape, generator=generator)


def _strength(most: float, is_random: bool, generator: torch.Generator) -> float:
    return most * torch.rand((), generator=generator).item() if is_random else most


def _with_coarser_layers(noise: Tensor, levels: int, discount: float, generator: torch.Generator) -> Tensor:
    """Add multi-resolution noise (Whitaker 2023): each layer is two to four times coarser than the one before."""
    planes = noise.shape[:-2].numel()
    sides = noise.shape[-2:]
    for level in range(levels):
        coarseness = (2 + 2 * torch.rand((), generator=generator).item()) ** level
        small = [max(1, int(side / coarseness)) for side in sides]
        layer = F.interpolate(torch.randn(1, planes, *small, generator=generator), sides, mode="bilinear")
        noise = noise + discount**level * layer.view(noise.shape)
        if 1 in small:
            break
    return noise / noise.std()
