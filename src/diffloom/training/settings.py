"""Every training setting. None means a default that depends on the model, filled in when a run starts."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from diffloom.core.errors import InputError, require_choice
from diffloom.core.options import DEFAULT_TIMEOUT, DTYPES, MAX_SIDE, MAX_TIMEOUT, parse_amount

VERSION = 1


def _setting(
    default: Any, *, choices: tuple[str, ...] = (), within: tuple[float, float] | None = None, fixed: bool = False
) -> Any:
    """A field with its valid values. One that is `fixed` cannot change when a run resumes."""
    metadata = {"choices": choices, "within": within, "fixed": fixed}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


_COUNT = (1, 10**9)
_OFF_OR_COUNT = (0, 10**9)
_POSITIVE = (1e-30, 1e30)
_ZERO_OR_MORE = (0, 1e30)


@dataclass
class Lora:
    rank: int | None = _setting(None, within=(1, 4096), fixed=True)
    alpha: float | None = _setting(None, within=_POSITIVE, fixed=True)
    targets: list[str] | None = _setting(None, fixed=True)
    text_encoder: bool = _setting(False, fixed=True)
    init: str | None = _setting(None, fixed=True)


@dataclass
class Data:
    prompt: str | None = _setting(None, fixed=True)
    repeats: int = _setting(1, within=(1, 10**4), fixed=True)
    crop: str = _setting("center", choices=("center", "random"))
    crop_positions: int = _setting(5, within=(2, 64))
    flip: bool = False
    caption_dropout: float = _setting(0.0, within=(0, 1))
    skip_bad: bool = False
    caption_column: str | None = None
    image_column: str | None = None
    references: str | None = None
    masks: bool = _setting(False, fixed=True)


@dataclass
class Prior:
    data: str | None = None
    prompt: str | None = _setting(None, fixed=True)
    weight: float = _setting(1.0, within=_ZERO_OR_MORE)


@dataclass
class Optimizer:
    name: str = _setting("adamw", fixed=True)
    args: dict[str, Any] = _setting({}, fixed=True)


@dataclass
class Schedule:
    name: str = _setting("constant", choices=("constant", "linear", "cosine"))
    warmup: int = _setting(0, within=_OFF_OR_COUNT)


@dataclass
class Timesteps:
    sampling: str | None = _setting(None, choices=("uniform", "logit_normal"))
    mean: float = _setting(0.0, within=(-10, 10))
    std: float = _setting(1.0, within=(0, 10))
    shift: float | None = _setting(None, within=(0.01, 100))


@dataclass
class Ema:
    decay: float | None = _setting(None, within=(0, 0.9999999), fixed=True)


@dataclass
class Checkpoint:
    every: int = _setting(100, within=_OFF_OR_COUNT)
    keep: int = _setting(2, within=_COUNT)


@dataclass
class Validation:
    count: int = _setting(0, within=_OFF_OR_COUNT, fixed=True)
    every: int = _setting(100, within=_COUNT)


@dataclass
class Sampling:
    every: int = _setting(0, within=_OFF_OR_COUNT)
    prompts: list[str] = _setting([])
    steps: int = _setting(20, within=(1, 1000))
    guidance: float | None = _setting(None, within=_ZERO_OR_MORE)
    size: str | None = None


@dataclass
class Tracking:
    to: list[str] = _setting([], choices=("tensorboard", "wandb"))
    project: str = "diffloom"
    name: str | None = None


@dataclass
class Settings:
    version: int = _setting(VERSION, within=(1, VERSION))
    method: str = _setting("lora", choices=("lora", "dora", "full", "scratch"), fixed=True)
    steps: int = _setting(1000, within=_COUNT)
    lr: float = _setting(1e-4, within=_ZERO_OR_MORE)
    seed: int = _setting(0, within=(0, 2**63 - 1), fixed=True)
    dtype: str = _setting("auto", choices=DTYPES)
    device: str = "auto"
    resolution: int | None = _setting(None, within=(1, MAX_SIDE), fixed=True)
    batch_size: int = _setting(1, within=(1, 10**6), fixed=True)
    micro_batch_size: int | None = _setting(None, within=_COUNT)
    parallel: str = _setting("ddp", choices=("ddp", "fsdp", "zero1", "zero2", "zero3"))
    timeout: float = _setting(DEFAULT_TIMEOUT, within=(0.001, MAX_TIMEOUT))
    max_grad_norm: float = _setting(1.0, within=_ZERO_OR_MORE)
    max_memory: str | None = None
    gradient_checkpointing: bool | None = None
    offload: bool | None = None
    engine: str = _setting("auto", choices=("auto", "eager", "compile"))
    deterministic: bool = False
    quantize: str | None = _setting(None, choices=("int8",), fixed=True)
    clip_skip: int | None = _setting(None, within=(1, 100), fixed=True)
    helper_adapter: str | None = None
    min_snr_gamma: float | None = _setting(None, within=_POSITIVE)
    lora: Lora = field(default_factory=Lora)
    data: Data = field(default_factory=Data)
    prior: Prior = field(default_factory=Prior)
    optimizer: Optimizer = field(default_factory=Optimizer)
    schedule: Schedule = field(default_factory=Schedule)
    timesteps: Timesteps = field(default_factory=Timesteps)
    ema: Ema = field(default_factory=Ema)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    validation: Validation = field(default_factory=Validation)
    sample: Sampling = field(default_factory=Sampling)
    tracking: Tracking = field(default_factory=Tracking)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Settings":
        """From values that have been checked. Keys that an older run lacks take their defaults."""
        arguments = dict(values)
        for name, default in vars(cls()).items():
            if name in values and dataclasses.is_dataclass(default):
                section: Any = type(default)
                arguments[name] = section(**values[name])
        return cls(**arguments)

    @property
    def trains_adapter(self) -> bool:
        return self.method in ("lora", "dora")

    def flat(self) -> dict[str, Any]:
        return {key: value for key, _, value in entries(self)}

    def check(self) -> None:
        for key, described, value in entries(self):
            if value is None:
                continue
            if choices := described.metadata.get("choices"):
                for each in value if isinstance(value, list) else [value]:
                    require_choice(key, each, choices)
            if (within := described.metadata.get("within")) and not within[0] <= value <= within[1]:
                raise InputError(f"{key} is {value}; give {_describe_range(*within)}")
        if self.max_memory is not None:
            parse_amount(self.max_memory)
        for is_wrong, message in (
            (self.offload and not self.trains_adapter, "offload moves frozen blocks, and so needs method=lora or dora"),
            (self.offload and self.parallel != "ddp", "offloaded weights cannot be sharded; use parallel=ddp"),
            (
                self.offload and self.gradient_checkpointing is False,
                "offload fetches each block again to recompute it; set gradient_checkpointing=true",
            ),
            (
                self.engine == "compile" and self.parallel == "zero3",
                "zero3 works in hooks that cannot be compiled; use parallel=fsdp",
            ),
            (
                self.engine == "compile" and self.deterministic,
                "the compiler chooses kernels by timing them, which is not deterministic; set engine=eager",
            ),
            (not self.trains_adapter and self.lora != Lora(), f"method={self.method} takes no lora.* settings"),
            (self.quantize and self.method != "lora", "quantize keeps the base fixed, and so needs method=lora"),
            (self.quantize and self.parallel != "ddp", "quantized weights cannot be sharded; use parallel=ddp"),
            (self.lora.targets == [], "lora.targets is empty; name some layers, such as [to_q,to_v]"),
            (self.sample.every and not self.sample.prompts, "sample.every needs sample.prompts"),
            (self.data.references and self.prior.data, "the images of prior.data have no references; leave one out"),
            (self.helper_adapter and self.method == "scratch", "helper_adapter adapts trained weights; leave it out"),
            (self.prior.prompt is not None and not self.prior.data, "prior.prompt needs a folder in prior.data"),
        ):
            if is_wrong:
                raise InputError(message)


def entries(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field, Any]]:
    """Each setting's full key, field and value."""
    for described in dataclasses.fields(section):
        value = getattr(section, described.name)
        if dataclasses.is_dataclass(value):
            yield from entries(value, f"{prefix}{described.name}.")
        else:
            yield prefix + described.name, described, value


def _describe_range(least: float, most: float) -> str:
    if math.isclose(least, _POSITIVE[0]):
        return "a finite number above 0"
    return f"a finite number, {least} or more" if most >= _COUNT[1] else f"a number from {least} to {most}"
