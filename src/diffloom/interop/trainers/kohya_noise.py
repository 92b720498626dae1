"""How kohya's scripts and musubi-tuner draw noise and its levels, and weight the loss."""

from diffloom.interop.trainers.translation import Translation

_SHIFTS: dict[str, str | None] = {
    **dict.fromkeys(("sigma", "uniform", "sigmoid", "shift", "logsnr")),
    "flux_shift": "flux",
    "flux2_shift": "flux",
    "qwen_shift": "qwen",
    "krea2_shift": "krea",
}
# FLUX's script accepts these, and never looks at them.
_ONLY_FOR_UNETS = """
    noise_offset noise_offset_random_strength adaptive_noise_scale multires_noise_iterations min_snr_gamma
    debiased_estimation_loss min_timestep max_timestep v_parameterization zero_terminal_snr v_pred_like_loss
    scale_v_pred_loss_like_noise_pred
"""


def translate(found: Translation, kind: str) -> None:
    if kind == "unet":
        _diffusion(found)
    else:
        _flow(found, is_musubi=kind == "musubi")
    found.copy(float, {"ip_noise_gamma": "noise.perturbation"})
    found.copy(bool, {"ip_noise_gamma_random_strength": "noise.perturbation_random"})
    found.ours["loss.name"] = name = found.choose(
        "loss_type", {each: each for each in ("l2", "l1", "huber", "smooth_l1")}, "l2"
    )
    if name in ("huber", "smooth_l1"):
        schedule, scale = found.get("huber_schedule", str, "snr"), found.get("huber_scale", float, 1)
        threshold = found.get("huber_c", float, 0.1) * (scale if schedule == "constant" else 1)
        found.ours |= {"loss.huber_schedule": schedule, "loss.huber_c": threshold}
        if schedule == "exponential" and scale != 1:
            found.refuse("huber_scale", "diffloom's exponential schedule always starts at 1")


def _range(found: Translation) -> None:
    found.ours["timesteps.min"] = found.get("min_timestep", float, 0) / 1000
    found.ours["timesteps.max"] = (found.get("max_timestep", float) or 1000) / 1000


def _diffusion(found: Translation) -> None:
    found.copy(float, {"noise_offset": "noise_offset", "min_snr_gamma": "min_snr_gamma"})
    found.copy(float, {"adaptive_noise_scale": "noise.offset_adaptive"})
    found.copy(bool, {"noise_offset_random_strength": "noise.offset_random"})
    found.copy(bool, {"zero_terminal_snr": "noise.zero_terminal_snr"})
    if levels := found.get("multires_noise_iterations", int):
        found.ours |= {"noise.levels": levels, "noise.discount": found.get("multires_noise_discount", float)}
    found.ours["loss.weighting"] = "debiased" if found.get("debiased_estimation_loss", bool) else None
    found.ours["loss.prediction"] = "v_prediction" if found.get("v_parameterization", bool) else None
    _range(found)


def _flow(found: Translation, *, is_musubi: bool) -> None:
    ours = found.ours
    name, rule = found.get("timestep_sampling", str, "sigma"), found.choose("timestep_sampling", _SHIFTS, "sigma")
    scheme = found.peek("weighting_scheme")
    shift = found.get("discrete_flow_shift", float, 1 if is_musubi else 3) if name in ("sigma", "shift") else 1.0
    ours |= {"timesteps.shift": rule or shift, "timesteps.sampling": "logit_normal"}
    if name == "logsnr" or (name == "sigma" and scheme == "logit_normal"):
        # Both count from the noisy end, and the logarithm of the SNR is twice the level's logit.
        scale = 0.5 if name == "logsnr" else 1
        ours["timesteps.mean"] = 0 - scale * found.get("logit_mean", float, 0)
        ours["timesteps.std"] = scale * found.get("logit_std", float, 1)
    elif name == "sigma" and scheme == "mode":
        ours |= {"timesteps.sampling": "mode", "timesteps.mode_scale": found.get("mode_scale", float)}
    elif name in ("sigma", "uniform"):
        ours["timesteps.sampling"] = "uniform"
    else:
        ours["timesteps.std"] = found.get("sigmoid_scale", float)
    if name == "sigma" or is_musubi:
        found.get("weighting_scheme", str)
    if is_musubi:
        ours["loss.weighting"] = scheme if scheme in ("sigma_sqrt", "cosmap") else None
        found.pass_over(["guidance_scale"])  # Its image models are told 1, or nothing.
        if name != "sigma":  # There, the range is counted in other units, and is refused.
            _range(found)
            ours["timesteps.offset"] = 0.001  # It counts its timesteps from 1.
        if (ours.get("timesteps.min", 0), ours.get("timesteps.max", 1)) == (0, 1):
            found.pass_over(["preserve_distribution_shape"])
        return
    ours["embedded_guidance"] = found.get("guidance_scale", float, 3.5)
    found.pass_over(_ONLY_FOR_UNETS.split())
    if found.get("model_prediction_type", str, "sigma_scaled") != "raw":
        found.refuse("model_prediction_type", "diffloom trains what kohya calls raw, and kohya's default is another")
