"""Every training setting. None means a default that depends on the model, filled in when a run starts."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from diffloom.errors import InputError, require_choice
from diffloom.io.amounts import parse_amount
from diffloom.options import DEFAULT_TIMEOUT, DTYPES, MAX_SIDE, MAX_TIMEOUT

VERSION = 1


def _setting(
    default: Any,
    meaning: str,
    *,
    unset: str = "off",
    choices: tuple[str, ...] = (),
    within: tuple[float, float] | None = None,
    fixed: bool = False,
    is_path: bool = False,
) -> Any:
    """A field with its line of help and its valid values. `unset` says what None means.

    One that is `fixed` cannot change when a run resumes.
    """
    metadata = {"meaning": meaning, "unset": unset, "choices": choices, "within": within, "fixed": fixed}
    metadata["is_path"] = is_path
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


CountOrAll = int | Literal["all"]
_COUNT = (1, 10**9)
_OFF_OR_COUNT = (0, 10**9)
_POSITIVE = (1e-30, 1e30)
_ZERO_OR_MORE = (0, 1e30)


@dataclass
class Lora:
    rank: int | None = _setting(None, "The adapter's size", unset="16", within=(1, 4096), fixed=True)
    alpha: float | None = _setting(
        None, "The adapter's effect is multiplied by alpha / lora.rank", unset="lora.rank", within=_POSITIVE, fixed=True
    )
    targets: list[str] | None = _setting(
        None, "Endings of layer names, such as [to_q,ff.net.2]", unset="the family's", fixed=True
    )
    factor: int | None = _setting(
        None, "The side of LoKr's small matrix; lower learns more", unset="the square root", within=_COUNT, fixed=True
    )
    text_encoder: bool = _setting(False, "Also adapt the attention of the text encoders that allow it", fixed=True)
    text_encoder_lr: float | None = _setting(None, "The text encoders' learning rate", unset="lr", within=_ZERO_OR_MORE)
    init: str | None = _setting(None, "An adapter to start from, with its layers and size", fixed=True, is_path=True)


@dataclass
class Data:
    prompt: str | None = _setting(None, "One caption for all images, in place of their own", fixed=True)
    trigger: str | None = _setting(None, "A word to put before each caption that lacks it", fixed=True)
    captions: str = _setting(
        "joined", "joined, or lines to draw one line of a caption at each use", choices=("joined", "lines"), fixed=True
    )
    shuffle_tags: bool = _setting(False, "Shuffle what stands between a caption's commas")
    keep_tags: int = _setting(0, "How many tags stay in front, besides the trigger", within=_OFF_OR_COUNT)
    tag_orders: int = _setting(8, "Shuffles of each caption; each is encoded ahead", within=(1, 1000))
    max_tokens: int | None = _setting(
        None, "Read longer captions in windows, such as 225", unset="one window", within=(1, 300), fixed=True
    )
    caption_dropout: float = _setting(0.0, "The share of samples that get no caption", within=(0, 1))
    repeats: int = _setting(1, "Uses of each image in an epoch", within=(1, 10**4), fixed=True)
    buckets: bool = _setting(True, "Keep each image's shape; false crops it to a square", fixed=True)
    enlarge: bool = _setting(True, "Scale small images up to the resolution; false keeps their size", fixed=True)
    crop: str = _setting("center", "random draws one of several evenly spaced crops", choices=("center", "random"))
    crop_positions: int = _setting(5, "How many such crops; each is encoded ahead", within=(2, 64))
    flip: bool = _setting(False, "Mirror half of the samples")
    skip_bad: bool = _setting(False, "Warn of bad files, and go on without them")
    caption_column: str | None = _setting(
        None, "The captions' column, if a table has several likely ones", unset="guessed"
    )
    image_column: str | None = _setting(None, "The images' column, likewise", unset="guessed")
    references: str | None = _setting(None, "The folder or column of source pictures, to learn an edit", is_path=True)
    masks: bool = _setting(False, "Weight the loss by the dataset's masks", fixed=True)
    ignore: list[str] = _setting([], "Options to pass over in another trainer's dataset file, or all")


@dataclass
class Prior:
    data: str | None = _setting(None, "DreamBooth's class images; each batch gets as many again", is_path=True)
    prompt: str | None = _setting(None, "One caption for all class images", unset="their own", fixed=True)
    weight: float = _setting(1.0, "The weight of their loss", within=_ZERO_OR_MORE)


@dataclass
class Optimizer:
    name: str = _setting("adamw", "One of torch's, prodigy, adamw-schedulefree, or a class", fixed=True)
    args: dict[str, Any] = _setting({}, "Its arguments, as in optimizer.args.weight_decay=0", fixed=True)


@dataclass
class Schedule:
    name: str = _setting(
        "constant",
        "constant, or linear or cosine, which fall to 0 at the end",
        choices=("constant", "linear", "cosine"),
    )
    warmup: int = _setting(0, "Steps over which the learning rate rises", within=_OFF_OR_COUNT)


@dataclass
class Timesteps:
    sampling: str | None = _setting(
        None, "uniform, or logit_normal as for flows", unset="the family's", choices=("uniform", "logit_normal")
    )
    mean: float = _setting(0.0, "The mean of logit_normal", within=(-10, 10))
    std: float = _setting(1.0, "The deviation of logit_normal", within=(0, 10))
    shift: float | None = _setting(None, "Above 1 favours high noise", unset="as in drawing", within=(0.01, 100))


@dataclass
class Ema:
    decay: float | None = _setting(
        None, "The result is then the weights' moving average", within=(0, 0.9999999), fixed=True
    )


@dataclass
class Checkpoint:
    every: int = _setting(100, "Steps between saves; the last step is always saved", within=_OFF_OR_COUNT)
    keep: CountOrAll = _setting(2, "How many checkpoints stay to resume from, or all", within=_COUNT)
    keep_adapters: CountOrAll = _setting(
        "all", "How many recent adapters to keep, or all; the best always stays", within=_OFF_OR_COUNT
    )


@dataclass
class Validation:
    count: int = _setting(0, "Images that are held out, and scored at fixed noise", within=_OFF_OR_COUNT, fixed=True)
    every: int = _setting(100, "Steps between scores", within=_COUNT)


@dataclass
class Sampling:
    every: int = _setting(0, "Steps between samples, besides step 0 and the last", within=_OFF_OR_COUNT)
    prompts: list[str] = _setting([], "What to draw while training; prompt i has seed + i")
    steps: int = _setting(20, "Denoising steps for a sample", within=(1, 1000))
    guidance: float | None = _setting(None, "The guidance for a sample", unset="the pipeline's", within=_ZERO_OR_MORE)
    size: str | None = _setting(None, "A sample's size, such as 512x768", unset="resolution")


@dataclass
class Tracking:
    to: list[str] = _setting([], "tensorboard, wandb or both", choices=("tensorboard", "wandb"))
    project: str = _setting("diffloom", "The project in wandb")
    name: str | None = _setting(None, "The run's name in wandb", unset="the folder's")


@dataclass
class Publish:
    title: str | None = _setting(None, "For the model card and the adapter's header", unset="the folder's name")
    step: str = _setting("last", "The step whose adapter is the result: last, best or a number")
    base_model: str | None = _setting(None, "The Hub id of a MODEL that is on your disk", unset="MODEL")


@dataclass
class Settings:
    version: int = _setting(VERSION, "Of the file's format", within=(1, VERSION))
    method: str = _setting(
        "lora",
        "lora, dora, lokr, full, or scratch for fresh weights",
        choices=("lora", "dora", "lokr", "full", "scratch"),
        fixed=True,
    )
    steps: int = _setting(1000, "Optimizer steps in all", within=_COUNT)
    lr: float = _setting(1e-4, "The learning rate; for prodigy it is 1 unless given", within=_ZERO_OR_MORE)
    seed: int = _setting(0, "Decides the first weights, the order and all noise", within=(0, 2**63 - 1), fixed=True)
    dtype: str = _setting("auto", "auto, fp32, bf16 or fp16; trained weights stay fp32", choices=DTYPES)
    device: str = _setting("auto", "auto, or such as cpu, cuda, xpu, mps or npu")
    resolution: int | None = _setting(
        None,
        "Images are scaled to about this many pixels squared",
        unset="the model's",
        within=(1, MAX_SIDE),
        fixed=True,
    )
    batch_size: int = _setting(1, "Samples in a step, over all devices", within=(1, 10**6), fixed=True)
    micro_batch_size: int | None = _setting(
        None, "Samples in one forward pass", unset="a device's share", within=_COUNT
    )
    parallel: str = _setting(
        "ddp",
        "How devices share the work: ddp, fsdp, zero1, zero2 or zero3",
        choices=("ddp", "fsdp", "zero1", "zero2", "zero3"),
    )
    timeout: float = _setting(
        DEFAULT_TIMEOUT, "Seconds for which one process waits for another", within=(0.001, MAX_TIMEOUT)
    )
    max_grad_norm: float = _setting(1.0, "Gradients are clipped to this; 0 turns that off", within=_ZERO_OR_MORE)
    max_memory: str | None = _setting(None, "What each process may use, such as 8GiB", unset="what is free")
    gradient_checkpointing: bool | None = _setting(None, "Less memory, for a second forward pass", unset="if needed")
    offload: bool | None = _setting(None, "Frozen blocks wait on the host, or on disk for a CPU", unset="if needed")
    engine: str = _setting(
        "auto", "eager or compile; auto compiles a long run on an accelerator", choices=("auto", "eager", "compile")
    )
    deterministic: bool = _setting(False, "Resume bit for bit on an accelerator, with slower kernels")
    quantize: str | None = _setting(None, "int8 stores the frozen blocks in 8 bits", choices=("int8",), fixed=True)
    clip_skip: int | None = _setting(
        None, "2 reads the text encoder's last layer but one", unset="the model's", within=(1, 100), fixed=True
    )
    helper_adapter: str | None = _setting(None, "A frozen LoRA that undoes a Turbo model's distillation", is_path=True)
    min_snr_gamma: float | None = _setting(None, "Min-SNR weighting, not for flows; 5 is usual", within=_POSITIVE)
    noise_offset: float = _setting(0.0, "Helps with very dark and bright pictures; 0.05 is usual", within=(0, 10))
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
    publish: Publish = field(default_factory=Publish)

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
        return self.method in ("lora", "dora", "lokr")

    @property
    def keeps_packed(self) -> bool:
        """Whether the weights of an fp8 or GGUF file stay in that form. DoRA and sharding need plain ones."""
        return self.method in ("lora", "lokr") and self.parallel == "ddp" and not self.quantize

    def flat(self) -> dict[str, Any]:
        return {key: value for key, _, value in entries(self)}

    def check(self) -> None:
        for key, described, value in entries(self):
            if value is None:
                continue
            if choices := described.metadata.get("choices"):
                for each in value if isinstance(value, list) else [value]:
                    require_choice(key, each, choices)
            if value != "all" and (within := described.metadata.get("within")) and not within[0] <= value <= within[1]:
                raise InputError(f"{key} is {value}; give {_describe_range(*within)}")
        if self.max_memory is not None:
            parse_amount(self.max_memory)
        for is_wrong, message in (
            (
                self.offload and not self.trains_adapter,
                "offload moves frozen blocks, and so needs method=lora, dora or lokr",
            ),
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
            (
                self.quantize and self.method not in ("lora", "lokr"),
                "quantize keeps the base fixed, and so needs method=lora or lokr",
            ),
            (
                not re.fullmatch(r"last|best|\d{1,10}", self.publish.step),
                "publish.step should be last, best or a number",
            ),
            (
                self.publish.step != "last" and not self.trains_adapter,
                "publish.step chooses among adapters; leave it out",
            ),
            (self.publish.step == "best" and not self.validation.count, "publish.step=best needs validation.count"),
            (self.lora.factor and self.method != "lokr", "lora.factor is for method=lokr"),
            (self.lora.init and self.method == "lokr", "method=lokr cannot start from lora.init; leave it out"),
            (
                self.lora.text_encoder_lr is not None and not self.lora.text_encoder,
                "lora.text_encoder_lr needs lora.text_encoder=true",
            ),
            (self.data.keep_tags and not self.data.shuffle_tags, "data.keep_tags needs data.shuffle_tags=true"),
            (
                self.publish.base_model and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.publish.base_model),
                "publish.base_model should be a Hub id, such as owner/name",
            ),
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


def as_typed(value: Any) -> str:
    """A value as `key=value` takes it."""
    if isinstance(value, float):
        return f"{value:g}" if float(f"{value:g}") == value else repr(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _describe_range(least: float, most: float) -> str:
    if math.isclose(least, _POSITIVE[0]):
        return "a finite number above 0"
    return f"a finite number, {least} or more" if most >= _COUNT[1] else f"a number from {least} to {most}"
