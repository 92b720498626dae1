"""LTX-2's published sizes. `ltx2-full` is LTX-2.3, of 22B, and `ltx2-19b` is LTX-2.0.

The numbers are those in diffusers' `scripts/convert_ltx2_to_diffusers.py`, whose classes default to LTX-2.0's. LTX-2.5
has the sizes of 2.3. Gemma 3 12B's are those in `encoders/config.py` of Lightricks' `ltx-core`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import transformers
from diffusers.pipelines import ltx2

from diffloom.spec import Network

_TRANSFORMER_23: dict[str, Any] = dict.fromkeys(
    ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn"), True
) | {"use_prompt_embeddings": False}
_VAE_23: dict[str, Any] = {
    "block_out_channels": (256, 512, 1024, 1024),
    "decoder_block_out_channels": (256, 512, 512, 1024),
    "layers_per_block": (4, 6, 4, 2, 2),
    "decoder_layers_per_block": (4, 6, 4, 2, 2),
    "decoder_spatio_temporal_scaling": (True,) * 4,
    "decoder_inject_noise": (False,) * 5,
    "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
    "upsample_residual": (False,) * 4,
    "upsample_factor": (2, 2, 1, 2),
    "decoder_spatial_padding_mode": "zeros",
}


def _gemma(is_whole: bool) -> Network:
    text = {"hidden_size": 3840, "head_dim": 256, "sliding_window": 1024, "num_attention_heads": 16}
    text |= {"intermediate_size": 15360, "num_key_value_heads": 8, "num_hidden_layers": 48, "vocab_size": 262208}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27}
    if not is_whole:
        text |= {"intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 4096}
        vision |= {"intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 896, "patch_size": 14})
    return transformers.Gemma3ForConditionalGeneration(config)


def _connectors_23(is_whole: bool) -> Network:
    config: dict[str, Any] = {"text_proj_in_factor": 49 if is_whole else 2}
    for stream, width in (("video", 128), ("audio", 64)):
        config |= {
            f"{stream}_connector_num_attention_heads": 32,
            f"{stream}_connector_attention_head_dim": width,
            f"{stream}_connector_num_layers": 8 if is_whole else 0,
            f"{stream}_gated_attn": True,
        }
    return diffusers.LTX2TextConnectors(**config, rope_type="split", per_modality_projections=True, proj_bias=True)


def _ltx2(is_whole: bool = True, is_23: bool = True) -> dict[str, Network]:
    transformer = {"num_layers": 48 if is_whole else 2, "rope_type": "split", **(_TRANSFORMER_23 if is_23 else {})}
    vae = {"decoder_causal": False, "spatial_compression_ratio": 32, "temporal_compression_ratio": 8}
    return {
        "transformer": diffusers.LTX2VideoTransformer3DModel(**transformer),
        "vae": diffusers.AutoencoderKLLTX2Video(**vae, **(_VAE_23 if is_23 else {})),
        "audio_vae": diffusers.AutoencoderKLLTX2Audio(),
        "text_encoder": _gemma(is_whole),
        "connectors": _connectors_23(is_whole) if is_23 else diffusers.LTX2TextConnectors(rope_type="split"),
        "vocoder": ltx2.LTX2VocoderWithBWE() if is_23 else ltx2.LTX2Vocoder(),
    }


ARCHITECTURES: dict[str, Callable[[], dict[str, Network]]] = {
    "ltx2": partial(_ltx2, is_whole=False),
    "ltx2-full": _ltx2,
    "ltx2-19b": partial(_ltx2, is_23=False),
}
INDEX_CHANGES = {name: {"vocoder": ["ltx2", "LTX2VocoderWithBWE"]} for name in ("ltx2", "ltx2-full")}
