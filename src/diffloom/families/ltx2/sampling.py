"""How LTX-2 is sampled: its four kinds of guidance, its schedules, and its second stage."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import diffusers
import numpy as np
import torch

from diffloom.errors import InputError
from diffloom.runtime import calls
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Config, FewStepSettings, Pipeline, Preset, Sampling, Source
from diffloom.spec.pipelines import SecondStage

UPSAMPLER = "latent_upsampler"
_FOLLOWING_THE_VIDEO = {"audio_stg_scale": 0.0, "audio_modality_scale": 0.0}
"""The pipeline takes the video's value for the sound's if that is 0. By default the two are equal."""
WITHOUT_GUIDANCE = _FOLLOWING_THE_VIDEO | {"audio_guidance_scale": 1.0, "stg_scale": 0.0, "modality_scale": 1.0}
"""The arguments that turn off the guidance which `guidance_scale` does not."""
_STG_BLOCK = 28
_BASE_SHIFT = 0.95
_LAST_SIGMA = 0.1
_DISTILLED_SIGMAS = 1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875
"""From `constants.py` in Lightricks' pipelines."""
_REFINING_STEPS = 3
_MULTIPLE = 32


def _has_distilled_schedule(source: Source) -> bool:
    """Return whether the scheduler is LTX-2's with its shift turned off, as in the folder of a distilled model."""
    config = source.config_of("scheduler")
    return config.get("base_shift") == _BASE_SHIFT and not config["use_dynamic_shifting"] and config["shift"] == 1


DISTILLED = Preset(
    name="distilled",
    settings=FewStepSettings(steps=8, guidance=1.0, scheduler="euler", shift=1.0, sigmas=_DISTILLED_SIGMAS),
    checkpoints=("distilled",),
    loras=("distilled ... lora",),
    shows_in_configs=lambda source: "transformer" not in source.parts and _has_distilled_schedule(source),
)


def _log_shift(scheduler: Config, tokens: int) -> float:
    from diffusers.pipelines.ltx2.pipeline_ltx2 import calculate_shift

    names = "base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift"
    return calculate_shift(tokens, *(scheduler[name] for name in names))


def shift_by_size(scheduler: Config, latents: torch.Size) -> float:
    """Return the shift that the pipeline computes from the number of video tokens."""
    return math.exp(_log_shift(scheduler, latents[-3:].numel()))


def with_own_schedule(source: Source, sampling: Sampling, tokens: int) -> Sampling:
    """Give an undistilled transformer its usual schedule, if it runs with the configs of a distilled model.

    LTX-2.5's folder has only those configs.
    """
    if (sampling.preset and sampling.preset.given) or sampling.steps < 2 or not _has_distilled_schedule(source):
        return sampling
    scheduler: Any = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=_LAST_SIGMA)
    even = np.linspace(1, 1 / sampling.steps, sampling.steps)
    scheduler.set_timesteps(sigmas=even, mu=_log_shift(source.config_of("scheduler"), tokens))
    sigmas = tuple(scheduler.sigmas[:-1].clamp(max=1).tolist())
    return replace(sampling, preset=FewStepSettings(scheduler="euler", shift=1.0, sigmas=sigmas))


def _has_stg(config: Config) -> bool:
    """Return whether spatio-temporal guidance has an effect. For LTX-2.0, its extra call repeats the ordinary one."""
    return config["perturbed_attn"] and config["num_layers"] > _STG_BLOCK


def check(source: Source, sampling: Sampling) -> None:
    """Refuse the settings that this model would ignore or misread."""
    extra = dict(sampling.extra)
    if sampling.has_last_frame:
        raise InputError.about(
            "{model} cannot end a video on a given frame; leave out $last_image", model=source.choice.name
        )
    if extra.get("stg") and not _has_stg(source.config_of("transformer")):
        raise InputError.about(
            "diffusers has spatio-temporal guidance only for LTX-2.3 and later; leave out $stg",
        )
    if extra.get("audio_guidance", 1) > 1 and sampling.guidance <= 1:
        raise InputError.about(
            "$audio_guidance has an effect only if $guidance is above 1; raise $guidance, or leave out $audio_guidance"
        )


def guidance_arguments(pipeline: Pipeline, sampling: Sampling, batch_size: int) -> Mapping[str, object]:
    """Return the arguments for the further kinds of guidance. A `guidance` of 1 turns them all off."""
    if sampling.guidance <= 1:
        return WITHOUT_GUIDANCE
    return _FOLLOWING_THE_VIDEO | ({} if _has_stg(pipeline.transformer.config) else {"stg_scale": 0.0})


def further_passes(source: Source, sampling: Sampling) -> int:
    """Count the denoiser's runs in a step for spatio-temporal guidance and for modality guidance."""
    if sampling.guidance <= 1:
        return 0
    extra = dict(sampling.extra)
    has_stg = _has_stg(source.config_of("transformer")) and extra.get("stg") != 0
    return int(has_stg) + int(extra.get("modality_guidance", math.inf) > 1)


def _adjust_second_stage(source: Source, sampling: Sampling, scale: float) -> Sampling:
    """Check the second stage, which takes the last steps of the distilled schedule, and runs without guidance."""
    if UPSAMPLER not in source.components:
        raise InputError.about(
            "$hires needs a latent upsampler, which {model} lacks; give its folder with $part {name}=FOLDER",
            model=source.choice.name,
            name=UPSAMPLER,
        )
    config = source.config_of(UPSAMPLER)
    if config["temporal_upsample"]:
        raise InputError(f"this {UPSAMPLER} adds frames, and not pixels; give a spatial one")
    own_scale = config["rational_spatial_scale"] if config["use_rational_resampler"] else 2
    if scale != own_scale:
        raise InputError.about("this model's upsampler has one scale; use $hires {scale:g}", scale=own_scale)
    if sampling.width % _MULTIPLE or sampling.height % _MULTIPLE:
        raise InputError.about("$hires needs a $size whose sides are multiples of {number}", number=2 * _MULTIPLE)
    if not (sampling.preset and sampling.preset.sigmas == _DISTILLED_SIGMAS):
        raise InputError.about(
            "the second stage of $hires needs distilled weights; use a distilled model, or give the LoRA that "
            "Lightricks publishes for yours, such as ltx-2-19b-distilled-lora-384.safetensors, as $hires_lora"
        )
    steps = len(_DISTILLED_SIGMAS)
    strength = sampling.strength or _REFINING_STEPS / steps
    if sampling.steps not in (None, steps) or steps * strength < 1:
        raise InputError.about(
            "the second stage runs a share of {steps} fixed steps; give $hires no steps, and a strength of at least "
            "{least:g}",
            steps=steps,
            least=1 / steps,
        )
    return replace(sampling, steps=steps, strength=strength, guidance=1.0, extra=(), preset=DISTILLED.settings)


@torch.no_grad()
def _second_stage_arguments(pipeline: Pipeline, sampling: Sampling, output: Any) -> Mapping[str, object]:
    """Enlarge the first stage's video, and have it and its sound noised to the level at which the second begins."""
    upsampler = getattr(pipeline, UPSAMPLER)
    sigmas = list(_DISTILLED_SIGMAS[-int(sampling.steps * (sampling.strength or 1)) :])
    trial = copy.deepcopy(pipeline.scheduler)  # A user's shift moves the first level too.
    trial.set_timesteps(sigmas=sigmas)
    return {
        "latents": upsampler(output.frames.to(upsampler.dtype)).float(),
        "audio_latents": output.audio,
        "sigmas": sigmas,
        "noise_scale": float(trial.sigmas[0]),
    }


SECOND_STAGE = SecondStage(adjust=_adjust_second_stage, arguments=_second_stage_arguments)


def tune_pipeline(pipeline: Pipeline) -> None:
    """Keep image-to-video's mask of the first frame beside the timesteps, by which the pipeline multiplies it."""
    if isinstance(pipeline, diffusers.LTX2ImageToVideoPipeline):
        wrap(pipeline, "prepare_latents", _with_mask_on_cpu)


def _with_mask_on_cpu(prepare: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
    latents, mask = prepare(*args, **kwargs)
    return latents, mask.cpu() if mask.is_cuda and calls.in_declared_call() else mask
