"""The description of a `train` or `distill` job, and reading it into a model, a dataset, a folder and settings."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, field_serializer
from pydantic_core import to_jsonable_python

from diffloom.data.paths import located
from diffloom.errors import InputError, Message
from diffloom.interop.trainers import translate
from diffloom.interop.trainers.translation import Translation
from diffloom.io.hub import local_model, local_path
from diffloom.io.logs import log
from diffloom.options import MAX_RANKS, ModelChoice, parse_parts, plain_name
from diffloom.runtime.importing import import_name
from diffloom.schema import Job
from diffloom.training.config import PATH_KEYS, flatten, merge_settings, read_config, read_settings, to_yaml
from diffloom.training.settings import Settings
from diffloom.training.stored_runs import RunRecord, newest_record

_DEPENDENTS = {
    "batch_size": ("data.bucket_batch", "micro_batch_size", "gradient_scale"),
    "method": ("lora.fused",),
    "lora.init": ("lora.rank", "lora.ranks", "lora.targets", "lora.init_takes"),
    "lora.text_encoder": ("lora.text_encoder_targets", "lora.text_encoder_lr"),
    "optimizer.name": ("optimizer.args",),
    "schedule.name": ("schedule.cycles", "schedule.power", "schedule.length", "schedule.floor"),
}
"""Overriding one of these keys drops the translated settings that go with it, which the user never wrote."""
_ABOUT_FILES = ("lora.init", "prior.data", "data.references", "data.folders", "data.ignore", "data.skip_bad")
"""The settings that say where files are and how to read them. A resumed run always takes those from its config."""


class _TrainingJob(Job):
    """The fields that `train` and `distill` share. A config may name the model, the dataset and the output."""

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

    objective: ClassVar[str] = "distillation"
    kind: Literal["distill"] = "distill"
    lora: tuple[str, ...] = ()
    """The LoRAs that the result includes, each as FILE[:SCALE]."""

    def all_overrides(self) -> dict[str, Any]:
        teacher = {"teacher.adapters": list(self.lora)} if self.lora else {}
        return self.overrides | {"objective": self.objective} | teacher


def run_training(
    job: TrainJob | DistillJob, on_step: Callable[[dict[str, Any]], object] | None = None
) -> dict[str, Any]:
    """Run or resume a job, and return what `train --json` prints. `on_step` gets each step's metrics."""
    config = None if job.config is None else Path(job.config)
    request = read_train_request(config, job.model, job.dataset, job.output, job.all_overrides(), job.devices)
    request.require("model", "dataset", "output")
    if request.translation:
        log.info("%s", request.translation.summary())
    if job.devices is not None and not 1 <= job.devices <= MAX_RANKS:
        raise InputError.about("$devices is {count}; give a number from 1 to {most}", count=job.devices, most=MAX_RANKS)
    local_model(request.model.name)  # A mistyped path should not have to wait for the ranks to start.
    for dataset in filter(None, (request.dataset, request.settings.prior.data)):
        path = local_path(dataset)
        if path and path.resolve() == Path(request.output).resolve():
            raise InputError(f"{request.output} is the dataset's own folder; give the run another folder")
    run_on_ranks = import_name("diffloom.launch.supervisor:run_on_ranks")  # It imports torch.
    return run_on_ranks(
        "diffloom.training.job:train",
        {"model": request.model, "data": request.dataset, "output": request.output, "settings": request.settings},
        job.devices,
        request.settings.device,
        saves=True,
        callbacks={"on_step": on_step} if on_step else {},
    )


@dataclass(frozen=True)
class TrainRequest:
    """A job with its config read. The model's name, the dataset and the output are empty if nothing gave them."""

    model: ModelChoice
    dataset: str
    output: str
    settings: Settings
    translation: Translation | None = None

    def require(self, *names: str) -> None:
        """Refuse a request that lacks one of these: "model", "dataset" or "output"."""
        values = {"model": self.model.name, "dataset": self.dataset, "output": self.output}
        remedies = {
            "model": Message("MODEL, such as a Hub id or a folder"),
            "dataset": Message("DATA after MODEL"),
            "output": Message("a folder with $output"),
        }
        for name in names:
            if not values[name]:
                raise InputError.about(
                    "the run has no {name}; give {remedy}, or a $config that names it", name=name, remedy=remedies[name]
                )

    def as_yaml(self) -> str:
        """Return a config that has only what differs from the defaults."""
        paths = {
            "model": self.model.name,
            "base": self.model.base,
            "vae": self.model.vae,
            "part": dict(self.model.parts),
            "output": self.output,
            "dataset": None if self.settings.data.folders else self.dataset,
        }
        defaults = self.settings.defaults()
        changed = {key: value for key, value in self.settings.flat().items() if value != defaults[key] or key == "lr"}
        changed.pop("data.ignore", None)
        return to_yaml({key: value for key, value in paths.items() if value} | changed)


def read_train_request(
    config: Path | None,
    model: ModelChoice,
    dataset: str | None,
    output: str | None,
    overrides: Mapping[str, object],
    devices: int | None = None,
) -> TrainRequest:
    """Read a config, which may be another trainer's, and apply the other arguments over it."""
    overrides = dict(flatten(overrides))
    values: dict[str, Any] = {}
    translation = None
    if config:
        translation, values = _read_any_config(config, dataset, output, overrides, devices)
        if dataset is not None and not translation:
            overrides = {"data.folders": []} | overrides
        paths = {key: values.pop(key, None) for key in PATH_KEYS}
        parts = values.pop("part", None)
        if not isinstance(parts, dict | None) or not all(isinstance(path, str | None) for path in paths.values()):
            raise InputError(
                f"in {config}, {', '.join(PATH_KEYS)} should each be a single path or name, "
                "and `part` should map component names to files"
            )
        found = {key: located(path, config) for key, path in paths.items() if path and key != "output"}
        parts = {str(name): located(str(file), config) for name, file in (parts or {}).items()}
        model = replace(
            model,
            name=model.name or found.get("model", ""),
            vae=model.vae or found.get("vae"),
            base=model.base or (None if model.name else found.get("base")),
            parts=parse_parts(parts | dict(model.parts)),
        )
        dataset = found.get("dataset") if dataset is None else dataset
        output = paths["output"] if output is None else output
    settings = merge_settings(config, values, overrides, dataset, Path(output) if output else None)
    if settings.data.folders and not dataset:
        dataset = str(config or "data.folders")
    return TrainRequest(model, dataset or "", output or "", settings, translation)


def _read_any_config(
    config: Path, dataset: str | None, output: str | None, overrides: Mapping[str, object], devices: int | None
) -> tuple[Translation | None, dict[str, Any]]:
    """Read a config file of diffloom or of another trainer, such as kohya's scripts.

    Return the `Translation` into diffloom's settings, which is None for a diffloom config, and the values.
    """
    early = read_settings(None, {key: overrides[key] for key in ("data.ignore", "processes") if key in overrides})
    processes = early.processes if "processes" in overrides else None
    # A launcher such as torchrun puts the number of processes into the environment.
    available = devices or int(os.environ.get("WORLD_SIZE", 1) if "RANK" in os.environ else 1)
    translation = translate(config, dataset, early.data.ignore, processes, available)
    if not translation:
        return None, read_config(config)
    run = output or translation.ours.get("output")
    record = newest_record(Path(run) if run else None)
    began_on = record.settings.get("processes", available) if record else available
    if not processes and began_on != available:  # The run keeps the batch size that it began with.
        translation = translate(config, dataset, early.data.ignore, None, began_on) or translation
    translation.require_support()
    return translation, _without_dependents(_with_kept_values(translation, record), overrides)


def _with_kept_values(translation: Translation, record: RunRecord | None) -> dict[str, Any]:
    """Return the settings converted from another trainer's config, keeping a resumed run's stored values.

    The stored values take priority for the keys and sections in the run's `kept_translation`, if it has any.
    """
    if not record or not record.kept_translation:
        return translation.ours
    kept = {*record.kept_translation, *translation.retranslated}

    def is_kept(key: str) -> bool:
        return key.partition(".")[0] in kept and key not in _ABOUT_FILES

    translated = {key: value for key, value in translation.ours.items() if not is_kept(key)}
    return translated | {key: value for key, value in record.settings.items() if is_kept(key)}


def _without_dependents(translated: Mapping[str, Any], overrides: Mapping[str, object]) -> dict[str, Any]:
    """Drop the settings converted from another trainer's config that depend on a value that the user has overridden."""
    changed = [key for key in _DEPENDENTS if key in overrides and overrides[key] != translated.get(key)]
    dropped = {dependent for key in changed for dependent in _DEPENDENTS[key]}
    values = {key: value for key, value in translated.items() if key not in dropped}
    if "lora.text_encoder" in changed:
        for key in values.keys() & {"lora.lrs", "lora.ranks"}:
            values[key] = {name: value for name, value in values[key].items() if not name.startswith("text_encoder")}
    return values
