"""Noising a latent, and what the denoiser should then predict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import DDPMScheduler
from torch import Tensor

from diffloom.assembly.model import Model
from diffloom.device.streams import upload
from diffloom.errors import InputError
from diffloom.training.inputs.encodings import Encodings
from diffloom.training.inputs.examples import Example
from diffloom.training.settings import Settings
from diffloom.training.trainee import Trainee


@dataclass(frozen=True)
class NoisedSample:
    noisy: Tensor
    time: float
    target: Tensor
    weight: float = 1.0


class Denoising:
    """Rectified flow (Liu et al. 2022), or diffusion with ε, v (Salimans and Ho 2022) or x₀ as target."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._family, self._settings = model.family, settings
        self._config = model.source.config_of("scheduler")
        if self._family.is_flow:
            return
        self._target = self._config.get("prediction_type", "epsilon")
        if "beta_schedule" not in self._config or self._target not in ("epsilon", "v_prediction", "sample"):
            raise InputError(
                f"{model.source.choice.name} was trained for {model.source.index['scheduler'][1]} with "
                f"{self._target}, an objective that diffloom does not have; use a model with a beta schedule"
            )
        schedule = (
            "num_train_timesteps",
            "beta_start",
            "beta_end",
            "beta_schedule",
            "trained_betas",
            "rescale_betas_zero_snr",
        )
        scheduler = DDPMScheduler(**{key: self._config[key] for key in schedule if key in self._config})
        self._signal_powers: list[float] = scheduler.alphas_cumprod.tolist()

    def losses(self, examples: Sequence[Example], trainee: Trainee, encodings: Encodings) -> Tensor:
        """Return the mean squared error of each example's prediction, weighted by its mask and its share."""
        device = trainee.device

        def as_tensor(values: Any) -> Tensor:
            return upload(torch.tensor(values, dtype=torch.float32), device)

        samples = [self.add_noise(*encodings.posterior(each.sample, each.crop), each.seed) for each in examples]
        noisy = upload(torch.stack([sample.noisy for sample in samples]), device)
        target = upload(torch.stack([sample.target for sample in samples]), device)
        captions = [example.caption for example in examples]
        condition = encodings.text([example.text for example in examples]) | trainee.encode(captions)
        if references := [picture for example in examples if (picture := example.text[1])]:
            # The pipelines take a reference's mean, too.
            means = [encodings.posterior(*picture)[0] for picture in references]
            condition["reference"] = upload(torch.stack(means), device)
        condition["frame"] = as_tensor([example.crop.frame for example in examples])
        time = as_tensor([sample.time for sample in samples])
        prediction = self._family.predict(trainee.denoiser, noisy, time, condition)
        weights = as_tensor([example.weight * sample.weight for example, sample in zip(examples, samples, strict=True)])
        errors = (prediction.float() - target).square()
        if any(example.sample.mask for example in examples):
            masks = (encodings.mask(example.sample, example.crop) for example in examples)
            whole = torch.ones(errors.shape[2:])
            errors = errors * upload(torch.stack([whole if each is None else each for each in masks])[:, None], device)
        return errors.flatten(1).mean(1) * weights

    def add_noise(self, mean: Tensor, std: Tensor, seed: int) -> NoisedSample:
        """Noise one posterior. Everything is drawn on the CPU in fp32, so the device and dtype do not change it."""
        generator = torch.Generator().manual_seed(seed)
        level = self._noise_level(generator, mean.shape)
        clean = mean + std * torch.randn(mean.shape, generator=generator)
        noise = torch.randn(mean.shape, generator=generator)
        if offset := self._settings.noise_offset:  # Guttenberg 2023. One value for each channel.
            noise += offset * torch.randn(len(mean), *[1] * (mean.ndim - 1), generator=generator)
        if self._family.is_flow:
            return NoisedSample((1 - level) * clean + level * noise, level, noise - clean)
        timestep = min(int(level * len(self._signal_powers)), len(self._signal_powers) - 1)
        power = self._signal_powers[timestep]
        signal, spread = math.sqrt(power), math.sqrt(1 - power)
        targets = {"epsilon": noise, "v_prediction": signal * noise - spread * clean, "sample": clean}
        return NoisedSample(signal * clean + spread * noise, timestep, targets[self._target], self._weight(power))

    def _noise_level(self, generator: torch.Generator, shape: torch.Size) -> float:
        """From 0, clean, to 1, pure noise. Logit-normal sampling and the shift are from Esser et al. 2024."""
        timesteps = self._settings.timesteps
        if timesteps.sampling == "uniform":
            level = torch.rand((), generator=generator).item()
        else:
            level = torch.sigmoid(timesteps.mean + timesteps.std * torch.randn((), generator=generator)).item()
        shift = timesteps.shift or (self._family.flow_shift(self._config, shape) if self._family.is_flow else 1)
        return shift * level / (1 + (shift - 1) * level)

    def _weight(self, power: float) -> float:
        """Min-SNR (Hang et al. 2023)."""
        if not (gamma := self._settings.min_snr_gamma):
            return 1.0
        snr = max(power, 1e-20) / (1 - power)
        return min(snr, gamma) / {"epsilon": snr, "v_prediction": snr + 1, "sample": 1}[self._target]
