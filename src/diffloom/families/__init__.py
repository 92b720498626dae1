"""The registry of model families, built in and from plug-ins. No code outside this package names a model."""

from dataclasses import replace

from diffloom.families import (
    anima,
    chroma,
    flux,
    flux2,
    flux3,
    klein,
    krea,
    ltx2,
    qwen_image,
    qwen_image21,
    sana,
    sd,
    sdxl,
    wan,
    z_image,
)
from diffloom.families.plugins import add_plugins
from diffloom.families.presets import PRESETS
from diffloom.spec import Config, ModelSpec

_BUILT_IN = {
    "sd": sd.SPEC,
    "sdxl": sdxl.SPEC,
    "sana": sana.SPEC,
    "flux": flux.SPEC,
    "zimage": z_image.SPEC,
    "klein": klein.SPEC,
    "qwen": qwen_image.SPEC,
    "krea": krea.SPEC,
    "chroma": chroma.SPEC,
    "flux2": flux2.SPEC,
    "wan": wan.SPEC,
    "qwen21": qwen_image21.SPEC,
    "flux3": flux3.SPEC,
    "anima": anima.SPEC,
    "ltx2": ltx2.SPEC,
}
FAMILIES: dict[str, ModelSpec] = {
    name: replace(spec, presets=PRESETS.get(name, spec.presets)) for name, spec in _BUILT_IN.items()
}
BROKEN_PLUGINS = add_plugins(FAMILIES)
"""The reason why each plug-in that could not be loaded was left out, by its name."""


def family_of(index: Config) -> ModelSpec | None:
    """Return the family whose pipelines include the class in a model's index, or None if the model has no family."""
    class_name = str(index.get("_class_name"))
    return next((family for family in FAMILIES.values() if class_name in family.pipelines.names), None)
