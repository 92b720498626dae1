"""Which layers kohya's and musubi-tuner's networks adapt, with what size and at what rate."""

import re
from typing import Any

from diffloom.interop.trainers.translation import Translation, is_off

BLOCKS = ["transformer_blocks.*", "single_transformer_blocks.*"]
LARGE_KERNELS = ["resnets.*.conv1", "resnets.*.conv2", "*samplers.0.conv"]
CLIP_LAYERS = ["self_attn.*", "mlp.*"]
OUTSIDE_BLOCKS = ["time_embedding.linear_[12]", "unet.conv_in", "unet.conv_out"]
"""LyCORIS finds these by their names, which they do not have in kohya's SDXL."""
FIRST_MIDDLE_BLOCK = "mid_block.**"
"""The whole middle block, as in SD. kohya counts three in SDXL, for which a run narrows this pattern."""
AROUND_ATTENTION = ["resnets.*", "*samplers.0.conv"]
_MUSUBI = {
    "networks.lora_flux": ["attn.*", "ff.*", "ff_context.*", "single_transformer_blocks.*.proj_*"],
    "networks.lora_flux_2": BLOCKS,
    "networks.lora_qwen_image": ["transformer_blocks.*"],  # Its pattern against the modulations matches none.
    "networks.lora_zimage": ["layers.*.attention.*", "layers.*.feed_forward.*"],
    "networks.lora_krea2": ["*"],
}
_METHODS = {"networks.lora": "lora", "networks.loha": "loha", "networks.lokr": "lokr", "lycoris.kohya": "lora"}
_FLUX_SIZES = {
    "img_attn_dim": ["transformer_blocks.*.attn.to_[qkv]", "attn.to_out.0"],
    "txt_attn_dim": ["attn.add_*", "attn.to_add_out"],
    "img_mlp_dim": ["ff.*"],
    "txt_mlp_dim": ["ff_context.*"],
    "img_mod_dim": ["norm1.linear"],
    "txt_mod_dim": ["norm1_context.linear"],
    "single_dim": ["single_transformer_blocks.*.attn.*", "single_transformer_blocks.*.proj_*"],
    "single_mod_dim": ["single_transformer_blocks.*.norm.linear"],
}
_OF_ALL_LORAS = (
    "rank_dropout",
    "module_dropout",
    "loraplus_lr_ratio",
    "loraplus_unet_lr_ratio",
    "loraplus_text_encoder_lr_ratio",
)
_BLOCK_RATES = ("down_lr_weight", "mid_lr_weight", "up_lr_weight", "block_lr_zero_threshold")
_BLOCK_SIZES = ("block_dims", "block_alphas", "conv_block_dims", "conv_block_alphas")
_OF_LYCORIS = ("algo", "preset", "factor", "dora_wd", "use_tucker", "use_scalar", "train_norm", "dropout")
_MOST_RANK = 4096


def listed(found: Translation, key: str) -> list[str]:
    value = found.get(key, list[str] | str, [])
    return [value] if isinstance(value, str) else value


def translate(found: Translation, kind: str) -> None:
    if not found.theirs.get("network_module"):  # Ignoring an unknown network leaves a plain LoRA.
        _fine_tune(found, kind)
        return
    for word in listed(found, "network_args"):
        name, _, value = word.partition("=")
        found.theirs[f"network_args.{name}"] = value.strip("\"'")
    found.pass_over(["network_args.verbose", "network_args.bypass_mode"])
    takes_sizes = found.get("dim_from_weights", bool, False)
    _remove_unread_arguments(found, kind, takes_sizes=takes_sizes)
    ours = found.ours
    rank, alpha = found.get("network_dim", int, 4), found.get("network_alpha", float, 1.0)
    ours |= {"method": "lora", "lora.rank": min(rank, _MOST_RANK), "lora.alpha": alpha or None}
    ours |= {"lora.ranks": {}, "lora.alphas": {}, "lora.lrs": {}}
    if kind == "musubi":
        own = str(found.theirs["network_module"])
        ours["lora.targets"] = found.choose("network_module", _MUSUBI, own if own in _MUSUBI else "")
    elif kind == "flux":
        ours["lora.targets"] = found.choose("network_module", {"networks.lora_flux": BLOCKS}, "networks.lora_flux")
        _flux_layers(found)
    else:
        _unet_layers(found)
    if kind == "flux" or ours["lora.targets"] in (_MUSUBI["networks.lora_flux"], BLOCKS):
        ours["lora.fused"] = found.get("network_args.split_qkv", str) != "True"
    _rates(found, kind)
    if ours["method"] != "dora":
        found.copy(float, {"scale_weight_norms": "lora.max_norm"})
    if ours["method"] == "lora":
        found.copy(float, {"network_dropout": "lora.dropout"})
        found.copy(float, {f"network_args.{name}": f"lora.{name}" for name in ("rank_dropout", "module_dropout")})
    if start := found.place("network_weights"):
        ours |= {"lora.init": start, "lora.init_takes": "all" if takes_sizes else "matrices"}
    if takes_sizes:  # Only the ranks of 0 stay, which leave out the networks and blocks that are not trained.
        ours |= dict.fromkeys(("lora.rank", "lora.alpha", "lora.targets"))
        ours["lora.ranks"] = {pattern: rank for pattern, rank in ours["lora.ranks"].items() if not rank}
        ours["lora.alphas"] = {}
    ours |= {key: None for key in ("lora.ranks", "lora.alphas", "lora.lrs") if not ours[key]}


def _remove_unread_arguments(found: Translation, kind: str, *, takes_sizes: bool) -> None:
    """Remove the network's arguments that are for another network, or that it does not read in this case."""
    given = {key.removeprefix("network_args.") for key in found.theirs if key.startswith("network_args.")}
    module = found.theirs["network_module"]
    unread = set()
    if takes_sizes:
        found.remove(["network_dim", "network_alpha", "network_dropout"])
        unread = given - {*_BLOCK_RATES, "algo"}
    elif module == "networks.lora":
        unread = given - {*_OF_ALL_LORAS, *_BLOCK_RATES, *_BLOCK_SIZES, "conv_dim", "conv_alpha"}
        if not given & {"block_dims", *_BLOCK_RATES[:3]}:
            unread |= {*_BLOCK_SIZES, "block_lr_zero_threshold"}
        if "conv_block_dims" not in given:
            unread.add("conv_block_alphas")
    elif kind != "unet":  # These models have no convolutions in their blocks, and their networks are not LyCORIS.
        unread = given & {*_BLOCK_RATES, *_BLOCK_SIZES, *_OF_LYCORIS, "conv_dim", "conv_alpha"}
    if module != "lycoris.kohya" and not given & {"conv_dim", "conv_block_dims"}:
        unread.add("conv_alpha")
    if not {"ggpo_beta", "ggpo_sigma"} <= given:
        unread.add("ggpo_sigma")
    found.remove(f"network_args.{name}" for name in sorted(unread))


def _fine_tune(found: Translation, kind: str) -> None:
    ours, names = found.ours, ["learning_rate_te", "learning_rate_te1", "learning_rate_te2"]
    ours["method"] = "full"
    # DreamBooth's script trains the text encoder unless it is told to stop before the first step.
    if (stop := found.get("stop_text_encoder_training", int)) and stop > 0:
        found.refuse("stop_text_encoder_training", "diffloom trains the text encoder for the whole run, or not at all")
    is_asked = found.get("train_text_encoder", bool, bool(stop is not None or found.peek("learning_rate_te")))
    if kind != "unet" or not is_asked or stop == -1:
        found.pass_over(names)
        return
    only, first, second = (found.get(name, float) for name in names)
    rate = next(each for each in (first, only, ours["lr"]) if each is not None)
    ours |= {"lora.text_encoder": True, "lora.text_encoder_lr": rate}
    if first is not None or second is not None:
        ours["lora.lrs"] = {"text_encoder_2.*": ours["lr"] if second is None else second}


def _unet_layers(found: Translation) -> None:
    ours = found.ours
    ours["method"], is_lycoris = found.choose("network_module", _METHODS, "networks.lora"), False
    ours["lora.targets"], rank, alpha = ["attentions.*"], 0, 1.0
    if found.peek("network_module") == "lycoris.kohya":
        methods = {"lora": "lora", "locon": "lora", "loha": "loha", "lokr": "lokr"}
        ours["method"] = found.choose("network_args.algo", methods, "lora")
        presets = {"full": True, "attn-mlp": False}
        is_lycoris = bool(found.choose("network_args.preset", presets, "full"))
        found.pass_over(["network_args.conv_dim", "network_args.conv_alpha"] * (not is_lycoris))
        rank, alpha = ours["lora.rank"] * is_lycoris, ours["lora.alpha"] or 1.0
        if ours["method"] == "lora" and found.get("network_args.dora_wd", bool):
            ours["method"] = "dora"
    if ours["method"] == "lokr" and (factor := found.get("network_args.factor", int, -1)) > 0:
        ours["lora.factor"] = factor
    has_convolutions = is_lycoris or found.peek("network_module") != "lycoris.kohya"
    given_rank = found.get("network_args.conv_dim", int) if has_convolutions else None
    if has_convolutions and (given_rank is not None or rank):
        rank = min(given_rank or rank, _MOST_RANK)  # 0 leaves only 1x1 kernels.
        ours["lora.targets"] += AROUND_ATTENTION
        large = LARGE_KERNELS
        if is_lycoris:
            ours["lora.targets"] += OUTSIDE_BLOCKS
            large = [*LARGE_KERNELS, "conv_in", "conv_out"]
        ours["lora.ranks"] |= dict.fromkeys(large, rank)
        ours["lora.alphas"] |= dict.fromkeys(large, found.get("network_args.conv_alpha", float, alpha) or rank or 1)
    if found.peek("network_args.conv_block_dims"):
        ours["lora.targets"] = ["attentions.*", *AROUND_ATTENTION]
        ours["lora.alphas"] |= dict.fromkeys(LARGE_KERNELS, found.get("network_args.conv_alpha", float, 1.0))
    _block_sizes(found, "dims", "lora.ranks", ours["lora.rank"])
    _block_sizes(found, "alphas", "lora.alphas", float(ours["lora.alpha"] or ours["lora.rank"]))


def _block_sizes(found: Translation, key: str, setting: str, usual: float) -> None:
    """Translate ranks or alphas by block. The `conv_` list is for 3x3 kernels, and the plain one for the rest."""
    plain, large = (_numbers(found, f"network_args.{prefix}block_{key}", (23, 25)) for prefix in ("", "conv_"))
    if not (plain or large):
        return
    count = len(plain or large)
    has_resnets = "resnets.*" in found.ours["lora.targets"]
    values = found.ours[setting]
    for index, patterns in enumerate(_unet_blocks(is_xl=count == 23), int(count == 23)):
        own = type(usual)(plain[index]) if plain else usual
        for pattern in patterns:
            if "attentions" in pattern:
                values[pattern] = own
                continue
            if len(large) == count:
                values[pattern] = type(usual)(large[index])
            if has_resnets and "resnets" in pattern and values.get(pattern) != own:
                values[f"{pattern}_*"] = own  # That is time_emb_proj and conv_shortcut.


def _unet_blocks(*, is_xl: bool) -> list[list[str]]:
    """List the patterns of each block in the original UNet, which is how kohya numbers them."""
    levels, attended = (3, (1, 2)) if is_xl else (4, (0, 1, 2))

    def block(side: str, level: int, index: int, *, attends: bool) -> list[str]:
        return [f"{side}_blocks.{level}.{kind}.{index}.*" for kind in ("resnets", "attentions")[: 1 + attends]]

    blocks: list[list[str]] = [[]]
    for level in range(levels):
        blocks += [block("down", level, index, attends=level in attended) for index in range(2)]
        blocks += [[f"down_blocks.{level}.downsamplers.*"]] * (level < levels - 1)
    middle = ["mid_block.resnets.0.*", "mid_block.attentions.*", "mid_block.resnets.1.*"]
    blocks += [[each] for each in middle] if is_xl else [middle]
    for level in range(levels):
        blocks += [block("up", level, index, attends=levels - 1 - level in attended) for index in range(3)]
        blocks[-1] += [f"up_blocks.{level}.upsamplers.*"] * (level < levels - 1)
    return blocks


def _numbers(found: Translation, key: str, counts: tuple[int, ...]) -> list[float]:
    if not (text := found.get(key, str)):
        return []
    if not re.fullmatch(r"(\s*\d*\.?\d+\s*,)+", text + ",") or text.count(",") + 1 not in counts:
        found.refuse(key, f"diffloom takes a list of {' or '.join(map(str, counts))} numbers there")
        return []
    return [float(each) for each in text.split(",")]


def _flux_layers(found: Translation) -> None:
    ranks = found.ours["lora.ranks"]
    for name, patterns in _FLUX_SIZES.items():
        if (rank := found.get(f"network_args.{name}", int)) is not None:
            ranks |= dict.fromkeys(patterns, rank)
    trained = found.choose("network_args.train_blocks", {each: each for each in ("all", "double", "single")}, "all")
    for kind, blocks, count in (("double", "transformer_blocks", 19), ("single", "single_transformer_blocks", 38)):
        key = f"network_args.train_{kind}_block_indices"
        text = "none" if found.theirs.get(key) == "" else found.get(key, str, "all").replace(" ", "")
        if trained not in ("all", kind) or text == "none":
            ranks[f"{blocks}.*"] = 0
        elif re.fullmatch(r"(\d{1,2}(-\d{1,2})?,)+", text + ","):
            spans = [[int(each) for each in span.split("-")] for span in text.split(",")]
            left_out = (index for index in range(count) if not any(span[0] <= index <= span[-1] for span in spans))
            ranks |= {f"{blocks}.{index}.*": 0 for index in left_out}
        elif text != "all":
            found.refuse(key, "diffloom takes all, none, or a list such as 0,3-5")


def _rates(found: Translation, kind: str) -> None:
    ours, shared = found.ours, found.ours["lr"]
    ours["lr"] = found.get("unet_lr", float, shared)
    found.copy(float, {"network_args.loraplus_lr_ratio": "lora.up_lr_ratio"})
    if kind == "musubi":
        return
    given: Any = found.get("text_encoder_lr", list[float] | float, [])
    rates = given if isinstance(given, list) else [given]
    rates = rates or [found.get(f"text_encoder_lr{number}", float, shared) for number in (1, 2)]
    if kind == "unet":
        _block_rates(found)
    if found.get("network_train_text_encoder_only", bool) or not ours["lr"]:
        ours["lora.ranks"]["unet.*" if kind == "unet" else "transformer.*"] = 0
    if found.get("network_train_unet_only", bool) or not rates[0]:
        found.copy(float, {"network_args.loraplus_unet_lr_ratio": "lora.up_lr_ratio"})
        return
    ours |= {"lora.text_encoder": True, "lora.text_encoder_targets": CLIP_LAYERS}
    ratios = [f"network_args.loraplus_{part}_lr_ratio" for part in ("unet", "text_encoder")]
    if len({float(found.get(key, float) or ours.get("lora.up_lr_ratio", 1)) for key in ratios}) == 1:
        found.copy(float, dict.fromkeys(ratios, "lora.up_lr_ratio"))
    else:
        for key in (each for each in ratios if not is_off(found.theirs.get(each))):
            found.refuse(key, "diffloom has one LoRA+ ratio for all networks, as loraplus_lr_ratio gives it")
    ours["lora.text_encoder_lr"] = rates[0] if rates[0] != ours["lr"] else None
    if kind == "unet" and rates[-1] != rates[0]:
        ours["lora.lrs" if rates[-1] else "lora.ranks"]["text_encoder_2.*"] = rates[-1] or 0


def _block_rates(found: Translation) -> None:
    keys = [f"network_args.{side}_lr_weight" for side in ("down", "mid", "up")]
    if all(found.peek(key) is None for key in keys):
        return
    down, middle, up = (_numbers(found, key, (1, 3) if "mid" in key else (9, 12)) for key in keys)
    least = found.get("network_args.block_lr_zero_threshold", float, 0)
    if not (down or up or len(middle) == 3):
        weights, blocks = middle, [[FIRST_MIDDLE_BLOCK]] * len(middle)
    else:
        is_xl = 9 in (len(down), len(up)) or len(middle) == 3
        side, centre = (9, 3) if is_xl else (12, 1)
        padded = ((values + [1.0] * size)[:size] for values, size in ((down, side), (middle, centre), (up, side)))
        weights, blocks = [each for values in padded for each in values], _unet_blocks(is_xl=is_xl)
    for patterns, weight in zip(blocks, weights, strict=True):
        if weight <= least:
            found.ours["lora.ranks"] |= dict.fromkeys(patterns, 0)
        elif weight != 1:
            found.ours["lora.lrs"] |= dict.fromkeys(patterns, weight * found.ours["lr"])
