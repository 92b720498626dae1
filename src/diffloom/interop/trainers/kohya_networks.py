"""Translating the network options of kohya's scripts and musubi-tuner: the layers, ranks, alphas and learning rates."""

import re

from diffloom.interop.trainers import kohya_anima, musubi_ltx2
from diffloom.interop.trainers.options import same_names
from diffloom.interop.trainers.translation import Translation, is_off

BLOCKS = ["transformer_blocks.*", "single_transformer_blocks.*"]
LARGE_KERNELS = ["resnets.*.conv1", "resnets.*.conv2", "*samplers.0.conv"]
"""The patterns of the 3x3 convolutions in a UNet's blocks."""
CLIP_LAYERS = ["self_attn.*", "mlp.*"]
OUTSIDE_BLOCKS = ["time_embedding.linear_[12]", "unet.conv_in", "unet.conv_out"]
"""The layers outside a UNet's blocks that LyCORIS adapts. It misses them in kohya's SDXL, where their names differ."""
FIRST_MIDDLE_BLOCK = "mid_block.**"
"""The pattern of what kohya numbers as the first middle block. That is all of it in SD; for SDXL a run narrows it."""
AROUND_ATTENTION = ["resnets.*", "*samplers.0.conv"]
_MUSUBI_TARGETS = {
    "networks.lora_flux": ["attn.*", "ff.*", "ff_context.*", "single_transformer_blocks.*.proj_*"],
    "networks.lora_flux_2": BLOCKS,
    "networks.lora_qwen_image": ["transformer_blocks.*"],  # Its pattern to exclude modulations matches none.
    "networks.lora_qwen_image_21": ["transformer_blocks.*"],
    "networks.lora_zimage": ["layers.*.attention.*", "layers.*.feed_forward.*"],
    "networks.lora_krea2": ["*"],
}
"""The layers that each of musubi-tuner's network modules adapts."""
_FLUX_RANK_ARGUMENTS = {
    "img_attn_dim": ["transformer_blocks.*.attn.to_[qkv]", "attn.to_out.0"],
    "txt_attn_dim": ["attn.add_*", "attn.to_add_out"],
    "img_mlp_dim": ["ff.*"],
    "txt_mlp_dim": ["ff_context.*"],
    "img_mod_dim": ["norm1.linear"],
    "txt_mod_dim": ["norm1_context.linear"],
    "single_dim": ["single_transformer_blocks.*.attn.*", "single_transformer_blocks.*.proj_*"],
    "single_mod_dim": ["single_transformer_blocks.*.norm.linear"],
}
_COMMON_ARGUMENTS = (
    "rank_dropout",
    "module_dropout",
    "loraplus_lr_ratio",
    "loraplus_unet_lr_ratio",
    "loraplus_text_encoder_lr_ratio",
)
_BLOCK_LR_ARGUMENTS = ("down_lr_weight", "mid_lr_weight", "up_lr_weight", "block_lr_zero_threshold")
_BLOCK_SIZE_ARGUMENTS = ("block_dims", "block_alphas", "conv_block_dims", "conv_block_alphas")
_LYCORIS_ARGUMENTS = ("algo", "preset", "factor", "dora_wd", "use_tucker", "use_scalar", "train_norm", "dropout")
MAX_RANK = 4096


def words_of(translation: Translation, key: str) -> list[str]:
    """Return the words of an option such as `network_args`, which may be one text or a list."""
    value = translation.get(key, list[str] | str, [])
    return [value] if isinstance(value, str) else value


def translate(translation: Translation, kind: str) -> None:
    """Translate which layers are trained, by which method, and with what ranks and learning rates."""
    ours = translation.ours
    # Not `peek`, since a network that the user ignores leaves a plain LoRA, and not a full fine-tune.
    if not (module := translation.theirs.get("network_module")):
        _translate_fine_tune(translation, kind)
        return
    for word in words_of(translation, "network_args"):
        name, _, value = word.partition("=")
        translation.theirs[f"network_args.{name}"] = value.strip("\"'")
    translation.record_no_effect("network_args.verbose", "network_args.bypass_mode")
    has_ranks_in_file = translation.get("dim_from_weights", bool, False)
    _discard_unread_arguments(translation, kind, has_ranks_in_file=has_ranks_in_file)
    ours |= {
        "method": "lora",
        "lora.rank": min(translation.read("network_dim"), MAX_RANK),
        "lora.alpha": translation.read("network_alpha") or None,
        "lora.ranks": {},
        "lora.alphas": {},
        "lora.lrs": {},
    }
    if kind == "anima":
        kohya_anima.translate_layers(translation)
    elif musubi_ltx2.is_used(translation):
        ours["lora.targets"] = musubi_ltx2.targets(translation)
    elif kind == "musubi":
        fallback = module if str(module) in _MUSUBI_TARGETS else ""
        ours["lora.targets"] = translation.get("network_module", _MUSUBI_TARGETS, fallback)
    elif kind == "flux":
        ours["lora.targets"] = translation.get("network_module", {"networks.lora_flux": BLOCKS}, "networks.lora_flux")
        _translate_flux_layers(translation)
    else:
        _translate_unet_layers(translation)
    if ours["lora.targets"] in (_MUSUBI_TARGETS["networks.lora_flux"], BLOCKS):
        ours["lora.fused"] = translation.get("network_args.split_qkv", str) != "True"
    _translate_learning_rates(translation, kind)
    if ours["method"] != "dora":
        translation.copy_if_on("scale_weight_norms")
    if ours["method"] == "lora":
        translation.copy_if_on("network_dropout", "network_args.rank_dropout", "network_args.module_dropout")
    if initial := translation.read("network_weights"):
        ours |= {"lora.init": initial, "lora.init_takes": "all" if has_ranks_in_file else "matrices"}
    if has_ranks_in_file:  # Keep only the ranks of 0, which leave out the networks and blocks that are not trained.
        ours |= dict.fromkeys(("lora.rank", "lora.alpha", "lora.targets", "lora.alphas"))
        ours["lora.ranks"] = {pattern: rank for pattern, rank in ours["lora.ranks"].items() if not rank}
    ours |= {key: None for key in ("lora.ranks", "lora.alphas", "lora.lrs") if not ours[key]}


def _discard_unread_arguments(translation: Translation, kind: str, *, has_ranks_in_file: bool) -> None:
    """Discard the `network_args` that the config's `network_module` would ignore, given its other options."""
    given = {key.removeprefix("network_args.") for key in translation.theirs if key.startswith("network_args.")}
    module = translation.theirs["network_module"]
    for_unets = {*_BLOCK_LR_ARGUMENTS, *_BLOCK_SIZE_ARGUMENTS, "conv_dim", "conv_alpha"}
    unread = set()
    if has_ranks_in_file:
        translation.discard("network_dim", "network_alpha", "network_dropout")
        unread = given - {*_BLOCK_LR_ARGUMENTS, "algo"}
    elif module == "networks.lora":
        unread = given - {*_COMMON_ARGUMENTS, *for_unets}
        if not given & {"block_dims", "down_lr_weight", "mid_lr_weight", "up_lr_weight"}:
            unread |= {*_BLOCK_SIZE_ARGUMENTS, "block_lr_zero_threshold"}
        if "conv_block_dims" not in given:
            unread.add("conv_block_alphas")
    elif kind != "unet":  # These models have no convolutions in their blocks, and their networks are not LyCORIS.
        unread = given & {*for_unets, *_LYCORIS_ARGUMENTS}
        if kind == "anima" and module == "networks.lokr":
            unread.discard("factor")
    if module != "lycoris.kohya" and not given & {"conv_dim", "conv_block_dims"}:
        unread.add("conv_alpha")
    if not {"ggpo_beta", "ggpo_sigma"} <= given:
        unread.add("ggpo_sigma")
    translation.discard(*(f"network_args.{name}" for name in sorted(unread)))


def _translate_fine_tune(translation: Translation, kind: str) -> None:
    """Translate a full fine-tune, with whether it trains the text encoders and at what learning rates."""
    ours = translation.ours
    ours["method"] = "full"
    if kind == "anima":
        kohya_anima.translate_fine_tune(translation)
    # The DreamBooth script trains the text encoder unless this is -1.
    stop_step = translation.get("stop_text_encoder_training", int)
    if stop_step and stop_step > 0:
        reason = "diffloom trains the text encoder for the whole run, or not at all"
        translation.refuse("stop_text_encoder_training", reason)
    is_implied = stop_step is not None or bool(translation.peek("learning_rate_te"))
    if not translation.get("train_text_encoder", bool, is_implied) or kind != "unet" or stop_step == -1:
        translation.record_no_effect("learning_rate_te", "learning_rate_te1", "learning_rate_te2")
        return
    single_lr = translation.read("learning_rate_te", default=ours["lr"])
    ours |= {"lora.text_encoder": True, "lora.text_encoder_lr": translation.get("learning_rate_te1", float, single_lr)}
    if translation.peek("learning_rate_te1") is not None or translation.peek("learning_rate_te2") is not None:
        ours["lora.lrs"] = {"text_encoder_2.*": translation.get("learning_rate_te2", float, ours["lr"])}


def _translate_unet_layers(translation: Translation) -> None:
    """Translate the method, the targets, and the ranks and alphas of a UNet's layers."""
    ours = translation.ours
    translation.copy("network_module")
    ours["lora.targets"] = ["attentions.*"]
    is_lycoris = translation.peek("network_module") == "lycoris.kohya"
    may_adapt_convolutions = True
    if is_lycoris:
        translation.copy("network_args.algo")
        may_adapt_convolutions = translation.get("network_args.preset", {"full": True, "attn-mlp": False}, "full")
        if ours["method"] == "lora" and translation.get("network_args.dora_wd", bool):
            ours["method"] = "dora"
    if ours["method"] == "lokr" and translation.read("network_args.factor") > 0:
        translation.copy("network_args.factor")
    default_rank = ours["lora.rank"] if is_lycoris else 0
    if not may_adapt_convolutions:
        translation.record_no_effect("network_args.conv_dim", "network_args.conv_alpha")
    elif (conv_rank := translation.read("network_args.conv_dim")) is not None or default_rank:
        rank = min(conv_rank or default_rank, MAX_RANK)  # A rank of 0 leaves only the 1x1 kernels.
        default_alpha = (is_lycoris and ours["lora.alpha"]) or 1.0
        alpha = translation.get("network_args.conv_alpha", float, default_alpha) or rank or 1
        ours["lora.targets"] += [*AROUND_ATTENTION, *OUTSIDE_BLOCKS] if is_lycoris else AROUND_ATTENTION
        convolutions = [*LARGE_KERNELS, "conv_in", "conv_out"] if is_lycoris else LARGE_KERNELS
        ours["lora.ranks"] |= dict.fromkeys(convolutions, rank)
        ours["lora.alphas"] |= dict.fromkeys(convolutions, alpha)
    if translation.peek("network_args.conv_block_dims"):
        ours["lora.targets"] = ["attentions.*", *AROUND_ATTENTION]
        ours["lora.alphas"] |= dict.fromkeys(LARGE_KERNELS, translation.get("network_args.conv_alpha", float, 1.0))
    _translate_block_sizes(translation, "dims", "lora.ranks", ours["lora.rank"])
    _translate_block_sizes(translation, "alphas", "lora.alphas", float(ours["lora.alpha"] or ours["lora.rank"]))


def _translate_block_sizes(translation: Translation, what: str, setting: str, default: float) -> None:
    """Translate kohya's per-block LoRA ranks or alphas, `block_dims` or `block_alphas`, into values by layer pattern.

    `conv_block_dims` and `conv_block_alphas` give the same for 3x3 convolutions.
    """
    linear = _number_list(translation, f"network_args.block_{what}", lengths=(23, 25))
    conv = _number_list(translation, f"network_args.conv_block_{what}", lengths=(23, 25))
    if not (count := len(linear or conv)):
        return
    has_resnets = "resnets.*" in translation.ours["lora.targets"]
    values = translation.ours[setting]
    number_type = type(default)
    is_xl = count == 23
    for index, patterns in enumerate(_unet_blocks(is_xl=is_xl), start=1 if is_xl else 0):
        size = number_type(linear[index]) if linear else default
        for pattern in patterns:
            if "attentions" in pattern:
                values[pattern] = size
            elif len(conv) == count:
                values[pattern] = number_type(conv[index])
            if has_resnets and "resnets" in pattern and values.get(pattern) != size:
                values[f"{pattern}_*"] = size  # That matches time_emb_proj and conv_shortcut.


def _unet_blocks(*, is_xl: bool) -> list[list[str]]:
    """Return the layer patterns of each block of the original UNet, in the order in which kohya numbers them."""
    levels = 3 if is_xl else 4
    levels_with_attention = (1, 2) if is_xl else (0, 1, 2)

    def block(side: str, level: int, index: int, depth: int) -> list[str]:
        kinds = ("resnets", "attentions") if depth in levels_with_attention else ("resnets",)
        return [f"{side}_blocks.{level}.{kind}.{index}.*" for kind in kinds]

    blocks: list[list[str]] = [[]]
    for level in range(levels):
        blocks += [block("down", level, index, depth=level) for index in range(2)]
        if level < levels - 1:
            blocks.append([f"down_blocks.{level}.downsamplers.*"])
    middle = ["mid_block.resnets.0.*", "mid_block.attentions.*", "mid_block.resnets.1.*"]
    blocks += [[pattern] for pattern in middle] if is_xl else [middle]
    for level in range(levels):
        blocks += [block("up", level, index, depth=levels - 1 - level) for index in range(3)]
        if level < levels - 1:
            blocks[-1].append(f"up_blocks.{level}.upsamplers.*")
    return blocks


def _number_list(translation: Translation, key: str, lengths: tuple[int, ...]) -> list[float]:
    """Parse an option that lists numbers between commas. A list of any length but `lengths` is refused."""
    if not (text := translation.get(key, str)):
        return []
    if not re.fullmatch(r"(\s*\d*\.?\d+\s*,)+", text + ",") or text.count(",") + 1 not in lengths:
        translation.refuse(key, f"diffloom takes a list of {' or '.join(map(str, lengths))} numbers there")
        return []
    return [float(number) for number in text.split(",")]


def _translate_flux_layers(translation: Translation) -> None:
    """Translate the ranks of FLUX's kinds of layers, and which of its blocks are trained."""
    ranks = translation.ours["lora.ranks"]
    for name, patterns in _FLUX_RANK_ARGUMENTS.items():
        if (rank := translation.get(f"network_args.{name}", int)) is not None:
            ranks |= dict.fromkeys(patterns, rank)
    trained = translation.get("network_args.train_blocks", same_names("all", "double", "single"), "all")
    for kind, blocks, count in (("double", "transformer_blocks", 19), ("single", "single_transformer_blocks", 38)):
        key = f"network_args.train_{kind}_block_indices"
        text = "none" if translation.theirs.get(key) == "" else translation.get(key, str, "all").replace(" ", "")
        if trained not in ("all", kind) or text == "none":
            ranks[f"{blocks}.*"] = 0
        elif re.fullmatch(r"(\d{1,2}(-\d{1,2})?,)+", text + ","):
            spans = [span.split("-") for span in text.split(",")]
            chosen = {index for span in spans for index in range(int(span[0]), int(span[-1]) + 1)}
            ranks |= {f"{blocks}.{index}.*": 0 for index in range(count) if index not in chosen}
        elif text != "all":
            translation.refuse(key, "diffloom takes all, none, or a list such as 0,3-5")


def _translate_learning_rates(translation: Translation, kind: str) -> None:
    """Translate the learning rates of the denoiser and the text encoders. A rate of 0 leaves a network out."""
    ours = translation.ours
    shared_lr = ours["lr"]
    ours["lr"] = translation.read("unet_lr", default=shared_lr)
    translation.copy_if_on("network_args.loraplus_lr_ratio")
    if kind == "musubi":
        return
    given = translation.read("text_encoder_lr", default=[])
    text_lrs = given if isinstance(given, list) else [given]
    text_lrs = text_lrs or [translation.get(f"text_encoder_lr{number}", float, shared_lr) for number in (1, 2)]
    if kind == "unet":
        _translate_block_learning_rates(translation)
    elif kind == "anima":
        kohya_anima.translate_layer_rates(translation)
    if translation.get("network_train_text_encoder_only", bool) or not ours["lr"]:
        ours["lora.ranks"]["unet.*" if kind == "unet" else "transformer.*"] = 0
    trains_text_encoder = not translation.read("network_train_unet_only") and bool(text_lrs[0])
    if kind == "anima" and trains_text_encoder:
        kohya_anima.refuse_text_encoder(translation)
    if kind == "anima" or not trains_text_encoder:
        translation.copy_if_on("network_args.loraplus_unet_lr_ratio")
        return
    ours |= {"lora.text_encoder": True, "lora.text_encoder_targets": CLIP_LAYERS}
    ratio_keys = ["network_args.loraplus_unet_lr_ratio", "network_args.loraplus_text_encoder_lr_ratio"]
    if len({translation.read(key) or ours.get("lora.up_lr_ratio", 1) for key in ratio_keys}) == 1:
        translation.copy_if_on(*ratio_keys)
    else:
        for key in ratio_keys:
            if not is_off(translation.theirs.get(key)):
                translation.refuse(key, "diffloom has one LoRA+ ratio for all networks, as loraplus_lr_ratio gives it")
    ours["lora.text_encoder_lr"] = text_lrs[0] if text_lrs[0] != ours["lr"] else None
    if kind == "unet" and text_lrs[-1] != text_lrs[0]:
        ours["lora.lrs" if text_lrs[-1] else "lora.ranks"]["text_encoder_2.*"] = text_lrs[-1] or 0


def _translate_block_learning_rates(translation: Translation) -> None:
    """Translate `down_lr_weight`, `mid_lr_weight` and `up_lr_weight`, which scale the learning rate by block."""
    if all(translation.peek(f"network_args.{side}_lr_weight") is None for side in ("down", "mid", "up")):
        return
    down = _number_list(translation, "network_args.down_lr_weight", lengths=(9, 12))
    middle = _number_list(translation, "network_args.mid_lr_weight", lengths=(1, 3))
    up = _number_list(translation, "network_args.up_lr_weight", lengths=(9, 12))
    threshold = translation.get("network_args.block_lr_zero_threshold", float, 0)
    if down or up or len(middle) == 3:
        is_xl = 9 in (len(down), len(up)) or len(middle) == 3
        sections = zip((down, middle, up), (9, 3, 9) if is_xl else (12, 1, 12), strict=True)
        weights = [weight for given, length in sections for weight in (given + [1.0] * length)[:length]]
        blocks = _unet_blocks(is_xl=is_xl)
    else:  # A single middle weight does not tell SD from SDXL.
        weights = middle
        blocks = [[FIRST_MIDDLE_BLOCK] for _ in middle]
    for patterns, weight in zip(blocks, weights, strict=True):
        if weight <= threshold:
            translation.ours["lora.ranks"] |= dict.fromkeys(patterns, 0)
        elif weight != 1:
            translation.ours["lora.lrs"] |= dict.fromkeys(patterns, weight * translation.ours["lr"])
