"""The JSON files of kohya's GUI, which become the scripts' options as they do when the GUI starts a run."""

import math
from pathlib import Path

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
# Each type's network, its algorithm, and the fields that the GUI hands to it. It saves all fields for every type.
_TYPES = {
    "Standard": ("networks.lora", None, _BY_BLOCK),
    "Kohya LoCon": ("networks.lora", None, f"conv_dim conv_alpha {_BY_BLOCK}"),
    "Kohya LoHa": ("networks.loha", None, f"conv_dim conv_alpha use_tucker {_DROPOUTS}"),
    "Kohya LoKr": ("networks.lokr", None, f"conv_dim conv_alpha use_tucker factor {_DROPOUTS}"),
    "Flux1": ("networks.lora_flux", None, _FLUX),
    "LoCon": ("lycoris.kohya", "locon", _LYCORIS),
    "LyCORIS/LoCon": ("lycoris.kohya", "locon", _LYCORIS),
    "LyCORIS/LoHa": ("lycoris.kohya", "loha", _LYCORIS),
    "LyCORIS/LoKr": ("lycoris.kohya", "lokr", f"factor use_cp decompose_both {_LYCORIS}"),
}
_OF_FLOWS = """
    ae clip_l t5xxl timestep_sampling model_prediction_type guidance_scale apply_t5_attn_mask t5xxl_max_token_length
    model_type t5xxl_lr
"""
_IDLE = """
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
# The GUI saves the fields of these families whichever it trains. Their checkboxes stop the run.
_OTHER_FAMILIES = "anima_", "lumina_", "hunyuan_", "sd3_", "clip_g"


def translate(found: Translation, dataset: str | None) -> Translation:
    theirs, is_flux = found.theirs, bool(found.peek("flux1_checkbox") or found.peek("LoRA_type") == "Flux1")
    for name, key in _RENAMED.items():
        if not is_off(theirs.get(name)):
            theirs[key], found.spellings[key] = theirs.pop(name), name
    is_xl = found.peek("sdxl") or found.peek("sdxl_checkbox")
    _remove_zeros(found)
    found.remove(_ONLY_FOR_SD3.split())
    found.remove(_IDLE.split() + _OF_FLOWS.split() * (not is_flux) + ["clip_skip"] * bool(is_xl))
    found.remove([key for key in theirs if key.startswith(_OTHER_FAMILIES) and not key.endswith("_checkbox")])
    found.remove(["num_processes"] * (not found.without_effect.get("multi_gpu")))
    if found.get("noise_offset_type", str, "Original") == "Original":
        found.remove(["multires_noise_iterations", "multires_noise_discount"])
    else:
        found.remove(["noise_offset", "adaptive_noise_scale", "noise_offset_random_strength"])
    for key in ("optimizer_args", "lr_scheduler_args"):
        theirs[key] = found.get(key, str, "").replace('"', "").split() or ""
    theirs["sample_prompts"] = found.get("sample_prompts", str, "").splitlines() or ""
    _warmup(found)
    epochs = found.get("epoch", int, 1)
    theirs["lr_scheduler_num_cycles"] = theirs.get("lr_scheduler_num_cycles") or epochs
    _network(found, is_xl=bool(is_xl))
    origin = f"additional_parameters in {found.path}"
    theirs |= options_of(split_words(found.get("additional_parameters", str, "")), origin)
    has_length = not all(is_off(found.peek(key)) for key in ("max_train_steps", "max_train_epochs", "dataset_config"))
    kohya.translate(found, dataset)
    if not has_length:
        _count_steps(found, epochs)
    return found


def _remove_zeros(found: Translation) -> None:
    """Remove the fields whose 0 the GUI leaves out of its config, so that the script's default counts."""
    keys = ["max_grad_norm", "prior_loss_weight", "network_alpha", "lr_scheduler_power", "discrete_flow_shift"]
    keys += ["multires_noise_discount", "huber_c", "huber_scale"]
    if found.peek("model_type") != "chroma":
        keys.append("guidance_scale")
    found.remove(key for key in keys if found.theirs.get(key) == 0)


def _warmup(found: Translation) -> None:
    """Turn the GUI's percentage into the scripts' option, which its own field for steps beats."""
    steps = found.get("max_train_steps", float, 0) if found.peek("dataset_config") else None
    if steps != 0 and found.get("lr_warmup_steps", float):
        found.remove(["lr_warmup"])
        return
    found.remove(["lr_warmup_steps"])
    share = min(found.get("lr_warmup", float, 0), 99) / 100
    found.theirs["lr_warmup_steps"] = round(share * steps) if steps else share
    found.spellings["lr_warmup_steps"] = "lr_warmup"


def _network(found: Translation, *, is_xl: bool) -> None:
    theirs, fields = found.theirs, {each for *_, names in _TYPES.values() for each in names.split()}
    if not (kind := theirs.get("network_module")):
        # The DreamBooth and fine-tuning tabs. For SDXL, a rate of 0 leaves a text encoder frozen.
        rates = [theirs.get(f"learning_rate_te{number}") for number in (("1", "2") if is_xl else ("",))]
        theirs.setdefault("train_text_encoder", not all(map(is_off, rates)))
        found.remove([*fields, *(["learning_rate_te"] if is_xl else ["learning_rate_te1", "learning_rate_te2"])])
        found.remove(["stop_text_encoder_training"] * is_off(theirs.get("stop_text_encoder_training")))
        return
    module, algorithm, used = _TYPES.get(str(kind), (kind, None, ""))
    # The text "0" is passed on and leaves layers out, whereas the number 0 is not.
    own = {name: theirs[name] for name in used.split() if theirs.get(name) and theirs[name] not in ("False", "None")}
    if kind == "Kohya LoCon":
        own |= {name: theirs[name] for name in ("conv_dim", "conv_alpha") if theirs.get(name) == 0}
    if algorithm:
        own |= {"algo": algorithm, "preset": theirs.pop("LyCORIS_preset", "full")}
    for name, value in own.items():
        theirs[f"network_args.{name}"] = str(value)
        found.spellings[f"network_args.{name}"] = name
        theirs.pop(name, None)
    theirs["network_module"] = module
    if kind == "Flux1" and theirs.get("split_mode"):
        theirs["network_args.train_blocks"] = "single"
        found.spellings["network_args.train_blocks"] = "split_mode"
        del theirs["split_mode"]
    found.remove([*(fields - own.keys()), "LyCORIS_preset"])
    of_text, of_unet = (found.get(key, float, 0) for key in ("text_encoder_lr", "unet_lr"))
    if not (of_text or of_unet):  # Both then learn at the shared rate.
        found.remove(["text_encoder_lr", "unet_lr"])
    else:
        theirs |= {"text_encoder_lr": of_text, "unet_lr": of_unet}


def _count_steps(found: Translation, epochs: int) -> None:
    """Count the steps as the GUI does, without regard to buckets or to the number of GPUs."""
    folders = found.ours.get("data.folders", [])
    if not folders:
        found.ours |= {"epochs": epochs}
        found.ours.pop("steps")
        return
    uses = sum(
        each.get("num_repeats", 1) * sum(file.suffix.lower() in SUFFIXES for file in Path(each["image_dir"]).glob("*"))
        for each in folders
        if not each.get("is_reg")
    )
    doubled = 1 + any(each.get("is_reg") for each in folders)
    batch = found.ours["batch_size"] // found.processes
    found.ours["steps"] = max(1, math.ceil(uses * epochs * doubled / batch))
    if found.get("num_processes", int, 1) > 1:
        found.retranslated.add("steps")
