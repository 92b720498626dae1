"""Builders for the networks of each published model. Call them under `init_empty_weights`.

A name that ends in `-full`, or in a size, is the whole model. A family's plain name fits an ordinary machine: its text
encoders have their published width but next to no weights, and a large denoiser has only a few of its blocks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import transformers

from diffloom.families.anima import published as anima
from diffloom.families.flux3 import published as flux3
from diffloom.families.ltx2 import published as ltx2
from diffloom.families.qwen_image21 import published as qwen_image21
from diffloom.spec import Config, Network

Networks = dict[str, Network]

_THIN_T5 = {"vocab_size": 128, "d_ff": 1024, "num_heads": 8, "num_layers": 1}
_T5_XXL = {"vocab_size": 32128, "d_ff": 10240, "num_heads": 64, "num_layers": 24}
_UMT5_XXL = _T5_XXL | {"vocab_size": 256384}
_WAN_22_VAE: dict[str, Any] = {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "z_dim": 48,
    "is_residual": True,
    "patch_size": 2,
    "in_channels": 12,
    "out_channels": 12,
    "scale_factor_spatial": 16,
    "latents_mean": [0] * 48,
    "latents_std": [1] * 48,
}


def _kl_autoencoder(widths: tuple[int, ...] = (128, 256, 512, 512), **config: Any) -> Network:
    return diffusers.AutoencoderKL(
        block_out_channels=widths,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
        **config,
    )


def _flux_autoencoder(**config: Any) -> Network:
    return _kl_autoencoder(
        latent_channels=16,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
        **config,
    )


def _clip(cls: Any = transformers.CLIPTextModel, width: int = 768, layers: int = 1) -> Network:
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    return cls(transformers.CLIPTextConfig(**sizes, num_attention_heads=width // 64, num_hidden_layers=layers))


def _t5(sizes: Config) -> Network:
    return transformers.T5EncoderModel(transformers.T5Config(d_model=4096, feed_forward_proj="gated-gelu", **sizes))


def _qwen_config(width: int, layers: int, is_whole: bool, **more: Any) -> dict[str, Any]:
    """Return the config of a Qwen language model. Without `is_whole`, its MLP, heads and vocabulary are tiny."""
    config = {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "head_dim": 128,
        "intermediate_size": 9728,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 151936,
        **more,
    }
    if not is_whole:
        config |= {"intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 512}
    return config


def _sd(text_layers: int = 1) -> Networks:
    return {
        "unet": diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
        "vae": _kl_autoencoder(),
        "text_encoder": _clip(layers=text_layers),
    }


def _sdxl(text_layers: tuple[int, int] = (1, 1)) -> Networks:
    return {
        "unet": diffusers.UNet2DConditionModel(
            sample_size=128,
            block_out_channels=(320, 640, 1280),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            attention_head_dim=(5, 10, 20),
            transformer_layers_per_block=(1, 2, 10),
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        ),
        "vae": _kl_autoencoder(),
        "text_encoder": _clip(layers=text_layers[0]),
        "text_encoder_2": _clip(transformers.CLIPTextModelWithProjection, 1280, text_layers[1]),
    }


def _sana(text_layers: int = 1, vocabulary: int = 4096) -> Networks:
    levels = {
        "block_types": ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3,
        "block_out_channels": (128, 256, 512, 512, 1024, 1024),
        "qkv_multiscales": ((),) * 3 + ((5,),) * 3,
    }
    return {
        "transformer": diffusers.SanaTransformer2DModel(
            num_attention_heads=36,
            num_layers=28,
            num_cross_attention_heads=16,
            cross_attention_head_dim=72,
            cross_attention_dim=1152,
            sample_size=16,
        ),
        "vae": diffusers.AutoencoderDC(
            encoder_layers_per_block=(2, 2, 2, 3, 3, 3),
            decoder_layers_per_block=(3,) * 6,
            downsample_block_type="conv",
            upsample_block_type="interpolate",
            scaling_factor=0.41407,
            **{f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in levels.items()},
        ),
        # The config's defaults are Gemma 2 2B.
        "text_encoder": transformers.Gemma2Model(
            transformers.Gemma2Config(num_hidden_layers=text_layers, vocab_size=vocabulary)
        ),
    }


def _flux(is_whole: bool = False, **vae: Any) -> Networks:
    return {
        "transformer": diffusers.FluxTransformer2DModel(
            num_layers=19 if is_whole else 2, num_single_layers=38 if is_whole else 4, guidance_embeds=True
        ),
        "vae": _flux_autoencoder(**vae),
        "text_encoder": _clip(layers=12 if is_whole else 1),
        "text_encoder_2": _t5(_T5_XXL if is_whole else _THIN_T5),
    }


def _z_image(is_whole: bool = False) -> Networks:
    blocks = {} if is_whole else {"n_layers": 3, "n_refiner_layers": 1}
    return {
        "transformer": diffusers.ZImageTransformer2DModel(axes_lens=[1536, 512, 512], **blocks),
        "vae": _flux_autoencoder(),
        "text_encoder": transformers.Qwen3Model(transformers.Qwen3Config(**_qwen_config(2560, 36, is_whole))),
    }


def klein(heads: int = 24, double: int = 1, single: int = 4, width: int = 2560, is_whole: bool = False) -> Networks:
    """Build FLUX.2 klein's networks with these numbers of heads and blocks. `width` is the text encoder's."""
    is_4b = width == 2560
    text = _qwen_config(width, 36, is_whole, tie_word_embeddings=is_4b, intermediate_size=9728 if is_4b else 12288)
    return {
        "transformer": diffusers.Flux2Transformer2DModel(
            num_layers=double,
            num_single_layers=single,
            num_attention_heads=heads,
            joint_attention_dim=3 * width,
            guidance_embeds=False,
        ),
        "vae": diffusers.AutoencoderKLFlux2(),
        "text_encoder": transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**text)),
    }


def _qwen_image(is_whole: bool = False) -> Networks:
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24]}
    layers = 28 if is_whole else 1
    text = _qwen_config(3584, layers, is_whole, intermediate_size=18944, vocab_size=152064, rope_parameters=rope)
    text |= {"num_attention_heads": 28, "num_key_value_heads": 4}
    vision = {"depth": 32 if is_whole else 1, "hidden_size": 1280, "intermediate_size": 3420}
    return {
        "transformer": diffusers.QwenImageTransformer2DModel(num_layers=60 if is_whole else 3),
        "vae": diffusers.AutoencoderKLQwenImage(),
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(
            transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
        ),
    }


def _krea(is_whole: bool = False) -> Networks:
    rope = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text = _qwen_config(2560, 36, is_whole, rope_parameters=rope)
    vision = {
        "depth": 24 if is_whole else 1,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "out_hidden_size": 2560,
        "deepstack_visual_indexes": [5, 11, 17] if is_whole else [],
    }
    return {
        "transformer": diffusers.Krea2Transformer2DModel(num_layers=28 if is_whole else 2),
        "vae": diffusers.AutoencoderKLQwenImage(),
        "text_encoder": transformers.Qwen3VLModel(transformers.Qwen3VLConfig(text_config=text, vision_config=vision)),
    }


def _chroma() -> Networks:
    return {
        "transformer": diffusers.ChromaTransformer2DModel(),
        "vae": _flux_autoencoder(),
        "text_encoder": _t5(_T5_XXL),
    }


def _flux2() -> Networks:
    return {
        "transformer": diffusers.Flux2Transformer2DModel(),
        "vae": diffusers.AutoencoderKLFlux2(),
        "text_encoder": transformers.Mistral3ForConditionalGeneration(
            transformers.Mistral3Config(tie_word_embeddings=False)
        ),
    }


def _wan(
    heads: int = 12,
    width: int = 8960,
    blocks: int = 30,
    text: Config = _UMT5_XXL,
    in_channels: int = 16,
    out_channels: int = 16,
    experts: int = 1,
    vae: Config | None = None,
) -> Networks:
    sizes = {
        "num_attention_heads": heads,
        "ffn_dim": width,
        "num_layers": blocks,
        "in_channels": in_channels,
        "out_channels": out_channels,
    }
    return {
        **{name: diffusers.WanTransformer3DModel(**sizes) for name in ("transformer", "transformer_2")[:experts]},
        "vae": diffusers.AutoencoderKLWan(**vae or {}),
        "text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(d_model=4096, **text)),
    }


ARCHITECTURES: dict[str, Callable[[], Networks]] = {
    "sd": _sd,
    "sd-full": partial(_sd, text_layers=12),
    "sdxl": _sdxl,
    "sdxl-full": partial(_sdxl, text_layers=(12, 32)),
    "sana": _sana,
    "sana-full": partial(_sana, text_layers=26, vocabulary=256000),
    "flux": _flux,
    "flux-thin-vae": partial(_flux, widths=(8,) * 4, norm_num_groups=4, mid_block_add_attention=False),
    "flux-full": partial(_flux, is_whole=True),
    "zimage": _z_image,
    "zimage-full": partial(_z_image, is_whole=True),
    "klein": klein,
    "klein-full": partial(klein, heads=24, double=5, single=20, width=2560, is_whole=True),
    "klein-9b": partial(klein, heads=32, double=8, single=24, width=4096, is_whole=True),
    "qwen": _qwen_image,
    "qwen-full": partial(_qwen_image, is_whole=True),
    "krea": _krea,
    "krea-full": partial(_krea, is_whole=True),
    "chroma-full": _chroma,
    "flux2-full": _flux2,
    "wan": partial(_wan, blocks=2, text=_THIN_T5),
    "wan-full": _wan,
    "wan-5b": partial(_wan, heads=24, width=14336, in_channels=48, out_channels=48, vae=_WAN_22_VAE),
    "wan-a14b": partial(_wan, heads=40, width=13824, blocks=40, experts=2),
    "wan-i2v-a14b": partial(_wan, heads=40, width=13824, blocks=40, in_channels=36, experts=2),
    **qwen_image21.ARCHITECTURES,
    **flux3.ARCHITECTURES,
    **anima.ARCHITECTURES,
    **ltx2.ARCHITECTURES,
}
"""The function that builds each architecture's networks. Each name starts with that of its family."""

_SECOND_EXPERT: dict[str, Any] = {"transformer_2": ["diffusers", "WanTransformer3DModel"]}
INDEX_CHANGES: dict[str, dict[str, Any]] = {
    "wan-5b": {"expand_timesteps": True},
    "wan-a14b": _SECOND_EXPERT | {"boundary_ratio": 0.875},
    "wan-i2v-a14b": _SECOND_EXPERT | {"boundary_ratio": 0.9, "_class_name": "WanImageToVideoPipeline"},
    **flux3.INDEX_CHANGES,
    **ltx2.INDEX_CHANGES,
}
"""The entries in which an architecture's `model_index.json` differs from that of its family's tiny pipeline."""
