"""Applying few-step presets to calls of the pipeline that `load` returns, for the arguments that a call leaves out."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffloom.assembly.arguments import preset_arguments, preset_steps
from diffloom.assembly.model import Model
from diffloom.assembly.presets import INDEX_KEY, lora_preset, preset_of_file, with_loras
from diffloom.assembly.schedulers import make_scheduler
from diffloom.assembly.switching import adapter_names, lora_layers
from diffloom.assembly.tags import TaggedLoras
from diffloom.errors import InputError
from diffloom.options import LoadOptions
from diffloom.runtime.pipelines import GUIDANCE, ON_FROM_PIPE, call_defaults, named_arguments, wrap_call
from diffloom.runtime.stock import Pipeline
from diffloom.runtime.wrapping import wrap_present
from diffloom.spec import FewStepSettings, Preset
from diffloom.split.group import Group

_MADE_FOR = "diffloom_preset"
"""The attribute of a scheduler that holds the preset it was made for. A user's own lacks it, and is never replaced."""


@dataclass(repr=False, eq=False)
class PresetCalls:
    """Track the few-step LoRAs that a pipeline has loaded, and fill in the arguments that each call leaves out."""

    model: Model
    options: LoadOptions
    tags: TaggedLoras
    replica: Group
    _loaded: dict[str, Preset | None] = field(default_factory=dict)
    """The preset of each LoRA that `load_lora_weights` has loaded, by its adapter name."""
    _fused: list[Preset | None] = field(default_factory=list)
    """The presets of the LoRAs that `fuse_lora` has merged. They still apply after `unload_lora_weights`."""
    _guider: object = None
    """A modular pipeline's own guider. One that the user puts in its place keeps its guidance."""

    def install(self, pipeline: Pipeline, *, has_own_scheduler: bool) -> None:
        """Apply the model's few-step preset to a pipeline, and wrap its LoRA methods to detect few-step LoRAs."""
        preset = self.model.preset
        self._guider = getattr(pipeline, "guider", None)
        if not has_own_scheduler:
            setattr(pipeline.scheduler, _MADE_FOR, preset)
        if preset.given:
            pipeline.register_to_config(**{INDEX_KEY: preset.given})  # For `save_pretrained`.
        if preset.given or self.options.loras:
            self.adopt(pipeline)
        wrappers = {"load_lora_weights": self._load, "fuse_lora": self._fuse, "unfuse_lora": self._unfuse}
        for method, wrapper in wrappers.items():
            wrap_present(pipeline, [method], functools.partial(wrapper, pipeline))

    def adopt(self, pipeline: Pipeline) -> None:
        """Make a pipeline's calls use the presets, and those of the pipelines that `from_pipe` makes of it."""
        if ON_FROM_PIPE not in vars(pipeline):
            wrap_call(pipeline, functools.partial(self._call, pipeline))
            setattr(pipeline, ON_FROM_PIPE, self.adopt)

    def _load(self, pipeline: Pipeline, load: Callable[..., Path | None], /, *args: Any, **kwargs: Any) -> None:
        """Wrap `load_lora_weights`, to record the preset of the file that it has read."""
        before = adapter_names(pipeline)
        file = load(*args, **kwargs)
        if self.model.chosen_preset or "portion" in kwargs:  # A tag's LoRA counts only for the call that names it.
            return
        preset = None
        if file and file.suffix == ".safetensors":
            preset = preset_of_file(self.model.family, str(file))
        elif file:
            preset = lora_preset(self.model.family, str(file), {})
        given_name = args[1] if len(args) > 1 else kwargs.get("adapter_name")
        for name in adapter_names(pipeline) - before or [given_name]:  # A hot swap adds no name.
            self._loaded[str(name)] = preset
        if preset:
            self.adopt(pipeline)
            self._use_scheduler(pipeline, with_loras(self.model.preset, [preset]))

    def _fuse(self, pipeline: Pipeline, fuse: Callable[..., object], /, *args: object, **kwargs: object) -> None:
        fuse(*args, **kwargs)
        self._fused += self._merged(pipeline)

    def _unfuse(self, pipeline: Pipeline, unfuse: Callable[..., object], /, *args: object, **kwargs: object) -> None:
        undone = self._merged(pipeline)
        unfuse(*args, **kwargs)
        self._fused = [preset for preset in self._fused if preset not in undone]

    def _presets_of(self, names: set[str]) -> list[Preset | None]:
        """List the few-step presets of the named LoRAs.

        The names are gathered from all ranks, since a pipeline-parallel stage may hold none of a LoRA's layers.
        """
        on_any_rank = set().union(*self.replica.all_gather_object(names))
        return [preset for name, preset in self._loaded.items() if name in on_any_rank]

    def _merged(self, pipeline: Pipeline) -> list[Preset | None]:
        """List the presets of the LoRAs that are merged into the denoisers right now."""
        layers = lora_layers(pipeline, self.model.denoisers)
        return self._presets_of({name for layer in layers for name in layer.merged_adapters})

    def _active(self, pipeline: Pipeline) -> list[Preset | None]:
        """List the presets of the LoRAs that are switched on."""
        if not any(self._loaded.values()):
            return []
        enabled = (layer for layer in lora_layers(pipeline, self.model.denoisers) if not layer.disable_adapters)
        return self._presets_of(
            {name for layer in enabled for name in layer.active_adapters if _has_effect(layer, name)}
        )

    def _use_scheduler(self, pipeline: Pipeline, preset: FewStepSettings) -> None:
        """Give the pipeline a scheduler for this preset, unless it has one already or has the user's own."""
        if getattr(pipeline.scheduler, _MADE_FOR, preset) != preset:
            options = self.options
            scheduler = make_scheduler(self.model, options.scheduler, options.spacing, options.shift, preset=preset)
            setattr(scheduler, _MADE_FOR, preset)
            pipeline.scheduler = scheduler

    def _preset_for(self, pipeline: Pipeline, prompt: Any) -> FewStepSettings:
        """Return the settings that a call needs, given the pipeline's LoRAs and those that its prompts' tags name."""
        base = with_loras(self.model.preset, [*self._fused, *self._active(pipeline)])
        prompts = [prompt] if isinstance(prompt, str) else prompt or [""]
        presets = {self.model.preset_with(loras, base) for loras in self.tags.of(prompts)}
        if len(presets) > 1:
            raise InputError(
                "these prompts name few-step LoRAs that need different settings; give each kind a call of its own"
            )
        return presets.pop()

    def refuse_stock_steps(self, other: Pipeline, arguments: Mapping[str, object]) -> None:
        """Raise if a pipeline from `from_pipe` is about to run a few-step model with diffusers' default steps."""
        name = self.model.family.pipelines.call_names["steps"]
        parameter = inspect.signature(type(other).__call__).parameters.get(name)
        if ON_FROM_PIPE in vars(other) or parameter is None or arguments.get(name) != parameter.default:
            return
        steps = self._preset_for(other, None).steps
        if steps not in (None, parameter.default):
            raise InputError(
                f"this model is made for {steps} step(s), but a pipeline from from_pipe lacks its preset; give the "
                "steps and the guidance, use type(pipe).from_pipe(pipe) after loading the LoRA, or load with task="
            )

    def _call(self, pipeline: Pipeline, call: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Call the pipeline with the scheduler that its preset needs, and the arguments that the caller left out."""
        arguments = named_arguments(pipeline, args, kwargs)
        given = {name: value for name, value in arguments.items() if value is not None}
        preset = self._preset_for(pipeline, given.get("prompt"))
        self._use_scheduler(pipeline, preset)
        defaults = call_defaults(pipeline)
        names = self.model.family.pipelines.call_names
        strength = given.get("strength", defaults.get("strength")) if "image" in given else None
        added = preset_arguments(preset, pipeline.scheduler)
        if "guidance" in names and getattr(pipeline, "guider", None) is self._guider:
            added[names["guidance"]] = preset.guidance
        spec = self.model.family.pipelines
        if preset.guidance is not None and given.get(GUIDANCE, preset.guidance) <= spec.guidance_is_off_at:
            added |= spec.without_guidance
        if given.keys().isdisjoint({"timesteps", "sigmas"}):
            added[names["steps"]] = preset_steps(preset, strength)
        if preset.side and given.keys().isdisjoint({"image", "width", "height", "latents"}):
            added["width"], added["height"] = self.model.image_size(None)
        left_out = defaults.keys() - arguments.keys()
        return call(
            *args, **kwargs, **{name: value for name, value in added.items() if value is not None and name in left_out}
        )


def _has_effect(layer: Any, name: str) -> bool:
    """Return whether a LoRA has a positive scale in this layer, for at least one prompt."""
    by_prompt = getattr(layer, "row_scales", {}).get(name, [1])
    return getattr(layer, "scaling", {}).get(name, 0) > 0 and any(by_prompt)
