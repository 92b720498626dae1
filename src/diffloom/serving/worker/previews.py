"""Cheap previews of an unfinished image, made from its latents by one small matrix multiplication."""

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from diffloom.assembly.model import Model
from diffloom.runtime.stock import Network, Scheduler
from diffloom.spec import Sampling

_FIT_IMAGES = 6
_FIT_LATENT_SIDE = 16
_MAX_FIT_SIDE = 256
_UPSCALE = 2
"""The side, in pixels of the preview, of the square that each latent position becomes."""


class Previewer:
    """A linear map from latents to pixels, fitted by ridge regression to the model's VAE on random colour patches."""

    def __init__(self, model: Model, vae: Network, device: torch.device) -> None:
        self._family = model.family
        self._factor = model.latent_space.factor
        side = min(_FIT_LATENT_SIDE * self._factor, _MAX_FIT_SIDE)
        generator = torch.Generator().manual_seed(0)
        channels = 4 if self._family.autoencoder.has_alpha else 3
        latents = []
        colours = []
        for index in range(_FIT_IMAGES):
            coarse = torch.rand(1, channels, 2 + index, 2 + index, generator=generator) * 2 - 1
            pixels = F.interpolate(coarse, side, mode="nearest" if index % 2 else "bilinear")
            latents.append(_features(self._family.autoencoder.encode(vae, pixels.to(device))[0]))
            patches = F.pixel_unshuffle(F.adaptive_avg_pool2d(pixels, side // self._factor * _UPSCALE), _UPSCALE)
            colours.append(patches[0].flatten(1).T)
        inputs = torch.cat(latents).nan_to_num(0, 0, 0)
        ridge = 1e-3 * inputs.square().sum(0).mean() * torch.eye(inputs.shape[1])
        self._weight = torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ torch.cat(colours))

    def preview(
        self, scheduler: Scheduler, sampling: Sampling, output: Tensor, timestep: Tensor, sample: Tensor
    ) -> Image.Image:
        """Return a small preview image, given the arguments of the latest `scheduler.step`."""
        shape = sampling.height // self._factor, sampling.width // self._factor
        latents = self._family.pipelines.as_latents(self._denoised(scheduler, output, float(timestep), sample), *shape)
        pixels = F.pixel_shuffle((_features(latents) @ self._weight).T.unflatten(1, shape), _UPSCALE)
        return Image.fromarray((pixels.nan_to_num().clamp(-1, 1) * 127.5 + 127.5).byte().movedim(0, -1).numpy())

    def _denoised(self, scheduler: Scheduler, output: Tensor, timestep: float, sample: Tensor) -> Tensor:
        """Return the noise-free latents (x0) that the denoiser's output predicts."""
        if self._family.flow:
            return sample - timestep / scheduler.config.num_train_timesteps * output
        kind = scheduler.config.get("prediction_type", "epsilon")
        if kind == "sample" or not hasattr(scheduler, "alphas_cumprod"):
            return output if kind == "sample" else sample
        alpha_cumprod = max(float(scheduler.alphas_cumprod[int(timestep)]), 1e-8)
        alpha = alpha_cumprod**0.5
        sigma = (1 - alpha_cumprod) ** 0.5
        # Euler and similar schedulers add noise without scaling the signal down.
        noisy = sample * alpha if scheduler.init_noise_sigma > 1 else sample
        return alpha * noisy - sigma * output if kind == "v_prediction" else (noisy - sigma * output) / alpha


def _features(latents: Tensor) -> Tensor:
    """Convert the first image's latents to regression inputs: a row per position, with its channels and a bias of 1."""
    return F.pad(latents[0].float().cpu().flatten(1).T, (0, 1), value=1)
