"""Filling in the settings that depend on the model and the machine, and refusing those that do not suit."""

import copy
import importlib.util

from diffloom.assembly.model import Model
from diffloom.assembly.validation import check_clip_skip
from diffloom.errors import InputError, missing_extra
from diffloom.io.logs import log
from diffloom.training.optimizers import check_optimizer
from diffloom.training.settings import Settings

DEFAULT_RANK = 16


def resolve(asked: Settings, model: Model, dtype: str, ranks: int) -> Settings:
    settings, family = copy.deepcopy(asked), model.family
    _refuse_unsuitable(settings, model)
    settings.dtype = dtype
    settings.resolution = settings.resolution or model.latent_space.native_side
    if settings.resolution < model.latent_space.stride:
        raise InputError(f"resolution is {settings.resolution}; this model needs {model.latent_space.stride} or more")
    settings.micro_batch_size = settings.micro_batch_size or -(-settings.batch_size // ranks)
    settings.timesteps.sampling = settings.timesteps.sampling or ("logit_normal" if family.is_flow else "uniform")
    if trigger := settings.data.trigger:
        settings.sample.prompts = [each.replace("[trigger]", trigger) for each in settings.sample.prompts]
    lora = settings.lora
    if settings.trains_adapter and not lora.init:
        lora.rank = lora.rank or DEFAULT_RANK
        lora.alpha = lora.alpha or float(lora.rank)
        lora.targets = lora.targets or list(family.lora_targets)
    if settings.batch_size < ranks:
        log.warning("batch_size=%d leaves some of the %d ranks idle; raise it", settings.batch_size, ranks)
    return settings


def _refuse_unsuitable(settings: Settings, model: Model) -> None:
    family = model.family
    if model.source.shards:
        raise InputError(f"{model.source.folder} is a shard folder; train on the original, or `diffloom merge` it")
    if "text" not in model.tasks or family.control_pictures(model.source):
        raise InputError(
            f"{model.source.choice.name} takes a mask or a control picture, which a dataset does not give it; "
            "train on the model that it was made from, whose adapters fit it too"
        )
    if settings.data.references and "edit" not in model.tasks:
        raise InputError(
            f"data.references trains an edit, but {model.source.choice.name} ({family.title}) takes no reference; "
            "use a model that edits by instruction"
        )
    if settings.lora.text_encoder and not any(encoder.lora_targets for encoder in family.text_encoders):
        raise InputError(f"{family.title} has no text encoder that can be trained; set lora.text_encoder=false")
    if settings.data.max_tokens and not all(encoder.joins_chunks for encoder in family.text_encoders):
        raise InputError(f"{family.title} reads a long caption in one piece; leave out data.max_tokens")
    if settings.min_snr_gamma and family.is_flow:
        raise InputError(f"min_snr_gamma is not defined for {family.title}'s flow; use timesteps.* instead")
    check_clip_skip(model, settings.clip_skip)
    check_optimizer(settings)
    extras = {name: f"tracking.to={name}" for name in settings.tracking.to}
    if settings.parallel.startswith("zero"):
        extras["deepspeed"] = f"parallel={settings.parallel}"
    for extra, needed_by in extras.items():
        if importlib.util.find_spec(extra) is None:
            raise missing_extra(extra, needed_by)


def memory_remedies(settings: Settings) -> list[str]:
    """The changes that would make a run smaller, those that leave its result as it is first."""
    remedies = {
        "micro_batch_size=1": settings.micro_batch_size != 1,
        "gradient_checkpointing=true": not settings.gradient_checkpointing,
        "offload=true": settings.trains_adapter and settings.parallel == "ddp",
        "parallel=fsdp on more devices": not settings.quantize,
        "dtype=bf16": settings.dtype == "fp32",
        "quantize=int8 in a new run": settings.method in ("lora", "lokr") and not settings.quantize,
        "a lower resolution in a new run": True,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
