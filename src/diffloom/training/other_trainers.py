"""What kohya's scripts and ai-toolkit call our settings."""

from collections.abc import Iterator
from typing import Any

_THEIR_NAMES = {
    "MODEL": "pretrained_model_name_or_path name_or_path",
    "DATA": "train_data_dir dataset_config folder_path",
    "-o RUN": "output_dir training_folder",
    "the same command again": "resume",
    "method": "network_module",
    "steps": "max_train_steps",
    "steps, as epochs × images / batch_size": "max_train_epochs",
    "lr": "learning_rate unet_lr",
    "dtype": "mixed_precision full_bf16 full_fp16",
    "batch_size": "train_batch_size",
    "batch_size, with a smaller micro_batch_size": "gradient_accumulation_steps gradient_accumulation",
    "offload=true": "blocks_to_swap low_vram layer_offloading",
    "quantize=int8": "fp8_base fp8_base_unet qtype",
    "helper_adapter": "assistant_lora_path",
    "lora.rank": "network_dim linear",
    "lora.alpha": "network_alpha linear_alpha",
    "lora.targets": "only_if_contains conv_dim",
    "lora.factor": "lokr_factor",
    "lora.init": "network_weights pretrained_lora_path",
    "lora.text_encoder": "train_text_encoder",
    "lora.text_encoder=false": "network_train_unet_only",
    "lora.text_encoder_lr": "text_encoder_lr learning_rate_te",
    "data.prompt": "class_tokens default_caption",
    "data.trigger": "trigger_word caption_prefix",
    "data.captions=lines": "enable_wildcard",
    "data.shuffle_tags": "shuffle_caption shuffle_tokens",
    "data.keep_tags": "keep_tokens",
    "data.max_tokens": "max_token_length",
    "data.caption_dropout": "caption_dropout_rate",
    "data.repeats": "num_repeats dataset_repeats",
    "data.crop=random": "random_crop",
    "data.enlarge=false": "bucket_no_upscale",
    "data.flip": "flip_aug flip_x",
    "data.masks": "masked_loss mask_path",
    "data.references": "control_path",
    "prior.data": "reg_data_dir",
    "prior.weight": "prior_loss_weight",
    "optimizer.name": "optimizer_type",
    "optimizer.args": "optimizer_args optimizer_params",
    "schedule.name": "lr_scheduler",
    "schedule.warmup": "lr_warmup_steps",
    "timesteps.sampling": "timestep_sampling timestep_type",
    "timesteps.shift": "discrete_flow_shift",
    "ema.decay": "ema_decay use_ema",
    "checkpoint.every": "save_every_n_steps save_every_n_epochs save_every",
    "checkpoint.keep_adapters": "save_last_n_steps max_step_saves_to_keep",
    "validation.count": "validation_split",
    "validation.every": "validate_every_n_steps",
    "sample.every": "sample_every_n_steps sample_every_n_epochs sample_every",
    "sample.prompts": "sample_prompts",
    "sample.steps": "sample_steps",
    "sample.guidance": "guidance_scale",
    "tracking.to": "log_with",
    "publish.title": "output_name metadata_title",
    "nothing, as that is always done": "cache_latents cache_latents_to_disk cache_text_encoder_outputs "
    "cache_text_embeddings enable_bucket save_state sample_at_first sdpa xformers caption_extension caption_ext",
}
_OURS = {theirs: ours for ours, names in _THEIR_NAMES.items() for theirs in names.split()}


def translations(values: Any) -> str | None:
    """A message that gives our name for each of theirs, however deep in a config it is."""
    found = [f"for {name} use {_OURS[name]}" for name in dict.fromkeys(_keys(values, set())) if name in _OURS]
    return f"that is kohya's or ai-toolkit's spelling: {'; '.join(found)}" if found else None


def _keys(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, dict | list) and id(value) not in seen:  # YAML's aliases can make circles.
        seen.add(id(value))
        yield from (str(key).rpartition(".")[2] for key in (value if isinstance(value, dict) else ()))
        for each in value.values() if isinstance(value, dict) else value:
            yield from _keys(each, seen)
