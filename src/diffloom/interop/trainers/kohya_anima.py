"""Translating the options that only kohya's scripts for Anima have: the layers of its network, and their rates."""

import ast
import re
from collections.abc import Callable
from typing import TypeVar

from diffloom.interop.trainers.layer_names import by_pattern, in_blocks, pattern_of
from diffloom.interop.trainers.translation import Translation

Number = TypeVar("Number", int, float)

_METHODS = {"networks.lora_anima": "lora", "networks.loha": "loha", "networks.lokr": "lokr"}
_STAGES = {"self_attn": 1, "cross_attn": 2, "mlp": 3}
_PROJECTIONS = {"to_q": "q_proj", "to_k": "k_proj", "to_v": "v_proj", "to_out.0": "output_proj"}
_NAMES = in_blocks(
    {"transformer_blocks": "blocks"},
    {
        **{f"attn1.{ours}": f"self_attn.{theirs}" for ours, theirs in _PROJECTIONS.items()},
        **{f"attn2.{ours}": f"cross_attn.{theirs}" for ours, theirs in _PROJECTIONS.items()},
        "ff.net.0.proj": "mlp.layer1",
        "ff.net.2": "mlp.layer2",
        **{
            f"norm{stage}.linear_{number}": f"adaln_modulation_{name}.{number}"
            for name, stage in _STAGES.items()
            for number in (1, 2)
        },
    },
) | {
    "patch_embed.proj": "x_embedder.proj.1",
    "t_embedder.linear_1": "t_embedder.1.linear_1",
    "t_embedder.linear_2": "t_embedder.1.linear_2",
    "norm_out.linear_1": "final_layer.adaln_modulation.1",
    "norm_out.linear_2": "final_layer.adaln_modulation.2",
    "transformer.proj_out": "final_layer.linear",
}
"""The layers that the network can adapt."""
_ALWAYS_EXCLUDED = re.compile(r".*(_modulation|_norm|_embedder|final_layer).*")
_GROUP_RATES = {
    "self_attn_lr": ["attn1.*"],
    "cross_attn_lr": ["attn2.*"],
    "mlp_lr": ["ff.*"],
    "mod_lr": ["norm[123].*", "norm_out.*"],
}
"""The learning rates of a full fine-tune, each with its layers."""


def translate_layers(translation: Translation) -> None:
    """Translate the network's method, and the regular expressions that choose its layers and their ranks."""
    ours = translation.ours
    ours["method"] = translation.get("network_module", _METHODS, "networks.lora_anima")
    if ours["method"] == "lokr" and translation.read("network_args.factor") > 0:
        translation.copy("network_args.factor")
    excluded = [_ALWAYS_EXCLUDED, *_expressions(translation, "network_args.exclude_patterns")]
    included = _expressions(translation, "network_args.include_patterns")
    own_rank = _by_expression(translation, "network_args.network_reg_dims", int, ours["lora.rank"])

    def rank_of(name: str) -> int:
        is_excluded = any(expression.fullmatch(name) for expression in excluded)
        is_included = any(expression.fullmatch(name) for expression in included)
        return 0 if is_excluded and not is_included else own_rank(name)

    adapted = {name: theirs for name, theirs in _NAMES.items() if by_pattern({name: theirs}, rank_of, 0)}
    if not adapted:
        translation.refuse("network_args.exclude_patterns", "it leaves out every layer")
    ours["lora.targets"] = [pattern_of(name) for name in adapted]
    ours["lora.ranks"] = by_pattern(adapted, rank_of, ours["lora.rank"])


def translate_layer_rates(translation: Translation) -> None:
    """Translate `network_reg_lrs`, once the run's own rate is known."""
    ours = translation.ours
    rate_of = _by_expression(translation, "network_args.network_reg_lrs", float, ours["lr"])
    adapted = {name: theirs for name, theirs in _NAMES.items() if pattern_of(name) in ours["lora.targets"]}
    ours["lora.lrs"] = by_pattern(adapted, rate_of, ours["lr"])


def refuse_text_encoder(translation: Translation) -> None:
    """Refuse a network that also adapts Qwen3. The script never does so while it caches the captions' encodings."""
    if not any(map(translation.peek, ("cache_text_encoder_outputs", "cache_text_encoder_outputs_to_disk"))):
        key = "text_encoder_lr" if translation.peek("text_encoder_lr") else "network_train_unet_only"
        translation.refuse(key, "diffloom does not train Anima's text encoder, as with network_train_unet_only")


def translate_fine_tune(translation: Translation) -> None:
    """Translate the learning rates of a full fine-tune."""
    rates = {
        pattern: rate
        for key, patterns in _GROUP_RATES.items()
        if (rate := translation.get(key, float)) is not None
        for pattern in patterns
    }
    translation.ours["lora.lrs"] = rates or None
    if 0 in rates.values():
        translation.notes.append("Layers with a learning rate of 0 stay as they are, but count when clipping.")
    if translation.get("llm_adapter_lr", float) != 0:
        translation.refuse("llm_adapter_lr", "diffloom does not train the LLM adapter, as if that were 0")


def _compiled(translation: Translation, key: str, expression: object) -> re.Pattern[str]:
    try:
        return re.compile(str(expression))
    except (re.error, RecursionError, OverflowError):
        translation.refuse(key, f"{str(expression)[:60]!r} is not a regular expression")
        return re.compile("")


def _expressions(translation: Translation, key: str) -> list[re.Pattern[str]]:
    """Parse an option that is a Python list of regular expressions, or one of them."""
    text = translation.get(key, str, "[]")
    try:
        # The quotes of a single expression went when `network_args` was split.
        listed = ast.literal_eval(text) if text.lstrip().startswith("[") else [text]
    except (ValueError, SyntaxError, RecursionError):
        listed = None
    if not isinstance(listed, list):
        translation.refuse(key, "diffloom takes a list such as ['.*mlp.*']")
        return []
    return [_compiled(translation, key, expression) for expression in listed]


def _by_expression(translation: Translation, key: str, kind: type[Number], default: Number) -> Callable[[str], Number]:
    """Parse an option such as `.*mlp.*=4,.*attn.*=8` into a function of a layer's name. The first match counts."""
    values: dict[re.Pattern[str], Number] = {}
    for pair in filter(str.strip, translation.get(key, str, "").split(",")):
        expression, _, value = pair.partition("=")
        try:
            values[_compiled(translation, key, expression.strip())] = kind(value)
        except ValueError:
            translation.refuse(key, f"{pair[:60]!r} is not of the form expression=number")
    return lambda name: next((value for expression, value in values.items() if expression.fullmatch(name)), default)
