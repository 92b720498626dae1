"""The metadata that a run publishes in its adapters' headers and its model card.

It names no file but the base model, and holds nothing from the captions.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffloom.assembly.model import Model
from diffloom.interop.trainers.kohya import lora_metadata
from diffloom.io.hub import BUNDLED, local_model
from diffloom.io.logs import printable
from diffloom.training.objective import objective_class
from diffloom.training.objectives import objective_names
from diffloom.training.settings import Settings, settings_class
from diffloom.weights.training_record import TRAINING_RECORD_KEY, read_training_record, training_record_entry

_INCIDENTAL = re.compile(
    r"(checkpoint|sample|tracking)\..*|publish\.(?!trigger).*|device|parallel|timeout|max_memory|offload|engine"
    r"|gradient_checkpointing|micro_batch_size|deterministic|validation\.every\w*|data\.(skip_bad|ignore|folders|\w+_column)"
)
"""The settings that say where and how a run was computed and watched, and not what it learnt."""
_RENAMABLE = (
    "modelspec.title",
    "modelspec.description",
    "modelspec.trigger_phrase",
    "ss_sd_model_name",
    "ss_output_name",
)


def shared_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings to publish with the weights: those that affect training, with private values hidden."""
    schemas = map(settings_class, objective_names())
    private = {key for schema in schemas for key in schema.by_key() if schema.described(key).is_private}
    return {
        key: "(not published)" if value and key in private else value
        for key, value in values.items()
        if not _INCIDENTAL.fullmatch(key)
    }


def without_private(header: Mapping[str, str]) -> dict[str, str]:
    """Return a trained adapter's safetensors metadata without private values.

    Those are file names, and a trigger word that the user did not choose.
    """
    cleaned = dict(header)
    record = read_training_record(header, "being exported")
    record["settings"] = shared_settings(record.get("settings", {}))
    if not any(map(record["settings"].get, ("publish.trigger", "data.trigger", "data.prompt"))):
        record["trigger"] = None
        cleaned.pop("modelspec.trigger_phrase", None)
    return cleaned | training_record_entry(record)


@dataclass(frozen=True)
class Publication:
    """The names and the header under which a run's result is published."""

    model: Model
    settings: Settings
    run: Path
    examples: int
    """The size of the dataset."""
    noun: str
    """What the dataset consists of, such as "images"."""

    @property
    def trigger(self) -> str | None:
        """The words that a prompt should contain, if the user has named them."""
        return self.settings.publish.trigger or self.settings.data.trigger or self.settings.data.prompt

    @property
    def title(self) -> str:
        return printable(self.settings.publish.title or self.run.resolve().name)

    @property
    def hub_id(self) -> str | None:
        """The base model's Hub id, also if the model was given as a folder in the Hub's cache."""
        name = self.model.source.choice.name
        folder = local_model(name)
        if self.settings.publish.base_model or folder is None:
            return self.settings.publish.base_model or name
        match = re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+$", folder.absolute().as_posix())
        return f"{match[1]}/{match[2]}" if match else None

    @property
    def bundled_name(self) -> str | None:
        """The base model's name if it comes with diffloom, such as `starter`."""
        folder = self.model.source.folder.resolve()
        return next((name for name, path in BUNDLED.items() if path.resolve() == folder), None)

    @property
    def own_name(self) -> str:
        """The name of a local base model, without its folders."""
        path = Path(self.model.source.choice.name)
        return self.bundled_name or printable(path.name or path.resolve().name)

    @property
    def base(self) -> str:
        """The base model's name to publish."""
        return self.hub_id or self.own_name

    def renamed(self, header: Mapping[str, str], adapter: Path) -> dict[str, str] | None:
        """Return an earlier adapter's metadata updated to the current title, trigger word and base model.

        Return None if there is nothing to update.

        An adapter is not rewritten needlessly, because images record its hash.
        """
        if TRAINING_RECORD_KEY not in header:
            return None
        stored = read_training_record(header, adapter)
        settings = shared_settings(stored.get("settings", {})) | {"publish.trigger": self.settings.publish.trigger}
        record = stored | {"base_model": self.base, "trigger": self.trigger, "settings": settings}
        renamed = {name: value for name, value in header.items() if name not in _RENAMABLE}
        renamed |= {name: value for name, value in self.header(stored["step"]).items() if name in _RENAMABLE}
        return None if renamed == header and record == stored else renamed | training_record_entry(record)

    def header(self, step: int) -> dict[str, str]:
        """Return an adapter's header: our record, Stability AI's model specification, and kohya's keys."""
        record: dict[str, object] = {"base_model": self.base, "step": step, "trigger": self.trigger}
        if needed := objective_class(self.settings).generation_settings(self.settings, self.model).given:
            record["drawing"] = needed
        header = training_record_entry(record | {"settings": shared_settings(self.settings.flat())})
        for prefix, values in (("modelspec.", self._model_spec(step)), ("ss_", self._kohya_metadata(step))):
            header |= {prefix + key: printable(str(value)) for key, value in values.items() if value is not None}
        return header | self.model.family.adapters.kohya_header(self.model.source)

    def _model_spec(self, step: int) -> dict[str, object]:
        family = self.model.family
        architecture = family.adapters.architecture
        name = architecture(self.model.source) if architecture else family.title.replace(" ", "-")
        side = self.settings.resolutions[-1]
        return {
            "sai_model_spec": "1.0.0",
            "architecture": f"{name}/lora",
            "implementation": "diffusers",
            "title": self.title,
            "description": f"Trained with diffloom on {self.base}, for {step} steps",
            "resolution": f"{side}x{side}",
            "trigger_phrase": self.trigger,
            "encoder_layer": self.settings.clip_skip,
        }

    def _kohya_metadata(self, step: int) -> dict[str, object]:
        """Return what kohya's scripts record in an adapter, for tools that show it. Paths and tags are left out."""
        settings = self.settings
        flat = settings.flat() | {"resolution": settings.resolutions[-1], "data.max_tokens": settings.data.token_limit}
        own = {"sd_model_name": self.base, "output_name": self.title, "steps": step, "num_train_images": self.examples}
        return own | lora_metadata(flat)
