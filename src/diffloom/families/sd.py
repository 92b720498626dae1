"""The Stable Diffusion family: versions 1.x and 2.x."""

import functools
from collections.abc import Sequence

import diffusers
import transformers
from torch import Tensor

from diffloom import spec
from diffloom.families.shared import seeded, unet
from diffloom.spec import Condition, Config, Network, Pipeline, Source, Tokenizer
from diffloom.spec.parts.autoencoders import posterior
from diffloom.spec.parts.encoders import FIRST_PREFIXES, clip_encoder, embeds_named, skip_clip_layers, tokenize

_KOHYA_VERSIONS = {
    "stable-diffusion-v1": "sd_v1",
    "stable-diffusion-v2-512": "sd_v2",
    "stable-diffusion-v2-768-v": "sd_v2_v",
}


def _encode(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    tokens = tokenize(tokenizer, captions, tokenizer.model_max_length, network.device)
    mask = tokens.attention_mask if getattr(network.config, "use_attention_mask", False) else None
    return _states(network, tokens.input_ids, mask)


def _states(network: Network, tokens: Tensor, mask: Tensor | None = None) -> Condition:
    return {"states": network(tokens, attention_mask=mask).last_hidden_state}


def _architecture(source: Source) -> str:
    if source.config_of("unet")["cross_attention_dim"] != 1024:
        return "stable-diffusion-v1"
    is_v = source.config_of("scheduler").get("prediction_type") == "v_prediction"
    return "stable-diffusion-v2-" + ("768-v" if is_v else "512")


def _kohya_header(source: Source) -> dict[str, str]:
    version = _KOHYA_VERSIONS[_architecture(source)]
    return {"ss_base_model_version": version, "ss_v2": str(version != "sd_v1")}


def _predict(denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
    return denoiser(noisy, time, encoder_hidden_states=condition["states"]).sample


def _tiny_pipeline() -> Pipeline:
    return diffusers.StableDiffusionPipeline(
        unet=unet.tiny_unet(
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=16,
        ),
        vae=seeded.vae(),
        text_encoder=seeded.clip(transformers.CLIPTextModel, 16),
        tokenizer=seeded.clip_tokenizer(),
        scheduler=diffusers.DDIMScheduler(**unet.SCHEDULE, clip_sample=False, set_alpha_to_one=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


SPEC = spec.ModelSpec(
    title="Stable Diffusion",
    licence="CreativeML OpenRAIL: some uses are forbidden",
    components=(
        unet.unet_denoiser(predict=_predict),
        clip_encoder(
            ("lora_te_", *FIRST_PREFIXES),
            encode=_encode,
            from_tokens=_states,
            joins_chunks=True,
            skip_layers=functools.partial(skip_clip_layers, is_normalised=True),
            embedding_keys=("emb_params", "string_to_param.*"),
        ),
        spec.AutoencoderSpec(encode=lambda vae, pixels: posterior(vae, pixels, 0.0, vae.config.scaling_factor)),
        spec.CheckerSpec(
            name="safety_checker", verdicts="nsfw_content_detected", settings_without={"requires_safety_checker": False}
        ),
        unet.UNET_CONTROLNET,
    ),
    pipelines=unet.unet_pipelines(
        classes=unet.pipelines_named("StableDiffusion"), embeds=embeds_named(prompt_embeds="states")
    ),
    adapters=spec.AdapterSpec(
        recognises=lambda shapes: unet.is_unet_lora(shapes) and unet.lora_text_width(shapes) in (768, 1024),
        # diffusers' copy of SD 2's text encoder lacks the last layer, which that model never reads.
        extra_layers=rf"{spec.AdapterSpec.extra_layers}|encoder_layers_23_",
        kohya_uses_original_names=False,
        architecture=_architecture,
        kohya_header=_kohya_header,
    ),
    latent_space=unet.latent_space,
    tiny_pipeline=_tiny_pipeline,
)
