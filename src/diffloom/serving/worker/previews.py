"""A rough image from a step's latents, for the cost of one small product."""

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from diffloom.assembly.model import Model
from diffloom.runtime.stock import Network, Scheduler
from diffloom.spec import Sampling

_POSITIONS, _IMAGES, _LARGEST_SIDE, _DETAIL = 16, 6, 256, 2


class Previewer:
    """A linear map from latents to colours. It is fitted to the model's own autoencoder, on random blotches."""

    def __init__(self, model: Model, vae: Network, device: torch.device) -> None:
        self._family, self._factor = model.family, model.latent_space.factor
        side, generator = min(_POSITIONS * self._factor, _LARGEST_SIDE), torch.Generator().manual_seed(0)
        latents, colours = [], []
        for index in range(_IMAGES):
            coarse = torch.rand(1, 3, 2 + index, 2 + index, generator=generator) * 2 - 1
            pixels = F.interpolate(coarse, side, mode="nearest" if index % 2 else "bilinear")
            latents.append(_by_position(self._family.autoencoder.encode(vae, pixels.to(device))[0]))
            detail = F.pixel_unshuffle(F.adaptive_avg_pool2d(pixels, side // self._factor * _DETAIL), _DETAIL)
            colours.append(detail[0].flatten(1).T)
        inputs, targets = torch.cat(latents).nan_to_num(0, 0, 0), torch.cat(colours)
        ridge = 1e-3 * inputs.square().sum(0).mean() * torch.eye(inputs.shape[1])
        self._map = torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ targets)

    def of_step(
        self, scheduler: Scheduler, sampling: Sampling, output: Tensor, time: Tensor, sample: Tensor
    ) -> Image.Image:
        """Make a preview from what the scheduler's step was given."""
        rows, columns = sampling.height // self._factor, sampling.width // self._factor
        clean = self._family.pipelines.as_latents(
            self._predicted(scheduler, output, float(time), sample), rows, columns
        )
        detail = F.pixel_shuffle((_by_position(clean) @ self._map).T.unflatten(1, (rows, columns)), _DETAIL)
        return Image.fromarray((detail.nan_to_num().clamp(-1, 1) * 127.5 + 127.5).byte().movedim(0, -1).numpy())

    def _predicted(self, scheduler: Scheduler, output: Tensor, time: float, sample: Tensor) -> Tensor:
        """The latents without their noise."""
        if self._family.flow:
            return sample - time / scheduler.config.num_train_timesteps * output
        kind = scheduler.config.get("prediction_type", "epsilon")
        if kind == "sample" or not hasattr(scheduler, "alphas_cumprod"):
            return output if kind == "sample" else sample
        power = max(float(scheduler.alphas_cumprod[int(time)]), 1e-8)
        signal, spread = power**0.5, (1 - power) ** 0.5
        noisy = sample * signal if scheduler.init_noise_sigma > 1 else sample  # Euler and its kin add noise unscaled.
        return signal * noisy - spread * output if kind == "v_prediction" else (noisy - spread * output) / signal


def _by_position(latents: Tensor) -> Tensor:
    """The first image's channels at each position, and a one."""
    return F.pad(latents[0].float().cpu().flatten(1).T, (0, 1), value=1)
