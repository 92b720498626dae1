"""The names of LTX-2's layers in its original code, which ComfyUI and the trainers use, and its published models."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from diffloom.families.shared.files import has_key, last_dim
from diffloom.spec import Network, OriginalNames, Place, Shapes
from diffloom.weights.adapter_target import Piece

_WIDTH = 4096


@dataclass(frozen=True)
class Renaming:
    """How one network's names in diffusers turn into those of the original code."""

    prefixes: tuple[str, ...]
    """The prefixes that its keys can have in a file, the longest first."""
    rules: Mapping[str, str | Callable[[re.Match[str]], str]]
    """The replacement for each regular expression, which are applied in order."""

    def original(self, name: str) -> str:
        for pattern, replacement in self.rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    def places(self, network: Network, keys: Collection[str]) -> dict[str, Place]:
        """Map each parameter to its key in a single file, which may have either kind of name."""
        places: dict[str, Place] = {}
        for name in network.state_dict():
            spellings = (prefix + bare for prefix in (*self.prefixes, "") for bare in (self.original(name), name))
            if key := next((key for key in spellings if key in keys), None):
                places[name] = key, None
        return places

    def original_names(self, network: Network) -> OriginalNames:
        """Map the original name of each layer that has a weight to the diffusers layer."""
        layers = [key.removesuffix(".weight") for key, _ in network.named_parameters() if key.endswith(".weight")]
        return {self.original(layer): (Piece(layer),) for layer in layers}


_NORMS = {r"norm_([qk])\b": r"\1_norm"}
_STATISTICS = {r"latents_(mean|std)": r"per_channel_statistics.\1-of-means"}
_IN_DENOISER = "model.diffusion_model.", "diffusion_model."

TRANSFORMER = Renaming(
    _IN_DENOISER,
    {
        r"^(audio_|)proj_in": r"\1patchify_proj",
        r"^(audio_|)time_embed\b": r"\1adaln_single",
        r"^(audio_|)prompt_adaln\b": r"\1prompt_adaln_single",
        r"^av_cross_attn_(video|audio)_scale_shift": r"av_ca_\1_scale_shift_adaln_single",
        r"^av_cross_attn_(?:video|audio)_(a2v|v2a)_gate": r"av_ca_\1_gate_adaln_single",
        r"(video|audio)_a2v_cross_attn_scale_shift_table": r"scale_shift_table_a2v_ca_\1",
        **_NORMS,
    },
)
CONNECTORS = Renaming(
    (*_IN_DENOISER, "text_embedding_projection."),
    {
        r"^(video|audio)_connector": r"\1_embeddings_connector",
        r"transformer_blocks": "transformer_1d_blocks",
        r"text_proj_in": "aggregate_embed",
        **_NORMS,
    },
)
AUDIO_VAE = Renaming(("audio_vae.",), _STATISTICS)
VOCODER = Renaming(
    ("vocoder.",),
    {
        r"\bupsamplers\b": "ups",
        r"\bresnets\b": "resblocks",
        r"\bconv_in\b": "conv_pre",
        r"\bconv_out\b": "conv_post",
        r"\bact_out\b": "act_post",
        r"\bdownsample\.filter": "downsample.lowpass.filter",
    },
)
UPSAMPLER = Renaming((), {})


def _numbered(factor: int, offset: int) -> Any:
    return lambda match: f"{match[1]}.{factor * int(match[2]) + offset}.{match[3]}"


def vae_places(vae: Network, keys: Collection[str]) -> dict[str, Place]:
    """Map the video autoencoder's parameters to their keys. The original code numbers its resamplers as blocks."""
    rules = {
        r"(down_blocks)\.(\d+)\.(resnets)": _numbered(2, 0),
        r"(down_blocks)\.(\d+)\.downsamplers\.0\.(conv)": _numbered(2, 1),
        r"(up_blocks)\.(\d+)\.(resnets|time_embedder)": _numbered(2, 2),
        r"(up_blocks)\.(\d+)\.upsamplers\.0\.(conv)": _numbered(2, 1),
        r"encoder\.mid_block": f"encoder.down_blocks.{2 * len(vae.encoder.down_blocks)}",
        r"decoder\.mid_block": "decoder.up_blocks.0",
        r"decoder\.(time_embedder|scale_shift_table)": r"decoder.last_\1",
        "resnets": "res_blocks",
        **_STATISTICS,
    }
    return Renaming(("vae.",), rules).places(vae, keys)


def is_lora(shapes: Shapes) -> bool:
    """Recognise a LoRA by its layers for the sound, or else by the width of its attention."""
    width = last_dim(r"transformer_blocks_\d+_attn1_to_q_lora_(A|down)", shapes)
    return width == _WIDTH or has_key(r"transformer_blocks_\d+_(audio_attn[12]|audio_to_video_attn)_", shapes)


def base_of(shapes: Shapes, name: str) -> str | None:
    """Detect the version of LTX-2: 2.3 has dropped the caption projection, and 2.5 the biases of the video's MLPs."""
    if not has_key(r"transformer_blocks\.0\.audio_to_video_attn\.", shapes):
        return None
    if has_key(r"caption_projection\.", shapes):
        return "Lightricks/LTX-2"
    has_biases = has_key(r"transformer_blocks\.0\.ff\.net\.2\.bias", shapes)
    return "diffusers/LTX-2.3-Diffusers" if has_biases else "Lightricks/LTX-2.5-Diffusers"
