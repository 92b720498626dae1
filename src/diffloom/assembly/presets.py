"""Finding the preset of a checkpoint and its LoRAs: the settings that a few-step model was made for."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diffloom.errors import require_choice
from diffloom.families.presets.names import FileName, own_name
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.options import NO_PRESET
from diffloom.spec import ModelSpec, Preset
from diffloom.weights.adapters import adapter_file
from diffloom.weights.few_step_settings import HEADER_KEY, FewStepSettings
from diffloom.weights.files import read_header
from diffloom.weights.single_file import INDEX_NAME
from diffloom.weights.source import Source

if TYPE_CHECKING:
    from diffloom.assembly.model import Model

INDEX_KEY = "_diffloom_preset"
"""Where `model_index.json` records the settings. diffusers passes over a key that starts with an underscore."""
_TITLE_KEYS = "ss_output_name", "modelspec.title"
_CAPTIONS_KEY = "ss_tag_frequency"


def named_preset(family: ModelSpec, name: str) -> FewStepSettings:
    """Return the settings that `--preset` chooses."""
    table = {NO_PRESET: FewStepSettings()} | {each.name: each.settings for each in family.presets}
    require_choice(f"preset for {family.title}", name, table)
    return table[name]


def checkpoint_preset(family: ModelSpec, source: Source) -> FewStepSettings:
    """Return the settings that a model's index records, or that its name or its configs show it to need."""
    replaced = [source.choice.replaced.get(each.name) for each in family.denoisers]
    places = list(filter(None, replaced))
    if INDEX_KEY in source.index and not places:
        return FewStepSettings.of_json(source.index[INDEX_KEY], f"{source.folder / INDEX_NAME}")
    names = []
    for place in places or [source.choice.name]:
        path = Path(os.path.expanduser(place))  # noqa: PTH111 - Path.expanduser raises on an unknown ~name
        has_header = path.suffix == ".safetensors" and path.is_file()
        names += _names_of(place, read_header(path).metadata if has_header else {})
    if any(name.undoes_distillation for name in names):
        return FewStepSettings()
    for preset in family.presets:
        matching = [name for name in names if any(name.has(each, is_lora=False) for each in preset.checkpoints)]
        if matching:
            return _for_name(preset, matching[0]).settings
        if preset.shows_in_configs and preset.shows_in_configs(source):
            return _for_name(preset, names[0]).settings
    return FewStepSettings()


def lora_preset(family: ModelSpec, place: str, header: Mapping[str, str]) -> Preset | None:
    """Return the preset that a LoRA's header records, or that its name shows it to need."""
    if HEADER_KEY in header:  # diffloom trained it, so its name is only what the user called the run.
        settings = FewStepSettings.of_header(header, place)
        return Preset(name="recorded", settings=settings) if settings.given else None
    names = _names_of(place, header)
    if any(name.undoes_distillation for name in names):
        return None
    if _CAPTIONS_KEY in header:  # It learnt from captioned images, as a style does.
        names = [name for name in names if name.steps]
    for name in names:
        for preset in family.presets:
            if any(name.has(each, is_lora=True) for each in preset.loras):
                return _for_name(preset, name)
    return None


def preset_of_file(family: ModelSpec, place: str) -> Preset | None:
    """Return the preset of a LoRA's file, run or Hub id. Its header is read again only after it has changed."""
    status = adapter_file(place).stat() if Path(place).exists() else None
    return _preset_of_version(family, place, status and (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(1 << 14)
def _preset_of_version(family: ModelSpec, place: str, version: tuple[int, int, int] | None) -> Preset | None:
    return lora_preset(family, place, read_header(adapter_file(place)).metadata)


def _names_of(place: str, header: Mapping[str, str]) -> list[FileName]:
    """List a file's own name, and those in its header, which outlast a renaming."""
    return [FileName.of(own_name(place)), *(FileName.of(header[key][:300]) for key in _TITLE_KEYS if key in header)]


def _for_name(preset: Preset, name: FileName) -> Preset:
    return replace(preset, settings=preset.settings.model_copy(update={"steps": name.steps or preset.settings.steps}))


def with_loras(base: FewStepSettings, presets: Iterable[Preset | None]) -> FewStepSettings:
    """Return the settings of the last few-step LoRA, or else the checkpoint's. What that predicts stays as it is."""
    if not (found := [each.settings for each in presets if each]):
        return base
    return found[-1].model_copy(update={"prediction_type": base.prediction_type, "side": base.side})


def with_preset_scales(model: "Model", adapters: Sequence[AdapterChoice]) -> tuple[AdapterChoice, ...]:
    """Give each LoRA for which the user chose no scale the one that it was published with."""
    if model.chosen_preset == NO_PRESET:
        return tuple(adapters)
    scaled = []
    for each in adapters:
        preset = None if each.has_own_scale else preset_of_file(model.family, each.path)
        scaled.append(
            replace(each, scale=preset.lora_scale, has_own_scale=True) if preset and preset.lora_scale else each
        )
    return tuple(scaled)


def header_with_name(family: ModelSpec, place: str) -> dict[str, str]:
    """Return the header keys by which a few-step LoRA is still recognised after an export under another name."""
    header = read_header(adapter_file(place)).metadata
    if HEADER_KEY in header or not preset_of_file(family, place):
        return {}
    is_in_name = lora_preset(family, place, {}) is not None
    return (
        {_TITLE_KEYS[0]: own_name(place)} if is_in_name else {key: header[key] for key in _TITLE_KEYS if key in header}
    )


def index_with_preset(model: "Model", adapters: Sequence[AdapterChoice]) -> dict[str, Any]:
    """Return the index for a copy of the model with these LoRAs merged, whose name may no longer show its preset."""
    index = {key: value for key, value in model.source.index.items() if key != INDEX_KEY}
    settings = model.preset_with(adapters).given
    # Empty settings matter too, where only a name such as "de-turbo" has overruled the configs.
    shows = any(each.shows_in_configs and each.shows_in_configs(model.source) for each in model.family.presets)
    return index | {INDEX_KEY: settings} if settings or shows else index
