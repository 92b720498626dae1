"""Every training setting. None means a default that depends on the model, filled in when a run starts."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from diffloom.errors import InputError, require_choice
from diffloom.io.amounts import parse_amount
from diffloom.options import DEFAULT_TIMEOUT, DTYPES, MAX_SIDE, MAX_TIMEOUT, QUANTIZATIONS
from diffloom.training import sections
from diffloom.training.conflicts import first_conflict
from diffloom.training.conventions import CONVENTIONS, Conventions
from diffloom.training.sections import COUNT, POSITIVE, ZERO_OR_MORE, setting
from diffloom.training.stored_runs import flat_settings

VERSION = 1
OBJECTIVES = ("denoising", "distillation")
"""Each is the name of a file in `objectives`."""
_ONLY_FOR_DISTILLING = re.compile(r"(student|teacher|critic)\..*")
_ONLY_FOR_IMAGES = re.compile(
    r"(prior|timesteps|noise|loss|validation)\..*|helper_adapter|embedded_guidance|min_snr_gamma|noise_offset"
    r"|lora\.(text_encoder\w*|\w*dropout|factor)|data\.(crop\w*|flip|references|masks)|sample\.(steps|guidance|negative)"
)


@dataclass
class Settings:
    version: int = setting(VERSION, "Of the file's format", within=(1, VERSION))
    method: str = setting(
        "lora",
        "lora, dora, lokr, loha, full, or scratch for fresh weights",
        choices=("lora", "dora", "lokr", "loha", "full", "scratch"),
        fixed=True,
    )
    objective: str = setting("denoising", "What the run minimises", choices=OBJECTIVES, fixed=True)
    steps: int = setting(1000, "Optimizer steps in all", within=COUNT)
    epochs: int | None = setting(None, "Passes over the data, in place of steps", within=COUNT)
    lr: float = setting(1e-4, "The learning rate; for prodigy it is 1 unless given", within=ZERO_OR_MORE)
    seed: int = setting(0, "Decides the first weights, the order and all noise", within=(0, 2**63 - 1), fixed=True)
    dtype: str = setting("auto", "auto, fp32, bf16 or fp16; trained weights stay fp32", choices=DTYPES)
    device: str = setting("auto", "auto, or such as cpu, cuda, xpu, mps or npu")
    resolution: sections.OneOrSeveral | None = setting(
        None,
        "Images are scaled to about this many pixels squared, or to each of a list",
        unset="the model's",
        within=(1, MAX_SIDE),
        fixed=True,
    )
    batch_size: int = setting(1, "Samples in a step, over all devices", within=(1, 10**6), fixed=True)
    micro_batch_size: int | None = setting(None, "Samples in one forward pass", unset="a device's share", within=COUNT)
    parallel: str = setting(
        "ddp",
        "How devices share the work: ddp, fsdp, zero1, zero2 or zero3",
        choices=("ddp", "fsdp", "zero1", "zero2", "zero3"),
    )
    timeout: float = setting(
        DEFAULT_TIMEOUT, "Seconds for which one process waits for another", within=(0.001, MAX_TIMEOUT)
    )
    max_grad_norm: float = setting(1.0, "Gradients are clipped to this; 0 turns that off", within=ZERO_OR_MORE)
    gradient_scale: float = setting(1.0, "Gradients are multiplied by this before that", within=POSITIVE)
    conventions: str = setting(
        "diffloom",
        "Whose way to follow where trainers differ silently: diffloom, kohya, musubi or ai-toolkit",
        choices=tuple(CONVENTIONS),
        fixed=True,
    )
    processes: int = setting(1, "On how many GPUs that trainer would have run", within=(1, 10**4), fixed=True)
    max_memory: str | None = setting(None, "What each process may use, such as 8GiB", unset="what is free")
    gradient_checkpointing: bool | None = setting(None, "Less memory, for a second forward pass", unset="if needed")
    offload: bool | None = setting(None, "Frozen blocks wait on the host, or on disk for a CPU", unset="if needed")
    engine: str = setting(
        "auto",
        "auto replays CUDA graphs and compiles a long run; eager does neither",
        choices=("auto", "eager", "compile"),
    )
    deterministic: bool = setting(False, "Resume bit for bit on an accelerator, with slower kernels")
    quantize: str | None = setting(
        None,
        "int8, fp8 or nf4 for the frozen blocks; a quantized file stays as it is",
        choices=QUANTIZATIONS,
        fixed=True,
    )
    fast: bool = setting(
        False, "Multiply the frozen blocks in 8 bits, forward and backward, where that is faster; lossy", fixed=True
    )
    clip_skip: int | None = setting(
        None, "2 reads the text encoder's last layer but one", unset="the model's", within=(1, 100), fixed=True
    )
    helper_adapter: str | None = setting(None, "A frozen LoRA that undoes a Turbo model's distillation", is_path=True)
    embedded_guidance: float = setting(1.0, "The guidance that FLUX.1-dev is told while it trains", within=ZERO_OR_MORE)
    min_snr_gamma: float | None = setting(None, "Min-SNR weighting, not for flows; 5 is usual", within=POSITIVE)
    noise_offset: float = setting(0.0, "Helps with very dark and bright images; 0.05 is usual", within=(0, 10))
    lora: sections.Lora = field(default_factory=sections.Lora)
    data: sections.Data = field(default_factory=sections.Data)
    prior: sections.Prior = field(default_factory=sections.Prior)
    student: sections.Student = field(default_factory=sections.Student)
    teacher: sections.Teacher = field(default_factory=sections.Teacher)
    critic: sections.Critic = field(default_factory=sections.Critic)
    optimizer: sections.Optimizer = field(default_factory=sections.Optimizer)
    schedule: sections.Schedule = field(default_factory=sections.Schedule)
    timesteps: sections.Timesteps = field(default_factory=sections.Timesteps)
    noise: sections.Noise = field(default_factory=sections.Noise)
    loss: sections.Loss = field(default_factory=sections.Loss)
    ema: sections.Ema = field(default_factory=sections.Ema)
    checkpoint: sections.CheckpointSettings = field(default_factory=sections.CheckpointSettings)
    validation: sections.Validation = field(default_factory=sections.Validation)
    sample: sections.SampleSettings = field(default_factory=sections.SampleSettings)
    tracking: sections.Tracking = field(default_factory=sections.Tracking)
    publish: sections.Publish = field(default_factory=sections.Publish)

    def __post_init__(self) -> None:
        self.given: frozenset[str] = frozenset()
        """The keys that the user, a config or a stored run gave. The others may get defaults that suit the model."""

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> "Settings":
        """Build the settings of a checkpoint. Those that it lacks have the values that they had before they existed."""
        settings = cls.from_dict(values)
        flat = flat_settings(values)
        for key in flat.keys() & settings.flat().keys():
            section, _, name = key.rpartition(".")
            setattr(getattr(settings, section) if section else settings, name, flat[key])
        return settings

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Settings":
        """Build settings from checked values. Missing keys take their defaults."""
        arguments = dict(values)
        for name, default in vars(cls()).items():
            if name in values and dataclasses.is_dataclass(default):
                section: Any = type(default)
                arguments[name] = section(**values[name])
        return cls(**arguments)

    @property
    def trains_adapter(self) -> bool:
        return self.method not in ("full", "scratch")

    @property
    def distills(self) -> bool:
        return self.objective == "distillation"

    @property
    def follows(self) -> Conventions:
        return CONVENTIONS[self.conventions]

    def applies(self, key: str) -> bool:
        """Return whether a setting has a meaning for this run's objective."""
        return not (_ONLY_FOR_IMAGES if self.distills else _ONLY_FOR_DISTILLING).fullmatch(key)

    @property
    def may_quantize(self) -> bool:
        """Whether the method can do without plain weights."""
        return self.trains_adapter and self.method != "dora"

    @property
    def resolutions(self) -> list[int]:
        """The resolutions from the smallest to the largest, once the model's default has been filled in."""
        assert self.resolution
        return sorted(set(self.resolution)) if isinstance(self.resolution, list) else [self.resolution]

    @property
    def keeps_packed(self) -> bool:
        """Whether the weights of a quantized file stay in that form. DoRA and sharding need plain ones."""
        return self.may_quantize and self.parallel == "ddp"

    @property
    def scheduler_changes(self) -> dict[str, Any]:
        """What the run assumes of the model in place of its scheduler's config."""
        changes = {"prediction_type": self.loss.prediction, "rescale_betas_zero_snr": self.noise.zero_terminal_snr}
        return {key: value for key, value in changes.items() if value}

    def flat(self) -> dict[str, Any]:
        return {key: value for key, _, value in entries(self)}

    def check(self) -> None:
        usual = Settings().flat()
        for key, described, value in entries(self):
            if not self.applies(key) and value != usual[key]:
                reason = "has no meaning in distilling" if self.distills else "is for `diffloom distill`"
                raise InputError(f"{key} {reason}; leave it out")
            if value is None:
                continue
            if choices := described.metadata.get("choices"):
                for each in value if isinstance(value, list) else [value]:
                    require_choice(key, each, choices)
            numbers = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            within = described.metadata["within"]
            if within and not all(isinstance(each, str) or within[0] <= each <= within[1] for each in numbers):
                raise InputError(f"{key} is {value}; give {_describe_range(*within)}")
        if self.max_memory is not None:
            parse_amount(self.max_memory)
        if conflict := first_conflict(self):
            raise InputError(conflict)


def entries(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field, Any]]:
    """Each setting's full key, field and value."""
    for described in dataclasses.fields(section):
        value = getattr(section, described.name)
        if dataclasses.is_dataclass(value):
            yield from entries(value, f"{prefix}{described.name}.")
        else:
            yield prefix + described.name, described, value


def as_typed(value: object) -> str:
    """A value as `key=value` takes it."""
    if isinstance(value, float):
        return f"{value:g}" if float(f"{value:g}") == value else repr(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _describe_range(least: float, most: float) -> str:
    if math.isclose(least, POSITIVE[0]):
        return "a finite number above 0"
    return f"a finite number, {least} or more" if most >= COUNT[1] else f"a number from {least} to {most}"
