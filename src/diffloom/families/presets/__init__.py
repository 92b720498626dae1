"""The presets of the built-in families: the names and settings of their published few-step checkpoints and LoRAs."""

from diffloom.spec import FewStepSettings, Preset, Source
from diffloom.weights.source import SCHEDULER


def _embeds_guidance(source: Source) -> bool:
    """Detect a latent consistency model that takes its guidance as an input."""
    return (source.known_config_of("unet") or {}).get("time_cond_proj_dim") is not None


def _has_lcm_scheduler(source: Source) -> bool:
    return _scheduler_class(source) == "LCMScheduler"


def _has_turbo_scheduler(source: Source) -> bool:
    """Detect the scheduler of SD Turbo and SDXL Turbo. Other models with trailing timesteps predict v."""
    if _scheduler_class(source) not in ("EulerDiscreteScheduler", "EulerAncestralDiscreteScheduler"):
        return False
    config = source.config_of(SCHEDULER)
    return config["timestep_spacing"] == "trailing" and config["prediction_type"] == "epsilon"


def _scheduler_class(source: Source) -> str | None:
    return source.index[SCHEDULER][1] if SCHEDULER in source.components else None


def _lacks_guidance(source: Source) -> bool:
    """Detect FLUX.1 [schnell], which has no input for the guidance."""
    config = source.known_config_of("transformer")
    return config is not None and not config["guidance_embeds"]


def _has_turbo_shift(source: Source) -> bool:
    """Detect Z-Image Turbo by its scheduler's shift, which is 6 for the base model."""
    return SCHEDULER in source.components and source.config_of(SCHEDULER).get("shift") == 3


def _is_marked_distilled(source: Source) -> bool:
    return bool(source.index.get("is_distilled"))


_STABLE_DIFFUSION = (
    Preset(
        name="lightning-x0",
        checkpoints=("lightning ... x0", "sdxl lightning + 1step"),
        settings=FewStepSettings(
            steps=1, guidance=0.0, scheduler="euler", spacing="trailing", prediction_type="sample"
        ),
    ),
    Preset(
        name="lightning",
        checkpoints=("lightning",),
        loras=("sdxl lightning", "lightning + Nstep"),
        settings=FewStepSettings(steps=4, guidance=0.0, scheduler="euler", spacing="trailing"),
    ),
    Preset(
        name="hyper-unet",
        checkpoints=("hyper sdxl 1step unet",),
        settings=FewStepSettings(steps=1, guidance=0.0, scheduler="lcm", timesteps=(800,)),
    ),
    Preset(
        name="hyper-1step",
        loras=("hyper + 1step",),
        settings=FewStepSettings(steps=1, guidance=0.0, scheduler="tcd", eta=1.0),
    ),
    Preset(
        name="hyper-cfg",
        loras=("hyper ... cfg",),
        settings=FewStepSettings(steps=8, guidance=5.0, scheduler="ddim", spacing="trailing"),
    ),
    Preset(
        name="hyper",
        checkpoints=("hyper",),
        loras=("hyper sd", "hyper sdxl", "hyper + Nstep"),
        settings=FewStepSettings(steps=8, guidance=0.0, scheduler="ddim", spacing="trailing"),
    ),
    Preset(
        name="dmd2-1step",
        checkpoints=("dmd2 + 1step",),
        settings=FewStepSettings(steps=1, guidance=0.0, scheduler="lcm", timesteps=(399,)),
    ),
    Preset(
        name="dmd2",
        checkpoints=("dmd",),
        loras=("dmd",),
        settings=FewStepSettings(steps=4, guidance=0.0, scheduler="lcm", timesteps=(999, 749, 499, 249)),
    ),
    Preset(
        name="pcm-cfg",
        loras=("pcm ... normalcfg",),
        settings=FewStepSettings(steps=8, guidance=4.0, scheduler="ddim", spacing="trailing"),
    ),
    Preset(
        name="pcm",
        loras=("pcm ... smallcfg", "pcm + Nstep"),
        settings=FewStepSettings(steps=4, guidance=0.0, scheduler="ddim", spacing="trailing"),
    ),
    Preset(
        name="tcd",
        checkpoints=("tcd",),
        loras=("tcd",),
        settings=FewStepSettings(steps=4, guidance=0.0, scheduler="tcd", eta=0.3),
    ),
    Preset(
        name="lcm-full",
        shows_in_configs=_embeds_guidance,
        settings=FewStepSettings(steps=4, guidance=8.0, scheduler="lcm"),
    ),
    Preset(
        name="lcm",
        checkpoints=("lcm",),
        loras=("lcm", "lcmlike", "animatelcm", "flash sd", "flash sdxl"),
        shows_in_configs=_has_lcm_scheduler,
        settings=FewStepSettings(steps=4, guidance=1.0, scheduler="lcm"),
    ),
    Preset(name="turbo-folder", shows_in_configs=_has_turbo_scheduler, settings=FewStepSettings(steps=4, guidance=0.0)),
    Preset(
        name="turbo-512",
        checkpoints=("sd turbo", "sdxl turbo"),
        settings=FewStepSettings(steps=4, guidance=0.0, scheduler="euler", spacing="trailing", side=512),
    ),
    Preset(
        name="turbo",
        checkpoints=("turbo", "xlturbo", "turbovision", "turbovisionxl", "turbodiffusion", "pixelwaveturbo"),
        loras=("sd turbo", "sdxl turbo", "turbo + Nstep"),
        settings=FewStepSettings(steps=4, guidance=0.0, scheduler="euler", spacing="trailing"),
    ),
)
_WAN_IN_FOUR_STEPS = "lightx2v", "stepdistill", "self forcing", "rcm", "wan ... lightning", "wan ... turbo"

PRESETS: dict[str, tuple[Preset, ...]] = {
    "sd": _STABLE_DIFFUSION,
    "sdxl": _STABLE_DIFFUSION,
    "flux": (
        Preset(
            name="hyper",
            checkpoints=("hyper",),
            loras=("hyper flux",),
            settings=FewStepSettings(steps=8),
            lora_scale=0.125,
        ),
        Preset(
            name="turbo",
            checkpoints=("turbo",),
            loras=("flux ... turbo", "turbo + Nstep"),
            settings=FewStepSettings(steps=8),
        ),
        Preset(name="schnell", shows_in_configs=_lacks_guidance, settings=FewStepSettings(steps=4, guidance=0.0)),
        Preset(name="schnell-lora", loras=("schnell",), settings=FewStepSettings(steps=4)),
    ),
    "flux2": (
        Preset(
            name="turbo",
            checkpoints=("turbo",),
            loras=("flux ... turbo",),
            settings=FewStepSettings(
                steps=8,
                guidance=2.5,
                scheduler="euler",
                sigmas=(1.0, 0.6509, 0.4374, 0.2932, 0.1893, 0.1108, 0.0495, 0.00031),
            ),
        ),
    ),
    "klein": (
        Preset(
            name="distilled",
            loras=("klein ... turbo", "distill + Nstep"),
            shows_in_configs=_is_marked_distilled,
            settings=FewStepSettings(steps=4, guidance=1.0),
        ),
    ),
    "chroma": (
        Preset(
            name="flash",
            checkpoints=("flash",),
            loras=("chroma ... flash",),
            settings=FewStepSettings(steps=12, guidance=1.0),
        ),
    ),
    "zimage": (
        Preset(
            name="turbo",
            checkpoints=("turbo",),
            shows_in_configs=_has_turbo_shift,
            settings=FewStepSettings(steps=8, guidance=0.0),
        ),
        Preset(
            name="distill",
            checkpoints=("distill + Nstep",),
            loras=("fun ... distill", "distill + Nstep", "turbo + Nstep"),
            settings=FewStepSettings(steps=8, guidance=0.0),
        ),
    ),
    "qwen": (
        Preset(
            name="lightning",
            checkpoints=("lightning",),
            loras=("qwen ... lightning", "lightning + Nstep", "turbo + Nstep"),
            settings=FewStepSettings(steps=8, guidance=1.0, shift=3.0),
        ),
        Preset(name="rapid", checkpoints=("rapid ... aio",), settings=FewStepSettings(steps=4, guidance=1.0)),
        Preset(
            name="distill",
            checkpoints=("qwen image distill",),
            loras=("qwen image distill",),
            settings=FewStepSettings(steps=15, guidance=1.0),
        ),
    ),
    "krea": (
        Preset(name="turbo", shows_in_configs=_is_marked_distilled, settings=FewStepSettings(steps=8, guidance=0.0)),
        # The pipeline gives a model that is marked as distilled this shift, which is exp(1.15).
        Preset(
            name="turbo-lora",
            checkpoints=("turbo",),
            loras=("krea ... turbo",),
            settings=FewStepSettings(steps=8, guidance=0.0, shift=3.158),
        ),
    ),
    "wan": (
        Preset(
            name="fastwan",
            checkpoints=("fastwan",),
            loras=("fastwan",),
            settings=FewStepSettings(steps=3, guidance=1.0, scheduler="euler-a", shift=1.0, sigmas=(1.0, 0.757, 0.522)),
        ),
        Preset(
            name="lightx2v",
            checkpoints=(*_WAN_IN_FOUR_STEPS, "+ 4step", "rapid ... aio"),
            loras=(*_WAN_IN_FOUR_STEPS, "wan + 4step", "lightning + Nstep"),
            settings=FewStepSettings(steps=4, guidance=1.0, shift=5.0),
        ),
        Preset(
            name="causvid",
            checkpoints=("causvid", "fusionx", "fusionix", "accvid", "accvideo"),
            loras=("causvid", "fusionx", "fusionix", "accvid", "accvideo"),
            settings=FewStepSettings(steps=8, guidance=1.0, shift=5.0),
        ),
    ),
}
"""The presets of each built-in family. The first that matches a file applies."""
