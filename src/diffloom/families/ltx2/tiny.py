"""LTX-2's networks at a tiny size with random weights, in the layout of LTX-2.3."""

from typing import Any

import diffusers
import torch
import transformers
from diffusers.pipelines import ltx2

from diffloom.families.shared import seeded
from diffloom.spec import Pipeline

_HEADS = 3
_TEXT_WIDTH = 12
_TEXT_LAYERS = 2


def transformer(**changes: object) -> Any:
    """Build a tiny transformer, with these changes to its config."""
    features = "gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn"
    config: dict[str, Any] = dict.fromkeys(features, True) | {
        "in_channels": 4,
        "out_channels": 4,
        "num_attention_heads": _HEADS,
        "attention_head_dim": 8,
        "cross_attention_dim": 8 * _HEADS,
        "vae_scale_factors": (8, 8, 8),
        "base_height": 128,
        "base_width": 128,
        "audio_in_channels": 8,
        "audio_out_channels": 8,
        "audio_num_attention_heads": _HEADS,
        "audio_attention_head_dim": 4,
        "audio_cross_attention_dim": 4 * _HEADS,
        "num_layers": 3,
        "caption_channels": _TEXT_WIDTH,
        "rope_type": "split",
        "use_prompt_embeddings": False,
    }
    return diffusers.LTX2VideoTransformer3DModel(**config | changes)


def connectors(**changes: object) -> Any:
    """Build tiny connectors, with these changes to their config."""
    config: dict[str, Any] = {
        "caption_channels": _TEXT_WIDTH,
        "text_proj_in_factor": _TEXT_LAYERS + 1,
        "per_modality_projections": True,
        "rope_type": "split",
    }
    for stream, width in (("video", 8 * _HEADS), ("audio", 4 * _HEADS)):
        config |= {
            f"{stream}_hidden_dim": width,
            f"{stream}_connector_num_attention_heads": 1,
            f"{stream}_connector_attention_head_dim": width,
            f"{stream}_connector_num_layers": 1,
            f"{stream}_connector_num_learnable_registers": 4,
        }
    network = diffusers.LTX2TextConnectors(**config | changes)
    for half in (network.video_connector, network.audio_connector):
        half.learnable_registers.data /= 100  # A thousand of them would drown out a short prompt.
    return network


def autoencoder(**changes: object) -> Any:
    """Build a tiny video autoencoder that downsamples every axis by 8, with these changes to its config."""
    config: dict[str, Any] = {
        "latent_channels": 4,
        "block_out_channels": (8, 16, 32),
        "decoder_block_out_channels": (8, 16, 32),
        "down_block_types": ("LTX2VideoDownBlock3D",) * 3,
        "downsample_type": ("spatiotemporal",) * 3,
        "spatio_temporal_scaling": (True,) * 3,
        "layers_per_block": (1,) * 4,
        "decoder_layers_per_block": (1,) * 4,
        "decoder_causal": False,
        "patch_size": 1,
    }
    return _with_statistics(diffusers.AutoencoderKLLTX2Video(**config | changes))


def _with_statistics(vae: Any) -> Any:
    vae.latents_mean += 0.2 * torch.randn_like(vae.latents_mean)
    vae.latents_std += 0.5 * torch.rand_like(vae.latents_std)
    return vae


def _gemma(vocabulary: int) -> Any:
    sizes = {"hidden_size": _TEXT_WIDTH, "intermediate_size": 37, "num_attention_heads": 4}
    text = {**sizes, "num_key_value_heads": 2, "head_dim": 4, "num_hidden_layers": _TEXT_LAYERS}
    vision = {**sizes, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text | {"vocab_size": vocabulary}, vision_config=vision, mm_tokens_per_image=4
    )
    return transformers.Gemma3ForConditionalGeneration(config)


def pipeline() -> Pipeline:
    tokenizer = seeded.gemma_tokenizer()
    audio_vae = diffusers.AutoencoderKLLTX2Audio(
        base_channels=8, ch_mult=(1, 1, 1), num_res_blocks=1, latent_channels=2, mel_bins=16
    )
    return diffusers.LTX2Pipeline(
        transformer=transformer(),
        vae=autoencoder(),
        audio_vae=_with_statistics(audio_vae),
        text_encoder=_gemma(len(tokenizer)),
        tokenizer=tokenizer,
        connectors=connectors(),
        vocoder=ltx2.LTX2Vocoder(
            in_channels=32,
            hidden_channels=16,
            upsample_kernel_sizes=[16, 15],
            upsample_factors=[16, 15],
            resnet_kernel_sizes=[3],
            resnet_dilations=[[1]],
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, base_shift=0.95, max_shift=2.05, base_image_seq_len=1024, shift_terminal=0.1
        ),
    )
