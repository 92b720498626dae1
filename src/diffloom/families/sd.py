"""Stable Diffusion 1.x and 2.x."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import diffusers
import transformers
from torch import Tensor

from diffloom.families import seeded
from diffloom.families.base import Condition
from diffloom.families.encoders import FIRST_PREFIXES, clip_encoder, posterior, run_clip, skip_clip_layers
from diffloom.families.unet import SCHEDULE, UNetFamily, context_width, is_unet_adapter, pipelines_named, tiny_unet
from diffloom.weights.source import Source


def _encode(network: Any, tokenizer: Any, captions: Sequence[str], index: Mapping[str, Any]) -> Condition:
    masked = getattr(network.config, "use_attention_mask", False)
    return {"states": run_clip(network, tokenizer, captions, masked=masked).last_hidden_state}


def _states(network: Any, tokens: Tensor) -> Condition:
    return {"states": network(tokens).last_hidden_state}


class StableDiffusion(UNetFamily):
    title = "Stable Diffusion"
    pipelines: ClassVar = pipelines_named("StableDiffusion")
    text_encoders = (
        clip_encoder(
            "text_encoder",
            "tokenizer",
            _encode,
            ("lora_te_", *FIRST_PREFIXES),
            from_tokens=_states,
            joins_chunks=True,
            skip_layers=functools.partial(skip_clip_layers, is_normalised=True),
            embedding_keys=("emb_params", "string_to_param.*"),
        ),
    )
    checkers = ("safety_checker",)
    without_checkers: ClassVar = {"requires_safety_checker": False}
    # diffusers' copy of SD 2's text encoder lacks the last layer, which that model never reads.
    adapter_extras = rf"{UNetFamily.adapter_extras}|encoder_layers_23_"
    kohya_uses_original_names = False

    def architecture(self, source: Source) -> str:
        if source.config_of("unet")["cross_attention_dim"] != 1024:
            return "stable-diffusion-v1"
        is_v = source.config_of("scheduler").get("prediction_type") == "v_prediction"
        return "stable-diffusion-v2-" + ("768-v" if is_v else "512")

    def kohya_header(self, source: Source) -> dict[str, str]:
        version = {"v1": "sd_v1", "512": "sd_v2", "v": "sd_v2_v"}[self.architecture(source).rpartition("-")[2]]
        return {"ss_base_model_version": version, "ss_v2": str(version != "sd_v1")}

    def recognises_adapter(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        return is_unet_adapter(shapes) and context_width(shapes) in (768, 1024)

    def encode_image(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return posterior(vae, pixels, 0.0, vae.config.scaling_factor)

    def pipeline_embeds(self, condition: Condition) -> Condition:
        return {"prompt_embeds": condition["states"]}

    def predict(self, denoiser: Any, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
        return denoiser(noisy, time, encoder_hidden_states=condition["states"]).sample

    def tiny_pipeline(self) -> Any:
        return diffusers.StableDiffusionPipeline(
            unet=tiny_unet(
                down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
                up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
                cross_attention_dim=16,
            ),
            vae=seeded.vae(),
            text_encoder=seeded.clip(transformers.CLIPTextModel, 16),
            tokenizer=seeded.clip_tokenizer(),
            scheduler=diffusers.DDIMScheduler(**SCHEDULE, clip_sample=False, set_alpha_to_one=False),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        )
