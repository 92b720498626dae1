"""Filling in the settings that depend on the model and the machine, and refusing those that do not suit."""

import importlib.util
import math

from diffloom.assembly.model import Model
from diffloom.assembly.validation import check_clip_skip
from diffloom.errors import InputError, missing_extra
from diffloom.interop.trainers.kohya_networks import FIRST_MIDDLE_BLOCK, OUTSIDE_BLOCKS
from diffloom.io.logs import log
from diffloom.training.inputs.examples import Examples
from diffloom.training.inputs.windows import Windows, joins_windows
from diffloom.training.objective import objective_class
from diffloom.training.optimizers import check_optimizer
from diffloom.training.settings import Settings
from diffloom.training.video import needs_first_frames, resolve_video
from diffloom.weights.networks import empty_network

_MAX_BATCHED_TOKENS = 225


def resolve(asked: Settings, model: Model, dtype: str, ranks: int) -> Settings:
    """Return a copy of the settings with the defaults that suit the model, or refuse settings that do not suit it."""
    settings = asked.model_copy(deep=True)
    family = model.family
    objective = objective_class(settings)
    if settings.conventions == "kohya" and len(family.text_encoders) > 1:
        _as_kohya_for_two_encoders(settings)
    _refuse_unsuitable(settings, model)
    resolve_video(settings, model)
    settings.dtype = dtype
    settings.resolution = settings.resolution or model.latent_space.native_side
    if settings.resolutions[0] < model.latent_space.stride:
        raise InputError(f"resolution is {settings.resolution}; this model needs {model.latent_space.stride} or more")
    objective.resolve(settings, model)
    settings.micro_batch_size = settings.micro_batch_size or math.ceil(settings.batch_size / ranks)
    # Dropout masks go by position, and these families move an example's tokens to suit the others in its pass.
    if settings.lora.has_dropout and not _keeps_positions(model):
        settings.micro_batch_size = 1
    if "sample.steps" in settings.by_key() and not settings.was_given("sample.steps"):
        settings.sample.steps = model.preset.steps or settings.sample.steps
    encodes_in_steps = settings.lora.text_encoder and all(encoder.is_trainable for encoder in family.text_encoders)
    if encodes_in_steps and settings.conventions != "diffloom" and not settings.was_given("data.tag_orders"):
        settings.data.tag_orders = None
    if settings.data.tag_orders is None and not encodes_in_steps:
        raise InputError(
            "data.tag_orders=null needs every text encoder to be trained; set data.tag_orders to a number, such as 8"
        )
    trigger = settings.data.trigger
    if trigger or settings.follows.has_plain_trigger:
        settings.sample.prompts = [prompt.replace("[trigger]", trigger or "") for prompt in settings.sample.prompts]
    lora = settings.lora
    if settings.trains_adapter and (not lora.init or lora.init_takes == "matrices"):
        lora.rank = lora.rank or objective.default_rank
        lora.alpha = lora.alpha or float(lora.rank)
        lora.targets = lora.targets or list(family.denoiser.lora_targets)
    if settings.quantize and model.is_packed(family.denoiser.name):
        log.info("quantize leaves alone the layers that the model's file has quantized already")
    if settings.batch_size < ranks:
        log.warning("batch_size=%d leaves some of the %d devices idle; raise batch_size", settings.batch_size, ranks)
    return settings


def require_trainable(model: Model) -> None:
    """Refuse a model whose family does not say how to train it, such as one whose spec was derived."""
    denoiser = model.family.denoiser
    if not denoiser.lora_targets or denoiser.predict is None:
        raise InputError(
            f"diffloom can generate with {model.source.choice.name} ({model.family.title}), but cannot train or distil "
            "it, since no family says how its denoiser learns; use a model that has a family, or add one as a plugin"
        )


def _as_kohya_for_two_encoders(settings: Settings) -> None:
    """Adjust `clip_skip` and the LoRA's layers as kohya's scripts do for a model with two text encoders, such as SDXL.

    A kohya config does not always show that its model is one of those.
    """
    settings.clip_skip = None
    lora = settings.lora
    if lora.targets and {*lora.targets} > {*OUTSIDE_BLOCKS}:
        lora.targets = [target for target in lora.targets if target not in OUTSIDE_BLOCKS]
    mappings: list[dict] = [lora.ranks, lora.lrs]
    for by_layer in mappings:
        if FIRST_MIDDLE_BLOCK in by_layer:
            by_layer["mid_block.resnets.0.*"] = by_layer.pop(FIRST_MIDDLE_BLOCK)


def _keeps_positions(model: Model) -> bool:
    """Return whether an example's tokens have the same positions whatever else is in its batch."""
    spec = model.family.denoiser
    return not spec.text_in_blocks and not spec.modules_without_rows(empty_network(model.source, spec.name))


def fit_windows(settings: Settings, examples: Examples, model: Model) -> None:
    """Replace `data.max_tokens=all` with the number of tokens that the longest caption needs.

    Also set `micro_batch_size=1` where long captions cannot share a forward pass.
    """
    if settings.data.max_tokens == "all":
        settings.data.max_tokens = Windows.for_all_of(model, (text for text, _ in examples.every_text())).max_tokens
    windows = Windows.of_captions(model, settings)
    if windows.max_tokens and not windows.is_fixed:
        # The captions of a pass are repeated to a common length. That moves the positions by which dropout is sampled,
        # and with many windows it is far longer than any of them.
        is_long = windows.max_tokens > _MAX_BATCHED_TOKENS and not settings.was_given("micro_batch_size")
        if settings.lora.has_dropout or is_long:
            settings.micro_batch_size = 1


def fill_in_counts(settings: Settings, examples: Examples) -> None:
    """Convert the settings given in epochs or as fractions into numbers of steps and of validation images."""
    settings.validation.count = examples.held_out_count
    if lengths := examples.cut_lengths:
        settings.data.frames = lengths
    if settings.epochs:
        settings.steps = settings.epochs * examples.steps_per_epoch
        log.info("%d epoch(s) of %d step(s) make %d steps", settings.epochs, examples.steps_per_epoch, settings.steps)
    for section in (settings.checkpoint, settings.validation, settings.sample):
        if section.every_epochs:
            section.every = section.every_epochs * examples.steps_per_epoch
    if settings.schedule.warmup_ratio is not None:
        # Other trainers advance their schedule once for each process, and round to that.
        turns = int(settings.schedule.warmup_ratio * (settings.steps * settings.processes))
        settings.schedule.warmup = turns / settings.processes


def _refuse_unsuitable(settings: Settings, model: Model) -> None:
    family = model.family
    if model.source.shards:
        raise InputError(
            f"{model.source.folder} is a shard folder, with weights split for several GPUs, which cannot be trained; "
            "train on the original model, or `diffloom merge` it"
        )
    if not ("text" in model.tasks or needs_first_frames(model)) or model.control_images:
        raise InputError(
            f"{model.source.choice.name} takes a mask or a control image, which a dataset does not give it; "
            "train on the model that it was made from, whose LoRAs fit it too"
        )
    has_several_learners = len(objective_class(settings).learners(settings)) > 1
    if has_several_learners and not (settings.trains_adapter and settings.parallel in ("ddp", "fsdp")):
        raise InputError(
            f"objective={settings.objective} trains several adapters on one frozen model; "
            "use an adapter, such as method=lora, with parallel=ddp or fsdp"
        )
    if settings.data.references and "edit" not in model.tasks:
        raise InputError(
            f"data.references trains an edit, but {model.source.choice.name} ({family.title}) takes no reference; "
            "use a model that edits by instruction"
        )
    if settings.lora.text_encoder and not any(encoder.is_trainable for encoder in family.text_encoders):
        raise InputError(f"{family.title} has no text encoder that can be trained; set lora.text_encoder=false")
    if settings.data.token_limit and not joins_windows(model):
        raise InputError(
            f"data.max_tokens splits a long caption into chunks, but {family.title} reads a caption in one piece; "
            "leave out data.max_tokens"
        )
    check_clip_skip(model, settings.clip_skip)
    check_optimizer(settings)
    extras = {name: f"tracking.to={name}" for name in settings.tracking.to}
    if settings.parallel.startswith("zero"):
        extras["deepspeed"] = f"parallel={settings.parallel}"
    for extra, needed_by in extras.items():
        if importlib.util.find_spec(extra) is None:
            raise missing_extra(extra, needed_by)


def memory_remedies(settings: Settings) -> list[str]:
    """List the changes that would make a run smaller, starting with those that leave its result as it is."""
    remedies = {
        "micro_batch_size=1": settings.micro_batch_size != 1,
        "gradient_checkpointing=true": not settings.gradient_checkpointing,
        "offload=true": settings.trains_adapter and settings.parallel == "ddp",
        "parallel=fsdp on more devices": not settings.quantize,
        "dtype=bf16": settings.dtype == "fp32",
        "quantize=int8 in a new run": settings.may_quantize and not settings.quantize,
        "a lower resolution in a new run": True,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
