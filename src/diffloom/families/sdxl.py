"""Stable Diffusion XL."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import diffusers
import torch
import transformers
from torch import Tensor

from diffloom.families import seeded
from diffloom.families.base import Condition, TextEncoder
from diffloom.families.encoders import (
    FIRST_PREFIXES,
    SECOND_PREFIXES,
    clip_encoder,
    posterior,
    skip_clip_layers,
    tokenize,
)
from diffloom.families.unet import SCHEDULE, UNetFamily, context_width, is_unet_adapter, pipelines_named, tiny_unet
from diffloom.runtime.wrapping import wrap
from diffloom.weights.source import Source


def _first(network: Any, tokens: Tensor) -> Condition:
    return {"states": network(tokens, output_hidden_states=True).hidden_states[-2]}


def _second(network: Any, tokens: Tensor) -> Condition:
    output = network(tokens, output_hidden_states=True)
    return {"states_2": output.hidden_states[-2], "pooled": output.text_embeds}


def _encode(
    from_tokens: Any, network: Any, tokenizer: Any, captions: Sequence[str], index: Mapping[str, Any]
) -> Condition:
    """The unconditional branch sees zeros, so an empty caption must too."""
    condition = from_tokens(
        network, tokenize(tokenizer, captions, tokenizer.model_max_length, network.device).input_ids
    )
    if not index.get("force_zeros_for_empty_prompt", True):
        return condition
    kept = torch.tensor([bool(caption) for caption in captions])
    return {name: value * kept.to(value).view(-1, *[1] * (value.ndim - 1)) for name, value in condition.items()}


def _encoder(suffix: str, from_tokens: Any, prefixes: tuple[str, ...], embedding_key: str) -> TextEncoder:
    return clip_encoder(
        f"text_encoder{suffix}",
        f"tokenizer{suffix}",
        functools.partial(_encode, from_tokens),
        prefixes,
        from_tokens=from_tokens,
        joins_chunks=True,
        skip_layers=functools.partial(skip_clip_layers, is_normalised=False),
        embedding_keys=(embedding_key,),
    )


def _in_own_dtype(pipeline: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """To encode a picture, the pipeline would widen the autoencoder, and then give it the latents' dtype for good."""
    if pipeline.vae is None or not pipeline.vae.config.get("force_upcast"):
        return method(*args, **kwargs)
    pipeline.vae.register_to_config(force_upcast=False)
    try:
        return method(*args, **kwargs)
    finally:
        pipeline.vae.register_to_config(force_upcast=True)


class StableDiffusionXL(UNetFamily):
    title = "SDXL"
    pipelines: ClassVar = pipelines_named("StableDiffusionXL", "ControlNetUnion")
    text_encoders = _encoder("", _first, FIRST_PREFIXES, "clip_l"), _encoder("_2", _second, SECOND_PREFIXES, "clip_g")

    def embeds_for_negative(self, index: Mapping[str, Any], negative: str | None) -> str | None:
        return None if negative is None and index.get("force_zeros_for_empty_prompt", True) else negative or ""

    def tune_pipeline(self, pipeline: Any) -> None:
        if "strength" in inspect.signature(pipeline.__call__).parameters:
            for method in filter(functools.partial(hasattr, pipeline), ("prepare_latents", "prepare_mask_latents")):
                wrap(pipeline, method, functools.partial(_in_own_dtype, pipeline))

    def architecture(self, source: Source) -> str:
        return "stable-diffusion-xl-v1-base"

    def kohya_header(self, source: Source) -> dict[str, str]:
        return {"ss_base_model_version": "sdxl_base_v1-0", "ss_v2": "False"}

    def recognises_adapter(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        is_deep = any("transformer_blocks_1_" in key for key in shapes)
        return is_unet_adapter(shapes) and (is_deep or context_width(shapes) == 2048)

    def encode_image(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        config = vae.config
        if config.latents_mean is None or config.latents_std is None:
            return posterior(vae, pixels, 0.0, config.scaling_factor)
        mean, std = torch.tensor([config.latents_mean, config.latents_std], device=pixels.device)[..., None, None]
        return posterior(vae, pixels, mean, config.scaling_factor / std)

    def pipeline_embeds(self, condition: Condition) -> Condition:
        states = torch.cat([condition["states"], condition["states_2"]], -1)
        return {"prompt_embeds": states, "pooled_prompt_embeds": condition["pooled"]}

    def predict(self, denoiser: Any, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
        states = self.pipeline_embeds(condition)["prompt_embeds"]
        added = {"text_embeds": condition["pooled"], "time_ids": condition["frame"]}
        return denoiser(noisy, time, encoder_hidden_states=states, added_cond_kwargs=added).sample

    def tiny_pipeline(self) -> Any:
        return diffusers.StableDiffusionXLPipeline(
            unet=tiny_unet(
                down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
                up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
                cross_attention_dim=16 + 24,
                transformer_layers_per_block=(1, 2),
                use_linear_projection=True,
                addition_embed_type="text_time",
                addition_time_embed_dim=8,
                projection_class_embeddings_input_dim=6 * 8 + 24,
            ),
            vae=seeded.vae(scaling_factor=0.13025),
            text_encoder=seeded.clip(transformers.CLIPTextModel, 16),
            text_encoder_2=seeded.clip(transformers.CLIPTextModelWithProjection, 24),
            tokenizer=seeded.clip_tokenizer(),
            tokenizer_2=seeded.clip_tokenizer(),
            scheduler=diffusers.EulerDiscreteScheduler(**SCHEDULE, timestep_spacing="leading"),
        )
