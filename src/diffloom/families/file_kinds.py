"""Identifying a single file from its keys: what kind of network it holds, and which model it belongs to."""

from pathlib import Path

import torch

from diffloom.errors import InputError, Message
from diffloom.families import FAMILIES, sd2_files
from diffloom.families.shared.files import has_key
from diffloom.io.logs import log
from diffloom.layers.adapters import KEY
from diffloom.loras.experts import identifying_name
from diffloom.spec import LooseFile, Shapes

_CHECKPOINT = Message("a checkpoint, to give as MODEL")
_KINDS_BY_KEY = {
    r"controlnet_|control_(model|layers)_|input_hint_block": Message("a ControlNet"),
    r"^(emb_params|clip_l|clip_g|string_to_param_.*|<.*>)$": Message("a textual inversion, for $embedding"),
    r"diffusion_model_|^(double|input|down|transformer)_blocks_|_refiner|txtfusion": _CHECKPOINT,
    r"decoder_conv(_in|1)": Message("an autoencoder, for $vae"),
    r"encoder_(block|layers)_|enc_blk_|embed_tokens|token_embd": Message("a text encoder, for $part"),
}
"""The kinds of file other than LoRAs, by a pattern of their keys with underscores for dots. The first match applies."""


def _is_adapter(shapes: Shapes) -> bool:
    return sum(bool(KEY.fullmatch(key)) for key in shapes) > len(shapes) / 2


def describe_file(shapes: Shapes) -> Message | None:
    """Say what a file seems to hold, such as "a ControlNet", for an error message. Return None if it is unknown."""
    flat = {key.replace(".", "_"): shape for key, shape in shapes.items()}
    if not _is_adapter(shapes):
        return next((kind for pattern, kind in _KINDS_BY_KEY.items() if has_key(pattern, flat)), None)
    # FLUX.1 would also claim the LoRAs of the newer families, so those are asked first.
    title = next((family.title for family in reversed(FAMILIES.values()) if family.adapters.recognises(flat)), None)
    return Message("a LoRA for {title}", title=title) if title else Message("a LoRA")


def base_of(path: Path, given: str | None) -> str:
    """Return the Hub id of the model whose configs suit a single-file checkpoint, unless the user has `given` one.

    A file that is not a checkpoint, such as a LoRA or a VAE, is refused.
    """
    from diffusers.loaders.single_file_utils import fetch_diffusers_config

    file = LooseFile(path)
    shapes = file.shapes
    kind = describe_file(shapes)
    if _is_adapter(shapes):
        raise InputError.about(
            "{path} is {kind}, and not a model; give it as $lora, with the model that it was made for",
            path=path,
            kind=kind,
        )
    if kind and kind is not _CHECKPOINT:
        raise InputError.about(
            "{path} is {kind}, and not a model; give a checkpoint, a diffusers folder or a Hub id as the model",
            path=path,
            kind=kind,
        )
    if given:
        return given
    name = identifying_name(path)
    if base := next(filter(None, (family.base_of(shapes, name) for family in FAMILIES.values())), None):
        log.info("%s is read as %s; if it is another version, name that with --base", name, base)
        return base
    keys = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    if not any(key.startswith("model.diffusion_model.") for key in keys):
        keys |= {f"model.diffusion_model.{key}": tensor for key, tensor in keys.items()}
    base = fetch_diffusers_config(keys)["pretrained_model_name_or_path"]
    # diffusers recognises SDXL by its second text encoder, which a file with only the UNet lacks.
    if "model.diffusion_model.label_emb.0.0.weight" in keys and "xl" not in base and "playground" not in base:
        return "stabilityai/stable-diffusion-xl-base-1.0"
    return sd2_files.base_of(file, base)
