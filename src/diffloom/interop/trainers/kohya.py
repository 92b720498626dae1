"""The options of kohya's sd-scripts, and of musubi-tuner, which grew out of them."""

import ast
from typing import Any

from diffloom.interop.trainers import kohya_data, kohya_networks, kohya_noise
from diffloom.interop.trainers.translation import Translation, is_off

# These concern speed, memory, caches and logs, which diffloom settles itself.
_IDLE = """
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
    save_state save_state_on_train_end save_last_n_epochs_state save_last_n_steps_state save_model_as use_safetensors
    logging_dir log_prefix log_config log_tracker_config console_log_level console_log_file console_log_simple
    sample_at_first no_metadata v2 dim_from_weights max_validation_steps validation_seed num_timestep_buckets
    epoch noise_offset_type config_file async_upload huggingface_repo_type huggingface_repo_visibility
    huggingface_path_in_repo sigmoid_scale logit_mean logit_std mode_scale discrete_flow_shift weighting_scheme
    huber_c huber_schedule huber_scale multires_noise_discount lr_scheduler_num_cycles lr_scheduler_power
    lr_scheduler_timescale lr_decay_steps base_weights_multiplier prior_loss_weight lr_scheduler_min_lr_ratio
    skip_until_initial_step vae_spatial_tile_sample_min_size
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
    no_token_padding
"""
_NOT_IN_MUSUBI = """
    network_train_unet_only text_encoder_lr unet_lr train_batch_size model_prediction_type apply_t5_attn_mask
    noise_offset min_snr_gamma multires_noise_iterations ip_noise_gamma loss_type
"""
_NEEDS = {
    "resume_from_huggingface": "resume",
    "ip_noise_gamma_random_strength": "ip_noise_gamma",
    "noise_offset_random_strength": "noise_offset",
    "adaptive_noise_scale": "noise_offset",
    "dim_from_weights": "network_weights",
    "offload_optimizer_nvme_path": "offload_optimizer_device",
    "offload_param_nvme_path": "offload_param_device",
}
"""Maps an option to the one that must be on for kohya's scripts to read it."""
_HARMLESS = {
    "sample_sampler": "samples use the model's own scheduler",
    "wandb_api_key": "log in with `wandb login`",
    **dict.fromkeys(("turbo_dit", "turbo_dit_cache"), "samples use the model that is trained"),
    **dict.fromkeys(
        ("huggingface_repo_id", "huggingface_token", "save_state_to_huggingface"), "upload the run with `hf upload`"
    ),
    **dict.fromkeys(
        ("training_comment", *(f"metadata_{each}" for each in ("author", "description", "license", "tags"))),
        "add it to the run's model card",
    ),
    "save_n_epoch_ratio": "set checkpoint.every",
}
_USUAL = {"model_type": "flux", "t5xxl_max_token_length": 512, "max_timestep": 1000}
_SCHEDULES = {
    **dict.fromkeys(("constant", "constant_with_warmup", "adafactor"), "constant"),
    **{name: name for name in ("linear", "cosine", "cosine_with_restarts", "polynomial")},
    "cosine_with_min_lr": "cosine",
}
_BASES = {
    **{f"edit{date}": f"Qwen/Qwen-Image-Edit{date}" for date in ("", "-2509", "-2511")},
    "original": "Qwen/Qwen-Image",
    "dev": "black-forest-labs/FLUX.2-dev",
    **{
        f"klein-{kind}{size}b": f"black-forest-labs/FLUX.2-klein-{kind}{size}B"
        for kind in ("", "base-")
        for size in (4, 9)
    },
}
_PRECISIONS = {"no": "fp32", "float": "fp32", "fp32": "fp32", "fp16": "fp16", "bf16": "bf16"}


def translate(found: Translation, dataset: str | None) -> Translation:
    if module := str(found.theirs.get("network_module") or "").removeprefix("musubi_tuner."):
        found.theirs["network_module"] = module
    is_musubi = "dit" in found.theirs or module.endswith(("flux_2", "qwen_image", "zimage", "krea2"))
    has_flux_options = any(map(found.peek, ("t5xxl", "ae", "timestep_sampling", "model_type")))
    if found.theirs.get("model_type") == "unet":
        del found.theirs["model_type"]
        has_flux_options = False
    is_flux = not is_musubi and ("flux" in module or (has_flux_options and not module.startswith("networks.")))
    kind = "musubi" if is_musubi else "flux" if is_flux else "unet"
    found.trainer = found.trainer or ("musubi-tuner" if is_musubi else "kohya's sd-scripts")
    _remove_ignored(found, kind)
    found.ours |= {"conventions": "musubi" if is_musubi else "kohya", "processes": found.processes}
    _model(found, kind)
    _optimizer(found)
    shared_rate = found.ours["lr"]
    kohya_networks.translate(found, kind)
    if found.peek("model_type") == "chroma":  # Those settings are for FLUX.1's CLIP.
        found.ours |= {key: None for key in found.ours if key.startswith("lora.text_encoder")}
    kohya_noise.translate(found, kind)
    kohya_data.translate(found, "musubi" if is_musubi else "kohya", dataset)
    _length(found)
    _schedule(found, shared_rate)
    _outputs(found)
    if found.ours.get("method") != "dora" and found.get("fp8_base", bool, False) | found.get(
        "fp8_base_unet", bool, False
    ):
        if found.ours.get("method") == "full":
            found.pass_over(["fp8_base", "fp8_base_unet"])
        else:
            found.ours["quantize"] = "int8"
            found.notes.append("The frozen weights are stored as int8, which is as small as fp8.")
    if not is_off(found.peek("resume")):
        found.refuse("resume", "diffloom cannot read that state, but lora.init=FILE goes on from its adapter")
    found.finish(_IDLE.split(), _HARMLESS, _USUAL)
    found.ours.setdefault("data.max_tokens", None)  # They cut a caption off where the text encoder ends.
    return found


def _remove_ignored(found: Translation, kind: str) -> None:
    """Remove the options that the script for this run lacks, or reads only together with another that is off."""
    found.remove(_ONLY_FOR_FINE_TUNES.split() if found.theirs.get("network_module") else _ONLY_FOR_NETWORKS.split())
    if kind == "unet":
        found.remove(_ONLY_FOR_FLOWS.split())
    if kind == "musubi":
        found.remove(_NOT_IN_MUSUBI.split())
    for key, needed in _NEEDS.items():
        if is_off(found.peek(needed)):
            found.remove([key])


def _model(found: Translation, kind: str) -> None:
    ours = found.ours
    ours["model"] = found.place("dit" if kind == "musubi" else "pretrained_model_name_or_path")
    ours["vae"] = found.place("ae" if kind == "flux" else "vae")
    names = {
        "flux": {"clip_l": "text_encoder", "t5xxl": "text_encoder_2"},
        "musubi": {"text_encoder": "text_encoder", "text_encoder1": "text_encoder_2", "text_encoder2": "text_encoder"},
    }
    if (
        kind == "flux" and found.peek("model_type") == "chroma"
    ):  # It has no CLIP or embedded guidance, and always masks.
        names["flux"] = {"t5xxl": "text_encoder"}
        found.pass_over(["model_type", "clip_l", "apply_t5_attn_mask"])
    ours["part"] = {name: file for key, name in names.get(kind, {}).items() if (file := found.place(key))} or None
    flags = [version for key, version in (("edit_plus", "edit-2509"), ("edit", "edit")) if found.get(key, bool)]
    base = found.choose("model_version", _BASES, "".join(flags[:1])) if flags or found.peek("model_version") else None
    if "flux_2" in str(found.peek("network_module")):
        base = base or _BASES["dev"]
    if kind == "musubi" and found.peek("text_encoder1"):
        base = "black-forest-labs/FLUX.1-Kontext-dev"
    ours["base"] = base if str(ours["model"]).endswith((".safetensors", ".sft", ".gguf")) else None
    ours["dtype"] = found.choose("mixed_precision", _PRECISIONS, "no")
    if kind == "unet":
        ours["clip_skip"] = skip if (skip := found.get("clip_skip", int, 1)) > 1 else None  # 1 is SD's own.
        ours["data.max_tokens"] = most if (most := found.get("max_token_length", int, 75)) > 75 else None
    else:
        found.pass_over(["clip_skip", "max_token_length", *["vae"] * (kind == "flux")])
    found.copy(int, {"seed": "seed"})


def _assignments(found: Translation, key: str) -> dict[str, Any]:
    """Read `name=value` words, whose values are Python's literals."""
    values: dict[str, Any] = {}
    for word in kohya_networks.listed(found, key):
        name, _, text = word.partition("=")
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError, RecursionError):
            found.refuse(key, f"{word[:60]!r} is not of the form name=number")
            continue
        values[name] = list(value) if isinstance(value, tuple) else value
    return values


def _optimizer(found: Translation) -> None:
    older = {"use_8bit_adam": "AdamW8bit", "use_lion_optimizer": "Lion"}
    name = found.get("optimizer_type", str) or next((each for key, each in older.items() if found.get(key, bool)), None)
    name, arguments = name or "AdamW", _assignments(found, "optimizer_args")
    if name.lower() == "sgdnesterov":
        name, arguments = "sgd", {"momentum": 0.9, "nesterov": True} | arguments
    if name.lower() == "adafactor" and arguments.get("warmup_init"):
        arguments["relative_step"] = True
    found.ours |= {"optimizer.name": name if "." in name else name.lower(), "optimizer.args": arguments or None}
    found.ours |= {"lr": found.get("learning_rate", float, 2e-6), "max_grad_norm": found.get("max_grad_norm", float)}


def _length(found: Translation) -> None:
    if epochs := found.get("max_train_epochs", int):
        found.ours["epochs"] = epochs
        found.pass_over(["max_train_steps"])
    else:
        found.ours["steps"] = found.get("max_train_steps", int) or 1600
    for ours, stem in (("checkpoint", "save"), ("sample", "sample"), ("validation", "validate")):
        by_steps, by_epochs = (found.get(f"{stem}_every_n_{unit}", int) for unit in ("steps", "epochs"))
        if ours == "sample" and not found.ours.get("sample.prompts"):
            continue
        if by_epochs and not (by_steps and ours == "checkpoint"):
            found.ours[f"{ours}.every_epochs"] = by_epochs
        elif by_steps:
            found.ours[f"{ours}.every"] = by_steps
        elif ours == "validation" and found.ours.get("validation.share"):
            found.ours["validation.every_epochs"] = 1
    last, every = found.get("save_last_n_steps", int), found.ours.get("checkpoint.every")
    found.ours["checkpoint.keep_adapters"] = last // every + 1 if last and every else None
    found.copy(int, {"save_last_n_epochs": "checkpoint.keep_adapters"})


def _schedule(found: Translation, shared_rate: float) -> None:
    """Translate the schedule, which advances once for each process in a step."""
    ours = found.ours
    name = ours["optimizer.name"].lower()
    has_own_rate = name == "adafactor" and (ours["optimizer.args"] or {}).get("relative_step", True)
    if "schedulefree" in name or has_own_rate:
        found.pass_over(["lr_scheduler", "lr_warmup_steps", "lr_scheduler_type", "lr_scheduler_args"])
        return
    if (warmup := found.get("lr_warmup_steps", float, 0)) >= 1:
        ours["schedule.warmup"] = int(warmup) / found.processes
    elif warmup:
        ours["schedule.warmup_ratio"] = warmup
    if found.peek("lr_scheduler_type"):
        found.pass_over(["lr_scheduler"])
        ours["schedule.name"] = found.choose("lr_scheduler_type", {"cosineannealinglr": "cosine"}, "")
        arguments = _assignments(found, "lr_scheduler_args")
        length = arguments.get("T_max")
        ours["schedule.length"] = length / found.processes if isinstance(length, int | float) else length
        if isinstance(least := arguments.get("eta_min", 0), int | float):
            ours["schedule.floor"] = least / (ours["lr"] or 1) or None
        else:
            found.refuse("lr_scheduler_args", "eta_min is no number")
        return
    ours["schedule.name"] = name = found.choose("lr_scheduler", _SCHEDULES, "constant")
    if name == "cosine_with_restarts":
        found.copy(int, {"lr_scheduler_num_cycles": "schedule.cycles"})
    elif name == "polynomial":
        found.copy(float, {"lr_scheduler_power": "schedule.power"})
        last_rate = _assignments(found, "lr_scheduler_args").get("lr_end", 1e-7)  # That is transformers' default.
        ours["schedule.floor"] = (
            min(1, last_rate / (shared_rate or 1)) if isinstance(last_rate, int | float) else last_rate
        )
    elif found.peek("lr_scheduler") == "cosine_with_min_lr":
        found.copy(float, {"lr_scheduler_min_lr_ratio": "schedule.floor"})
        found.copy(int, {"lr_scheduler_num_cycles": "schedule.cycles"})


def _outputs(found: Translation) -> None:
    name = found.get("output_name", str)
    found.set_output(found.get("output_dir", str), name or "last")
    found.ours["publish.title"] = found.get("metadata_title", str) or name
    found.ours["publish.dtype"] = found.choose("save_precision", _PRECISIONS, "float")
    if found.peek("log_with"):
        trackers = {"tensorboard": ["tensorboard"], "wandb": ["wandb"], "all": ["tensorboard", "wandb"]}
        found.ours["tracking.to"] = found.choose("log_with", trackers, "tensorboard")
    found.copy(str, {"log_tracker_name": "tracking.project", "wandb_run_name": "tracking.name"})
