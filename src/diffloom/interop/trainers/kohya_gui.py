"""Translating the JSON configs of kohya's GUI, by first turning them into the scripts' options as the GUI does."""

import math
from pathlib import Path
from typing import Any

from diffloom.data.images import SUFFIXES
from diffloom.interop.trainers import kohya
from diffloom.interop.trainers.command_lines import options_of
from diffloom.interop.trainers.shells import split_words
from diffloom.interop.trainers.translation import Translation, is_off

_RENAMED = {
    "max_resolution": "resolution",
    "optimizer": "optimizer_type",
    "lora_network_weights": "network_weights",
    "image_folder": "train_data_dir",
    "flux1_clip_l": "clip_l",
    "flux1_t5xxl": "t5xxl",
    "LoRA_type": "network_module",
}
"""The GUI's fields that the scripts know by other names."""
_DROPOUTS = "rank_dropout module_dropout loraplus_lr_ratio loraplus_unet_lr_ratio loraplus_text_encoder_lr_ratio"
_BY_BLOCK = (
    "down_lr_weight mid_lr_weight up_lr_weight block_lr_zero_threshold block_dims block_alphas conv_block_dims "
    f"conv_block_alphas {_DROPOUTS}"
)
_LYCORIS = f"conv_dim conv_alpha use_tucker use_scalar rank_dropout_scale train_norm dora_wd bypass_mode {_DROPOUTS}"
_FLUX = (
    "img_attn_dim img_mlp_dim img_mod_dim single_dim txt_attn_dim txt_mlp_dim txt_mod_dim single_mod_dim in_dims "
    f"train_double_block_indices train_single_block_indices split_qkv train_t5xxl {_DROPOUTS}"
)
# For each LoRA type: its network module, its LyCORIS algorithm, and the fields that the GUI passes as `network_args`.
# The GUI saves the fields of all types, whichever is chosen.
_LORA_TYPES = {
    "Standard": ("networks.lora", None, _BY_BLOCK),
    "Kohya LoCon": ("networks.lora", None, f"conv_dim conv_alpha {_BY_BLOCK}"),
    "Kohya LoHa": ("networks.loha", None, f"conv_dim conv_alpha use_tucker {_DROPOUTS}"),
    "Kohya LoKr": ("networks.lokr", None, f"conv_dim conv_alpha use_tucker factor {_DROPOUTS}"),
    "Flux1": ("networks.lora_flux", None, _FLUX),
    "Anima": ("networks.lora_anima", None, _DROPOUTS),
    "LoCon": ("lycoris.kohya", "locon", _LYCORIS),
    "LyCORIS/LoCon": ("lycoris.kohya", "locon", _LYCORIS),
    "LyCORIS/LoHa": ("lycoris.kohya", "loha", _LYCORIS),
    "LyCORIS/LoKr": ("lycoris.kohya", "lokr", f"factor use_cp decompose_both {_LYCORIS}"),
}
_ONLY_FOR_FLUX = """
    ae clip_l t5xxl timestep_sampling model_prediction_type guidance_scale apply_t5_attn_mask t5xxl_max_token_length
    model_type t5xxl_lr
"""
_NO_EFFECT = """
    sdxl sdxl_checkbox flux1_checkbox model_list unit constrain rescaled train_on_input conv_dims
    conv_alphas ggpo_beta ggpo_sigma num_cpu_threads_per_process num_machines multi_gpu gpu_ids main_process_port
    extra_accelerate_launch_args dynamo_use_dynamic dynamo_use_fullgraph sdxl_no_half_vae save_as_bool lowvram
    sdxl_cache_text_encoder_outputs flux1_cache_text_encoder_outputs flux1_cache_text_encoder_outputs_to_disk
    flux_fused_backward_pass t5xxl_dtype t5xxl_device stop_text_encoder_training_pct
    train_dir create_buckets create_caption generate_caption_database generate_image_buckets use_latent_files
    caption_metadata_filename latent_metadata_filename full_path batch_size use_wandb show_timesteps
    show_timesteps_resolution train_blocks
"""
_ONLY_FOR_SD3 = """
    weighting_scheme logit_mean logit_std mode_scale sigmoid_scale pos_emb_random_crop_rate save_clip save_t5xxl
    enable_scaled_pos_embed
"""
# The GUI saves the fields of these model families whichever one it trains. Any checkbox but Anima's stops the run.
_OTHER_FAMILIES = "anima_", "lumina_", "hunyuan_", "sd3_", "clip_g"
_ANIMA_FIELDS = """
    qwen3 vae llm_adapter_path t5_tokenizer_path discrete_flow_shift timestep_sampling sigmoid_scale
    qwen3_max_token_length t5_max_token_length
"""
"""The options that the GUI takes from its fields with `anima_` in front, when it trains Anima."""
_DEFAULT_AT_ZERO = """
    max_grad_norm prior_loss_weight network_alpha lr_scheduler_power discrete_flow_shift multires_noise_discount
    huber_c huber_scale
"""
"""The fields that the GUI leaves out when they are 0, so that the script's default applies."""


def translate(translation: Translation, dataset: str | None) -> Translation:
    """Translate a config of kohya's GUI into diffloom's settings.

    `dataset`, if given, replaces the config's own dataset.
    """
    theirs = translation.theirs
    is_flux = bool(translation.peek("flux1_checkbox") or translation.peek("LoRA_type") == "Flux1")
    is_xl = bool(translation.peek("sdxl") or translation.peek("sdxl_checkbox"))
    for name, key in _RENAMED.items():
        if not is_off(theirs.get(name)):
            translation.rename(name, key)
    anima_fields = _take_anima_fields(translation)
    _discard_unused_fields(translation, is_flux=is_flux, is_xl=is_xl)
    theirs |= anima_fields
    translation.spellings |= {key: f"anima_{key}" for key in anima_fields}
    for key in ("optimizer_args", "lr_scheduler_args"):
        theirs[key] = translation.get(key, str, "").replace('"', "").split() or ""
    theirs["sample_prompts"] = translation.get("sample_prompts", str, "").splitlines() or ""
    _convert_warmup(translation)
    epochs = translation.get("epoch", int, 1)
    theirs["lr_scheduler_num_cycles"] = theirs.get("lr_scheduler_num_cycles") or epochs
    _convert_network(translation, is_xl=is_xl)
    extra_words = split_words(translation.get("additional_parameters", str, ""))
    theirs |= options_of(extra_words, f"additional_parameters in {translation.path}")
    counts_steps = all(
        is_off(translation.peek(key)) for key in ("max_train_steps", "max_train_epochs", "dataset_config")
    )
    kohya.translate(translation, dataset)
    if counts_steps:
        _count_steps(translation, epochs)
    return translation


def _take_anima_fields(translation: Translation) -> dict[str, Any]:
    """Remove Anima's fields from the config, and return them as the script's options, if the run is for Anima."""
    theirs = translation.theirs
    if not translation.get("anima_checkbox", bool):
        return {}
    translation.discard(*_ANIMA_FIELDS.split())
    fields = {key: theirs.pop(f"anima_{key}") for key in _ANIMA_FIELDS.split() if f"anima_{key}" in theirs}
    return fields | {"model_type": "anima"}


def _discard_unused_fields(translation: Translation, *, is_flux: bool, is_xl: bool) -> None:
    """Discard the fields that the GUI saves, but does not pass to the script for this run."""
    theirs = translation.theirs
    translation.discard(*(key for key in _DEFAULT_AT_ZERO.split() if theirs.get(key) == 0))
    if theirs.get("guidance_scale") == 0 and translation.peek("model_type") != "chroma":
        translation.discard("guidance_scale")
    translation.discard(*_ONLY_FOR_SD3.split(), *_NO_EFFECT.split())
    if not is_flux:
        translation.discard(*_ONLY_FOR_FLUX.split())
    if is_xl:
        translation.discard("clip_skip")
    translation.discard(*(key for key in theirs if key.startswith(_OTHER_FAMILIES) and not key.endswith("_checkbox")))
    if not translation.without_effect.get("multi_gpu"):
        translation.discard("num_processes")
    if translation.get("noise_offset_type", str, "Original") == "Original":
        translation.discard("multires_noise_iterations", "multires_noise_discount")
    else:
        translation.discard("noise_offset", "adaptive_noise_scale", "noise_offset_random_strength")


def _convert_warmup(translation: Translation) -> None:
    """Turn the GUI's warm-up percentage into `lr_warmup_steps`, unless the GUI's own field for steps is set."""
    steps = translation.get("max_train_steps", float, 0) if translation.peek("dataset_config") else None
    if steps != 0 and translation.read("lr_warmup_steps"):
        translation.discard("lr_warmup")
        return
    translation.discard("lr_warmup_steps")
    share = min(translation.get("lr_warmup", float, 0), 99) / 100
    translation.theirs["lr_warmup_steps"] = round(share * steps) if steps else share
    translation.spellings["lr_warmup_steps"] = "lr_warmup"


def _convert_network(translation: Translation, *, is_xl: bool) -> None:
    """Turn the GUI's LoRA type and its fields into `network_module` and `network_args`."""
    theirs = translation.theirs
    all_fields = {name for *_, names in _LORA_TYPES.values() for name in names.split()}
    if not (lora_type := theirs.get("network_module")):
        # These are the DreamBooth and fine-tuning tabs, where a learning rate of 0 leaves a text encoder frozen.
        sd_keys = ["learning_rate_te"]
        xl_keys = ["learning_rate_te1", "learning_rate_te2"]
        is_frozen = all(is_off(theirs.get(key)) for key in (xl_keys if is_xl else sd_keys))
        theirs.setdefault("train_text_encoder", not is_frozen)
        translation.discard(*all_fields, *(sd_keys if is_xl else xl_keys))
        if is_off(theirs.get("stop_text_encoder_training")):
            translation.discard("stop_text_encoder_training")
        return
    theirs["network_module"], algorithm, fields = _LORA_TYPES.get(str(lora_type), (lora_type, None, ""))
    # The GUI passes on the text "0", which leaves layers out, but not the number 0.
    arguments = {
        name: theirs[name] for name in fields.split() if theirs.get(name) and theirs[name] not in ("False", "None")
    }
    if lora_type == "Kohya LoCon":
        arguments |= {name: theirs[name] for name in ("conv_dim", "conv_alpha") if theirs.get(name) == 0}
    if algorithm:
        arguments |= {"algo": algorithm, "preset": theirs.pop("LyCORIS_preset", "full")}
    for name, value in arguments.items():
        theirs[f"network_args.{name}"] = str(value)
        translation.spellings[f"network_args.{name}"] = name
        theirs.pop(name, None)
    if lora_type == "Flux1" and theirs.get("split_mode"):
        theirs["network_args.train_blocks"] = "single"
        translation.spellings["network_args.train_blocks"] = "split_mode"
        del theirs["split_mode"]
    translation.discard(*(all_fields - arguments.keys()), "LyCORIS_preset")
    learning_rates = {key: translation.get(key, float, 0) for key in ("text_encoder_lr", "unet_lr")}
    if any(learning_rates.values()):
        theirs |= learning_rates
    else:  # Both networks then use `learning_rate`.
        translation.discard(*learning_rates)


def _count_steps(translation: Translation, epochs: int) -> None:
    """Turn epochs into steps as the GUI does, which disregards buckets and the number of GPUs."""
    ours = translation.ours
    if not (folders := ours.get("data.folders")):
        ours["epochs"] = epochs
        del ours["steps"]
        return
    images = sum(
        folder.get("num_repeats", 1)
        for folder in folders
        if not folder.get("is_reg")
        for file in Path(folder["image_dir"]).glob("*")
        if file.suffix.lower() in SUFFIXES
    )
    if any(folder.get("is_reg") for folder in folders):
        images *= 2
    ours["steps"] = max(1, math.ceil(images * epochs / (ours["batch_size"] // translation.processes)))
    if translation.get("num_processes", int, 1) > 1:
        translation.retranslated.add("steps")
