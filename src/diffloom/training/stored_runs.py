"""The stored formats of a run, `config.yaml` and a checkpoint's `state.json`, with their migrations.

Version 1 was written by every release up to 3a6cdf4 and by the code after it, each time with more keys. Only this
file tells those apart.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from diffloom.errors import InputError
from diffloom.interop.trainers.datasets.files import ALL
from diffloom.io.manifests import read_manifest
from diffloom.io.storage import key_of
from diffloom.io.versions import Stored, StoredFormat

STATE_NAME = "state.json"


class RunRecord(BaseModel, defer_build=True):
    """The part of a checkpoint's `state.json` that describes the run as a whole."""

    settings: dict[str, Any]
    """The resolved settings, by their dotted keys."""
    model: dict[str, str]
    """The fingerprint of each component, and of each LoRA that the run builds on."""
    data: str
    """The dataset's fingerprint."""
    history: list[dict[str, Any]] = Field(default_factory=list)
    """The `step` and the `changes` of each resumption. Without `changes`, those before the step are unknown."""
    kept_translation: list[str] = Field(default_factory=list)
    """The keys and sections whose stored values take priority over the translation of another trainer's config."""
    kept_unset: list[str] = Field(default_factory=list)
    """The keys that stay None, unless they are given, even if the model has a default for them."""
    identifies_single_files: bool = True
    """Whether `model` has comparable fingerprints for components that are read from a single file."""


def newest_record(run: Path | None) -> RunRecord | None:
    """Return the record in a run's newest readable checkpoint, or None for a new run. No weights are verified."""
    paths = run.glob(f"checkpoints/step-*/{STATE_NAME}") if run else ()
    for path in sorted(paths, reverse=True):
        with suppress(InputError):  # A damaged checkpoint is reported when the run resumes.
            return RunRecord.model_validate(read_manifest(path, STATE_FORMAT))
    return None


_V1_IMPLICIT = {
    "objective": "denoising",
    "conventions": "diffloom",
    "data.windows": 1,
    "data.display": False,
    "data.literal": True,
    "data.max_tokens": None,
    "data.follow_trainer": False,
    "data.ignore": [ALL],
    "prior.own": {},
}
"""What a run did before each of these settings existed."""
_V1_IMPLICIT_IN_DISTILLING = {"teacher.unbiased_merge": False, "teacher.anchor": 0.0, "student.warmup": 0}
_V1_FOREIGN = {
    "denoising": ("student", "teacher", "critic"),
    "distillation": ("timesteps", "noise", "loss", "embedded_guidance", "min_snr_gamma", "noise_offset"),
}
"""Version 1 stored the other objective's settings too, at their defaults of the time."""
_V1_RETRANSLATED = (
    "lora",
    "optimizer",
    "schedule",
    "timesteps",
    "loss",
    "noise",
    "prior",
    "data",
    "conventions",
    "processes",
    "dtype",
    "resolution",
    "batch_size",
    "micro_batch_size",
    "max_grad_norm",
    "gradient_scale",
    "embedded_guidance",
    "clip_skip",
)
"""Other trainers' configs gave other values for these before there were `conventions`."""


def _settings_to_version_2(settings: Stored) -> Stored:
    """Migrate the flat settings that a run stored, in either of its files."""
    foreign = _V1_FOREIGN.get(settings.get("objective", "denoising"), ())
    migrated = {key: value for key, value in settings.items() if key.partition(".")[0] not in foreign}
    if "offload" not in settings:  # The first release had no planner, and stored false for "not asked for".
        migrated["gradient_checkpointing"] = settings.get("gradient_checkpointing") or None
    return migrated


def _config_to_version_2(config: Stored) -> Stored:
    """Migrate a flat config. One that `convert` or a user wrote has only chosen keys, which mean the same now."""
    lists_every_key = config.keys() >= {"timeout", "tracking.project", "sample.size"}
    return _settings_to_version_2(config) if lists_every_key else config


def _state_to_version_2(state: Stored) -> Stored:
    """Migrate a checkpoint's state, and write down all that the run did implicitly, so that it resumes as it began."""
    stored: Stored = {}
    for name, value in state["settings"].items():
        if isinstance(value, dict):
            stored |= {f"{name}.{key}": item for key, item in value.items()}
        elif name != "version":
            stored[name] = value
    implicit = dict(_V1_IMPLICIT)
    if stored["lora.init"]:
        implicit["lora.init_takes"] = "sizes"
    if stored.get("objective") == "distillation":
        implicit |= _V1_IMPLICIT_IN_DISTILLING
    settings = _settings_to_version_2(implicit | stored)
    return state | {
        "settings": settings,
        "model": dict.fromkeys(("helper adapter", "adapters from --lora"), key_of([])) | state["model"],
        "history": state.get("history", [{"step": state["step"]}]),
        "kept_translation": list(_V1_RETRANSLATED) if settings["conventions"] == "diffloom" else [],
        # None shifts as generation does. Some families have since got another default for training.
        "kept_unset": ["timesteps.shift"] if settings.get("timesteps.shift", 1) is None else [],
        # The first release took the fingerprint of a converted copy.
        "identifies_single_files": "read_in_place" in state,
    }


CONFIG_FORMAT = StoredFormat([_config_to_version_2])
STATE_FORMAT = StoredFormat([_state_to_version_2])
