"""What `train` was asked for: a model, a dataset, a folder and settings, from a config and what overrides it."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, field_serializer
from pydantic_core import to_jsonable_python

from diffloom.data.paths import located
from diffloom.errors import InputError
from diffloom.interop.trainers import translate
from diffloom.interop.trainers.translation import Translation
from diffloom.io.logs import log
from diffloom.options import ModelChoice, parse_parts, plain_name
from diffloom.runtime.importing import import_name
from diffloom.training.config import PLACES, flatten, merge_settings, read_config
from diffloom.training.settings import Settings
from diffloom.training.stored_runs import stored_settings

# Overriding one of these takes away the translated settings that belong to it, which the user never wrote.
_DEPENDENTS = {
    "batch_size": ("data.bucket_batch", "micro_batch_size", "gradient_scale"),
    "method": ("lora.fused",),
    "lora.init": ("lora.rank", "lora.ranks", "lora.targets", "lora.init_takes"),
    "lora.text_encoder": ("lora.text_encoder_targets", "lora.text_encoder_lr"),
    "optimizer.name": ("optimizer.args",),
    "schedule.name": ("schedule.cycles", "schedule.power", "schedule.length", "schedule.floor"),
}
_RETRANSLATED = re.compile(
    r"(lora|optimizer|schedule|timesteps|loss|noise|prior)\..*|data\..*|conventions|processes"
    r"|dtype|resolution|(micro_)?batch_size|max_grad_norm|gradient_scale|embedded_guidance|clip_skip"
)
"""The settings that another trainer's config may now give otherwise than before there were `conventions`."""
_PLACES = ("lora.init", "prior.data", "data.references", "data.folders", "data.ignore", "data.skip_bad")
"""Of those, the ones that say where files are and how to get through them, which may change at any time."""


class _TrainingJob(BaseModel):
    """The fields that `train` and `distill` share. A config may name the model, the dataset and the output."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: ModelChoice = ModelChoice("")
    dataset: str | None = None
    output: str | None = None
    config: str | None = None
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Settings that take priority over the config's, by dotted keys or nested."""
    devices: int | None = None

    @field_serializer("overrides", when_used="json")
    def _as_json(self, overrides: dict[str, Any]) -> Any:
        return to_jsonable_python(overrides, fallback=plain_name)

    def all_overrides(self) -> dict[str, Any]:
        """Return the overrides, with the settings that this kind of job implies."""
        return self.overrides


class TrainJob(_TrainingJob):
    """A description of a `train` job, which can be stored as JSON."""

    kind: Literal["train"] = "train"


class DistillJob(_TrainingJob):
    """A description of a `distill` job, which can be stored as JSON. Its dataset may be a file of prompts."""

    kind: Literal["distill"] = "distill"
    lora: tuple[str, ...] = ()
    """The LoRAs that the result includes, each as FILE[:SCALE]."""

    def all_overrides(self) -> dict[str, Any]:
        teacher = {"teacher.adapters": list(self.lora)} if self.lora else {}
        return self.overrides | {"objective": "distillation"} | teacher


def run_training(
    job: TrainJob | DistillJob, on_step: Callable[[dict[str, Any]], object] | None = None
) -> dict[str, Any]:
    """Run or resume a job, and return what `train --json` prints. `on_step` gets each step's metrics."""
    config = None if job.config is None else Path(job.config)
    request = read_train_request(config, job.model, job.dataset, job.output, job.all_overrides(), job.devices)
    request.require("model", "dataset", "output")
    announce(request)
    start = import_name("diffloom.training.start:start")
    return start(request.model, request.dataset, request.output, request.settings, job.devices, on_step)


@dataclass(frozen=True)
class TrainRequest:
    """The model's name, the dataset and the output are empty if nothing gave them."""

    model: ModelChoice
    dataset: str
    output: str
    settings: Settings
    translation: Translation | None = None

    def require(self, *names: str) -> None:
        remedies = {
            "model": (self.model.name, "give MODEL, such as a Hub id or a folder"),
            "dataset": (self.dataset, "give DATA after MODEL"),
            "output": (self.output, "give a folder with -o"),
        }
        for name in (each for each in names if not remedies[each][0]):
            raise InputError(f"the run has no {name}; {remedies[name][1]}, or a --config that names it")

    def as_yaml(self) -> str:
        """Return a config that has only what differs from the defaults."""
        model, usual = self.model, Settings().flat()
        values: dict[str, Any] = {"version": self.settings.version, "model": model.name, "base": model.base}
        values |= {"vae": model.vae, "part": dict(model.parts), "output": self.output}
        values |= {} if self.settings.data.folders else {"dataset": self.dataset}
        values = {key: value for key, value in values.items() if value}
        for key, value in self.settings.flat().items():
            if (value != usual[key] and key != "data.ignore") or key == "lr":
                section, _, name = key.rpartition(".")
                (values.setdefault(section, {}) if section else values)[name] = value
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=120)


def read_train_request(
    config: Path | None,
    model: ModelChoice,
    dataset: str | None,
    output: str | None,
    overrides: Mapping[str, object],
    devices: int | None = None,
) -> TrainRequest:
    """Read what a run is asked to do. What is given here beats the config, which may be another trainer's."""
    values: dict[str, Any] = {}
    early = _read_early(overrides)
    processes = early.processes if "processes" in early.given else None
    # Under a launcher, a process starts with the number of all in its environment.
    available = devices or int(os.environ.get("WORLD_SIZE", 1) if "RANK" in os.environ else 1)
    translation = config and translate(config, dataset, early.data.ignore, processes, available)
    if config and translation:
        run = output or translation.ours.get("output")
        stored = stored_settings(Path(run) if run else None)
        if not processes and stored.get("processes", available) != available:  # It resumes on other devices.
            translation = translate(config, dataset, early.data.ignore, None, stored["processes"]) or translation
        translation.require_support()
        values = _still_fitting(_kept_translation(stored, translation), dict(flatten(overrides)))
    elif config:
        values = read_config(config)
        overrides = {"data.folders": [], **overrides} if dataset is not None else overrides
    named = {key: values.pop(key, None) for key in (*PLACES, "part")}
    if not isinstance(named["part"], dict | None) or any(not isinstance(named[key], str | None) for key in PLACES):
        raise InputError(f"in {config}, {', '.join(PLACES)} should each be one name, and part a mapping of names")
    if config:
        places = {key: located(named[key], config) for key in PLACES if named[key] and key != "output"}
        parts = {str(name): located(str(file), config) for name, file in (named["part"] or {}).items()}
        own = {"name": places.get("model", ""), "vae": places.get("vae"), "base": not model.name and places.get("base")}
        given: dict[str, Any] = {key: value for key, value in dataclasses.asdict(model).items() if value}
        given = {key: value for key, value in own.items() if value} | given
        model = replace(model, **given)
        model = replace(model, parts=parse_parts(parts | dict(model.parts)))
        dataset = places.get("dataset") if dataset is None else dataset
        output = named["output"] if output is None else output
    settings = merge_settings(f" in {config}", values, overrides, dataset, Path(output) if output else None)
    if settings.data.folders and not dataset:
        dataset = str(config or "data.folders")
    return TrainRequest(model, dataset or "", output or "", settings, translation or None)


def _kept_translation(stored: Mapping[str, Any], translation: Translation) -> dict[str, Any]:
    """Return what a config translates to for a run, which keeps what an earlier translation gave it."""
    if not stored or stored.get("conventions", "diffloom") != "diffloom":
        return translation.ours

    def is_kept(key: str) -> bool:
        return (bool(_RETRANSLATED.fullmatch(key)) and key not in _PLACES) or key in translation.retranslated

    present = {key: value for key, value in translation.ours.items() if not is_kept(key)}
    return present | {key: value for key, value in stored.items() if is_kept(key)}


def _still_fitting(translated: Mapping[str, Any], overrides: Mapping[str, object]) -> dict[str, Any]:
    changed = [key for key in _DEPENDENTS if key in overrides and overrides[key] != translated.get(key)]
    values = {key: each for key, each in translated.items() if not any(key in _DEPENDENTS[own] for own in changed)}
    for key in values.keys() & {"lora.lrs", "lora.ranks"} if "lora.text_encoder" in changed else ():
        values[key] = {layers: each for layers, each in values[key].items() if not layers.startswith("text_encoder")}
    return values


def announce(order: TrainRequest) -> None:
    if order.translation:
        log.info("%s", order.translation.summary())


def _read_early(overrides: Mapping[str, object]) -> Settings:
    """Return the settings that a translation depends on."""
    given = {key: value for key, value in flatten(overrides) if key in ("data.ignore", "processes")}
    return merge_settings("", {}, given, None, None)
