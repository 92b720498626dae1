"""Detecting the preset of a checkpoint or a LoRA: the steps, guidance and scheduler that a few-step model needs."""

import functools
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from diffloom.errors import require_choice
from diffloom.families.presets.names import FileName, own_name
from diffloom.loras.choice import AdapterChoice
from diffloom.options import NO_PRESET
from diffloom.spec import FewStepSettings, ModelSpec, Preset
from diffloom.weights.adapters import adapter_file
from diffloom.weights.files import read_header
from diffloom.weights.index import index_name
from diffloom.weights.source import Source
from diffloom.weights.training_record import TRAINING_RECORD_KEY

INDEX_KEY = "_diffloom_preset"
"""The key under which `model_index.json` records a preset. diffusers ignores keys that start with an underscore."""
_TITLE_KEYS = "ss_output_name", "modelspec.title"
_CAPTIONS_KEY = "ss_tag_frequency"


def named_preset(family: ModelSpec, name: str) -> FewStepSettings:
    """Return the settings of the preset that the user has named."""
    table = {NO_PRESET: FewStepSettings()} | {preset.name: preset.settings for preset in family.presets}
    require_choice(f"preset for {family.title}", name, table)
    return table[name]


def checkpoint_preset(family: ModelSpec, source: Source) -> FewStepSettings:
    """Return the few-step settings that a checkpoint's `model_index.json` records, or that its name or configs show."""
    places = [place for spec in family.denoisers if (place := source.choice.replaced.get(spec.name))]
    if INDEX_KEY in source.index and not places:
        return FewStepSettings.of_json(source.index[INDEX_KEY], f"{source.folder / index_name(source.index)}")
    names = []
    for place in places or [source.choice.name]:
        path = Path(os.path.expanduser(place))  # noqa: PTH111 - Path.expanduser raises on an unknown ~name
        has_header = path.suffix == ".safetensors" and path.is_file()
        names += _names_of(place, read_header(path).metadata if has_header else {})
    if any(name.undoes_distillation for name in names):
        return FewStepSettings()
    for preset in family.presets:
        for name in names:
            if any(name.has(pattern, is_lora=False) for pattern in preset.checkpoints):
                return _with_steps_of(name, preset).settings
        if preset.shows_in_configs and preset.shows_in_configs(source):
            return _with_steps_of(names[0], preset).settings
    return FewStepSettings()


def lora_preset(family: ModelSpec, place: str, header: Mapping[str, str]) -> Preset | None:
    """Return the preset that a LoRA's metadata records or that its name shows, or None for an ordinary LoRA."""
    if TRAINING_RECORD_KEY in header:  # diffloom trained it, so its name is only what the user called the run.
        settings = FewStepSettings.of_header(header, place)
        return Preset(name="recorded", settings=settings) if settings.given else None
    names = _names_of(place, header)
    if any(name.undoes_distillation for name in names):
        return None
    if _CAPTIONS_KEY in header:  # It was trained on captions, as a style is, so its name must also give the steps.
        names = [name for name in names if name.steps]
    for name in names:
        for preset in family.presets:
            if any(name.has(pattern, is_lora=True) for pattern in preset.loras):
                return _with_steps_of(name, preset)
    return None


def preset_of_file(family: ModelSpec, place: str) -> Preset | None:
    """Return the preset of the LoRA at a path or Hub id. The result is cached until the file changes."""
    status = adapter_file(place).stat() if Path(place).exists() else None
    return _cached_preset(family, place, status and (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(1 << 14)
def _cached_preset(family: ModelSpec, place: str, version: tuple[int, int, int] | None) -> Preset | None:
    return lora_preset(family, place, read_header(adapter_file(place)).metadata)


def _names_of(place: str, header: Mapping[str, str]) -> list[FileName]:
    """List a file's own name and the titles in its metadata, which survive a renaming."""
    return [FileName.of(own_name(place)), *(FileName.of(header[key][:300]) for key in _TITLE_KEYS if key in header)]


def _with_steps_of(name: FileName, preset: Preset) -> Preset:
    """Return the preset with the number of steps that a name such as "4step" gives, if it gives one."""
    return replace(preset, settings=preset.settings.model_copy(update={"steps": name.steps or preset.settings.steps}))


def with_loras(base: FewStepSettings, presets: Iterable[Preset | None]) -> FewStepSettings:
    """Return the few-step settings of the last LoRA that has a preset, or else the checkpoint's settings, `base`.

    The prediction type and the image size always come from `base`.
    """
    if found := [preset.settings for preset in presets if preset]:
        return found[-1].model_copy(update={"prediction_type": base.prediction_type, "side": base.side})
    return base


def with_preset_scale(family: ModelSpec, lora: AdapterChoice) -> AdapterChoice:
    """Return the LoRA at the scale that it was published with, if it has one and the user has not chosen another."""
    preset = None if lora.has_own_scale else preset_of_file(family, lora.path)
    return replace(lora, scale=preset.lora_scale, has_own_scale=True) if preset and preset.lora_scale else lora


def header_with_name(family: ModelSpec, place: str) -> dict[str, str]:
    """Return the metadata by which a few-step LoRA is still recognised after it is exported under another name."""
    header = read_header(adapter_file(place)).metadata
    if TRAINING_RECORD_KEY in header or not preset_of_file(family, place):
        return {}
    if lora_preset(family, place, {}):  # The file's own name shows the preset.
        return {_TITLE_KEYS[0]: own_name(place)}
    return {key: header[key] for key in _TITLE_KEYS if key in header}
