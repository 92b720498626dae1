"""Switching to the LoRAs that a prompt names with `<lora:name>` tags, in the pipeline that `load` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from diffloom.assembly.model import Model
from diffloom.assembly.switching import load_by_prompt, lora_layers
from diffloom.data.lora_folder import TagFolder
from diffloom.loras.choice import AdapterChoice
from diffloom.runtime.stock import Pipeline


@dataclass(repr=False, eq=False)
class TaggedLoras:
    """Load and switch on the LoRAs that tags in prompts name."""

    model: Model
    folder: TagFolder
    _loaded: set[str] = field(default_factory=set)
    """The adapter names of the LoRAs that tags have loaded so far."""

    def of(self, prompts: Sequence[str]) -> list[tuple[AdapterChoice, ...]]:
        """Return the LoRAs that each prompt's tags name."""
        return [self.model.with_preset_scales(self.folder.adapters_in(prompt)) for prompt in prompts]

    def switch_to(self, pipeline: Pipeline, prompts: Sequence[str]) -> None:
        """Switch on these prompts' LoRAs, and switch off those of earlier ones. What `set_adapters` chose stays on."""
        chosen = self.of(prompts)
        if not any(chosen) and not self._loaded:
            return
        kept = {
            layer: [name for name in layer.active_adapters if name not in self._loaded]
            for layer in lora_layers(pipeline, pipeline.components)
        }
        scales = load_by_prompt(pipeline, chosen)
        self._loaded |= scales.keys()
        for layer in lora_layers(pipeline, pipeline.components):
            layer.set_adapter([*kept.get(layer, ()), *scales])
            for name, by_prompt in scales.items():
                layer.set_scale(name, by_prompt)
