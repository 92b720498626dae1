"""The job files of ai-toolkit."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import StrictBool, StrictInt

from diffloom.errors import InputError
from diffloom.interop.trainers.kohya_data import line_of
from diffloom.interop.trainers.kohya_networks import AROUND_ATTENTION, BLOCKS, CLIP_LAYERS, LARGE_KERNELS
from diffloom.interop.trainers.translation import Translation

_UNET = ["*"]
_TARGETS = {
    **dict.fromkeys(("sd1", "sd15", "sd2", "sdxl", "ssd", "vega"), _UNET),
    **dict.fromkeys(("flux", "flux_kontext", "chroma", "flux2", "flux2_klein_4b", "flux2_klein_9b"), BLOCKS),
    **dict.fromkeys(("qwen_image", "qwen_image_edit", "qwen_image_edit_plus"), BLOCKS[:1]),
    "zimage": ["layers.*"],
    "krea2": ["*blocks.*"],
}
_BUCKET_STEPS = dict.fromkeys(("flux", "chroma", "qwen_image", "qwen_image_edit", "qwen_image_edit_plus"), 32)
"""The others' buckets have a step of 16."""
_FUSED = ("chroma", "flux2", "flux2_klein_4b", "flux2_klein_9b")
"""It trains these in their original form, where the query, key and value are one layer."""
_SHIFTS: dict[str, dict[str, Any]] = {
    # It finds no patch size in the configs of the first three, and so counts four times their tokens.
    "flux_kontext": {"timesteps.shift": "flux", "timesteps.patch": 1},
    "chroma": {"timesteps.shift": "flux", "timesteps.patch": 1},
    "krea2": {"timesteps.shift": "krea", "timesteps.patch": 1},
    "flux": {"timesteps.shift": "flux"},
    "qwen_image": {"timesteps.shift": "qwen", "timesteps.min": 0.02},
    "zimage": {"timesteps.shift": 3.0},
}
"""What `timestep_type: shift` means, by the first of these with which an architecture's name starts."""
_NEEDS = {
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
"""For each option, those that are read only if it is on."""
_IDLE = """
    device performance_log_every sqlite_db_path train.gradient_checkpointing train.xformers train.sdp
    train.attention_backend train.cache_text_embeddings train.unload_text_encoder train.skip_first_sample
    train.force_first_sample train.noise_scheduler train.train_refiner train.switch_boundary_every
    train.diff_output_preservation_multiplier train.diff_output_preservation_class train.ema_config.ema_decay
    train.blank_prompt_preservation_multiplier train.differential_guidance_scale train.guidance_loss_target
    train.timestep_type model.low_vram model.dtype model.quantize_te model.qtype_te model.qtype
    model.layer_offloading model.layer_offloading_transformer_percent model.layer_offloading_text_encoder_percent
    model.compile model.block_compile model.split_model_over_gpus model.is_v2 network.lokr_full_rank
    network.lokr_factor network.conv network.conv_alpha network.linear_alpha network.alpha network.layer_offloading
    save.save_format save.hf_private sample.sampler sample.sample_start_step sample.format sample.fps
    sample.num_frames logging.log_every logging.verbose logging.use_ui_logger logging.project_name logging.run_name
    train.unet_lr train.text_encoder_lr train.refiner_lr train.embedding_lr train.adapter_lr train.audio_loss_multiplier
    train.next_sample_timesteps train.content_or_style_reg network.split_multistage_loras network.old_lokr_format
"""
_HARMLESS = {
    **dict.fromkeys(("save.push_to_hub", "save.hf_repo_id"), "upload the run with `hf upload`"),
    **dict.fromkeys(("sample.guidance_rescale", "sample.do_cfg_norm"), "samples are drawn without it"),
    "model.inference_lora_path": "samples are drawn without it",
}
_USUAL = {
    "train.content_or_style": "balanced",
    "train.max_denoising_steps": 999,
    "train.num_train_timesteps": 1000,
    **dict.fromkeys(("train.noise_multiplier", "train.img_multiplier", "sample.network_multiplier"), 1),
    "network.transformer_only": True,
    "train.loss_target": "noise",
}
_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float": "fp32"}
_DTYPES |= {name: name for name in ("fp16", "bf16", "fp32")}
_WHOLE = ("train.optimizer_params", "datasets")
_SAMPLE_OPTIONS = {"width": "w", "height": "h", "seed": "d", "sample_steps": "s", "guidance_scale": "l", "neg": "n"}


def translate(found: Translation, content: Mapping[str, Any], dataset: str | None) -> Translation:
    processes, name = content["config"]["process"], str(content["config"].get("name") or found.path.stem)
    if not (isinstance(processes, list) and len(processes) == 1 and isinstance(processes[0], dict)):
        raise InputError(f"config.process in {found.path} should list one training job")
    found.theirs = dict(_flattened(processes[0], "", found.path))
    found.choose("type", dict.fromkeys(("sd_trainer", "diffusion_trainer", "ui_trainer")), "sd_trainer")
    found.set_output(found.get("training_folder", str), name)
    found.ours["publish.title"] = name
    found.ours |= {"conventions": "ai-toolkit", "processes": found.processes}
    for needed, keys in _NEEDS.items():
        if not found.peek(needed):
            found.remove(keys.split())
    architecture = _model(found)
    _network(found, architecture)
    _training(found, architecture)
    _datasets(found, dataset, architecture)
    _samples(found)
    found.ours["publish.dtype"] = found.choose("save.dtype", _DTYPES, "float16")
    found.ours["checkpoint.every"] = found.get("save.save_every", int, 1000)
    found.ours["checkpoint.keep_adapters"] = found.get("save.max_step_saves_to_keep", int, 5)
    for key in found.ours.keys() & {"checkpoint.every", "sample.every"}:
        found.ours[key] = -(-found.ours[key] // _batches_counted(found))
    if found.get("logging.use_wandb", bool):
        found.ours |= {"tracking.to": ["wandb"], "tracking.name": found.get("logging.run_name", str)}
        found.ours["tracking.project"] = found.get("logging.project_name", str, "ai-toolkit")
    found.finish(_IDLE.split(), _HARMLESS, _USUAL)
    found.ours["data.max_tokens"] = None  # It cuts a caption off where the text encoder ends.
    return found


def _flattened(values: Mapping[str, Any], prefix: str, path: Path) -> Iterator[tuple[str, Any]]:
    if prefix.count(".") > 3 or len(values) > 200:
        raise InputError(f"{prefix[:60]} in {path} has more keys or levels than any job of ai-toolkit")
    for name, value in values.items():
        if isinstance(value, dict) and f"{prefix}{name}" not in _WHOLE:
            yield from _flattened(value, f"{prefix}{name}.", path)
        else:
            yield f"{prefix}{name}", value


def _model(found: Translation) -> str:
    ours = found.ours
    flags = {"is_flux": "flux", "is_xl": "sdxl", "is_ssd": "ssd", "is_vega": "vega"}
    older = [architecture for key, architecture in flags.items() if found.get(f"model.{key}", bool)]
    architecture = found.get("model.arch", str, older[0] if older else "sd1").partition(":")[0]
    if architecture not in _TARGETS:
        found.refuse("model.arch", f"it is {architecture[:40]!r}, and diffloom has {', '.join(_TARGETS)}")
    ours |= {"model": found.place("model.name_or_path"), "vae": found.place("model.vae_path")}
    if (extras := found.place("model.extras_name_or_path")) and str(ours["model"]).endswith((".safetensors", ".gguf")):
        ours["base"] = extras
    elif extras not in (None, ours["model"]):
        found.refuse("model.extras_name_or_path", "give that model as MODEL, and the denoiser with --part")
    ours["helper_adapter"] = found.place("model.assistant_lora_path")
    ours["loss.prediction"] = "v_prediction" if found.get("model.is_v_pred", bool) else None
    if not found.peek("network.type") and not found.peek("network.linear") and not found.peek("network.rank"):
        found.pass_over(["model.quantize"])
    elif found.get("model.quantize", bool):
        ours["quantize"] = "int8"
        found.notes.append("The frozen weights are stored as int8, whatever qtype says, and need no recovery adapter.")
    return architecture


def _network(found: Translation, architecture: str) -> None:
    ours, targets = found.ours, _TARGETS.get(architecture)
    if not any(key.startswith("network.") for key in found.theirs):
        ours["method"] = "full"
        return
    methods = {"lora": "lora", "locon": "lora", "dora": "dora", "lokr": "lokr"}
    ours["method"] = method = found.choose("network.type", methods, "lora")
    rank = found.get("network.rank", int) or found.get("network.linear", int, 4)
    ranks: dict[str, int] = {}
    if method == "lokr":
        rank = 4096 if found.get("network.lokr_full_rank", bool, True) else rank
        ours["lora.factor"] = factor if (factor := found.get("network.lokr_factor", int, -1)) > 0 else None
    if method == "dora":
        ours["quantize"] = None
    if targets is _UNET:  # For transformers, ai-toolkit makes alpha the rank whatever the file says.
        ours["lora.alpha"] = found.get("network.linear_alpha", float) or found.get("network.alpha", float, 1.0)
        size = 4096 if rank == 4096 else found.get("network.conv", int)
        large = LARGE_KERNELS
        if found.peek("network.type") == "locon":
            large = [*LARGE_KERNELS, "conv_in", "conv_out"]
        else:
            targets = ["attentions.*"] if size is None else ["attentions.*", *AROUND_ATTENTION]
        ranks |= dict.fromkeys(large, size or 0)
        ours["lora.alphas"] = dict.fromkeys(large, found.get("network.conv_alpha", float, size)) if size else None
    if not architecture.startswith(("flux2", "krea")):  # Those have other names for their layers there.
        if wanted := found.get("network.network_kwargs.only_if_contains", list[str]):
            ranks = {"*": 0} | {f"*{word}*": rank for word in wanted}
        ranks |= {f"*{word}*": 0 for word in found.get("network.network_kwargs.ignore_if_contains", list[str], [])}
    ours |= {"lora.rank": rank, "lora.targets": targets, "lora.ranks": ranks or None}
    if method == "lora":
        ours["lora.fused"] = architecture in _FUSED
        found.copy(float, {"network.dropout": "lora.dropout"})
        found.copy(float, {f"network.network_kwargs.{n}": f"lora.{n}" for n in ("rank_dropout", "module_dropout")})
    if found.get("train.train_text_encoder", bool):
        ours |= {"lora.text_encoder": True, "lora.text_encoder_targets": CLIP_LAYERS}
    if start := found.place("network.pretrained_lora_path"):
        ours |= {"lora.init": start, "lora.init_takes": "matrices"}


def _batches_counted(found: Translation) -> int:
    """Return how many of its steps make one of ours. The older key for accumulating counts each batch as a step."""
    return max(1, found.get("train.gradient_accumulation_steps", int, 1))


def _training(found: Translation, architecture: str) -> None:
    ours = found.ours
    if not found.get("train.train_unet", bool, True):
        found.refuse("train.train_unet", "set lora.ranks to leave the denoiser out")
    size, counted = found.get("train.batch_size", int, 1), _batches_counted(found)
    ours["steps"] = max(1, found.get("train.steps", int, 1000) // counted)
    accumulated = found.get("train.gradient_accumulation", int, 1)
    ours["batch_size"] = size * counted * accumulated * found.processes
    ours["gradient_scale"] = accumulated  # It adds those batches' gradients, and takes no mean.
    ours |= {"micro_batch_size": size, "data.bucket_batch": size}
    ours["dtype"] = found.choose("train.dtype", _DTYPES, "fp32")
    _optimizer(found)
    schedules = {"constant": "constant", "constant_with_warmup": "constant", "cosine": "cosine"}
    ours["schedule.name"] = found.choose(
        "train.lr_scheduler", schedules | {"cosine_with_restarts": "cosine"}, "constant"
    )
    # The schedule advances with every batch that is counted, and once for each process.
    turns = counted * found.processes
    if found.peek("train.lr_scheduler") == "constant_with_warmup":
        ours["schedule.warmup"] = found.get("train.lr_scheduler_params.num_warmup_steps", int, 1000) / turns
    elif found.peek("train.lr_scheduler") == "cosine_with_restarts" and found.processes > 1:
        ours |= {"schedule.name": "cosine_with_restarts", "schedule.cycles": found.processes}
    elif ours["schedule.name"] == "cosine":
        ours["schedule.cycles"] = found.processes
    if ours["schedule.name"] != "constant" and ours["lr"]:
        ours["schedule.floor"] = found.get("train.lr_scheduler_params.eta_min", float, 0) / ours["lr"]
    if found.get("train.ema_config.use_ema", bool):
        ours |= {"ema.decay": found.get("train.ema_config.ema_decay", float, 0.999), "ema.warmup": False}
    if ours["optimizer.name"] == "adafactor":  # That clips its own updates.
        found.remove(["train.max_grad_norm"])
        ours["max_grad_norm"] = 0
    else:
        ours["max_grad_norm"] = found.get("train.max_grad_norm", float)
    ours["loss.name"] = found.choose("train.loss_type", {"mse": "l2", "mae": "l1"}, "mse")
    found.copy(float, {"train.noise_offset": "noise_offset", "train.cfg_scale": "embedded_guidance"})
    found.copy(int, {"training_seed": "seed"})
    if not architecture.startswith(("flux", "chroma")):
        found.remove(["train.bypass_guidance_embedding"])
    if _TARGETS.get(architecture) is _UNET:
        found.copy(float, {"train.min_snr_gamma": "min_snr_gamma"})
        ours |= {"timesteps.min": 0.002, "timesteps.max": 0.999}  # It never draws the outermost timesteps.
        return
    levels: dict[str, tuple[str, Any]] = {"sigmoid": ("logit_normal", 1.0)}
    levels |= dict.fromkeys(("linear", "weighted"), ("uniform", 1.0))
    levels |= dict.fromkeys(("shift", "flux_shift"), ("uniform", "drawing"))
    chosen = found.choose("train.timestep_type", levels, "sigmoid")
    ours["timesteps.sampling"], ours["timesteps.shift"] = chosen or levels["sigmoid"]
    if ours["timesteps.shift"] == "drawing":
        ours |= next((each for start, each in _SHIFTS.items() if architecture.startswith(start)), {})
    ours["loss.weighting"] = "weighted" if found.peek("train.timestep_type") == "weighted" else None


def _optimizer(found: Translation) -> None:
    names = "adam", "adamw", "adam8bit", "adamw8bit", "lion", "lion8bit", "adagrad", "adafactor", "prodigy"
    name = found.choose("train.optimizer", {each: each for each in names}, "adamw") or ""
    usual: dict[str, Any] = {"eps": 1e-6} if name.startswith(("adam", "prodigy")) else {}
    if name == "adafactor":
        usual = dict.fromkeys(("relative_step", "scale_parameter", "warmup_init"), False)
    given = found.get("train.optimizer_params", dict[str, StrictBool | StrictInt | float | list[float]], {})
    rate = found.get("train.lr", float, 1e-6)  # It reads unet_lr and text_encoder_lr, and never uses them.
    if found.peek("train.unet_lr"):
        found.retranslated.add("lr")
    found.ours |= {"optimizer.name": name, "optimizer.args": usual | given or None}
    found.ours["lr"] = 1.0 if name == "prodigy" and rate < 0.1 else rate


def _datasets(found: Translation, dataset: str | None, architecture: str) -> None:
    records, trigger = found.get("datasets", list[dict[str, Any]], []), found.get("trigger_word", str)
    caches_captions = found.get("train.cache_text_embeddings", bool, False)
    if dataset is not None:
        first: dict[str, Any] = next((each for each in records if not each.get("is_reg")), {})
        records = [first | {"folder_path": str(Path(dataset).absolute()), "dataset_path": None}]
    for record in records:
        usual = {"resolution": 512, "trigger_word": None if record.get("is_reg") else trigger}
        given = {key: value for key, value in record.items() if value is not None}
        unread = ["token_dropout_rate"] if caches_captions or record.get("cache_text_embeddings") else []
        if given.get("shuffle_tokens") and not given.get("token_dropout_rate"):
            unread.append("keep_tokens")  # It keeps those only from being dropped.
        found.without_effect |= {key: bool(given.pop(key)) for key in unread if key in given}
        added = {"include_subdirectories": True, "bucket_divisibility": _BUCKET_STEPS.get(architecture)}
        found.add_folder("ai-toolkit", usual | given | added, found.path)
    caches_any = caches_captions or any(each.get("cache_text_embeddings") for each in records)
    if not caches_any and found.get("train.unload_text_encoder", bool):  # It then trains on the trigger word alone.
        found.ours["data.prompt"] = trigger or ""
    found.ours |= {"data.enlarge": False, "data.keep_trigger": True}
    if any(each.get("is_reg") for each in records):
        found.ours |= {"prior.mixed": True, "prior.weight": found.get("train.reg_weight", float)}


def _samples(found: Translation) -> None:
    ours = found.ours
    samples = found.get("sample.samples", list[dict[str, Any]]) or [
        {"prompt": each} for each in found.get("sample.prompts", list[str], [])
    ]
    samples = [each for each in samples if each.get("prompt")]
    if found.get("train.disable_sampling", bool) or not samples:
        found.pass_over([key for key in found.theirs if key.startswith("sample.")])
        return
    ours["sample.seed"] = seed = found.get("sample.seed", int, 0)
    same = {} if found.get("sample.walk_seed", bool) else {"seed": seed}
    lines = [line_of(same | each, _SAMPLE_OPTIONS) for each in samples]
    if any(key.startswith("ctrl_img") for each in samples for key in each) or any("--ctrl_img" in e for e in lines):
        found.drop("ctrl_img", "samples edit the dataset's own source images")
    ours["sample.prompts"] = [re.sub(r"\s+--(ctrl_\w+|m)\s.*?(?=\s--|$)", "", line) for line in lines]
    ours |= {"sample.options": True, "sample.every": found.get("sample.sample_every", int, 100)}
    ours["sample.size"] = f"{found.get('sample.width', int, 512)}x{found.get('sample.height', int, 512)}"
    ours["sample.steps"] = found.get("sample.sample_steps", int, 20)
    ours["sample.guidance"] = found.get("sample.guidance_scale", float, 7)
    found.copy(str, {"sample.neg": "sample.negative"})
