"""Translating the noise, timestep and loss options of kohya's scripts and musubi-tuner."""

from diffloom.interop.trainers import musubi_ltx2
from diffloom.interop.trainers.translation import Translation

_SHIFT_RULES: dict[str, str | None] = {
    **dict.fromkeys(("sigma", "uniform", "sigmoid", "shift", "logsnr")),
    "flux_shift": "flux",
    "flux2_shift": "flux",
    "qwen_shift": "qwen",
    "krea2_shift": "krea",
}
"""The choices of `timestep_sampling`, each with the rule by which its shift follows the resolution, if it does."""
# kohya's scripts for FLUX and Anima accept these options, but never read them.
_ONLY_FOR_UNETS = """
    noise_offset noise_offset_random_strength adaptive_noise_scale multires_noise_iterations min_snr_gamma
    debiased_estimation_loss min_timestep max_timestep v_parameterization zero_terminal_snr v_pred_like_loss
    scale_v_pred_loss_like_noise_pred
"""


def translate(translation: Translation, kind: str) -> None:
    """Translate how the run adds noise, samples timesteps and computes its loss."""
    ours = translation.ours
    if kind == "unet":
        _translate_diffusion(translation)
    elif musubi_ltx2.is_used(translation) and musubi_ltx2.has_own_timesteps(translation):
        musubi_ltx2.translate_timesteps(translation)
        _translate_timestep_range(translation)
        _translate_weighting(translation)
    else:
        _translate_flow_matching(translation, kind)
    translation.copy_if_on("ip_noise_gamma", "ip_noise_gamma_random_strength")
    translation.copy("loss_type")
    if ours["loss.name"] in ("huber", "smooth_l1"):
        translation.copy("huber_schedule")
        if kind == "anima" and ours["loss.huber_schedule"] != "constant":
            # The script gives the schedule timesteps from 0 to 1, where it expects them up to 1000.
            translation.refuse("huber_schedule", "for Anima, only constant works as it does in kohya's script")
            ours["loss.huber_schedule"] = "constant"
        schedule = ours["loss.huber_schedule"]
        scale = translation.get("huber_scale", float, 1)
        ours["loss.huber_c"] = translation.get("huber_c", float, 0.1) * (scale if schedule == "constant" else 1)
        if schedule == "exponential" and scale != 1:
            translation.refuse("huber_scale", "diffloom's exponential schedule always starts at 1")


def _translate_timestep_range(translation: Translation) -> None:
    translation.ours["timesteps.min"] = translation.get("min_timestep", float, 0) / 1000
    translation.ours["timesteps.max"] = (translation.get("max_timestep", float) or 1000) / 1000


def _translate_diffusion(translation: Translation) -> None:
    """Translate the noise and timestep options of the scripts for SD and SDXL."""
    translation.copy_if_on(
        "noise_offset", "min_snr_gamma", "adaptive_noise_scale", "noise_offset_random_strength", "zero_terminal_snr"
    )
    if translation.read("multires_noise_iterations"):
        translation.copy("multires_noise_iterations", "multires_noise_discount")
    translation.ours["loss.weighting"] = "debiased" if translation.get("debiased_estimation_loss", bool) else None
    translation.ours["loss.prediction"] = "v_prediction" if translation.get("v_parameterization", bool) else None
    _translate_timestep_range(translation)


def _translate_weighting(translation: Translation) -> None:
    scheme = translation.get("weighting_scheme", str)
    translation.ours["loss.weighting"] = scheme if scheme in ("sigma_sqrt", "cosmap") else None


def _translate_flow_matching(translation: Translation, kind: str) -> None:
    """Translate the timestep options of kohya's scripts for FLUX and Anima, and of musubi-tuner."""
    ours = translation.ours
    default_sampling = "sigmoid" if kind == "anima" else "sigma"
    sampling = translation.read("timestep_sampling", default=default_sampling)
    shift_rule = translation.get("timestep_sampling", _SHIFT_RULES, default_sampling)
    scheme = translation.peek("weighting_scheme")
    ours |= {"timesteps.shift": shift_rule or 1.0, "timesteps.sampling": "logit_normal"}
    if shift_rule and translation.peek("network_module") == "networks.lora_qwen_image_21":
        ours["timesteps.patch"] = 1
    if sampling in ("sigma", "shift"):
        ours["timesteps.shift"] = translation.read("discrete_flow_shift", default=3 if kind == "flux" else 1)
    if sampling == "logsnr" or (sampling == "sigma" and scheme == "logit_normal"):
        # Both count from the noisy end, and the logarithm of the SNR is twice the logit of the noise level.
        scale = 0.5 if sampling == "logsnr" else 1
        ours["timesteps.mean"] = 0 - scale * translation.get("logit_mean", float, 0)
        ours["timesteps.std"] = scale * translation.get("logit_std", float, 1)
    elif sampling == "sigma" and scheme == "mode":
        ours["timesteps.sampling"] = "mode"
        translation.copy("mode_scale")
    elif sampling in ("sigma", "uniform"):
        ours["timesteps.sampling"] = "uniform"
    else:
        translation.copy("sigmoid_scale")
    if kind != "flux":
        _translate_weighting(translation)
    elif sampling == "sigma":
        translation.get("weighting_scheme", str)  # This records it as translated.
    if kind == "musubi":
        translation.record_no_effect("guidance_scale")  # musubi-tuner gives its image models 1, or no guidance.
        if sampling != "sigma":  # With `sigma` the range has other units, so it is left unread and gets refused.
            _translate_timestep_range(translation)
            ours["timesteps.offset"] = 0.001  # musubi-tuner counts timesteps from 1.
        if (ours.get("timesteps.min", 0), ours.get("timesteps.max", 1)) == (0, 1):
            translation.record_no_effect("preserve_distribution_shape")
        return
    translation.record_no_effect(*_ONLY_FOR_UNETS.split())
    if kind == "anima":
        return
    translation.copy("guidance_scale")
    if translation.get("model_prediction_type", str, "sigma_scaled") != "raw":
        translation.refuse("model_prediction_type", "diffloom supports only raw, and kohya's default is sigma_scaled")
