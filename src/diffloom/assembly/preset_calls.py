"""Applying presets to the pipeline that `load` returns, whose caller gives only the arguments that it cares about."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from diffloom.assembly.arguments import preset_arguments, preset_steps
from diffloom.assembly.model import Model
from diffloom.assembly.presets import INDEX_KEY, lora_preset, preset_of_file, with_loras
from diffloom.assembly.schedulers import make_scheduler
from diffloom.assembly.switching import adapter_names
from diffloom.assembly.tags import TaggedLoras
from diffloom.errors import InputError
from diffloom.options import LoadOptions
from diffloom.runtime.stock import Pipeline
from diffloom.runtime.wrapping import wrap
from diffloom.spec import FewStepSettings, Preset
from diffloom.split.group import Group

_STATE = "_diffloom_presets"
_MADE_FOR = "diffloom_preset"
"""The attribute that marks a scheduler as diffloom's. Any other is the program's own, and stays."""


@dataclass(repr=False, eq=False)
class PresetCalls:
    """Follows the LoRAs of a pipeline, and fills in what each call leaves out."""

    model: Model
    options: LoadOptions
    tags: TaggedLoras
    replica: Group
    _loaded: dict[str, Preset | None] = field(default_factory=dict)
    """By the adapter's name."""
    _fused: list[Preset | None] = field(default_factory=list)
    """These still apply after `unload_lora_weights`."""

    def install(self, pipeline: Pipeline, *, has_own_scheduler: bool) -> None:
        preset = self.model.preset
        if not has_own_scheduler:
            setattr(pipeline.scheduler, _MADE_FOR, preset)
        if preset.given:
            pipeline.register_to_config(**{INDEX_KEY: preset.given})  # For `save_pretrained`.
        if preset.given or self.options.loras:
            self.adopt(pipeline)
        wrappers = {"load_lora_weights": self._load, "fuse_lora": self._fuse, "unfuse_lora": self._unfuse}
        for method, wrapper in wrappers.items():
            if hasattr(pipeline, method) and not self.model.chosen_preset:
                wrap(pipeline, method, functools.partial(wrapper, pipeline))

    def adopt(self, pipeline: Pipeline) -> None:
        """Give the pipeline a subclass, since Python looks `__call__` up on the class."""
        if _STATE not in vars(pipeline):
            stock: Any = type(pipeline)
            pipeline.__class__ = _with_presets(stock)
        setattr(pipeline, _STATE, self)

    def _load(self, pipeline: Pipeline, load: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        before = adapter_names(pipeline)
        load(*args, **kwargs)
        if "portion" in kwargs:  # A tag's LoRA counts only for the call that names it.
            return
        given = dict(zip(("pretrained_model_name_or_path_or_dict", "adapter_name"), args, strict=False)) | kwargs
        preset = self._preset_of(given["pretrained_model_name_or_path_or_dict"], given)
        for name in adapter_names(pipeline) - before or [given.get("adapter_name")]:
            self._loaded[str(name)] = preset
        if preset:
            self.adopt(pipeline)
            self._use_scheduler(pipeline, with_loras(self.model.preset, [preset]))

    def _preset_of(self, source: Any, options: Mapping[str, Any]) -> Preset | None:
        if isinstance(source, Mapping):
            return None
        path = Path(source, options.get("subfolder") or "", options.get("weight_name") or "").expanduser()
        if path.is_dir():
            path = next(iter(sorted(path.glob("*lora_weights.safetensors")) or path.glob("*.safetensors")), path)
        if path.is_file() and path.suffix == ".safetensors":
            return preset_of_file(self.model.family, str(path))
        return lora_preset(self.model.family, str(path), {})

    def _fuse(self, pipeline: Pipeline, fuse: Callable[..., object], /, *args: object, **kwargs: object) -> None:
        fuse(*args, **kwargs)
        self._fused += self._merged(pipeline)

    def _unfuse(self, pipeline: Pipeline, unfuse: Callable[..., object], /, *args: object, **kwargs: object) -> None:
        undone = self._merged(pipeline)
        unfuse(*args, **kwargs)
        self._fused = [each for each in self._fused if each not in undone]

    def _layers(self, pipeline: Pipeline) -> list[Any]:
        denoisers = (getattr(pipeline, name) for name in self.model.denoisers)
        networks = [each for each in denoisers if isinstance(each, torch.nn.Module)]
        return [layer for network in networks for layer in network.modules() if isinstance(layer, BaseTunerLayer)]

    def _on_any_rank(self, names: set[str]) -> list[Preset | None]:
        """List the presets of the LoRAs that any rank names. A stage may hold none of a LoRA's layers."""
        every = set().union(*self.replica.all_gather_object(names))
        return [preset for name, preset in self._loaded.items() if name in every]

    def _merged(self, pipeline: Pipeline) -> list[Preset | None]:
        return self._on_any_rank({name for layer in self._layers(pipeline) for name in layer.merged_adapters})

    def _active(self, pipeline: Pipeline) -> list[Preset | None]:
        """List the presets of the LoRAs that are on."""
        if not any(self._loaded.values()):
            return []
        enabled = (layer for layer in self._layers(pipeline) if not layer.disable_adapters)
        return self._on_any_rank(
            {name for layer in enabled for name in layer.active_adapters if _has_effect(layer, name)}
        )

    def _use_scheduler(self, pipeline: Pipeline, preset: FewStepSettings) -> None:
        if getattr(pipeline.scheduler, _MADE_FOR, preset) != preset:
            options = self.options
            scheduler = make_scheduler(self.model, options.scheduler, options.spacing, options.shift, preset=preset)
            setattr(scheduler, _MADE_FOR, preset)
            pipeline.scheduler = scheduler

    def _preset_for(self, pipeline: Pipeline, prompt: Any) -> FewStepSettings:
        base = with_loras(self.model.preset, [*self._fused, *self._active(pipeline)])
        prompts = [prompt] if isinstance(prompt, str) else prompt or [""]
        presets = {self.model.preset_with(chosen, base) for chosen in self.tags.of(prompts)}
        if len(presets) > 1:
            raise InputError(
                "these prompts name few-step LoRAs that need different settings; give each kind a call of its own"
            )
        return presets.pop()

    def refuse_stock_steps(self, other: Pipeline, arguments: Mapping[str, object]) -> None:
        """Refuse a call of a pipeline from `from_pipe` that would run a few-step model at the stock default."""
        name = self.model.family.pipelines.call_names["steps"]
        parameter = inspect.signature(type(other).__call__).parameters.get(name)
        if _STATE in vars(other) or parameter is None or arguments.get(name) != parameter.default:
            return
        steps = self._preset_for(other, None).steps
        if steps not in (None, parameter.default):
            raise InputError(
                f"this model is made for {steps} step(s), but a pipeline from from_pipe lacks its preset; give the "
                "steps and the guidance, use type(pipe).from_pipe(pipe) after loading the LoRA, or load with task="
            )

    def prepare(self, pipeline: Pipeline, call: inspect.BoundArguments) -> dict[str, object]:
        """Give the pipeline the scheduler for a call, and return the arguments to add to that call."""
        given = {name: value for name, value in call.arguments.items() if value is not None}
        preset = self._preset_for(pipeline, given.get("prompt"))
        self._use_scheduler(pipeline, preset)
        taken, names = call.signature.parameters, self.model.family.pipelines.call_names
        strength = given.get("strength", taken["strength"].default) if "strength" in taken else None
        added = {names["guidance"]: preset.guidance, **preset_arguments(preset, pipeline.scheduler)}
        if given.keys().isdisjoint({"timesteps", "sigmas"}):
            added[names["steps"]] = preset_steps(preset, strength)
        if preset.side and given.keys().isdisjoint({"image", "width", "height", "latents"}):
            added["width"], added["height"] = self.model.image_size(None)
        return {
            name: each
            for name, each in added.items()
            if each is not None and name in taken and name not in call.arguments
        }


def _has_effect(layer: Any, name: str) -> bool:
    by_prompt = getattr(layer, "row_scales", {}).get(name, [1])
    return getattr(layer, "scaling", {}).get(name, 0) > 0 and any(by_prompt)


@functools.cache
def _with_presets(stock: Any) -> type:
    """Return a subclass with the stock class's name and signature, so that diffusers treats it as that class."""

    @functools.wraps(stock.__call__)
    def call(self: Pipeline, *args: object, **kwargs: object) -> object:
        if presets := vars(self).get(_STATE):
            kwargs |= presets.prepare(self, inspect.signature(stock.__call__).bind(self, *args, **kwargs))
        return stock.__call__(self, *args, **kwargs)

    def from_pipe(cls: type, pipeline: Pipeline, **kwargs: object) -> Pipeline:
        other = stock.from_pipe(pipeline, **kwargs)
        if presets := vars(pipeline).get(_STATE):
            presets.adopt(other)
        return other

    def reduce(self: Pipeline, protocol: int) -> tuple[object, ...]:
        return _empty_pipeline, (stock,), vars(self)

    members = {"__call__": call, "from_pipe": classmethod(from_pipe), "__reduce_ex__": reduce}
    return type(stock.__name__, (stock,), members | {"__module__": stock.__module__, "__doc__": stock.__doc__})


def _empty_pipeline(stock: type) -> object:
    return object.__new__(_with_presets(stock))
