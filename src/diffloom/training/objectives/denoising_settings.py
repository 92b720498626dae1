"""The settings of `objective=denoising`: which noise is added, and how the prediction's error is weighted."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from diffloom.errors import InputError
from diffloom.training.sections import Section, Setting
from diffloom.training.settings import Settings


class Timesteps(Section):
    """The distribution of noise levels."""

    sampling: Annotated[
        str | None,
        Setting("The noise levels' distribution", unset="the family's", choices=("uniform", "logit_normal", "mode")),
    ] = None
    mean: Annotated[float, Setting("The mean of logit_normal", ge=-10, le=10)] = 0.0
    std: Annotated[float, Setting("The standard deviation of logit_normal", ge=0, le=10)] = 1.0
    mode_scale: Annotated[float, Setting("How much mode favours the middle", ge=-1, le=1.75)] = 1.29
    shift: Annotated[
        float | Literal["drawing", "flux", "qwen", "krea"] | None,
        Setting(
            "Above 1 favours high noise; drawing, flux, qwen and krea depend on the size",
            unset="the family's",
            ge=0.01,
            le=100,
        ),
    ] = None
    patch: Annotated[int, Setting("The patch size that a shift by size assumes", ge=1, le=2)] = 2
    min: Annotated[float, Setting("The lowest noise level", ge=0, le=1)] = 0.0
    max: Annotated[float, Setting("The highest noise level; 1 is pure noise", ge=0, le=1)] = 1.0
    offset: Annotated[float, Setting("Added to the timestep that a flow model gets", ge=0, le=0.1)] = 0.0


class Noise(Section):
    """Variations of the Gaussian noise."""

    offset_adaptive: Annotated[float, Setting("Adds this much of a channel's mean to noise_offset", ge=-10, le=10)] = (
        0.0
    )
    offset_random: Annotated[bool, Setting("Use a random share of noise_offset")] = False
    levels: Annotated[int, Setting("Layers of multi-resolution noise; 6 is usual", ge=0, le=32)] = 0
    discount: Annotated[float, Setting("Each coarser layer's relative strength", ge=0, le=1)] = 0.3
    perturbation: Annotated[float, Setting("Extra noise in the input only; 0.1 is usual", ge=0, le=10)] = 0.0
    perturbation_random: Annotated[bool, Setting("Use a random share of noise.perturbation")] = False
    zero_terminal_snr: Annotated[bool, Setting("End the schedule in pure noise; not for flows", fixed=True)] = False


class Loss(Section):
    """The distance between the prediction and the target, and its weight at each noise level."""

    name: Annotated[str, Setting("The loss function", choices=("l2", "l1", "huber", "smooth_l1"))] = "l2"
    huber_c: Annotated[float, Setting("The threshold of huber and smooth_l1", gt=0)] = 0.1
    huber_schedule: Annotated[
        str, Setting("How the threshold falls as noise rises", choices=("constant", "exponential", "snr"))
    ] = "constant"
    weighting: Annotated[
        str | None,
        Setting(
            "Weight the loss by noise level; all but debiased are for flows",
            choices=("debiased", "sigma_sqrt", "cosmap", "weighted"),
        ),
    ] = None
    audio_weight: Annotated[float, Setting("The weight of the sound's loss beside the video's", ge=0)] = 1.0
    prediction: Annotated[
        str | None,
        Setting(
            "What the denoiser predicts; not for flows",
            unset="the model's",
            choices=("epsilon", "v_prediction"),
            fixed=True,
        ),
    ] = None


class DenoisingSettings(Settings):
    """The settings of a run with the ordinary denoising loss."""

    embedded_guidance: Annotated[float, Setting("The guidance input of a guidance-distilled model", ge=0)] = 1.0
    min_snr_gamma: Annotated[float | None, Setting("Min-SNR weighting, not for flows; 5 is usual", gt=0)] = None
    noise_offset: Annotated[
        float, Setting("Offset noise, for very dark or bright images; 0.05 is usual", ge=0, le=10)
    ] = 0.0
    timesteps: Timesteps = Field(default_factory=Timesteps)
    noise: Noise = Field(default_factory=Noise)
    loss: Loss = Field(default_factory=Loss)

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if self.timesteps.min > self.timesteps.max:
            raise InputError("timesteps.min is above timesteps.max; swap them")
        return self

    @property
    def scheduler_changes(self) -> dict[str, Any]:
        changes = {"prediction_type": self.loss.prediction, "rescale_betas_zero_snr": self.noise.zero_terminal_snr}
        return {key: value for key, value in changes.items() if value}


SETTINGS = DenoisingSettings
