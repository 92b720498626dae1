"""The ordinary training objective: add noise to a latent, and compare the denoiser's prediction with its target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from diffloom.assembly.model import Model
from diffloom.device.streams import upload
from diffloom.errors import InputError
from diffloom.spec import Condition, DenoiserSpec
from diffloom.training.diffusion import Diffusion, as_tensor
from diffloom.training.inputs.encodings import EncodedSound, Encodings
from diffloom.training.inputs.examples import Example
from diffloom.training.objective import Objective
from diffloom.training.objectives.denoising_noise import sample_level, sample_noise, shift_by_size
from diffloom.training.objectives.denoising_settings import DenoisingSettings
from diffloom.training.streams import predict_streams
from diffloom.training.trainable import TrainableModel

# fmt: off
_WEIGHTED = (
    0.447, 0.582, 0.716, 0.729, 0.716, 0.715, 0.731, 0.762, 0.805, 0.86, 0.925,
    1.0, 1.083, 1.172, 1.264, 1.355, 1.441, 1.507, 1.507, 1.375, 0.906,
)
"""ai-toolkit's weights for `timestep_type: weighted`, read off its table at even steps from clean to pure noise."""
# fmt: on
_MAX_ATTEMPTS = 10_000


@dataclass(frozen=True)
class NoisedSample:
    """One example's noisy latent, with the prediction that the denoiser should make and the weight of its loss."""

    noisy: Tensor
    time: float
    target: Tensor
    weight: float
    sound: "NoisedSample | None" = None
    """The same for a video's sound, whose weight is 0 if the example is silent."""


class Denoising(Objective[DenoisingSettings]):
    """The denoising or flow-matching loss that the model was first trained with."""

    settings_class = DenoisingSettings

    def __init__(self, model: Model, settings: DenoisingSettings) -> None:
        super().__init__(model, settings)
        self._flow = model.family.flow
        self._diffusion = Diffusion(model, settings)
        self._weighting_powers = self._diffusion.signal_powers
        if settings.follows.snr_ignores_rescaling and not self._flow:
            self._weighting_powers = self._diffusion.powers_with({"rescale_betas_zero_snr": False})

    @classmethod
    def resolve(cls, settings: DenoisingSettings, model: Model) -> None:
        flow = model.family.flow
        title = model.family.title
        loss = settings.loss
        if flow and settings.min_snr_gamma:
            raise InputError(f"min_snr_gamma is not for flow-matching models such as {title}; use timesteps.* instead")
        not_for_flows = {
            "loss.prediction": loss.prediction,
            "noise.zero_terminal_snr": settings.noise.zero_terminal_snr,
            "loss.weighting=debiased": loss.weighting == "debiased",
            "loss.huber_schedule=snr": loss.huber_schedule == "snr",
        }
        for name, is_used in not_for_flows.items():
            if flow and is_used:
                raise InputError(f"{name} is not for flow-matching models such as {title}; leave it out")
        if not flow and loss.weighting not in (None, "debiased"):
            raise InputError(f"loss.weighting={loss.weighting} is for flow models, which {title} is not; leave it out")
        if flow and settings.timesteps.shift is None:
            settings.timesteps.shift = flow.training_shift
        settings.timesteps.sampling = settings.timesteps.sampling or ("logit_normal" if flow else "uniform")

    def losses(
        self, learner: str, examples: Sequence[Example], trainable: TrainableModel, encodings: Encodings
    ) -> Tensor:
        """Return the mean error of each example's prediction, weighted by its mask and its share of the step."""
        device = trainable.device
        spec = self.model.family.with_role(DenoiserSpec)[examples[0].expert]
        levels = spec.noise_levels(self.model.source.index)
        samples = [
            self.add_noise(
                *encodings.posterior(example.sample, example.crop),
                example.seed,
                levels,
                encodings.sound(example.sample, example.crop),
            )
            for example in examples
        ]
        sounds = [sample.sound for sample in samples if sample.sound]
        streams = [samples, sounds] if sounds else [samples]
        noisy = [upload(torch.stack([sample.noisy for sample in stream]), device) for stream in streams]
        condition = self._condition(examples, trainable, encodings)
        offset = self.settings.timesteps.offset if self._flow else 0
        time = as_tensor([sample.time + offset for sample in samples], device)
        predictions = predict_streams(spec, trainable.network(spec.name), noisy, time, condition)
        losses = self._losses_of(predictions[0], samples, examples, encodings)
        return losses + self._losses_of(predictions[1], sounds, examples, encodings) if sounds else losses

    def _losses_of(
        self, prediction: Tensor, samples: Sequence[NoisedSample], examples: Sequence[Example], encodings: Encodings
    ) -> Tensor:
        """Return each example's weighted loss in one stream."""
        device = prediction.device
        target = upload(torch.stack([sample.target for sample in samples]), device)
        weights = as_tensor(
            [example.weight * sample.weight for example, sample in zip(examples, samples, strict=True)], device
        )
        errors = self._distances(prediction.float() - target, samples)
        if any(example.sample.mask for example in examples):
            unmasked = torch.ones(errors.shape[2:])
            masks = [
                encodings.mask(example.sample.mask, example.crop) if example.sample.mask else unmasked
                for example in examples
            ]
            errors = errors * upload(torch.stack(masks)[:, None], device)
        return errors.flatten(1).mean(1) * weights

    def _condition(self, examples: Sequence[Example], trainable: TrainableModel, encodings: Encodings) -> Condition:
        """Return everything that the denoiser gets besides the noisy latents and the time."""
        condition = encodings.text([example.text for example in examples])
        condition |= trainable.encode([example.caption for example in examples])
        if references := [example.text[1] for example in examples if example.text[1]]:
            # The pipelines also take the mean of a reference's posterior.
            means = [encodings.posterior(*reference)[0] for reference in references]
            condition["reference"] = upload(torch.stack(means), trainable.device)
        condition |= encodings.first_frames([(example.sample, example.crop) for example in examples])
        sizes = [example.crop.size_condition(self.settings.follows.size_condition) for example in examples]
        condition["frame"] = as_tensor(sizes, trainable.device)
        if fps := self.settings.data.fps:
            condition["fps"] = torch.tensor(fps)
        if self.settings.embedded_guidance != 1:
            condition["guidance"] = as_tensor([self.settings.embedded_guidance] * len(examples), trainable.device)
        return condition

    def _distances(self, errors: Tensor, samples: Sequence[NoisedSample]) -> Tensor:
        """Return the loss of each element.

        `huber` and `smooth_l1` are the pseudo-Huber loss (Khrapov et al. 2024), scaled to l2 near 0 or to l1 far off.
        """
        name = self.settings.loss.name
        if name in ("l2", "l1"):
            return errors.square() if name == "l2" else errors.abs()
        thresholds = as_tensor([self._huber_threshold(sample.time) for sample in samples], errors.device)
        thresholds = thresholds.view(-1, *[1] * (errors.ndim - 1))
        distances = 2 * (torch.hypot(errors, thresholds) - thresholds)
        return distances * thresholds if name == "huber" else distances

    def _huber_threshold(self, time: float) -> float:
        loss = self.settings.loss
        if loss.huber_schedule == "snr":
            sigma = math.sqrt(1 / max(self._diffusion.signal_powers[int(time)], 1e-20) - 1)
            return loss.huber_c + (1 - loss.huber_c) / (1 + sigma) ** 2
        level = time if self._flow else time / len(self._diffusion.signal_powers)
        return loss.huber_c**level if loss.huber_schedule == "exponential" else loss.huber_c

    def add_noise(
        self,
        mean: Tensor,
        std: Tensor,
        seed: int,
        levels: tuple[float, float] = (0, 1),
        sound: EncodedSound | None = None,
    ) -> NoisedSample:
        """Sample a latent from its posterior, and add noise. An expert gets only the noise levels within `levels`.

        A video's sound gets the same level of noise, without the `noise.*` options, which are made for pictures.
        """
        generator = torch.Generator().manual_seed(seed)
        level = self._sample_level(self._shift(mean.shape), *levels, generator)
        clean = mean + std * torch.randn(mean.shape, generator=generator)
        noise, added = sample_noise(clean, self.settings, generator)
        count = len(self._diffusion.signal_powers)
        time = level if self._flow else min(int(level * count), count - 1)
        weight = self._flow_weight(level) if self._flow else self._snr_weight(self._weighting_powers[int(time)])
        at = self._diffusion.level(time)
        sample = NoisedSample(at.mix(clean, added), time, self._diffusion.target_at(at, clean, noise), weight)
        if sound is None:
            return sample
        clean = sound.mean + sound.std * torch.randn(sound.mean.shape, generator=generator)
        noise = torch.randn(clean.shape, generator=generator)
        weight *= self.settings.loss.audio_weight if sound.is_audible else 0
        noised = NoisedSample(at.mix(clean, noise), time, self._diffusion.target_at(at, clean, noise), weight)
        return replace(sample, sound=noised)

    def _sample_level(self, shift: float, lowest: float, highest: float, generator: torch.Generator) -> float:
        for _ in range(_MAX_ATTEMPTS):
            level = sample_level(self.settings.timesteps, shift, generator)
            if lowest <= round(level, 9) <= highest:
                return level
        raise InputError(
            f"the settings timesteps.* give hardly any noise level from {lowest} to {highest}, where one of the "
            "experts runs; change them, or set lora.expert to the other one"
        )

    def _shift(self, shape: torch.Size) -> float:
        """Return the timestep shift for a latent of this shape.

        If `timesteps.shift` is None or `drawing`, it is the shift that the model uses for generation.
        """
        shift = self.settings.timesteps.shift
        if shift is None or shift == "drawing":
            if not self._flow:
                return 1
            return self._flow.authors_shift(self.model.source) or self._flow.shift(self._diffusion.config, shape)
        return shift_by_size(shift, shape, self.settings.timesteps.patch) if isinstance(shift, str) else shift

    def _flow_weight(self, level: float) -> float:
        """Return the weight of a flow model's loss. `sigma_sqrt` and `cosmap` are from Esser et al. 2024."""
        match self.settings.loss.weighting:
            case "sigma_sqrt":
                return max(level, 1e-3) ** -2
            case "cosmap":
                return 2 / (math.pi * (level**2 + (1 - level) ** 2))
            case "weighted":
                return float(np.interp(level, np.linspace(0, 1, len(_WEIGHTED)), _WEIGHTED))
        return 1.0

    def _snr_weight(self, power: float) -> float:
        """Return the Min-SNR weight (Hang et al. 2023), times that of debiased estimation (Yu et al. 2023)."""
        snr = max(power, 1e-20) / (1 - power)
        weight = 1.0
        if gamma := self.settings.min_snr_gamma:
            target = "epsilon" if self.settings.follows.min_snr_ignores_target else self._diffusion.target
            weight = min(snr, gamma) / {"epsilon": snr, "v_prediction": snr + 1, "sample": 1}[target]
        if self.settings.loss.weighting == "debiased":
            snr = min(snr, 1000)
            weight /= snr + 1 if self._diffusion.target == "v_prediction" else math.sqrt(snr)
        return weight


OBJECTIVE = Denoising
