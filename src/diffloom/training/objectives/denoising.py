"""Noising a latent, and what the denoiser should then predict."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diffloom.assembly.model import Model
from diffloom.device.streams import upload
from diffloom.errors import InputError
from diffloom.spec import DenoiserSpec
from diffloom.training.inputs.encodings import Encodings
from diffloom.training.inputs.examples import Example
from diffloom.training.objectives import Objective
from diffloom.training.objectives.diffusion import Diffusion
from diffloom.training.objectives.noise import sample_level, sample_noise, shift_by_size
from diffloom.training.settings import Settings
from diffloom.training.trainable import TrainableModel

# ai-toolkit's weights for `timestep_type: weighted`, read off its table at even steps from clean to pure noise.
_WEIGHTED = (
    *(0.447, 0.582, 0.716, 0.729, 0.716, 0.715, 0.731, 0.762, 0.805, 0.86, 0.925),
    *(1.0, 1.083, 1.172, 1.264, 1.355, 1.441, 1.507, 1.507, 1.375, 0.906),
)
_MOST_DRAWS = 10_000


@dataclass(frozen=True)
class NoisedSample:
    noisy: Tensor
    time: float
    target: Tensor
    weight: float = 1.0


class Denoising(Objective):
    """The loss that the model was first trained with."""

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self._flow, self._diffusion = model.family.flow, Diffusion(model, settings)
        self._signal_powers, self._target = self._diffusion.signal_powers, self._diffusion.target
        self._weighting_powers = self._signal_powers
        if settings.follows.snr_ignores_rescaling and not self._flow:
            self._weighting_powers = self._diffusion.powers_with({"rescale_betas_zero_snr": False})
        self._time_offset = settings.timesteps.offset if self._flow else 0

    @classmethod
    def resolve(cls, settings: Settings, model: Model) -> None:
        flow, timesteps = model.family.flow, settings.timesteps
        if flow and timesteps.shift is None:
            timesteps.shift = flow.training_shift
        timesteps.sampling = timesteps.sampling or ("logit_normal" if flow else "uniform")

    def losses(
        self, learner: str, examples: Sequence[Example], trainee: TrainableModel, encodings: Encodings
    ) -> Tensor:
        """Return the mean error of each example's prediction, weighted by its mask and its share."""
        device = trainee.device

        def as_tensor(values: object) -> Tensor:
            return upload(torch.tensor(values, dtype=torch.float32), device)

        spec = self.model.family.with_role(DenoiserSpec)[examples[0].expert]
        levels = spec.noise_levels(self.model.source.index)
        samples = [self.add_noise(*encodings.posterior(each.sample, each.crop), each.seed, levels) for each in examples]
        noisy = upload(torch.stack([sample.noisy for sample in samples]), device)
        target = upload(torch.stack([sample.target for sample in samples]), device)
        captions = [example.caption for example in examples]
        condition = encodings.text([example.text for example in examples]) | trainee.encode(captions)
        if references := [image for example in examples if (image := example.text[1])]:
            # The pipelines take a reference's mean, too.
            means = [encodings.posterior(*image)[0] for image in references]
            condition["reference"] = upload(torch.stack(means), device)
        condition |= encodings.first_frames([(example.sample, example.crop) for example in examples])
        condition["frame"] = as_tensor(
            [each.crop.size_condition(self.settings.follows.size_condition) for each in examples]
        )
        if (guidance := self.settings.embedded_guidance) != 1:
            condition["guidance"] = as_tensor([guidance] * len(examples))
        time = as_tensor([sample.time + self._time_offset for sample in samples])
        prediction = spec.predict(trainee.network(spec.name), noisy, time, condition)
        weights = as_tensor([example.weight * sample.weight for example, sample in zip(examples, samples, strict=True)])
        errors = self._distances(
            prediction.float() - target, lambda: as_tensor([self._huber_threshold(each.time) for each in samples])
        )
        if any(example.sample.mask for example in examples):
            masks = (encodings.mask(example.sample, example.crop) for example in examples)
            whole = torch.ones(errors.shape[2:])
            errors = errors * upload(torch.stack([whole if each is None else each for each in masks])[:, None], device)
        return errors.flatten(1).mean(1) * weights

    def _distances(self, errors: Tensor, thresholds: Callable[[], Tensor]) -> Tensor:
        """Huber and smooth_l1 are the pseudo-Huber loss (Khrapov et al. 2024), scaled to l2 near 0 or to l1 far off."""
        if (name := self.settings.loss.name) in ("l2", "l1"):
            return errors.square() if name == "l2" else errors.abs()
        threshold = thresholds().view(-1, *[1] * (errors.ndim - 1))
        distances = 2 * (torch.hypot(errors, threshold) - threshold)
        return distances * threshold if name == "huber" else distances

    def _huber_threshold(self, time: float) -> float:
        loss = self.settings.loss
        if loss.huber_schedule == "snr":
            sigma = math.sqrt(1 / max(self._signal_powers[int(time)], 1e-20) - 1)
            return loss.huber_c + (1 - loss.huber_c) / (1 + sigma) ** 2
        level = time if self._flow else time / len(self._signal_powers)
        return loss.huber_c ** (level if loss.huber_schedule == "exponential" else 1)

    def add_noise(self, mean: Tensor, std: Tensor, seed: int, levels: tuple[float, float] = (0, 1)) -> NoisedSample:
        """Sample one posterior, and noise it. An expert gets the part of the distribution that is in its `levels`."""
        generator = torch.Generator().manual_seed(seed)
        drawn = (sample_level(self.settings.timesteps, self._shift(mean.shape), generator) for _ in range(_MOST_DRAWS))
        if (level := next((each for each in drawn if levels[0] <= round(each, 9) <= levels[1]), None)) is None:
            raise InputError(
                "the settings timesteps.* give hardly any noise level from {} to {}, where one of the experts runs; "
                "change them, or set lora.expert to the other one".format(*levels)
            )
        clean = mean + std * torch.randn(mean.shape, generator=generator)
        noise, added = sample_noise(clean, self.settings, generator)
        count = len(self._signal_powers)
        time = level if self._flow else min(int(level * count), count - 1)
        weight = self._flow_weight(level) if self._flow else self._weight(self._weighting_powers[int(time)])
        at = self._diffusion.level(time)
        return NoisedSample(at.mix(clean, added), time, self._diffusion.target_at(at, clean, noise), weight)

    def _shift(self, shape: torch.Size) -> float:
        shift = self.settings.timesteps.shift
        if shift is None or shift == "drawing":
            if not self._flow:
                return 1
            return self._flow.authors_shift(self.model.source) or self._flow.shift(self._diffusion.config, shape)
        return shift_by_size(shift, shape, self.settings.timesteps.patch) if isinstance(shift, str) else shift

    def _flow_weight(self, level: float) -> float:
        """sigma_sqrt and cosmap are from Esser et al. 2024."""
        match self.settings.loss.weighting:
            case "sigma_sqrt":
                return max(level, 1e-3) ** -2
            case "cosmap":
                return 2 / (math.pi * (level**2 + (1 - level) ** 2))
            case "weighted":
                return float(np.interp(level, np.linspace(0, 1, len(_WEIGHTED)), _WEIGHTED))
        return 1.0

    def _weight(self, power: float) -> float:
        """Return the Min-SNR weight (Hang et al. 2023), times that of debiased estimation (Yu et al. 2023)."""
        snr, weight = max(power, 1e-20) / (1 - power), 1.0
        if gamma := self.settings.min_snr_gamma:
            target = "epsilon" if self.settings.follows.min_snr_ignores_target else self._target
            weight = min(snr, gamma) / {"epsilon": snr, "v_prediction": snr + 1, "sample": 1}[target]
        if self.settings.loss.weighting == "debiased":
            snr = min(snr, 1000)
            weight /= snr + 1 if self._target == "v_prediction" else math.sqrt(snr)
        return weight


OBJECTIVE = Denoising
