"""A model's forward process: how much signal and noise each time has, and what the denoiser predicts there."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from diffusers import DDPMScheduler
from torch import Tensor

from diffloom.assembly.model import Model
from diffloom.device.streams import upload
from diffloom.errors import InputError
from diffloom.training.settings import Settings

_SCHEDULE = "num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas", "rescale_betas_zero_snr"


@dataclass(frozen=True)
class Level:
    """A noise level, at which a latent is `signal * clean + noise * ε`. Tensors have a value for each batch entry."""

    time: float | Tensor
    """The timestep that the denoiser gets."""
    signal: float | Tensor
    noise: float | Tensor

    def mix(self, clean: Tensor, noise: Tensor) -> Tensor:
        return self.signal * clean + self.noise * noise


CLEAN = Level(0, 1, 0)


class Diffusion:
    """A model's forward process: a rectified flow (Liu et al. 2022), or diffusion that predicts ε, v or x₀."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.config = {**model.source.config_of("scheduler"), **settings.scheduler_changes}
        self.target = "flow" if model.family.flow else self.config.get("prediction_type", "epsilon")
        self.signal_powers: list[float] = []
        if model.family.flow:
            return
        if "beta_schedule" not in self.config or self.target not in ("epsilon", "v_prediction", "sample"):
            raise InputError(
                f"{model.source.choice.name} was trained for {model.source.index['scheduler'][1]} with "
                f"{self.target}, an objective that diffloom does not have; use a model with a beta schedule"
            )
        self.signal_powers = self.powers_with({})

    def powers_with(self, changes: Mapping[str, object]) -> list[float]:
        """Return `alphas_cumprod`, the signal power at each timestep, with these changes to the scheduler's config."""
        schedule = {key: self.config[key] for key in _SCHEDULE if key in self.config}
        return DDPMScheduler(**{**schedule, **changes}).alphas_cumprod.tolist()

    def level(self, time: float) -> Level:
        """Return the noise level at a time, which is σ for a flow and otherwise a timestep."""
        if self.target == "flow":
            return Level(time, 1 - time, time)
        power = self.signal_powers[int(time)]
        return Level(int(time), math.sqrt(power), math.sqrt(1 - power))

    def target_at(self, level: Level, clean: Tensor, noise: Tensor) -> Tensor:
        """Return what the denoiser should predict for a clean latent that was mixed with this noise."""
        match self.target:
            case "flow":
                return noise - clean
            case "v_prediction":
                return level.signal * noise - level.noise * clean
        return noise if self.target == "epsilon" else clean

    def parts_of(self, noisy: Tensor, prediction: Tensor, level: Level) -> tuple[Tensor, Tensor]:
        """Convert the denoiser's prediction for a noisy latent into estimates of the clean latent and of the noise."""
        signal = level.signal
        noise = level.noise
        match self.target:
            case "flow":
                return noisy - noise * prediction, noisy + signal * prediction
            case "v_prediction":
                return signal * noisy - noise * prediction, noise * noisy + signal * prediction
            case "epsilon":
                return (noisy - noise * prediction) / signal, prediction
        return prediction, (noisy - signal * prediction) / noise


def as_tensor(values: object, device: torch.device) -> Tensor:
    """Copy numbers to a device as fp32, without waiting for the device."""
    return upload(torch.as_tensor(values, dtype=torch.float32), device)
