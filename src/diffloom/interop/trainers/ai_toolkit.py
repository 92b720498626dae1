"""Translating the job files of ai-toolkit."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from diffloom.errors import InputError
from diffloom.interop.trainers import ai_toolkit_sound
from diffloom.interop.trainers.ai_toolkit_architectures import ARCHITECTURES, IN_DIFFUSERS_FORMAT, UNET, Architecture
from diffloom.interop.trainers.kohya_data import prompt_line
from diffloom.interop.trainers.kohya_networks import AROUND_ATTENTION, CLIP_LAYERS, LARGE_KERNELS, MAX_RANK
from diffloom.interop.trainers.layer_names import by_pattern
from diffloom.interop.trainers.options import same_names
from diffloom.interop.trainers.translation import Translation

_DEPENDENT_OPTIONS = {
    "train.ema_config.use_ema": "train.ema_config.use_feedback train.ema_config.param_multiplier",
    "train.do_paramiter_swapping": "train.paramiter_swapping_factor",
    "train.merge_network_on_save": "train.merge_network_on_save_strength",
    "train.inverted_mask_prior": "train.inverted_mask_prior_multiplier",
    "train.do_random_cfg": "train.max_cfg_scale",
    "train.do_guidance_loss": "train.guidance_loss_schedule train.do_guidance_loss_cfg_zero",
    "train.do_signal_correction_noise": "train.signal_correction_noise_scale",
    "train.do_batch_noise_correction": "train.batch_noise_correction_scale",
    "train.do_signal_amplification": "train.signal_amplification_strength",
    "train.correct_pred_norm": "train.correct_pred_norm_multiplier",
    "model.refiner_name_or_path": "model.refiner_start_at",
}
"""For each option, the options that ai-toolkit reads only if it is on."""
SPEED_AND_MEMORY = """
    train.gradient_checkpointing train.xformers train.sdp train.attention_backend train.cache_text_embeddings
    train.unload_text_encoder model.low_vram model.dtype model.quantize_te model.qtype_te model.qtype
    model.layer_offloading model.layer_offloading_transformer_percent model.layer_offloading_text_encoder_percent
    model.compile model.block_compile model.split_model_over_gpus network.layer_offloading
"""
"""The options for speed, memory and caches, which diffloom decides by itself."""
# These concern logs and file formats, or are read only together with another option.
_NO_EFFECT = """
    device performance_log_every sqlite_db_path train.skip_first_sample
    train.force_first_sample train.noise_scheduler train.train_refiner train.switch_boundary_every
    train.diff_output_preservation_multiplier train.diff_output_preservation_class train.ema_config.ema_decay
    train.blank_prompt_preservation_multiplier train.differential_guidance_scale train.guidance_loss_target
    train.timestep_type model.is_v2 network.lokr_full_rank
    network.lokr_factor network.conv network.conv_alpha network.linear_alpha network.alpha
    save.save_format save.hf_private sample.sampler sample.sample_start_step sample.format sample.fps
    sample.num_frames logging.log_every logging.verbose logging.use_ui_logger logging.project_name logging.run_name
    train.unet_lr train.text_encoder_lr train.refiner_lr train.embedding_lr train.adapter_lr train.audio_loss_multiplier
    train.next_sample_timesteps train.content_or_style_reg network.split_multistage_loras network.old_lokr_format
"""
_HARMLESS = {
    **dict.fromkeys(("save.push_to_hub", "save.hf_repo_id"), "upload the run with `hf upload`"),
    **dict.fromkeys(("sample.guidance_rescale", "sample.do_cfg_norm"), "samples are generated without it"),
    "model.inference_lora_path": "samples are generated without it",
    "model.model_kwargs.turbo": "samples use the model's own schedule",
}
_NEUTRAL = {
    "train.content_or_style": "balanced",
    "train.max_denoising_steps": 999,
    "train.num_train_timesteps": 1000,
    **dict.fromkeys(("train.noise_multiplier", "train.img_multiplier", "sample.network_multiplier"), 1),
    "network.transformer_only": True,
    "train.loss_target": "noise",
}
_SHIFTED = ("shift", "flux_shift")
_NOT_FLATTENED = ("train.optimizer_params", "datasets")
_SAMPLE_LETTERS = {"width": "w", "height": "h", "seed": "d", "sample_steps": "s", "guidance_scale": "l", "neg": "n"}


def translate(translation: Translation, content: Mapping[str, Any], dataset: str | None) -> Translation:
    """Translate a parsed ai-toolkit job file into diffloom's settings.

    `dataset`, if given, replaces the job's datasets.
    """
    ours = translation.ours
    jobs = content["config"]["process"]
    if not (isinstance(jobs, list) and len(jobs) == 1 and isinstance(jobs[0], dict)):
        raise InputError(
            f"config.process in {translation.path} should list one training job; give each job its own file"
        )
    translation.theirs = dict(_flatten(jobs[0], "", translation.path))
    translation.get("type", same_names("sd_trainer", "diffusion_trainer", "ui_trainer"), "sd_trainer")
    name = str(content["config"].get("name") or translation.path.stem)
    translation.set_output(translation.read("training_folder"), name)
    ours |= {"publish.title": name, "conventions": "ai-toolkit", "processes": translation.processes}
    for needed, keys in _DEPENDENT_OPTIONS.items():
        if not translation.peek(needed):
            translation.discard(*keys.split())
    architecture = _translate_model(translation)
    _translate_network(translation, architecture)
    _translate_training(translation)
    _translate_noise(translation, architecture)
    _translate_datasets(translation, dataset, architecture)
    _translate_samples(translation, architecture)
    translation.copy("save.dtype", "save.save_every", "save.max_step_saves_to_keep")
    for key in ours.keys() & {"checkpoint.every", "sample.every"}:
        ours[key] = -(-ours[key] // _their_steps_per_step(translation))
    if translation.get("logging.use_wandb", bool):
        ours["tracking.to"] = ["wandb"]
        translation.copy("logging.run_name", "logging.project_name")
    translation.finish(
        [*SPEED_AND_MEMORY.split(), *_NO_EFFECT.split()], _HARMLESS, {**_NEUTRAL, **architecture.neutral}
    )
    translation.ours["data.max_tokens"] = None  # ai-toolkit cuts a caption off at the text encoder's limit.
    return translation


def _flatten(values: Mapping[str, Any], prefix: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the options of a nested mapping under dotted keys, such as `train.steps`."""
    if prefix.count(".") > 3 or len(values) > 200:
        raise InputError(f"{prefix[:60]} in {path} has more keys or levels than any job of ai-toolkit; check the file")
    for name, value in values.items():
        if isinstance(value, dict) and f"{prefix}{name}" not in _NOT_FLATTENED:
            yield from _flatten(value, f"{prefix}{name}.", path)
        else:
            yield f"{prefix}{name}", value


def _translate_model(translation: Translation) -> Architecture:
    """Translate the `model` section, and return the model's architecture."""
    ours = translation.ours
    older_flags = {"is_flux": "flux", "is_xl": "sdxl", "is_ssd": "ssd", "is_vega": "vega"}
    flagged = [name for key, name in older_flags.items() if translation.get(f"model.{key}", bool)]
    name = translation.get("model.arch", str, flagged[0] if flagged else "sd1").partition(":")[0]
    if name not in ARCHITECTURES:
        translation.refuse("model.arch", f"it is {name[:40]!r}, and diffloom has {', '.join(ARCHITECTURES)}")
    architecture = ARCHITECTURES.get(name, Architecture([]))
    translation.discard(*architecture.unread)
    _translate_files(translation, architecture)
    if architecture.has_alpha:
        translation.copy("model.model_kwargs.rgba")
    translation.copy("model.assistant_lora_path")
    ours["loss.prediction"] = "v_prediction" if translation.get("model.is_v_pred", bool) else None
    if not any(map(translation.peek, ("network.type", "network.linear", "network.rank"))):
        translation.record_no_effect("model.quantize")
    elif translation.get("model.quantize", bool):
        ours["quantize"] = "int8"
        translation.notes.append(
            "The frozen weights are stored as int8, whatever qtype says, and need no recovery adapter."
        )
    return architecture


def _translate_files(translation: Translation, architecture: Architecture) -> None:
    """Translate where the model is, and the files that replace its components."""
    ours = translation.ours
    given = translation.read("model.name_or_path")
    ours["model"] = IN_DIFFUSERS_FORMAT.get(given, given)
    parts = {name: translation.get(key, Path) for key, name in architecture.files.items() if translation.peek(key)}
    ours |= {"vae": parts.pop("vae", None), "part": parts or None}
    if given == "Lightricks/LTX-2.5" and "transformer" not in parts:
        translation.refuse(
            "model.name_or_path",
            f"it stands for the dev transformer, and that of {ours['model']} is distilled; name the dev file, or that "
            "repository's folder transformer_full, in model_kwargs.dit_path",
        )
    elif ours["model"] != given:
        translation.notes.append(f"{given} is loaded from {ours['model']}, which has it in diffusers' format.")
    extras = translation.get("model.extras_name_or_path", Path)
    if extras and str(ours["model"]).endswith((".safetensors", ".gguf")):
        ours["base"] = extras
    elif extras not in (None, given, ours["model"]):
        translation.refuse("model.extras_name_or_path", "give that model as MODEL, and the denoiser's file as a `part`")


def _translate_network(translation: Translation, architecture: Architecture) -> None:
    """Translate the `network` section. A job without one is a full fine-tune."""
    ours = translation.ours
    if not any(key.startswith("network.") for key in translation.theirs):
        ours["method"] = "full"
        return
    translation.copy("network.type")
    targets = architecture.targets or None
    rank = translation.get("network.rank", int) or translation.read("network.linear")
    ranks: dict[str, int] = {}
    if ours["method"] == "lokr":
        rank = MAX_RANK if translation.get("network.lokr_full_rank", bool, True) else rank
        if translation.read("network.lokr_factor") > 0:
            translation.copy("network.lokr_factor")
    if ours["method"] == "dora":
        ours["quantize"] = None
    if architecture is UNET:  # For a transformer, ai-toolkit sets alpha to the rank whatever the file says.
        ours["lora.alpha"] = translation.read("network.linear_alpha") or translation.get("network.alpha", float, 1.0)
        conv_rank = MAX_RANK if rank == MAX_RANK else translation.get("network.conv", int)
        is_locon = translation.peek("network.type") == "locon"
        if not is_locon:
            targets = ["attentions.*"] if conv_rank is None else ["attentions.*", *AROUND_ATTENTION]
        ranks = dict.fromkeys([*LARGE_KERNELS, "conv_in", "conv_out"] if is_locon else LARGE_KERNELS, conv_rank or 0)
        if conv_rank:
            ours["lora.alphas"] = dict.fromkeys(ranks, translation.get("network.conv_alpha", float, conv_rank))
    if architecture.layer_names is not None:
        ranks = _with_chosen_layers(translation, architecture, ranks, rank)
    ours |= {"lora.rank": rank, "lora.targets": targets, "lora.ranks": ranks or None}
    if ours["method"] == "lora":
        ours["lora.fused"] = architecture.is_fused
        translation.copy_if_on(
            "network.dropout", "network.network_kwargs.rank_dropout", "network.network_kwargs.module_dropout"
        )
    if translation.read("train.train_text_encoder"):
        ours |= {"lora.text_encoder": True, "lora.text_encoder_targets": CLIP_LAYERS}
    if initial := translation.read("network.pretrained_lora_path"):
        ours |= {"lora.init": initial, "lora.init_takes": "matrices"}


def _with_chosen_layers(
    translation: Translation, architecture: Architecture, ranks: dict[str, int], rank: int
) -> dict[str, int]:
    """Return `ranks` with 0 for the layers that `only_if_contains` and `ignore_if_contains` leave out."""
    wanted = translation.read("network.network_kwargs.only_if_contains")
    unwanted = translation.get("network.network_kwargs.ignore_if_contains", list[str], [])

    def rank_of(name: str) -> int:
        is_wanted = not wanted or any(word in name for word in wanted)
        return rank if is_wanted and not any(word in name for word in unwanted) else 0

    if architecture.layer_names:
        return by_pattern(architecture.layer_names, rank_of, rank)
    if wanted:
        ranks = {"*": 0} | {f"*{word}*": rank for word in wanted}
    return ranks | {f"*{word}*": 0 for word in unwanted}


def _their_steps_per_step(translation: Translation) -> int:
    """Return how many of ai-toolkit's steps make one optimizer step.

    With its older `gradient_accumulation_steps`, it counts every batch as a step.
    """
    return max(1, translation.get("train.gradient_accumulation_steps", int, 1))


def _translate_training(translation: Translation) -> None:
    """Translate the length, batch size, optimizer, schedule and EMA in the `train` section."""
    ours = translation.ours
    if not translation.get("train.train_unet", bool, True):
        translation.refuse("train.train_unet", "set lora.ranks to leave the denoiser out")
    size = translation.read("train.batch_size")
    their_steps = _their_steps_per_step(translation)
    ours["steps"] = max(1, translation.read("train.steps") // their_steps)
    accumulated = translation.read("train.gradient_accumulation")
    ours |= {
        "batch_size": size * their_steps * accumulated * translation.processes,
        "gradient_scale": accumulated,  # ai-toolkit sums the gradients of those batches, and takes no mean.
        "micro_batch_size": size,
        "data.bucket_batch": size,
    }
    translation.copy("train.dtype")
    _translate_optimizer(translation)
    translation.copy("train.lr_scheduler")
    schedule = translation.peek("train.lr_scheduler")
    # ai-toolkit's schedule advances at each of its steps, once for each process.
    if schedule == "constant_with_warmup":
        warmup = translation.get("train.lr_scheduler_params.num_warmup_steps", int, 1000)
        ours["schedule.warmup"] = warmup / (their_steps * translation.processes)
    elif schedule == "cosine_with_restarts" and translation.processes > 1:
        ours["schedule.name"] = "cosine_with_restarts"
    if ours["schedule.name"] != "constant":
        ours["schedule.cycles"] = translation.processes
        if ours["lr"]:
            ours["schedule.floor"] = translation.get("train.lr_scheduler_params.eta_min", float, 0) / ours["lr"]
    if translation.read("train.ema_config.use_ema"):
        translation.copy("train.ema_config.ema_decay")
        ours["ema.warmup"] = False
    if ours["optimizer.name"] == "adafactor":  # Adafactor clips its own updates.
        translation.discard("train.max_grad_norm")
        ours["max_grad_norm"] = 0
    else:
        translation.copy("train.max_grad_norm")


def _translate_optimizer(translation: Translation) -> None:
    name = translation.read("train.optimizer")
    defaults: dict[str, Any] = {"eps": 1e-6} if name.startswith(("adam", "prodigy")) else {}
    if name == "adafactor":
        defaults = dict.fromkeys(("relative_step", "scale_parameter", "warmup_init"), False)
    arguments = defaults | translation.read("train.optimizer_params", default={})
    lr = translation.read("train.lr")  # ai-toolkit reads unet_lr and text_encoder_lr too, but never uses them.
    if translation.peek("train.unet_lr"):
        translation.retranslated.add("lr")
    translation.ours |= {
        "optimizer.name": name,
        "optimizer.args": arguments or None,
        "lr": 1.0 if name == "prodigy" and lr < 0.1 else lr,
    }


def _translate_noise(translation: Translation, architecture: Architecture) -> None:
    """Translate the loss, noise, guidance and timesteps in the `train` section, and the seed."""
    ours = translation.ours
    translation.copy("train.loss_type")
    translation.copy_if_on("train.noise_offset", "train.cfg_scale", "training_seed")
    if not architecture.embeds_guidance:
        translation.discard("train.bypass_guidance_embedding")
    if architecture is UNET:
        translation.copy_if_on("train.min_snr_gamma")
        ours |= {"timesteps.min": 0.002, "timesteps.max": 0.999}  # ai-toolkit never samples the outermost timesteps.
        return
    translation.copy("train.timestep_type")
    timestep_type = translation.get("train.timestep_type", str, "")
    ours["timesteps.shift"] = 1.0
    if str(translation.theirs.get("train.timestep_type")).lower() in _SHIFTED and not architecture.shift:
        translation.refuse("train.timestep_type", "for this model diffloom has sigmoid, linear and weighted")
    elif timestep_type.lower() in _SHIFTED:
        ours |= architecture.shift or {}
    ours["loss.weighting"] = "weighted" if timestep_type == "weighted" else None


def _translate_datasets(translation: Translation, dataset: str | None, architecture: Architecture) -> None:
    """Translate ai-toolkit's `datasets` list into `data.folders`.

    `dataset`, if given, replaces the list, and takes the options of its first training dataset.
    """
    ours = translation.ours
    records = translation.get("datasets", list[dict[str, Any]], [])
    trigger = translation.get("trigger_word", str)
    caches_captions = translation.get("train.cache_text_embeddings", bool, False)
    if dataset is not None:
        first: dict[str, Any] = next((record for record in records if not record.get("is_reg")), {})
        records = [first | {"folder_path": str(Path(dataset).absolute()), "dataset_path": None}]
    for record in records:
        defaults = {"resolution": 512, "trigger_word": None if record.get("is_reg") else trigger}
        given = {key: value for key, value in record.items() if value is not None}
        unread = ["token_dropout_rate"] if caches_captions or record.get("cache_text_embeddings") else []
        if given.get("shuffle_tokens") and not given.get("token_dropout_rate"):
            unread.append("keep_tokens")  # ai-toolkit protects those tags from dropout, but not from shuffling.
        translation.without_effect |= {key: bool(given.pop(key)) for key in unread if key in given}
        internal = {"include_subdirectories": True, "bucket_divisibility": architecture.bucket_step}
        internal["only_listed_media"] = architecture.has_sound
        translation.add_folder("ai-toolkit", defaults | given | internal, translation.path)
    if architecture.has_sound:
        ai_toolkit_sound.translate(translation, records)
    if not any(record.get("control_path") or record.get("control_path_1") for record in records):
        translation.record_no_effect("model.model_kwargs.match_target_res")
    caches_any = caches_captions or any(record.get("cache_text_embeddings") for record in records)
    if not caches_any and translation.get("train.unload_text_encoder", bool):
        ours["data.prompt"] = trigger or ""  # ai-toolkit then trains on the trigger word alone.
    ours |= {"data.enlarge": False, "data.keep_trigger": True}
    if any(record.get("is_reg") for record in records):
        ours["prior.mixed"] = True
        translation.copy("train.reg_weight")


def _translate_samples(translation: Translation, architecture: Architecture) -> None:
    """Translate the `sample` section. Each sample's own settings become options at the end of its prompt."""
    ours = translation.ours
    samples = translation.get("sample.samples", list[dict[str, Any]]) or [
        {"prompt": prompt} for prompt in translation.get("sample.prompts", list[str], [])
    ]
    samples = [sample for sample in samples if sample.get("prompt")]
    if translation.get("train.disable_sampling", bool) or not samples:
        translation.record_no_effect(*(key for key in translation.theirs if key.startswith("sample.")))
        return
    translation.copy("sample.seed")
    fixed_seed = {} if translation.get("sample.walk_seed", bool) else {"seed": ours["sample.seed"]}
    lines = [prompt_line(fixed_seed | sample, _SAMPLE_LETTERS) for sample in samples]
    if architecture.has_sound:
        ours["sample.frames"] = (translation.read("sample.num_frames") - 1) // 8 * 8 + 1
    has_control_key = any(key.startswith("ctrl_img") for sample in samples for key in sample)
    if has_control_key or any("--ctrl_img" in line for line in lines):
        reason = "start from no image" if architecture.has_sound else "edit the dataset's own source images"
        translation.record_unsupported("ctrl_img", f"samples {reason}")
    ours |= {
        "sample.prompts": [re.sub(r"\s+--(ctrl_\w+|m)\s.*?(?=\s--|$)", "", line) for line in lines],
        "sample.options": True,
        "sample.size": f"{translation.get('sample.width', int, 512)}x{translation.get('sample.height', int, 512)}",
    }
    translation.copy("sample.sample_every", "sample.sample_steps", "sample.guidance_scale")
    translation.copy_if_on("sample.neg")
