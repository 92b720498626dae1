"""The model families. No other package names a model."""

from collections.abc import Mapping
from typing import Any

from diffloom.errors import InputError
from diffloom.families.base import Family
from diffloom.families.flux import Flux
from diffloom.families.klein import Klein
from diffloom.families.krea import Krea
from diffloom.families.qwen_image import QwenImage
from diffloom.families.sana import Sana
from diffloom.families.sd import StableDiffusion
from diffloom.families.sdxl import StableDiffusionXL
from diffloom.families.z_image import ZImage

FAMILIES: dict[str, Family] = {
    "sd": StableDiffusion(),
    "sdxl": StableDiffusionXL(),
    "sana": Sana(),
    "flux": Flux(),
    "zimage": ZImage(),
    "klein": Klein(),
    "qwen": QwenImage(),
    "krea": Krea(),
}


def family_of(model: str, index: Mapping[str, Any]) -> Family:
    for family in FAMILIES.values():
        if family.owns(index.get("_class_name")):
            return family
    supported = ", ".join(family.pipeline for family in FAMILIES.values())
    raise InputError(f"{model} is a {index.get('_class_name')}, which is not supported; use a {supported}")
