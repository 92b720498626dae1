"""The sections of the training settings that every objective shares, such as `lora` and `data`."""

import typing
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

from diffloom.interop.trainers.datasets.subsets import OWN_FOR_PRIORS
from diffloom.options import plain_name
from diffloom.schema import Option, Schema

CountOrAll = int | Literal["all"]
MAX_SEED = 2**63 - 1
_LARGEST = {int: 10**9, float: 1e30}
"""The limit for a number whose setting states none."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Setting(Option):
    """A training setting's help and valid values, for `Annotated`. `unset` says what None means."""

    fixed: bool = False
    """Whether the setting cannot change when a run resumes."""
    is_private: bool = False
    """Whether the value, such as a path, is left out of model cards and of adapters' headers."""

    def remedy_for(self, value: object) -> str | None:
        if isinstance(value, dict) and self.ge is None and self.gt is None:
            return None  # A free-form mapping may hold any number, such as Prodigy's `growth_rate=.inf`.
        remedy = super().remedy_for(value)
        largest = _LARGEST.get(type(value))
        if not remedy and self.le is None and largest and typing.cast(float, value) > largest:
            return f"give a number up to {largest:g}"
        return remedy

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        described = super().__get_pydantic_json_schema__(schema, handler)
        return described | {"fixed_on_resuming": self.fixed, "unset": self.unset}


class Section(BaseModel):
    """A group of training settings. Its fields also accept the shorthands that are easy to type as KEY=VALUE."""

    # It is no subclass of `Schema`, whose method `options` would clash with `sample.options`.
    model_config = Schema.model_config | ConfigDict(coerce_numbers_to_str=True)
    _given: frozenset[str] = frozenset()

    def model_post_init(self, context: object) -> None:
        self._given = frozenset(self.model_fields_set)

    def was_given(self, key: str) -> bool:
        """Return whether the user, a config or a stored run gave a setting, by its name or its dotted key.

        Unlike `model_fields_set`, this does not count the defaults that are assigned later to suit the model.
        """
        name, _, rest = key.partition(".")
        return name in self._given and (not rest or getattr(self, name).was_given(rest))

    @field_validator("*", mode="before")
    @classmethod
    def _expand_shorthand(cls, value: object, info: ValidationInfo) -> object:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if annotation == CountOrAll and isinstance(value, bool):
            return "all" if value else 0
        if base_type(annotation) is list and isinstance(value, str):
            return [item.strip() for item in value.split(",") if item.strip()]
        if base_type(annotation) is str and not isinstance(value, dict | list | tuple | None):
            return plain_name(value)  # Such as a path, or a torch dtype.
        return value


def base_type(annotation: object) -> Any:
    """Return a type without its None and its items' type, such as `list` for `list[str] | None`."""
    if type(None) in typing.get_args(annotation):
        annotation = typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation


class Lora(Section):
    """The adapter that is trained."""

    rank: Annotated[int | None, Setting("The LoRA's rank", unset="16, or 32 to distil", ge=1, le=4096, fixed=True)] = (
        None
    )
    alpha: Annotated[
        float | None, Setting("The LoRA is scaled by alpha / rank", unset="the rank, or lora.init's", gt=0, fixed=True)
    ] = None
    targets: Annotated[
        list[str] | None, Setting("Endings of layer names, such as [to_q,ff.*]", unset="the family's", fixed=True)
    ] = None
    ranks: Annotated[
        dict[str, int], Setting("Ranks by layer, such as {attn2.*: 4}; 0 skips a layer", ge=0, le=4096, fixed=True)
    ] = {}
    alphas: Annotated[dict[str, float], Setting("Alphas by layer", gt=0, fixed=True)] = {}
    lrs: Annotated[dict[str, float], Setting("Learning rates by layer", ge=0)] = {}
    up_lr_ratio: Annotated[float, Setting("LoRA+: the up matrix's learning rate, as a multiple", gt=0)] = 1.0
    dropout: Annotated[float, Setting("Dropout between the LoRA's two matrices", ge=0, le=0.99)] = 0.0
    rank_dropout: Annotated[float, Setting("The share of ranks dropped for each example", ge=0, le=0.99)] = 0.0
    module_dropout: Annotated[float, Setting("The share of layers dropped for each example", ge=0, le=0.99)] = 0.0
    max_norm: Annotated[float | None, Setting("The largest norm of a layer's change", gt=0)] = None
    factor: Annotated[
        int | None, Setting("LoKr's factor; lower learns more", unset="the square root", ge=1, fixed=True)
    ] = None
    text_encoder: Annotated[bool, Setting("Also train the text encoders, with method=full too", fixed=True)] = False
    text_encoder_targets: Annotated[
        list[str] | None, Setting("Endings of the text encoders' layer names", unset="their attention", fixed=True)
    ] = None
    text_encoder_lr: Annotated[float | None, Setting("The text encoders' learning rate", unset="lr", ge=0)] = None
    init: Annotated[str | None, Setting("A LoRA or DoRA to start from", fixed=True, is_private=True)] = None
    init_takes: Annotated[
        str,
        Setting(
            "What to take from lora.init; sizes takes no alphas, and matrices no layers or ranks either",
            choices=("all", "sizes", "matrices"),
            fixed=True,
        ),
    ] = "all"
    fused: Annotated[bool, Setting("Share one LoRA among originally fused layers, such as qkv", fixed=True)] = False
    expert: Annotated[
        str | None, Setting("Which of two experts to train", unset="both", choices=("high", "low", "both"), fixed=True)
    ] = None

    @property
    def has_dropout(self) -> bool:
        return bool(self.dropout or self.rank_dropout or self.module_dropout)


class Data(Section):
    """How the dataset is read and augmented."""

    prompt: Annotated[str | None, Setting("One caption that replaces all others", fixed=True)] = None
    trigger: Annotated[str | None, Setting("A word put before each caption that lacks it", fixed=True)] = None
    literal: Annotated[bool, Setting("Accept [trigger] and <lora:…> in captions as plain words")] = False
    captions: Annotated[
        str, Setting("Join a caption's lines, or pick one at random", choices=("joined", "lines"), fixed=True)
    ] = "joined"
    shuffle_tags: Annotated[bool, Setting("Shuffle a caption's comma-separated tags")] = False
    tag_dropout: Annotated[float, Setting("The share of tags that is dropped", ge=0, le=1)] = 0.0
    keep_tags: Annotated[int, Setting("Tags that stay in front, besides the trigger", ge=0)] = 0
    tag_orders: Annotated[
        int | None, Setting("Cached tag variants of each caption; null varies every use", ge=1, le=1000)
    ] = 8
    max_tokens: Annotated[
        CountOrAll | None, Setting("Tokens read from a caption; null is the encoder's limit", ge=1, fixed=True)
    ] = "all"
    caption_dropout: Annotated[float, Setting("The share of examples without a caption", ge=0, le=1)] = 0.0
    keep_trigger: Annotated[bool, Setting("Keep the trigger in a dropped caption")] = False
    repeats: Annotated[int, Setting("Uses of each image in an epoch", ge=1, le=10**4, fixed=True)] = 1
    buckets: Annotated[bool, Setting("Keep aspect ratios; false crops to squares", fixed=True)] = True
    bucket_batch: Annotated[
        int | None, Setting("Build steps from single-bucket groups of up to this size", ge=1, fixed=True)
    ] = None
    enlarge: Annotated[bool, Setting("Scale small images up to the resolution", fixed=True)] = True
    crop: Annotated[str, Setting("Where images are cropped", choices=("center", "random"))] = "center"
    crop_positions: Annotated[int, Setting("Cached random crops of each image", ge=2, le=64)] = 5
    flip: Annotated[bool, Setting("Mirror half of the examples")] = False
    skip_bad: Annotated[bool, Setting("Skip bad files with a warning")] = False
    caption_column: Annotated[str | None, Setting("A table's column of captions", unset="guessed")] = None
    image_column: Annotated[str | None, Setting("A table's column of images", unset="guessed")] = None
    references: Annotated[str | None, Setting("The folder or column of an edit's source images", is_private=True)] = (
        None
    )
    masks: Annotated[bool, Setting("Weight the loss by the dataset's masks", fixed=True)] = False
    frames: Annotated[
        list[int] | None,
        Setting("Lengths in frames; a video gets the longest it fills", unset="[1,33]", ge=1, le=1001, fixed=True),
    ] = None
    fps: Annotated[
        int | None, Setting("The frame rate for reading videos", unset="the model's", ge=1, le=240, fixed=True)
    ] = None
    windows: Annotated[
        int | None, Setting("The most examples cut from one video", unset="up to 64", ge=1, le=10**4, fixed=True)
    ] = None
    display: Annotated[bool, Setting("Read videos as a player shows them, and not as stored", fixed=True)] = True
    alpha: Annotated[bool, Setting("Learn the images' transparency, if the model generates it", fixed=True)] = True
    audio: Annotated[bool, Setting("Learn the videos' sound, if the model generates sound", fixed=True)] = True
    follow_trainer: Annotated[bool, Setting("Use another trainer's buckets for its dataset file", fixed=True)] = True
    ignore: Annotated[list[str], Setting("Options to ignore in another trainer's files")] = []
    folders: Annotated[list[dict[str, Any]], Setting("Another trainer's datasets, as convert writes them")] = []

    @property
    def token_limit(self) -> int | None:
        """The most tokens read from a caption, or None if `max_tokens` is unset or is still `all`."""
        return None if self.max_tokens == "all" else self.max_tokens

    @property
    def varies_tags(self) -> bool:
        return self.shuffle_tags or self.tag_dropout > 0


class Prior(Section):
    """Prior preservation, which adds DreamBooth's class images to the dataset."""

    data: Annotated[str | None, Setting("DreamBooth's class images, which double each batch", is_private=True)] = None
    prompt: Annotated[
        str | None, Setting("One caption for all class images", unset="their own", fixed=True, is_private=True)
    ] = None
    weight: Annotated[float, Setting("The weight of the class images' loss", ge=0)] = 1.0
    own: Annotated[dict[str, Any], Setting("data.* settings for class images, such as {flip: false}")] = {}
    mixed: Annotated[bool, Setting("Class images double the epoch instead of the batch", fixed=True)] = False

    @field_validator("own")
    @classmethod
    def _validate_as_data(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.keys() - {*OWN_FOR_PRIORS}:
            raise ValueError(f"give a mapping with some of {', '.join(OWN_FOR_PRIORS)}")
        return Data.model_validate(values).model_dump(exclude_unset=True)


class Optimizer(Section):
    """The optimizer and its arguments."""

    name: Annotated[str, Setting("Such as adamw8bit, prodigy, adafactor, or a class", fixed=True)] = "adamw"
    args: Annotated[dict[str, Any], Setting("Arguments, as in optimizer.args.weight_decay=0", fixed=True)] = {}

    @field_validator("args")
    @classmethod
    def _tuples_to_lists(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """Use lists, as a checkpoint does, so that a resumed run sees no change."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in arguments.items()}


class Schedule(Section):
    """The learning rate schedule."""

    name: Annotated[
        str,
        Setting(
            "The learning rate curve", choices=("constant", "linear", "cosine", "cosine_with_restarts", "polynomial")
        ),
    ] = "constant"
    warmup: Annotated[float, Setting("Warm-up steps", ge=0)] = 0
    warmup_ratio: Annotated[float | None, Setting("The warm-up as a share of all steps", ge=0, le=1)] = None
    cycles: Annotated[int, Setting("How often cosine_with_restarts falls, or cosine falls and rises in turn", ge=1)] = 1
    power: Annotated[float, Setting("The exponent of polynomial", gt=0)] = 1.0
    floor: Annotated[float, Setting("The share of lr left at the end", ge=0, le=1)] = 0.0
    length: Annotated[float | None, Setting("Steps until cosine rises again", unset="all", gt=0)] = None


class Ema(Section):
    """The exponential moving average of the weights."""

    decay: Annotated[
        float | None, Setting("Export the weights' moving average, with this decay", ge=0, le=0.9999999, fixed=True)
    ] = None
    warmup: Annotated[bool, Setting("Start with a lower decay, to forget the untrained weights", fixed=True)] = True


class CheckpointSettings(Section):
    """When checkpoints are saved, and how many are kept."""

    every: Annotated[int, Setting("Steps between saves; the last is always saved", ge=0)] = 100
    every_epochs: Annotated[int | None, Setting("Epochs between saves", ge=1)] = None
    keep: Annotated[CountOrAll, Setting("Checkpoints to keep, or all", ge=1)] = 2
    keep_adapters: Annotated[CountOrAll, Setting("Recent LoRAs to keep, besides the best", ge=0)] = "all"


class Validation(Section):
    """The validation loss, which is measured on held-out images at fixed noise."""

    count: Annotated[int, Setting("Images held out for a validation loss", ge=0, fixed=True)] = 0
    share: Annotated[float | None, Setting("The share of images held out", ge=0, le=0.99, fixed=True)] = None
    every: Annotated[int, Setting("Steps between validations", ge=1)] = 100
    every_epochs: Annotated[int | None, Setting("Epochs between validations", ge=1)] = None


class SampleSettings(Section):
    """The images or videos that are generated during training."""

    every: Annotated[int, Setting("Steps between samples, besides step 0 and the last", ge=0)] = 0
    every_epochs: Annotated[int | None, Setting("Epochs between samples", ge=1)] = None
    prompts: Annotated[list[str], Setting("Prompts to generate while training; prompt i has sample.seed + i")] = []
    options: Annotated[bool, Setting("Read kohya's options in prompts, such as --w 512")] = False
    negative: Annotated[str, Setting("The samples' negative prompt")] = ""
    seed: Annotated[int | None, Setting("The first sample's seed", unset="seed", ge=0, le=MAX_SEED)] = None
    steps: Annotated[int, Setting("Denoising steps; a few-step model has its own", ge=1, le=1000)] = 20
    guidance: Annotated[float | None, Setting("The samples' guidance", unset="the pipeline's", ge=0)] = None
    size: Annotated[str | None, Setting("A sample's size, such as 512x768", unset="resolution")] = None
    frames: Annotated[int | None, Setting("A sample video's length", unset="the longest trained", ge=1, le=1001)] = None

    @field_validator("prompts", mode="before")
    @classmethod
    def _keep_commas(cls, value: object) -> object:
        """Treat a single string as one prompt, instead of splitting it at commas as other list settings do."""
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            raise ValueError('give a list of texts, as in ["one: two", "three"]')
        return [value] if isinstance(value, str) else value


class Tracking(Section):
    """The experiment trackers that get metrics and samples."""

    to: Annotated[list[str], Setting("Trackers, separated by commas", choices=("tensorboard", "wandb"))] = []
    project: Annotated[str, Setting("The project in wandb")] = "diffloom"
    name: Annotated[str | None, Setting("The run's name in wandb", unset="the folder's")] = None


class Publish(Section):
    """The final weights, their header and the model card."""

    title: Annotated[str | None, Setting("The title in the model card and header", unset="the folder's name")] = None
    trigger: Annotated[str | None, Setting("The trigger words to publish", unset="data.trigger or data.prompt")] = None
    step: Annotated[str, Setting("The step to export: last, best or a number")] = "last"
    dtype: Annotated[str, Setting("The exported precision", choices=("fp32", "fp16", "bf16"))] = "fp32"
    base_model: Annotated[str | None, Setting("The Hub id of a local MODEL", unset="MODEL")] = None
