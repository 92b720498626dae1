"""Stable Diffusion XL."""

from collections.abc import Mapping, Sequence
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor

from diffloom.families import seeded
from diffloom.families.base import Condition
from diffloom.families.encoders import FIRST_PREFIXES, SECOND_PREFIXES, clip_encoder, posterior, run_clip
from diffloom.families.unet import SCHEDULE, UNetFamily, context_width, is_unet_adapter, tiny_unet


def _zero_empty(condition: Condition, captions: Sequence[str], index: Mapping[str, Any]) -> Condition:
    """The unconditional branch sees zeros, so an empty caption must too."""
    if not index.get("force_zeros_for_empty_prompt", True):
        return condition
    kept = torch.tensor([bool(caption) for caption in captions])
    return {name: value * kept.to(value).view(-1, *[1] * (value.ndim - 1)) for name, value in condition.items()}


def _encode_first(network: Any, tokenizer: Any, captions: Sequence[str], index: Mapping[str, Any]) -> Condition:
    output = run_clip(network, tokenizer, captions, output_hidden_states=True)
    return _zero_empty({"states": output.hidden_states[-2]}, captions, index)


def _encode_second(network: Any, tokenizer: Any, captions: Sequence[str], index: Mapping[str, Any]) -> Condition:
    output = run_clip(network, tokenizer, captions, output_hidden_states=True)
    return _zero_empty({"states_2": output.hidden_states[-2], "pooled": output.text_embeds}, captions, index)


class StableDiffusionXL(UNetFamily):
    title = "SDXL"
    pipeline = "StableDiffusionXLPipeline"
    text_encoders = (
        clip_encoder("text_encoder", "tokenizer", _encode_first, FIRST_PREFIXES),
        clip_encoder("text_encoder_2", "tokenizer_2", _encode_second, SECOND_PREFIXES),
    )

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
