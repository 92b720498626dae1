"""Translating the options of kohya's sd-scripts, and of musubi-tuner, which shares most of them.

`kind` says throughout which scripts a config is for: `unet` (SD and SDXL), `flux`, `anima` or `musubi`.
"""

import ast
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from diffloom.interop.trainers import kohya_data, kohya_networks, kohya_noise, musubi_ltx2
from diffloom.interop.trainers.options import OPTIONS
from diffloom.interop.trainers.translation import Translation, is_off

SPEED_AND_MEMORY = """
    xformers sdpa mem_eff_attn diffusers_xformers flash_attn flash3 sage_attn split_attn use_32bit_attention
    gradient_checkpointing gradient_checkpointing_cpu_offload cpu_offload_checkpointing blocks_to_swap split_mode
    double_blocks_to_swap single_blocks_to_swap use_pinned_memory_for_block_swap block_swap_h2d_only
    block_swap_ring_size block_swap_optimizer_patch_params img_in_txt_in_offloading lowram highvram mem_eff_save
    full_fp16 full_bf16 no_half_vae vae_dtype dit_dtype text_encoder_dtype fp8_scaled fp8_vl fp8_t5 fp8_llm
    fp8_text_encoder fused_backward_pass fused_optimizer_groups blockwise_fused_optimizers vae_tiling vae_chunk_size
    cache_latents cache_latents_to_disk cache_text_encoder_outputs cache_text_encoder_outputs_to_disk vae_batch_size
    text_encoder_batch_size skip_cache_check skip_latents_validity_check tokenizer_cache_dir cache_info
    disable_mmap_load_safetensors disable_numpy_memmap max_data_loader_n_workers persistent_data_loader_workers
    torch_compile compile compile_backend compile_mode compile_dynamic compile_fullgraph compile_cache_size_limit
    dynamo_backend dynamo_mode dynamo_fullgraph dynamo_dynamic cuda_allow_tf32 cuda_cudnn_benchmark
    ddp_timeout ddp_gradient_as_bucket_view ddp_static_graph deepspeed zero_stage offload_optimizer_device
    offload_param_device zero3_init_flag zero3_save_16bit_model fp16_master_weights_and_gradients
    save_state save_state_on_train_end attn_mode vae_disable_cache qwen_image_vae_2d unsloth_offload_checkpointing
"""
"""The options for speed, memory and caches, which diffloom decides by itself."""
# These concern logs and file formats, or are read only together with another option.
_NO_EFFECT = """
    save_last_n_epochs_state save_last_n_steps_state save_model_as use_safetensors
    logging_dir log_prefix log_config log_tracker_config console_log_level console_log_file console_log_simple
    sample_at_first no_metadata v2 dim_from_weights max_validation_steps validation_seed num_timestep_buckets
    epoch noise_offset_type config_file async_upload huggingface_repo_type huggingface_repo_visibility
    huggingface_path_in_repo sigmoid_scale logit_mean logit_std mode_scale discrete_flow_shift weighting_scheme
    huber_c huber_schedule huber_scale multires_noise_discount lr_scheduler_num_cycles lr_scheduler_power
    lr_scheduler_timescale lr_decay_steps base_weights_multiplier prior_loss_weight lr_scheduler_min_lr_ratio
    skip_until_initial_step vae_spatial_tile_sample_min_size show_timesteps show_timesteps_resolution
"""
_ONLY_FOR_FLOWS = """
    ae clip_l t5xxl model_type t5xxl_max_token_length apply_t5_attn_mask guidance_scale timestep_sampling
    model_prediction_type controlnet_model_name_or_path
"""
_ONLY_FOR_NETWORKS = """
    network_dim network_alpha network_args network_dropout network_weights network_train_unet_only unet_lr
    network_train_text_encoder_only text_encoder_lr scale_weight_norms base_weights initial_epoch initial_step
"""
_ONLY_FOR_FINE_TUNES = """
    learning_rate_te learning_rate_te1 learning_rate_te2 train_text_encoder stop_text_encoder_training block_lr
    no_token_padding llm_adapter_lr self_attn_lr cross_attn_lr mlp_lr mod_lr
"""
_NOT_FOR_ANIMA = "ae clip_l t5xxl guidance_scale model_prediction_type apply_t5_attn_mask fp8_base fp8_base_unet"
_NOT_IN_MUSUBI = """
    network_train_unet_only text_encoder_lr unet_lr train_batch_size model_prediction_type apply_t5_attn_mask
    noise_offset min_snr_gamma multires_noise_iterations ip_noise_gamma loss_type
"""
_DEPENDS_ON = {
    "resume_from_huggingface": "resume",
    "ip_noise_gamma_random_strength": "ip_noise_gamma",
    "noise_offset_random_strength": "noise_offset",
    "adaptive_noise_scale": "noise_offset",
    "dim_from_weights": "network_weights",
    "offload_optimizer_nvme_path": "offload_optimizer_device",
    "offload_param_nvme_path": "offload_param_device",
}
"""For each option, the one that must be on for kohya's scripts to read it."""
HARMLESS = {
    "sample_sampler": "samples use the model's own scheduler",
    "wandb_api_key": "log in with `wandb login`",
    **dict.fromkeys(("turbo_dit", "turbo_dit_cache"), "samples use the model that is trained"),
    **dict.fromkeys(
        ("huggingface_repo_id", "huggingface_token", "save_state_to_huggingface"), "upload the run with `hf upload`"
    ),
    **dict.fromkeys(
        ("training_comment", *(f"metadata_{name}" for name in ("author", "description", "license", "tags"))),
        "add it to the run's model card",
    ),
    "save_n_epoch_ratio": "set checkpoint.every",
}
"""The unsupported options that do not change what is learnt, each with advice for the user."""
_NEUTRAL = {
    "model_type": "flux",
    "max_timestep": 1000,
    "video_loss_weight": 1,
    **{f"{encoder}_max_token_length": 512 for encoder in ("t5xxl", "qwen3", "t5")},
}
_BASES_OF_NETWORKS = {"networks.lora_qwen_image_21": "Qwen/Qwen-Image-2.1"}
_BASE_MODELS = {
    **{f"edit{date}": f"Qwen/Qwen-Image-Edit{date}" for date in ("", "-2509", "-2511")},
    "original": "Qwen/Qwen-Image",
    "dev": "black-forest-labs/FLUX.2-dev",
    **{
        f"klein-{kind}{size}b": f"black-forest-labs/FLUX.2-klein-{kind}{size}B"
        for kind in ("", "base-")
        for size in (4, 9)
    },
}
_TEXT_ENCODER_FILES = {
    "flux": {"clip_l": "text_encoder", "t5xxl": "text_encoder_2"},
    "chroma": {"t5xxl": "text_encoder"},
    "musubi": {"text_encoder": "text_encoder", "text_encoder1": "text_encoder_2", "text_encoder2": "text_encoder"},
    "anima": {"qwen3": "text_encoder"},
    "unet": {},
}
"""The options that name a text encoder's file, each with that component's name in diffusers."""
_RECORDED_OPTIONS = """
    seed network_dim learning_rate unet_lr text_encoder_lr lr_scheduler max_train_steps max_grad_norm clip_skip
    max_token_length min_snr_gamma zero_terminal_snr loss_type
"""
"""The options that kohya's scripts record in a LoRA's metadata under their own names."""


def lora_metadata(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `ss_*` metadata that kohya's scripts would record for a run, without that prefix.

    `settings` are diffloom's, by their dotted keys, with a single `resolution`. No path, hash or caption is recorded.
    """

    def value_of(option: str) -> Any:
        return settings.get(OPTIONS[option].setting)

    return {option: value_of(option) for option in _RECORDED_OPTIONS.split()} | {
        "network_dropout": value_of("network_dropout") or None,
        "noise_offset": value_of("noise_offset") or None,
        "optimizer": value_of("optimizer_type"),
        "num_epochs": value_of("max_train_epochs"),
        "total_batch_size": value_of("train_batch_size"),
        "lr_warmup_steps": round(value_of("lr_warmup_steps") * settings["processes"]),
        "mixed_precision": "no" if settings["dtype"] == "fp32" else settings["dtype"],
        "resolution": (settings["resolution"], settings["resolution"]),
        "enable_bucket": settings["data.buckets"],
    }


def translate(translation: Translation, dataset: str | None) -> Translation:
    """Translate the options of kohya's scripts or musubi-tuner into diffloom's settings.

    `dataset`, if given, replaces the config's own dataset.
    """
    ours = translation.ours
    kind = _detect_kind(translation)
    trainer = "musubi" if kind == "musubi" else "kohya"
    translation.trainer = translation.trainer or ("musubi-tuner" if kind == "musubi" else "kohya's sd-scripts")
    if is_ltx2 := musubi_ltx2.is_used(translation):
        musubi_ltx2.rename_options(translation)
    _discard_unread_options(translation, kind)
    ours |= {"conventions": trainer, "processes": translation.processes}
    _translate_model(translation, kind)
    _translate_optimizer(translation)
    shared_lr = ours["lr"]
    kohya_networks.translate(translation, kind)
    if translation.peek("model_type") == "chroma":  # Those settings are for FLUX.1's CLIP, which Chroma lacks.
        ours |= {key: None for key in ours if key.startswith("lora.text_encoder")}
    kohya_noise.translate(translation, kind)
    if is_ltx2:
        musubi_ltx2.translate_sound(translation)
    kohya_data.translate(translation, trainer, dataset, musubi_ltx2.DATASET_DEFAULTS if is_ltx2 else {})
    _translate_intervals(translation)
    _translate_schedule(translation, shared_lr)
    _translate_outputs(translation)
    if ours["method"] == "full":
        translation.record_no_effect("fp8_base", "fp8_base_unet")
    elif ours["method"] != "dora" and any([translation.read("fp8_base"), translation.read("fp8_base_unet")]):
        ours["quantize"] = "int8"
        translation.notes.append("The frozen weights are stored as int8, which is as small as fp8.")
    if not is_off(translation.peek("resume")):
        translation.refuse("resume", "diffloom cannot read that state, but lora.init=FILE goes on from its LoRA")
    no_effect = [*SPEED_AND_MEMORY.split(), *_NO_EFFECT.split(), *musubi_ltx2.NO_EFFECT.split()]
    translation.finish(no_effect, HARMLESS | musubi_ltx2.HARMLESS, _NEUTRAL)
    translation.ours.setdefault("data.max_tokens", None)  # The scripts cut a caption off at the text encoder's limit.
    return translation


def _detect_kind(translation: Translation) -> str:
    """Return which scripts the options are for: `unet`, `flux`, `anima` or `musubi`."""
    theirs = translation.theirs
    if module := str(theirs.get("network_module") or "").removeprefix("musubi_tuner."):
        theirs["network_module"] = module
    has_flux_options = any(map(translation.peek, ("t5xxl", "ae", "timestep_sampling", "model_type")))
    if theirs.get("model_type") == "unet":  # `command_lines` has seen that in the script's name.
        del theirs["model_type"]
        has_flux_options = False
    if theirs.get("model_type") == "anima":
        del theirs["model_type"]
        return "anima"
    if module == "networks.lora_anima" or theirs.get("qwen3"):
        return "anima"
    if "dit" in theirs or musubi_ltx2.is_used(translation):
        return "musubi"
    if module.endswith(("flux_2", "qwen_image", "qwen_image_21", "zimage", "krea2")):
        return "musubi"
    return "flux" if "flux" in module or (has_flux_options and not module.startswith("networks.")) else "unet"


def _discard_unread_options(translation: Translation, kind: str) -> None:
    """Discard the options that kohya's script would ignore, since it lacks them or an option that they need is off."""
    other_method = _ONLY_FOR_FINE_TUNES if translation.theirs.get("network_module") else _ONLY_FOR_NETWORKS
    other_models = {"unet": _ONLY_FOR_FLOWS, "musubi": _NOT_IN_MUSUBI, "anima": _NOT_FOR_ANIMA, "flux": ""}[kind]
    translation.discard(*other_method.split(), *other_models.split())
    translation.discard(*(key for key, needed in _DEPENDS_ON.items() if is_off(translation.peek(needed))))


def _translate_model(translation: Translation, kind: str) -> None:
    """Translate the model's files, its precision, how it reads captions, and the seed."""
    ours = translation.ours
    translation.copy("dit" if kind == "musubi" else "pretrained_model_name_or_path", "ae" if kind == "flux" else "vae")
    encoders = _TEXT_ENCODER_FILES[kind]
    if kind == "flux" and translation.peek("model_type") == "chroma":  # Chroma has no CLIP, and always masks padding.
        encoders = _TEXT_ENCODER_FILES["chroma"]
        translation.record_no_effect("model_type", "clip_l", "apply_t5_attn_mask")
    ours["part"] = {name: translation.get(key, Path) for key, name in encoders.items() if translation.peek(key)} or None
    base = _base_model(translation, kind)
    ours["base"] = base if str(ours["model"]).endswith((".safetensors", ".sft", ".gguf")) else None
    if base and _is_one_network(ours["model"]):
        ours["part"] = (ours["part"] or {}) | {"transformer": ours["model"]}
        ours["model"] = base
    if PureWindowsPath(str(translation.peek("t5_tokenizer_path"))).name == "t5_old":  # That is the script's own copy.
        translation.record_no_effect("t5_tokenizer_path")
    translation.copy("mixed_precision")
    if kind == "unet":
        for key in ("clip_skip", "max_token_length"):
            if translation.read(key) > OPTIONS[key].default:  # Their defaults are what SD does anyway.
                translation.copy(key)
    else:
        translation.record_no_effect("clip_skip", "max_token_length", *(["vae"] if kind == "flux" else []))
    translation.copy_if_on("seed")


def _is_one_network(model: str | None) -> bool:
    """Return whether a model's path is the folder of its denoiser alone."""
    with suppress(OSError):  # The path may be too long for this system.
        folder = Path(model or "")
        return bool(model) and (folder / "config.json").is_file() and not any(folder.glob("*model_index.json"))
    return False


def _base_model(translation: Translation, kind: str) -> str | None:
    """Return the Hub id of the model whose configs a single-file checkpoint needs, if the options tell."""
    flags = [version for key, version in (("edit_plus", "edit-2509"), ("edit", "edit")) if translation.get(key, bool)]
    base = None
    if flags or translation.peek("model_version"):
        base = translation.get("model_version", _BASE_MODELS, flags[0] if flags else "")
    if kind == "musubi" and translation.peek("text_encoder1"):
        return "black-forest-labs/FLUX.1-Kontext-dev"
    module = str(translation.peek("network_module"))
    return base or (_BASE_MODELS["dev"] if "flux_2" in module else _BASES_OF_NETWORKS.get(module))


def _keyword_arguments(translation: Translation, key: str) -> dict[str, Any]:
    """Parse an option such as `optimizer_args`, which lists `name=value` words whose values are Python literals."""
    values: dict[str, Any] = {}
    for word in kohya_networks.words_of(translation, key):
        name, _, text = word.partition("=")
        try:
            value = ast.literal_eval(text)
            values[name] = list(value) if isinstance(value, tuple) else value
        except (ValueError, SyntaxError, RecursionError):
            translation.refuse(key, f"{word[:60]!r} is not of the form name=number")
    return values


def _translate_optimizer(translation: Translation) -> None:
    older_flags = {"use_8bit_adam": "AdamW8bit", "use_lion_optimizer": "Lion"}
    flagged = (name for key, name in older_flags.items() if translation.get(key, bool))
    name = translation.read("optimizer_type") or next(flagged, "AdamW")
    arguments = _keyword_arguments(translation, "optimizer_args")
    if name.lower() == "sgdnesterov":
        name = "sgd"
        arguments = {"momentum": 0.9, "nesterov": True} | arguments
    if name.lower() == "adafactor" and arguments.get("warmup_init"):
        arguments["relative_step"] = True
    translation.ours |= {"optimizer.name": name if "." in name else name.lower(), "optimizer.args": arguments or None}
    translation.copy("learning_rate", "max_grad_norm")


def _translate_intervals(translation: Translation) -> None:
    """Translate the length of the run, and how often it saves, samples and validates."""
    ours = translation.ours
    if translation.read("max_train_epochs"):
        translation.copy("max_train_epochs")
        translation.record_no_effect("max_train_steps")
    else:
        ours["steps"] = translation.read("max_train_steps") or 1600
    for action in ("save", "sample", "validate"):
        by_steps = translation.read(f"{action}_every_n_steps")
        by_epochs = translation.read(f"{action}_every_n_epochs")
        if action == "sample" and not ours.get("sample.prompts"):
            continue
        if by_epochs and not (by_steps and action == "save"):
            translation.copy(f"{action}_every_n_epochs")
        elif by_steps:
            translation.copy(f"{action}_every_n_steps")
        elif action == "validate" and ours.get("validation.share"):
            ours["validation.every_epochs"] = 1
    if (kept_steps := translation.read("save_last_n_steps")) and "checkpoint.every" in ours:
        ours["checkpoint.keep_adapters"] = kept_steps // ours["checkpoint.every"] + 1
    translation.copy_if_on("save_last_n_epochs")


def _translate_schedule(translation: Translation, shared_lr: float) -> None:
    """Translate the learning rate schedule. In kohya's scripts it advances once for each process in a step."""
    ours = translation.ours
    optimizer = ours["optimizer.name"].lower()
    sets_own_lr = optimizer == "adafactor" and (ours["optimizer.args"] or {}).get("relative_step", True)
    if "schedulefree" in optimizer or sets_own_lr:
        translation.record_no_effect("lr_scheduler", "lr_warmup_steps", "lr_scheduler_type", "lr_scheduler_args")
        return
    if (warmup := translation.read("lr_warmup_steps")) >= 1:
        ours["schedule.warmup"] = int(warmup) / translation.processes
    elif warmup:
        ours["schedule.warmup_ratio"] = warmup
    if translation.peek("lr_scheduler_type"):
        translation.record_no_effect("lr_scheduler")
        translation.copy("lr_scheduler_type")
        arguments = _keyword_arguments(translation, "lr_scheduler_args")
        length = arguments.get("T_max")
        ours["schedule.length"] = length / translation.processes if isinstance(length, int | float) else length
        if isinstance(min_lr := arguments.get("eta_min", 0), int | float):
            ours["schedule.floor"] = min_lr / (ours["lr"] or 1) or None
        else:
            translation.refuse("lr_scheduler_args", "eta_min is not a number")
        return
    translation.copy("lr_scheduler")
    if ours["schedule.name"] == "cosine_with_restarts":
        translation.copy_if_on("lr_scheduler_num_cycles")
    elif ours["schedule.name"] == "polynomial":
        translation.copy_if_on("lr_scheduler_power")
        end_lr = _keyword_arguments(translation, "lr_scheduler_args").get("lr_end", 1e-7)  # transformers' default.
        ours["schedule.floor"] = min(1, end_lr / (shared_lr or 1)) if isinstance(end_lr, int | float) else end_lr
    elif translation.peek("lr_scheduler") == "cosine_with_min_lr":
        translation.copy_if_on("lr_scheduler_min_lr_ratio", "lr_scheduler_num_cycles")


def _translate_outputs(translation: Translation) -> None:
    """Translate the output folder, the saved file's title and precision, and the trackers."""
    name = translation.read("output_name")
    translation.set_output(translation.read("output_dir"), name or "last")
    translation.ours["publish.title"] = translation.read("metadata_title") or name
    translation.copy("save_precision")
    if translation.peek("log_with"):
        translation.copy("log_with")
    translation.copy_if_on("log_tracker_name", "wandb_run_name")
