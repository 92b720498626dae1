"""The training settings that every objective has. An objective adds its own in a subclass of `Settings`."""

import functools
import json
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator
from pydantic.fields import FieldInfo

from diffloom.io.amounts import parse_amount
from diffloom.loras.choice import AdapterChoice
from diffloom.options import DEFAULT_TIMEOUT, DTYPES, MAX_SIDE, MAX_TIMEOUT, QUANTIZATIONS
from diffloom.training import sections
from diffloom.training.conventions import CONVENTIONS, Conventions
from diffloom.training.objectives import DEFAULT_OBJECTIVE, import_settings_class, objective_names
from diffloom.training.sections import MAX_SEED, Section, Setting


def _list_objectives(schema: dict[str, Any]) -> None:
    schema["enum"] = objective_names()


class Settings(Section):
    """The settings of a training run. None often stands for a default that is filled in to suit the model."""

    command: ClassVar[str] = "diffloom train"
    """The command that runs this objective, for messages."""
    lora_key: ClassVar[str] = "lora.init"
    """The setting that takes a LoRA to build on, for messages."""
    unused: ClassVar[tuple[str, ...]] = ()
    """Patterns for the inherited keys that have no effect on this objective. Changing one is refused."""
    kept_on_resuming: ClassVar[tuple[str, ...]] = (
        "data.windows",
        "data.display",
        "data.literal",
        "data.max_tokens",
        "data.follow_trainer",
        "lora.init_takes",
        "prior.own",
        "sample.steps",
    )
    """The keys that default to the checkpoint's values in a resumed run, because their defaults vary."""

    method: Annotated[
        str,
        Setting(
            "What is trained; scratch starts from random weights",
            choices=("lora", "dora", "lokr", "loha", "full", "scratch"),
            fixed=True,
        ),
    ] = "lora"
    objective: Annotated[
        str, Setting("The loss to minimise", fixed=True), Field(json_schema_extra=_list_objectives)
    ] = DEFAULT_OBJECTIVE
    steps: Annotated[int, Setting("Optimizer steps in all", ge=1)] = 1000
    epochs: Annotated[int | None, Setting("Passes over the data, in place of steps", ge=1)] = None
    lr: Annotated[float, Setting("The learning rate; prodigy's default is 1", ge=0)] = 1e-4
    seed: Annotated[int, Setting("Seeds the weights, data order and noise", ge=0, le=MAX_SEED, fixed=True)] = 0
    dtype: Annotated[str, Setting("Compute precision; trained weights stay fp32", choices=DTYPES)] = "auto"
    device: Annotated[str, Setting("Such as cpu, cuda, xpu, mps or npu")] = "auto"
    resolution: Annotated[
        int | list[int] | None,
        Setting(
            "Images get about this many pixels squared; it may be a list",
            unset="the model's",
            ge=1,
            le=MAX_SIDE,
            fixed=True,
        ),
    ] = None
    batch_size: Annotated[int, Setting("Examples in a step, over all devices", ge=1, le=10**6, fixed=True)] = 1
    micro_batch_size: Annotated[int | None, Setting("Examples in one forward pass", unset="a device's share", ge=1)] = (
        None
    )
    parallel: Annotated[
        str, Setting("How devices share the work", choices=("ddp", "fsdp", "zero1", "zero2", "zero3"))
    ] = "ddp"
    timeout: Annotated[float, Setting("Seconds that one process waits for another", ge=0.001, le=MAX_TIMEOUT)] = (
        DEFAULT_TIMEOUT
    )
    max_grad_norm: Annotated[float, Setting("Clip gradients to this norm; 0 is off", ge=0)] = 1.0
    gradient_scale: Annotated[float, Setting("Multiplies gradients before clipping", gt=0)] = 1.0
    conventions: Annotated[
        str,
        Setting("The trainer to match where trainers differ without an option", choices=tuple(CONVENTIONS), fixed=True),
    ] = "diffloom"
    processes: Annotated[int, Setting("GPUs that the matched trainer would use", ge=1, le=10**4, fixed=True)] = 1
    max_memory: Annotated[str | None, Setting("Memory for each process, such as 8GiB", unset="what is free")] = None
    gradient_checkpointing: Annotated[
        bool | None, Setting("Recompute activations to save memory", unset="if needed")
    ] = None
    offload: Annotated[bool | None, Setting("Keep frozen blocks in CPU memory or on disk", unset="if needed")] = None
    engine: Annotated[
        str, Setting("auto uses CUDA graphs, and compiles long runs", choices=("auto", "eager", "compile"))
    ] = "auto"
    deterministic: Annotated[bool, Setting("Resume bit for bit on a GPU; slower")] = False
    quantize: Annotated[
        str | None,
        Setting("Quantize the frozen blocks; a quantized file stays as it is", choices=QUANTIZATIONS, fixed=True),
    ] = None
    fast: Annotated[bool, Setting("Run frozen blocks in 8 bits where faster; lossy", fixed=True)] = False
    clip_skip: Annotated[
        int | None, Setting("2 skips the text encoder's last layer", unset="the model's", ge=1, le=100, fixed=True)
    ] = None
    helper_adapter: Annotated[
        str | None, Setting("A frozen LoRA that undoes a Turbo model's distillation", is_private=True)
    ] = None
    lora: sections.Lora = Field(default_factory=sections.Lora)
    data: sections.Data = Field(default_factory=sections.Data)
    prior: sections.Prior = Field(default_factory=sections.Prior)
    optimizer: sections.Optimizer = Field(default_factory=sections.Optimizer)
    schedule: sections.Schedule = Field(default_factory=sections.Schedule)
    ema: sections.Ema = Field(default_factory=sections.Ema)
    checkpoint: sections.CheckpointSettings = Field(default_factory=sections.CheckpointSettings)
    validation: sections.Validation = Field(default_factory=sections.Validation)
    sample: sections.SampleSettings = Field(default_factory=sections.SampleSettings)
    tracking: sections.Tracking = Field(default_factory=sections.Tracking)
    publish: sections.Publish = Field(default_factory=sections.Publish)

    @model_validator(mode="after")
    def _finish(self) -> Self:
        if self.max_memory is not None:
            parse_amount(self.max_memory)
        if self.optimizer.name.lower() == "prodigy" and not self.was_given("lr"):
            self.lr = 1.0  # Prodigy finds the step size itself, and lr only multiplies that.
        return self

    @classmethod
    @functools.cache
    def by_key(cls) -> dict[str, FieldInfo]:
        """Return the field of each setting that this objective uses, by its dotted key."""
        fields = _dotted_fields(cls)
        return {key: field for key, field in fields if not any(fnmatchcase(key, unused) for unused in cls.unused)}

    @classmethod
    def described(cls, key: str) -> Setting:
        """Return a setting's help text and flags, or an empty `Setting` if its field was declared without one."""
        return next((item for item in cls.by_key()[key].metadata if isinstance(item, Setting)), Setting())

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Return each setting's default, by its dotted key."""
        return {key: field.get_default(call_default_factory=True) for key, field in cls.by_key().items()}

    def flat(self) -> dict[str, Any]:
        """Return each setting's value, by its dotted key."""
        return {key: functools.reduce(getattr, key.split("."), self) for key in self.by_key()}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Return a deep copy with some settings replaced, by their dotted keys. The values are not validated."""
        changed = self.model_copy(deep=True)
        for key, value in values.items():
            *parents, name = key.split(".")
            setattr(functools.reduce(getattr, parents, changed), name, value)
        return changed

    @property
    def trains_adapter(self) -> bool:
        return self.method not in ("full", "scratch")

    @property
    def follows(self) -> Conventions:
        """The flags that reproduce the numerical details of the trainer that the `conventions` setting names."""
        return CONVENTIONS[self.conventions]

    @property
    def may_quantize(self) -> bool:
        """Whether the method works on quantized frozen weights."""
        return self.trains_adapter and self.method != "dora"

    @property
    def keeps_packed(self) -> bool:
        """Whether the weights of a quantized file stay quantized. DoRA and sharding need plain weights."""
        return self.may_quantize and self.parallel == "ddp"

    @property
    def resolutions(self) -> list[int]:
        """The resolutions from the smallest to the largest, once the model's default has been filled in."""
        assert self.resolution
        return sorted(set(self.resolution)) if isinstance(self.resolution, list) else [self.resolution]

    @property
    def scheduler_changes(self) -> dict[str, Any]:
        """The entries of the model's scheduler config that this run overrides."""
        return {}

    @property
    def merged_adapters(self) -> list[AdapterChoice]:
        """The LoRAs that are merged into the frozen weights during training, and that the result includes."""
        return []


def _dotted_fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type(Section)):
            yield from _dotted_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def settings_class(objective: str = DEFAULT_OBJECTIVE) -> type[Settings]:
    """Return the pydantic model of an objective's settings. Its `model_json_schema()` is enough to build a form."""
    return import_settings_class(objective)


def as_typed(value: object) -> str:
    """Format a value as a user would type it in KEY=VALUE."""
    if isinstance(value, float):
        return f"{value:g}" if float(f"{value:g}") == value else repr(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
