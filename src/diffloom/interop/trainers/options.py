"""The options of kohya's scripts, musubi-tuner and ai-toolkit that correspond to one diffloom setting each.

The translation reads an option's type, default and setting here. So do the hints for users who type an option's name,
and the `ss_*` metadata of a trained LoRA.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, StrictBool, StrictInt, StrictStr, TypeAdapter, ValidationError

from diffloom.errors import InputError

Rate = Annotated[float, Field(strict=True, ge=1, le=10**4)]
# OneTrainer writes whole numbers as 2.0.
Count = Annotated[Rate, Field(multiple_of=1), AfterValidator(int)]
Sizes = Annotated[list[Annotated[StrictInt, Field(gt=0)]], Field(min_length=1)]
_EXPECTED: dict[Any, str] = {
    int: "a whole number",
    StrictInt: "a whole number",
    Count: "a whole number from 1 to 10000",
    Sizes: "whole numbers above 0",
    float: "a number",
    Rate: "a number from 1 to 10000",
    bool: "true or false",
    StrictBool: "true or false",
    str: "text",
    StrictStr: "one text",
}


def validated(value: object, kind: Any, name: str, file: Path) -> Any:
    """Convert an option's value to the type `kind`, or raise an `InputError` that names the option and its file."""
    try:
        return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True)).validate_python(value)
    except ValidationError:
        expected = _EXPECTED.get(kind, "a list or a table, as that trainer does")
        raise InputError(f"{name} in {file} is {repr(value)[:100]}; give {expected}") from None


@dataclass(frozen=True)
class Option:
    """An option of another trainer, with the diffloom setting that does its job."""

    setting: str
    kind: Any
    """The option's type, or a dict from each of its choices to the setting's value. A `Path` is looked up on disk."""
    default: object = None
    """The value that the trainer uses when the option is not given."""


def same_names(*names: str) -> dict[str, str]:
    """Map each name to itself, for an option whose choices have the same names in diffloom as in the other trainer."""
    return {name: name for name in names}


_PRECISIONS = {"no": "fp32", "float": "fp32"} | same_names("fp32", "fp16", "bf16")
_KOHYA_SCHEDULES = {
    **dict.fromkeys(("constant", "constant_with_warmup", "adafactor"), "constant"),
    **same_names("linear", "cosine", "cosine_with_restarts", "polynomial"),
    "cosine_with_min_lr": "cosine",
}
_KOHYA_NETWORKS = {"networks.lora": "lora", "networks.loha": "loha", "networks.lokr": "lokr", "lycoris.kohya": "lora"}
_TRACKERS = {"tensorboard": ["tensorboard"], "wandb": ["wandb"], "all": ["tensorboard", "wandb"]}
_KOHYA = {
    # Models and files.
    "pretrained_model_name_or_path": Option("model", Path),
    "dit": Option("model", Path),
    "vae": Option("vae", Path),
    "ae": Option("vae", Path),
    "mixed_precision": Option("dtype", _PRECISIONS, "no"),
    "fp8_base": Option("quantize", bool),
    "fp8_base_unet": Option("quantize", bool),
    "clip_skip": Option("clip_skip", int, 1),
    "output_dir": Option("output", str),
    "output_name": Option("publish.title", str),
    "metadata_title": Option("publish.title", str),
    "save_precision": Option("publish.dtype", _PRECISIONS, "float"),
    # Data.
    "dataset_config": Option("dataset", Path),
    "train_data_dir": Option("dataset", Path),
    "reg_data_dir": Option("prior.data", Path),
    "prior_loss_weight": Option("prior.weight", float),
    "dataset_repeats": Option("data.repeats", int, 1),
    "masked_loss": Option("data.masks", bool),
    "max_token_length": Option("data.max_tokens", int, 75),
    "validation_split": Option("validation.share", float),
    "train_batch_size": Option("batch_size", int, 1),
    "gradient_accumulation_steps": Option("batch_size", int, 1),
    # The network.
    "network_module": Option("method", _KOHYA_NETWORKS, "networks.lora"),
    "network_dim": Option("lora.rank", int, 4),
    "network_alpha": Option("lora.alpha", float, 1.0),
    "network_dropout": Option("lora.dropout", float),
    "network_weights": Option("lora.init", Path),
    "scale_weight_norms": Option("lora.max_norm", float),
    "network_train_unet_only": Option("lora.text_encoder", bool),
    "network_args.algo": Option("method", {"lora": "lora", "locon": "lora", "loha": "loha", "lokr": "lokr"}, "lora"),
    "network_args.conv_dim": Option("lora.ranks", int),
    "network_args.factor": Option("lora.factor", int, -1),
    "network_args.rank_dropout": Option("lora.rank_dropout", float),
    "network_args.module_dropout": Option("lora.module_dropout", float),
    "network_args.loraplus_lr_ratio": Option("lora.up_lr_ratio", float),
    "network_args.loraplus_unet_lr_ratio": Option("lora.up_lr_ratio", float),
    "network_args.loraplus_text_encoder_lr_ratio": Option("lora.up_lr_ratio", float),
    # The optimizer and its schedule.
    "seed": Option("seed", int),
    "max_train_steps": Option("steps", int),
    "max_train_epochs": Option("epochs", int),
    "learning_rate": Option("lr", float, 2e-6),
    "unet_lr": Option("lr", float),
    "text_encoder_lr": Option("lora.text_encoder_lr", list[float] | float),
    "learning_rate_te": Option("lora.text_encoder_lr", float),
    "optimizer_type": Option("optimizer.name", str),
    "optimizer_args": Option("optimizer.args", list[str] | str),
    "max_grad_norm": Option("max_grad_norm", float),
    "lr_scheduler": Option("schedule.name", _KOHYA_SCHEDULES, "constant"),
    "lr_scheduler_type": Option("schedule.name", {"cosineannealinglr": "cosine"}, ""),
    "lr_warmup_steps": Option("schedule.warmup", float, 0),
    "lr_scheduler_num_cycles": Option("schedule.cycles", int),
    "lr_scheduler_power": Option("schedule.power", float),
    "lr_scheduler_min_lr_ratio": Option("schedule.floor", float),
    # Noise, timesteps and the loss.
    "noise_offset": Option("noise_offset", float),
    "adaptive_noise_scale": Option("noise.offset_adaptive", float),
    "noise_offset_random_strength": Option("noise.offset_random", bool),
    "ip_noise_gamma": Option("noise.perturbation", float),
    "ip_noise_gamma_random_strength": Option("noise.perturbation_random", bool),
    "zero_terminal_snr": Option("noise.zero_terminal_snr", bool),
    "multires_noise_iterations": Option("noise.levels", int),
    "multires_noise_discount": Option("noise.discount", float),
    "timestep_sampling": Option("timesteps.sampling", str, "sigma"),
    "discrete_flow_shift": Option("timesteps.shift", float),
    "sigmoid_scale": Option("timesteps.std", float),
    "mode_scale": Option("timesteps.mode_scale", float),
    "guidance_scale": Option("embedded_guidance", float, 3.5),
    "min_snr_gamma": Option("min_snr_gamma", float),
    "loss_type": Option("loss.name", same_names("l2", "l1", "huber", "smooth_l1"), "l2"),
    "huber_schedule": Option("loss.huber_schedule", str, "snr"),
    "audio_loss_weight": Option("loss.audio_weight", float),
    # Checkpoints, samples and logs.
    "save_every_n_steps": Option("checkpoint.every", int),
    "save_every_n_epochs": Option("checkpoint.every_epochs", int),
    "save_last_n_steps": Option("checkpoint.keep_adapters", int),
    "save_last_n_epochs": Option("checkpoint.keep_adapters", int),
    "sample_every_n_steps": Option("sample.every", int),
    "sample_every_n_epochs": Option("sample.every_epochs", int),
    "sample_prompts": Option("sample.prompts", list[str] | str),
    "validate_every_n_steps": Option("validation.every", int),
    "validate_every_n_epochs": Option("validation.every_epochs", int),
    "log_with": Option("tracking.to", _TRACKERS, "tensorboard"),
    "log_tracker_name": Option("tracking.project", str),
    "wandb_run_name": Option("tracking.name", str),
}

_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float": "fp32"} | same_names(
    "fp16", "bf16", "fp32"
)
_OPTIMIZERS = same_names(
    "adam", "adamw", "adam8bit", "adamw8bit", "lion", "lion8bit", "adagrad", "adafactor", "prodigy"
)
_AI_TOOLKIT_SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "cosine": "cosine",
    "cosine_with_restarts": "cosine",
}
_TIMESTEP_TYPES = {"sigmoid": "logit_normal"} | dict.fromkeys(("linear", "weighted", "shift", "flux_shift"), "uniform")
_AI_TOOLKIT = {
    "training_folder": Option("output", str),
    "training_seed": Option("seed", int),
    "model.name_or_path": Option("model", Path),
    "model.vae_path": Option("vae", Path),
    "model.assistant_lora_path": Option("helper_adapter", Path),
    "network.type": Option("method", {"lora": "lora", "locon": "lora", "dora": "dora", "lokr": "lokr"}, "lora"),
    "network.linear": Option("lora.rank", int, 4),
    "network.linear_alpha": Option("lora.alpha", float),
    "network.lokr_factor": Option("lora.factor", int, -1),
    "network.dropout": Option("lora.dropout", float),
    "network.pretrained_lora_path": Option("lora.init", Path),
    "network.network_kwargs.only_if_contains": Option("lora.ranks", list[str]),
    "network.network_kwargs.rank_dropout": Option("lora.rank_dropout", float),
    "network.network_kwargs.module_dropout": Option("lora.module_dropout", float),
    "train.train_text_encoder": Option("lora.text_encoder", bool),
    "train.steps": Option("steps", int, 1000),
    "train.batch_size": Option("batch_size", int, 1),
    "train.gradient_accumulation": Option("batch_size", int, 1),
    "train.dtype": Option("dtype", _DTYPES, "fp32"),
    "train.lr": Option("lr", float, 1e-6),
    "train.optimizer": Option("optimizer.name", _OPTIMIZERS, "adamw"),
    "train.optimizer_params": Option("optimizer.args", dict[str, StrictBool | StrictInt | float | list[float]]),
    "train.max_grad_norm": Option("max_grad_norm", float),
    "train.lr_scheduler": Option("schedule.name", _AI_TOOLKIT_SCHEDULES, "constant"),
    "train.ema_config.use_ema": Option("ema.decay", bool),
    "train.ema_config.ema_decay": Option("ema.decay", float, 0.999),
    "train.loss_type": Option("loss.name", {"mse": "l2", "mae": "l1"}, "mse"),
    "train.noise_offset": Option("noise_offset", float),
    "train.min_snr_gamma": Option("min_snr_gamma", float),
    "train.cfg_scale": Option("embedded_guidance", float),
    "train.timestep_type": Option("timesteps.sampling", _TIMESTEP_TYPES, "sigmoid"),
    "train.audio_loss_multiplier": Option("loss.audio_weight", float),
    "model.model_kwargs.rgba": Option("data.alpha", bool, False),
    "train.reg_weight": Option("prior.weight", float),
    "save.dtype": Option("publish.dtype", _DTYPES, "float16"),
    "save.save_every": Option("checkpoint.every", int, 1000),
    "save.max_step_saves_to_keep": Option("checkpoint.keep_adapters", int, 5),
    "sample.seed": Option("sample.seed", int, 0),
    "sample.sample_every": Option("sample.every", int, 100),
    "sample.sample_steps": Option("sample.steps", int, 20),
    "sample.guidance_scale": Option("sample.guidance", float, 7),
    "sample.num_frames": Option("sample.frames", int, 1),
    "sample.neg": Option("sample.negative", str),
    "logging.run_name": Option("tracking.name", str),
    "logging.project_name": Option("tracking.project", str, "ai-toolkit"),
}

OPTIONS = _KOHYA | _AI_TOOLKIT
