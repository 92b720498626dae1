"""Translating the options of `ltx2_train_network.py`, which is in AkaneTendo25's fork of musubi-tuner."""

from diffloom.interop.trainers.options import same_names
from diffloom.interop.trainers.translation import Translation

MODULE = "networks.lora_ltx2"
NO_EFFECT = """
    gemma_load_in_8bit gemma_load_in_4bit gemma_bnb_4bit_quant_type gemma_bnb_4bit_disable_double_quant
    gemma_fp8_weight_offload ltx_version ltx_version_check_mode separate_audio_buckets ltx2_low_ram_load
    blockwise_checkpointing blocks_to_checkpoint ffn_chunk_target ffn_chunk_size split_attn_target split_attn_mode
    split_attn_chunk_size quantize_device dataloader_pin_memory dataloader_prefetch_factor no_convert_to_comfy
    save_original_lora no_save_original_lora sample_with_offloading sample_tiled_vae sample_vae_tile_size
    sample_vae_tile_overlap sample_vae_temporal_tile_size sample_vae_temporal_tile_overlap sample_merge_audio
    precache_sample_prompts use_precached_sample_prompts sample_prompts_cache shifted_logit_eps
    shifted_logit_uniform_prob
"""
"""The options for speed, memory and file formats, and those that only tune a refused one."""
_SAMPLE_OPTIONS = """
    sample_sampling_preset sampling_preset sample_sigma_schedule sample_use_default_negative_prompt sample_disable_audio
    sample_num_frames sample_two_stage sample_stage2_steps spatial_upsampler_path distilled_lora_path video_cfg_scale
    audio_cfg_scale stg_scale stg_blocks stg_mode rescale_scale
"""
HARMLESS = dict.fromkeys(_SAMPLE_OPTIONS.split(), "samples are generated without it")
DATASET_DEFAULTS = {"target_fps": 25, "frame_multiple": 8, "only_listed_media": True}

_ATTENTION = ["to_[qkv]", "to_out.0"]
_VIDEO_FF = ["ff.net.*"]


def _within(*modules: str) -> list[str]:
    return [f"{module}.{layer}" for module in modules for layer in _ATTENTION]


_AUDIO = [*_within("audio_attn[12]"), "audio_ff.net.*"]
_PRESETS = {
    "t2v": _ATTENTION,
    "v2v": [*_ATTENTION, *_VIDEO_FF, "audio_ff.net.*"],
    "video_sa": _within("attn1"),
    "video_sa_ff": [*_within("attn1"), *_VIDEO_FF],
    "video_sa_ca_ff": [*_within("attn[12]"), *_VIDEO_FF],
    "audio": _AUDIO,
    "audio_v2a": [*_AUDIO, *_within("video_to_audio_attn")],
    "full": ["transformer_blocks.*"],
}
"""The layers that each `lora_target_preset` trains. Presets that need reference videos or sounds are left out."""
_ALIASES = {"ltx2_checkpoint": "dit", "ltx2_mode": "ltx_mode", "gemma_root": "text_encoder"}


def is_used(translation: Translation) -> bool:
    """Return whether a config is for the fork's LTX-2 script."""
    theirs = translation.theirs
    return theirs.get("network_module") == MODULE or "ltx2_checkpoint" in (*theirs, *translation.spellings.values())


def rename_options(translation: Translation) -> None:
    """Give the fork's options the names that musubi-tuner's other scripts have for them."""
    theirs = translation.theirs
    if theirs.get("gemma_safetensors"):
        translation.discard("gemma_root")
        translation.rename("gemma_safetensors", "text_encoder")
    for name, key in _ALIASES.items():
        if theirs.get(name):
            translation.rename(name, key)
    translation.discard("vae")  # The checkpoint holds it.


def targets(translation: Translation) -> list[str]:
    """Return the layers that the network adapts."""
    translation.get("network_module", same_names(MODULE), MODULE)
    return translation.get("lora_target_preset", _PRESETS, "t2v")


def translate_sound(translation: Translation) -> None:
    """Translate which streams are trained, and how their losses are weighted."""
    if translation.get("ltx_mode", str, "video") not in ("av", "va"):
        translation.refuse("ltx_mode", "diffloom runs the model's video and sound together, as with av")
    translation.ours["data.audio"] = translation.theirs.get("ltx_mode", "video") not in ("video", "v")
    translation.copy("audio_loss_weight")
    key = "ltx2_first_frame_conditioning_p"
    if translation.get(key, float, 0.1):
        translation.refuse(key, "diffloom gives this model no first frame in training, as if that were 0")


def has_own_timesteps(translation: Translation) -> bool:
    """Return whether the fork samples the timesteps itself, and not as musubi-tuner's other scripts do."""
    return translation.read("timestep_sampling") in ("sigma", "shifted_logit_normal")


def translate_timesteps(translation: Translation) -> None:
    """Translate `shifted_logit_normal`, whose mean follows the number of a video's tokens."""
    usual_mode = "legacy" if translation.get("ltx_version", str, "2.3") == "2.0" else "stretched"
    if translation.get("shifted_logit_mode", str, usual_mode) != "legacy":
        translation.refuse("shifted_logit_mode", "diffloom has only legacy, and for LTX-2.3 the default is stretched")
    mean = translation.get("shifted_logit_shift", float)
    translation.ours |= {
        "timesteps.sampling": "logit_normal",
        "timesteps.std": translation.get("logit_std", float, 1),
        "timesteps.mean": mean,
        "timesteps.shift": "drawing" if mean is None else 1.0,
    }
