"""The names of samplers and of their schedules: diffloom's, A1111's, and the spellings on model cards."""

import re

SAMPLERS = {
    "dpmpp-2m": "DPM++ 2M",
    "dpmpp-sde": "DPM++ SDE",
    "dpmpp-2m-sde": "DPM++ 2M SDE",
    "dpmpp-2m-sde-heun": "DPM++ 2M SDE Heun",
    "dpmpp-3m-sde": "DPM++ 3M SDE",
    "euler-a": "Euler a",
    "euler": "Euler",
    "lms": "LMS",
    "heun": "Heun",
    "dpm2": "DPM2",
    "dpm2-a": "DPM2 a",
    "deis": "DEIS",
    "lcm": "LCM",
    "tcd": "TCD",
    "ddim": "DDIM",
    "ddpm": "DDPM",
    "pndm": "PLMS",
    "unipc": "UniPC",
}
"""A1111's name for each of diffloom's samplers."""
SCHEDULES = {"karras": "Karras", "exponential": "Exponential", "beta": "Beta", "sgm-uniform": "SGM Uniform"}
"""The noise schedules, with A1111's names. diffloom's name of a scheduler is a sampler's, and may end in one."""
A1111_AUTOMATIC = dict.fromkeys(("dpmpp-2m", "dpmpp-sde", "dpm2", "dpm2-a"), "karras") | dict.fromkeys(
    ("dpmpp-2m-sde", "dpmpp-2m-sde-heun", "dpmpp-3m-sde"), "exponential"
)
"""The schedule that A1111's Automatic means, for the samplers that have one of their own."""
OWN_STEPS = "lcm", "tcd"
"""The samplers that take no spacing, since their steps are those that their models were distilled for."""

_SPELLINGS = {
    **dict.fromkeys(("dpmpp", "dpmpp2m"), "dpmpp-2m"),
    "euler-ancestral": "euler-a",
    "plms": "pndm",
    "uni-pc": "unipc",
    "uni-pc-bh2": "unipc",
    "dpm-2": "dpm2",
    "dpm-2-a": "dpm2-a",
    "dpm-2-ancestral": "dpm2-a",
}
_CLASSES = {
    "DDIMScheduler": "ddim",
    "DDPMScheduler": "ddpm",
    "DPMSolverMultistepScheduler": "dpmpp-2m",
    "EulerAncestralDiscreteScheduler": "euler-a",
    "EulerDiscreteScheduler": "euler",
    "FlowMatchEulerDiscreteScheduler": "euler",
    "LCMScheduler": "lcm",
    "PNDMScheduler": "pndm",
    "TCDScheduler": "tcd",
    "UniPCMultistepScheduler": "unipc",
}
_ENDINGS = {name: name for name in SCHEDULES} | {"ka": "karras", "exp": "exponential", "sgmuniform": "sgm-uniform"}


def parse_scheduler(name: str) -> tuple[str, str | None]:
    """Split a name such as `dpmpp-2m-karras`, `DPM++ 2M Karras` or `k_dpmpp_2m_ka` into sampler and schedule."""
    if name in _CLASSES:
        return _CLASSES[name], None
    sampler = re.sub(r"[\s_]+", "-", name.strip().lower().replace("++", "pp")).removeprefix("k-")
    ending = next((ending for ending in _ENDINGS if sampler.endswith(f"-{ending}")), "")
    sampler = sampler.removesuffix(f"-{ending}").removesuffix("-gpu")  # ComfyUI adds where it samples noise.
    return _SPELLINGS.get(sampler, sampler), _ENDINGS.get(ending)
