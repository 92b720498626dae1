"""Hints for users who type the name of a kohya or ai-toolkit option where a diffloom setting belongs."""

from collections.abc import Collection

from diffloom.errors import Message
from diffloom.interop.trainers import ai_toolkit, kohya
from diffloom.interop.trainers.datasets.options import SIMILAR_SETTINGS
from diffloom.interop.trainers.options import OPTIONS

_SETTINGS = {
    **SIMILAR_SETTINGS,
    **{name: option.setting for name, option in OPTIONS.items()},
    # For these, the setting's name alone would mislead, since it takes another value.
    **dict.fromkeys(("fp8_base", "fp8_base_unet"), "quantize=int8"),
    **dict.fromkeys(
        ("gradient_accumulation_steps", "train.gradient_accumulation"), "batch_size, with a smaller micro_batch_size"
    ),
    "network_train_unet_only": "lora.text_encoder=false",
    "bucket_no_upscale": "data.enlarge=false",
    "enable_wildcard": "data.captions=lines",
    "random_crop": "data.crop=random",
    "network_args.block_dims": "lora.ranks",
}
"""What to write in diffloom for each option."""
_ARGUMENTS: dict[str, Message | str] = {
    "model": "MODEL",
    "dataset": "DATA",
    "output": Message("$output"),
    "vae": Message("$vae"),
}
"""The spellings of the config keys that are arguments of `train`, and not settings."""
_ADVICE = kohya.HARMLESS | {
    **dict.fromkeys(
        (*kohya.SPEED_AND_MEMORY.split(), *ai_toolkit.SPEED_AND_MEMORY.split()),
        "diffloom plans caching, speed and memory by itself; to choose yourself, set offload, quantize or dtype",
    ),
    **dict.fromkeys(("caption_extension", "caption_ext"), "leave it out, since .txt and .caption files are both read"),
    "sample_at_first": "leave it out, since samples are always generated before the first step",
    "resume": "to resume a run, give the same command again",
}


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]


def hint_for(key: str, settings: Collection[str]) -> Message | None:
    """Return what to use in diffloom for an option of kohya or ai-toolkit, or None if `key` is no such option.

    `settings` are the keys of diffloom's settings. If `key` has the same last part as one of them, it is probably a
    misplaced setting of diffloom's, and the result is None too.
    """
    name = _last_part(key)
    if key not in _SETTINGS and name in map(_last_part, settings):
        return None
    matches = [_SETTINGS[key]] if key in _SETTINGS and "." in key else []
    matches = matches or [setting for option, setting in _SETTINGS.items() if _last_part(option) == name]
    if matches:
        return Message(
            "that is kohya's or ai-toolkit's spelling: for {name} use {ours}, or give their whole config as $config",
            name=name,
            ours=Message.join(" or ", [_ARGUMENTS.get(setting, setting) for setting in dict.fromkeys(matches)]),
        )
    advice = next((text for option, text in _ADVICE.items() if _last_part(option) == name), None)
    return Message("that is an option of kohya or ai-toolkit: {advice}", advice=advice) if advice else None
