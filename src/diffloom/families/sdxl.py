"""The Stable Diffusion XL family."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor

from diffloom import spec
from diffloom.families.shared import seeded, unet
from diffloom.families.shared.files import has_key
from diffloom.runtime.wrapping import wrap_present
from diffloom.spec import Condition, Config, Network, Pipeline, Shapes, Tokenizer
from diffloom.spec.parts.autoencoders import posterior
from diffloom.spec.parts.encoders import FIRST_PREFIXES, SECOND_PREFIXES, clip_encoder, skip_clip_layers, tokenize


def _run_first_clip(network: Network, tokens: Tensor) -> Condition:
    return {"states": network(tokens, output_hidden_states=True).hidden_states[-2]}


def _run_second_clip(network: Network, tokens: Tensor) -> Condition:
    output = network(tokens, output_hidden_states=True)
    return {"states_2": output.hidden_states[-2], "pooled": output.text_embeds}


def _encode(
    from_tokens: Any, network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config
) -> Condition:
    """Encode captions with one of SDXL's CLIPs. An empty caption gives zeros, as the unconditional branch gets."""
    tokens = tokenize(tokenizer, captions, tokenizer.model_max_length, network.device)
    condition = from_tokens(network, tokens.input_ids)
    if not index.get("force_zeros_for_empty_prompt", True):
        return condition
    has_text = torch.tensor([bool(caption) for caption in captions])
    return {name: value * has_text.to(value).view(-1, *[1] * (value.ndim - 1)) for name, value in condition.items()}


def _encoder(suffix: str, from_tokens: object, prefixes: tuple[str, ...], embedding_key: str) -> spec.TextEncoderSpec:
    return clip_encoder(
        prefixes,
        name=f"text_encoder{suffix}",
        tokenizer=f"tokenizer{suffix}",
        encode=functools.partial(_encode, from_tokens),
        from_tokens=from_tokens,
        joins_chunks=True,
        skip_layers=functools.partial(skip_clip_layers, is_normalised=False),
        usual_layer=2,
        embedding_keys=(embedding_key,),
    )


def _without_upcasting(pipeline: Pipeline, method: Any, /, *args: object, **kwargs: object) -> Any:
    """Run a pipeline's method with the autoencoder's `force_upcast` off.

    To encode an image, the pipeline would cast the autoencoder to fp32, and then leave it in the latents' dtype.
    """
    if pipeline.vae is None or not pipeline.vae.config.get("force_upcast"):
        return method(*args, **kwargs)
    pipeline.vae.register_to_config(force_upcast=False)
    try:
        return method(*args, **kwargs)
    finally:
        pipeline.vae.register_to_config(force_upcast=True)


def _negative_text(index: Config, negative: str | None) -> str | None:
    uses_zeros = negative is None and index.get("force_zeros_for_empty_prompt", True)
    return None if uses_zeros else negative or ""


def _tune_pipeline(pipeline: Pipeline) -> None:
    if "strength" in inspect.signature(pipeline.__call__).parameters:
        methods = "prepare_latents", "prepare_mask_latents"
        wrap_present(pipeline, methods, functools.partial(_without_upcasting, pipeline))


def _recognises_lora(shapes: Shapes) -> bool:
    """Tell SDXL's LoRAs from SD's by a second transformer block in an attention, or by the text's width."""
    is_deep = has_key("transformer_blocks_1_", shapes)
    return unet.is_unet_lora(shapes) and (is_deep or unet.lora_text_width(shapes) == 2048)


def _encode_image(vae: Network, pixels: Tensor) -> tuple[Tensor, Tensor]:
    config = vae.config
    if config.latents_mean is None or config.latents_std is None:
        return posterior(vae, pixels, 0.0, config.scaling_factor)
    mean, std = torch.tensor([config.latents_mean, config.latents_std], device=pixels.device)[..., None, None]
    return posterior(vae, pixels, mean, config.scaling_factor / std)


def _embeds(condition: Condition) -> Condition:
    states = torch.cat([condition["states"], condition["states_2"]], -1)
    return {"prompt_embeds": states, "pooled_prompt_embeds": condition["pooled"]}


def _predict(denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
    states = _embeds(condition)["prompt_embeds"]
    added = {"text_embeds": condition["pooled"], "time_ids": condition["frame"]}
    return denoiser(noisy, time, encoder_hidden_states=states, added_cond_kwargs=added).sample


def _tiny_pipeline() -> Pipeline:
    return diffusers.StableDiffusionXLPipeline(
        unet=unet.tiny_unet(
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
        scheduler=diffusers.EulerDiscreteScheduler(**unet.SCHEDULE, timestep_spacing="leading"),
    )


SPEC = spec.ModelSpec(
    title="SDXL",
    licence="CreativeML OpenRAIL++: some uses are forbidden",
    components=(
        unet.unet_denoiser(predict=_predict),
        _encoder("", _run_first_clip, FIRST_PREFIXES, "clip_l"),
        _encoder("_2", _run_second_clip, SECOND_PREFIXES, "clip_g"),
        spec.AutoencoderSpec(encode=_encode_image),
        unet.UNET_CONTROLNET,
    ),
    pipelines=unet.unet_pipelines(
        classes=unet.pipelines_named("StableDiffusionXL", "ControlNetUnion"),
        embeds=_embeds,
        negative_text=_negative_text,
        tune=_tune_pipeline,
    ),
    adapters=spec.AdapterSpec(
        recognises=_recognises_lora,
        architecture=lambda source: "stable-diffusion-xl-v1-base",
        kohya_header=lambda source: {"ss_base_model_version": "sdxl_base_v1-0", "ss_v2": "False"},
    ),
    latent_space=unet.latent_space,
    tiny_pipeline=_tiny_pipeline,
)
