"""The sections of the training settings, such as `lora` and `data`."""

from dataclasses import dataclass, field
from typing import Any, Literal


def setting(
    default: object,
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
COUNT = (1, 10**9)
OFF_OR_COUNT = (0, 10**9)
POSITIVE = (1e-30, 1e30)
ZERO_OR_MORE = (0, 1e30)
_SHARE = (0, 0.99)
ShiftOrRule = float | Literal["drawing", "flux", "qwen", "krea"]
OneOrSeveral = int | list[int]


@dataclass
class Lora:
    rank: int | None = setting(None, "The adapter's size", unset="16, or 32 to distil", within=(1, 4096), fixed=True)
    alpha: float | None = setting(
        None,
        "The adapter's effect is multiplied by alpha / lora.rank",
        unset="lora.rank, or that of lora.init",
        within=POSITIVE,
        fixed=True,
    )
    targets: list[str] | None = setting(
        None, "Endings of layer names, such as [to_q,ff.*]", unset="the family's", fixed=True
    )
    ranks: dict[str, int] = setting(
        {}, "Sizes by layer, such as {attn2.*: 4}; 0 leaves those layers out", within=(0, 4096), fixed=True
    )
    alphas: dict[str, float] = setting({}, "Alphas by layer, likewise", within=POSITIVE, fixed=True)
    lrs: dict[str, float] = setting({}, "Learning rates by layer, likewise", within=ZERO_OR_MORE)
    up_lr_ratio: float = setting(1.0, "LoRA+: the second matrix learns this many times as fast", within=POSITIVE)
    dropout: float = setting(0.0, "The share of the adapter's inner values that is dropped", within=_SHARE)
    rank_dropout: float = setting(0.0, "The share of its ranks that a sample does without", within=_SHARE)
    module_dropout: float = setting(0.0, "The share of its layers that a sample does without", within=_SHARE)
    max_norm: float | None = setting(None, "A layer's change is scaled down to this norm", within=POSITIVE)
    factor: int | None = setting(
        None, "The side of LoKr's small matrix; lower learns more", unset="the square root", within=COUNT, fixed=True
    )
    text_encoder: bool = setting(
        False, "Also train the text encoders that allow it; method=full trains them whole", fixed=True
    )
    text_encoder_targets: list[str] | None = setting(
        None, "Endings of the text encoders' layer names", unset="their attention", fixed=True
    )
    text_encoder_lr: float | None = setting(None, "The text encoders' learning rate", unset="lr", within=ZERO_OR_MORE)
    init: str | None = setting(None, "An adapter to start from", fixed=True, is_path=True)
    init_takes: str = setting(
        "all",
        "all of its layers, sizes and alphas; sizes, without the alphas; or matrices, for the layers that are set here",
        choices=("all", "sizes", "matrices"),
        fixed=True,
    )
    fused: bool = setting(False, "Layers that the original model has as one, such as qkv, share a LoRA", fixed=True)
    expert: str | None = setting(
        None, "Of two experts, train high, low or both", unset="both", choices=("high", "low", "both"), fixed=True
    )

    @property
    def has_dropout(self) -> bool:
        return bool(self.dropout or self.rank_dropout or self.module_dropout)


@dataclass
class Data:
    prompt: str | None = setting(None, "One caption for all images, in place of their own", fixed=True)
    trigger: str | None = setting(None, "A word to put before each caption that lacks it", fixed=True)
    literal: bool = setting(False, "Take [trigger] and <lora:…> in captions as words, and do not refuse them")
    captions: str = setting(
        "joined", "joined, or lines to draw one line of a caption at each use", choices=("joined", "lines"), fixed=True
    )
    shuffle_tags: bool = setting(False, "Shuffle what stands between a caption's commas")
    tag_dropout: float = setting(0.0, "The share of those tags that is left out", within=(0, 1))
    keep_tags: int = setting(0, "How many tags stay in front, besides the trigger", within=OFF_OR_COUNT)
    tag_orders: int | None = setting(
        8, "Variants of each caption's tags, which are encoded ahead; null draws one at each use", within=(1, 1000)
    )
    max_tokens: CountOrAll | None = setting(
        "all", "How much of a caption is read; null cuts it off where the text encoder ends", within=COUNT, fixed=True
    )
    caption_dropout: float = setting(0.0, "The share of samples that get no caption", within=(0, 1))
    keep_trigger: bool = setting(False, "Those samples still get the trigger")
    repeats: int = setting(1, "Uses of each image in an epoch", within=(1, 10**4), fixed=True)
    buckets: bool = setting(True, "Keep each image's shape; false crops it to a square", fixed=True)
    bucket_batch: int | None = setting(
        None, "Fill each step with groups of up to this many from one bucket", within=COUNT, fixed=True
    )
    enlarge: bool = setting(True, "Scale small images up to the resolution; false keeps their size", fixed=True)
    crop: str = setting("center", "random draws one of several evenly spaced crops", choices=("center", "random"))
    crop_positions: int = setting(5, "How many such crops; each is encoded ahead", within=(2, 64))
    flip: bool = setting(False, "Mirror half of the samples")
    skip_bad: bool = setting(False, "Warn of bad files, and go on without them")
    caption_column: str | None = setting(
        None, "The captions' column, if a table has several likely ones", unset="guessed"
    )
    image_column: str | None = setting(None, "The images' column, likewise", unset="guessed")
    references: str | None = setting(None, "The folder or column of source images, to learn an edit", is_path=True)
    masks: bool = setting(False, "Weight the loss by the dataset's masks", fixed=True)
    frames: list[int] | None = setting(
        None,
        "For video, each clip gives the longest of these that it fills",
        unset="[1,33]",
        within=(1, 1001),
        fixed=True,
    )
    fps: int | None = setting(
        None, "The rate at which clips are read", unset="the model's", within=(1, 240), fixed=True
    )
    windows: int | None = setting(
        None,
        "The most samples that a long video gives",
        unset="as many as it fills, up to 64",
        within=(1, 10**4),
        fixed=True,
    )
    display: bool = setting(True, "Read videos as a player shows them; false takes the frames as stored", fixed=True)
    follow_trainer: bool = setting(True, "Another trainer's dataset file gets that trainer's buckets", fixed=True)
    ignore: list[str] = setting([], "Options to pass over in another trainer's config or dataset file")
    folders: list[dict[str, Any]] = setting([], "Such a trainer's datasets, in place of DATA; `convert` writes them")

    @property
    def token_limit(self) -> int | None:
        """The most tokens read from a caption, or None if it is unset or `all` has not been counted yet."""
        return None if self.max_tokens == "all" else self.max_tokens

    @property
    def varies_tags(self) -> bool:
        return self.shuffle_tags or self.tag_dropout > 0


@dataclass
class Prior:
    data: str | None = setting(None, "DreamBooth's class images; each batch gets as many again", is_path=True)
    prompt: str | None = setting(None, "One caption for all class images", unset="their own", fixed=True)
    weight: float = setting(1.0, "The weight of their loss", within=ZERO_OR_MORE)
    own: dict[str, Any] = setting({}, "The data.* settings that differ for them, such as {flip: false}")
    mixed: bool = setting(False, "They take places in the batches instead, so an epoch doubles", fixed=True)


@dataclass
class Student:
    steps: int = setting(4, "The steps in which the distilled model draws", within=(1, 8), fixed=True)
    shift: float | None = setting(
        None, "The shift of those steps, for a flow", unset="the model's", within=(0.01, 100), fixed=True
    )
    warmup: int | None = setting(
        None,
        "Steps in which its first step only imitates the teacher",
        unset="a quarter of steps, up to 750",
        within=OFF_OR_COUNT,
    )


@dataclass
class Teacher:
    guidance: float | None = setting(
        None,
        "The guidance that the student learns to do without",
        unset="the pipeline's, or less for under 4 steps",
        within=ZERO_OR_MORE,
    )
    negative: str = setting("", "What that guidance steers away from")
    adapters: list[str] = setting([], "LoRAs that the result includes, as --lora gives them", is_path=True)
    anchor: float = setting(
        0.15, "How strongly the first step is tied to the teacher's, which keeps variety", within=ZERO_OR_MORE
    )
    unbiased_merge: bool = setting(True, "Merge them with unbiased rounding, which keeps a faint one", fixed=True)


@dataclass
class Critic:
    updates: int = setting(1, "The critic's updates for each of the student's", within=(1, 100))
    lr_ratio: float = setting(1.0, "The critic learns this many times as fast", within=POSITIVE)


@dataclass
class Optimizer:
    name: str = setting("adamw", "Such as adamw8bit, prodigy or adafactor, or a class", fixed=True)
    args: dict[str, Any] = setting({}, "Its arguments, as in optimizer.args.weight_decay=0", fixed=True)


@dataclass
class Schedule:
    name: str = setting(
        "constant",
        "constant, linear, cosine, cosine_with_restarts or polynomial",
        choices=("constant", "linear", "cosine", "cosine_with_restarts", "polynomial"),
    )
    warmup: float = setting(0, "Steps over which the learning rate rises", within=OFF_OR_COUNT)
    warmup_ratio: float | None = setting(None, "The same as a share of all steps", within=(0, 1))
    cycles: int = setting(1, "How often cosine_with_restarts falls, or cosine falls and rises in turn", within=COUNT)
    power: float = setting(1.0, "The exponent of polynomial", within=POSITIVE)
    floor: float = setting(0.0, "The share of the rate that is left at the end", within=(0, 1))
    length: float | None = setting(
        None, "Steps in which cosine falls, before it rises again", unset="all", within=POSITIVE
    )


@dataclass
class Timesteps:
    sampling: str | None = setting(
        None,
        "uniform, logit_normal as for flows, or mode",
        unset="the family's",
        choices=("uniform", "logit_normal", "mode"),
    )
    mean: float = setting(0.0, "The mean of logit_normal", within=(-10, 10))
    std: float = setting(1.0, "The deviation of logit_normal", within=(0, 10))
    mode_scale: float = setting(1.29, "How much mode favours the middle", within=(-1, 1.75))
    shift: ShiftOrRule | None = setting(
        None,
        "Above 1 favours high noise; drawing, flux, qwen and krea go by the size",
        unset="the family's",
        within=(0.01, 100),
    )
    patch: int = setting(2, "The last three count a token for this many latents squared", within=(1, 2))
    min: float = setting(0.0, "The levels are then squeezed into a range from this", within=(0, 1))
    max: float = setting(1.0, "The end of that range; 1 is pure noise", within=(0, 1))
    offset: float = setting(0.0, "A flow is told a level that is this much higher", within=(0, 0.1))


@dataclass
class Noise:
    offset_adaptive: float = setting(0.0, "Adds this much of a channel's mean to noise_offset", within=(-10, 10))
    offset_random: bool = setting(False, "Each sample gets a random share of noise_offset")
    levels: int = setting(0, "Multi-resolution noise: how many coarser layers to add; 6 is usual", within=(0, 32))
    discount: float = setting(0.3, "Each of those layers is this much weaker", within=(0, 1))
    perturbation: float = setting(0.0, "Further noise in the input alone; 0.1 is usual", within=(0, 10))
    perturbation_random: bool = setting(False, "Each sample gets a random share of it")
    zero_terminal_snr: bool = setting(False, "End the schedule in pure noise; not for flows", fixed=True)


@dataclass
class Loss:
    name: str = setting("l2", "l2, l1, huber or smooth_l1", choices=("l2", "l1", "huber", "smooth_l1"))
    huber_c: float = setting(0.1, "The error at which the last two turn from l2 to l1", within=POSITIVE)
    huber_schedule: str = setting(
        "constant",
        "constant, or exponential or snr, which fall from 1 to huber_c as noise rises",
        choices=("constant", "exponential", "snr"),
    )
    weighting: str | None = setting(
        None,
        "debiased, or for flows sigma_sqrt, cosmap or weighted",
        choices=("debiased", "sigma_sqrt", "cosmap", "weighted"),
    )
    prediction: str | None = setting(
        None,
        "epsilon or v_prediction; not for flows",
        unset="the model's",
        choices=("epsilon", "v_prediction"),
        fixed=True,
    )


@dataclass
class Ema:
    decay: float | None = setting(
        None, "The result is then the weights' moving average", within=(0, 0.9999999), fixed=True
    )
    warmup: bool = setting(True, "Start with a lower decay, to forget the untrained weights", fixed=True)


@dataclass
class CheckpointSettings:
    every: int = setting(100, "Steps between saves; the last step is always saved", within=OFF_OR_COUNT)
    every_epochs: int | None = setting(None, "The same in epochs", within=COUNT)
    keep: CountOrAll = setting(2, "How many checkpoints stay to resume from, or all", within=COUNT)
    keep_adapters: CountOrAll = setting(
        "all", "How many recent adapters to keep, or all; the best always stays", within=OFF_OR_COUNT
    )


@dataclass
class Validation:
    count: int = setting(0, "Images that are held out, and scored at fixed noise", within=OFF_OR_COUNT, fixed=True)
    share: float | None = setting(None, "The same as a share of all images", within=_SHARE, fixed=True)
    every: int = setting(100, "Steps between scores", within=COUNT)
    every_epochs: int | None = setting(None, "The same in epochs", within=COUNT)


@dataclass
class SampleSettings:
    every: int = setting(0, "Steps between samples, besides step 0 and the last", within=OFF_OR_COUNT)
    every_epochs: int | None = setting(None, "The same in epochs", within=COUNT)
    prompts: list[str] = setting([], "What to draw while training; prompt i has sample.seed + i")
    options: bool = setting(False, "Prompts may end in kohya's options, as in --w 512 --h 768 --d 1")
    negative: str = setting("", "What samples steer away from")
    seed: int | None = setting(None, "The first sample's seed", unset="seed", within=(0, 2**63 - 1))
    steps: int = setting(20, "Denoising steps for a sample; a few-step model has its own", within=(1, 1000))
    guidance: float | None = setting(None, "The guidance for a sample", unset="the pipeline's", within=ZERO_OR_MORE)
    size: str | None = setting(None, "A sample's size, such as 512x768", unset="resolution")
    frames: int | None = setting(None, "A video sample's length", unset="the longest of data.frames", within=(1, 1001))


@dataclass
class Tracking:
    to: list[str] = setting([], "tensorboard, wandb or both", choices=("tensorboard", "wandb"))
    project: str = setting("diffloom", "The project in wandb")
    name: str | None = setting(None, "The run's name in wandb", unset="the folder's")


@dataclass
class Publish:
    title: str | None = setting(None, "For the model card and the adapter's header", unset="the folder's name")
    trigger: str | None = setting(None, "The trigger words to name there", unset="data.trigger or data.prompt")
    step: str = setting("last", "The step whose adapter is the result: last, best or a number")
    dtype: str = setting("fp32", "Of the result's weights: fp32, fp16 or bf16", choices=("fp32", "fp16", "bf16"))
    base_model: str | None = setting(None, "The Hub id of a MODEL that is on your disk", unset="MODEL")
