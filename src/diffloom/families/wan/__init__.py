"""The Wan family: 2.1 and 2.2, which generate video from text, from a first frame, or between two frames."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from PIL.Image import Image
from torch import Tensor

from diffloom import spec
from diffloom.errors import InputError
from diffloom.families.shared import seeded
from diffloom.families.shared.files import has_key
from diffloom.families.shared.joint import replace_class
from diffloom.families.shared.qwen_autoencoder import TINY_STATISTICS
from diffloom.families.wan import autoencoder, names, transformer
from diffloom.families.wan.transformer import TEXT_TOKENS
from diffloom.optimize.activations import InPlaceGELU
from diffloom.spec import Condition, Config, Inputs, Network, Pipeline, Sampling, Source, Tasks, Tokenizer
from diffloom.spec.parts.encoders import tokenize
from diffloom.weights.original_layout import prefixed_places

NATIVE_CLIP = "_native_clip"
"""The key in `model_index.json` for a model's own side, frames and fps. Wan's configs do not state them."""
_IMAGE_TOKENS = 257
_CONVERTED_SHIFT = 3
"""Wan 2.1's shift, which diffusers' folders of the A14B models have wrongly kept."""


def _encode(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    """Encode captions without their padding, whose states the pipeline replaces with zeros."""
    from diffusers.pipelines.wan.pipeline_wan import prompt_clean

    tokens = tokenize(tokenizer, list(map(prompt_clean, captions)), TEXT_TOKENS, network.device)
    length = int(tokens.attention_mask.sum(1).max())
    mask = tokens.attention_mask[:, :length]
    return {"states": network(tokens.input_ids[:, :length], mask).last_hidden_state * mask[..., None]}


def _padded(states: Tensor) -> Tensor:
    """Pad the text's states with zeros to the length that the transformer takes."""
    return F.pad(states, (0, 0, 0, TEXT_TOKENS - states.shape[1]))


def _encode_image(network: Network, processor: Any, image: Image) -> Condition:
    """Encode the first frame with CLIP's vision model, as Wan 2.1's image-to-video pipeline does."""
    pixels = processor(images=image, return_tensors="pt").pixel_values.to(network.device)
    return {"picture": network(pixels, output_hidden_states=True).hidden_states[-2]}


def _predict(denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
    return denoiser(
        hidden_states=torch.cat([noisy, condition["first_frame"]], 1) if "first_frame" in condition else noisy,
        timestep=time * 1000,
        encoder_hidden_states=_padded(condition["states"]),
        encoder_hidden_states_image=condition.get("picture"),
    ).sample


def _blank_call(config: Any, batch_size: int, frames: int, height: int, width: int) -> Inputs:
    is_5b = config.in_channels == 48  # Only that model has a timestep for each token, which its config does not say.
    time_shape = (batch_size, frames * height * width // 4) if is_5b else (batch_size,)
    images = batch_size * (2 if config.pos_embed_seq_len else 1)
    tokens = config.pos_embed_seq_len // 2 if config.pos_embed_seq_len else _IMAGE_TOKENS
    return {
        "hidden_states": torch.zeros(batch_size, config.in_channels, frames, height, width),
        "timestep": torch.zeros(time_shape),
        "encoder_hidden_states": torch.zeros(batch_size, TEXT_TOKENS, config.text_dim),
        "encoder_hidden_states_image": torch.zeros(images, tokens, config.image_dim) if config.image_dim else None,
    }


def _native_video(index: Config) -> dict[str, Any]:
    """Return the size, length and frame rate at which a model was trained, as arguments of `LatentSpace`."""
    if own := index.get(NATIVE_CLIP):
        size = own["side"], own["side"]
        return {"native_side": own["side"], "native_size": size, "native_frames": own["frames"], "fps": own["fps"]}
    if index.get("expand_timesteps"):  # The 5B model.
        return {"native_side": 960, "native_size": (1280, 704), "native_frames": 121, "fps": 24}
    return {"native_side": 640, "native_size": (832, 480), "native_frames": 81, "fps": 16}


def _latent_space(source: Source) -> spec.LatentSpace:
    vae = source.config_of("vae")
    config = source.config_of("transformer")
    stride = vae["scale_factor_spatial"] * config["patch_size"][-1]
    return spec.LatentSpace(
        channels=config["out_channels"] or config["in_channels"],
        factor=vae["scale_factor_spatial"],
        stride=stride,
        multiple=stride,
        temporal_factor=vae["scale_factor_temporal"],
        **_native_video(source.index),
    )


def _needs_first_frame(source: Source) -> bool:
    """Return whether the model is an image-to-video one, which takes more channels than it predicts."""
    config = source.known_config_of("transformer")
    return bool(config and config["in_channels"] > (config["out_channels"] or config["in_channels"]))


def _narrow_tasks(source: Source, tasks: Tasks) -> Tasks:
    """Offer text-to-video or image-to-video, whichever the model was trained for. The 5B model does both."""
    if source.index.get("expand_timesteps"):
        return tasks
    task = "animate" if _needs_first_frame(source) else "text"
    return {task: tasks[task]}


def _has_experts(source: Source) -> bool:
    """Return whether the model has two denoisers, one for high and one for low noise, as Wan 2.2 A14B does."""
    return source.index.get("boundary_ratio") is not None


def _authors_shift(source: Source) -> float | None:
    """Return the flow shift that Wan's authors use for a 2.2 A14B model, if its scheduler still has Wan 2.1's."""
    if not _has_experts(source) or source.config_of("scheduler").get("flow_shift") != _CONVERTED_SHIFT:
        return None
    return 5.0 if _needs_first_frame(source) else 12.0


def _defaults(source: Source) -> Mapping[str, Any]:
    """Return a Wan model's default settings: its number of frames, and for A14B its authors' steps and guidance."""
    defaults: dict[str, Any] = {"frames": _native_video(source.index)["native_frames"]}
    if _has_experts(source):
        defaults |= {"steps": 40, "guidance": 3.5 if _needs_first_frame(source) else 4.0}
    return defaults


def _adjust(source: Source, sampling: Sampling) -> Sampling:
    """Refuse a `last_image` or `guidance_2` that the model cannot use, or a missing `last_image` that it needs.

    For A14B's text-to-video at its default guidance, `guidance_2` defaults to the value that Wan's authors use.
    """
    config = source.config_of("transformer")
    needs_last_frame = bool(config["pos_embed_seq_len"])
    if sampling.has_last_frame and (
        source.index.get("expand_timesteps") or (config["image_dim"] and not needs_last_frame)
    ):
        raise InputError.about(
            "{model} cannot end a video on a given frame; leave out $last_image", model=source.choice.name
        )
    if needs_last_frame and sampling.has_last_frame is False:
        raise InputError.about(
            "{model} generates a video between two frames; add $last_image", model=source.choice.name
        )
    if sampling.guidance_2 is not None and not _has_experts(source):
        raise InputError.about("{model} has only one denoiser; leave out $guidance_2", model=source.choice.name)
    if (sampling.guidance_2 or 1) > 1 and sampling.guidance <= 1:
        raise InputError.about(
            "$guidance_2 has an effect only if $guidance is above 1; raise $guidance, or leave out $guidance_2"
        )
    uses_authors_guidance = _has_experts(source) and sampling.task == "text" and sampling.guidance == 4
    return replace(sampling, guidance_2=3.0) if uses_authors_guidance and sampling.guidance_2 is None else sampling


def _amplified(network: Any, pattern: str, factor: float) -> Any:
    """Scale up the weights that match a pattern. A fresh network barely passes on its input, which hides errors."""
    for name, parameter in network.named_parameters():
        parameter.data *= factor if re.fullmatch(rf"({pattern})\.weight", name) else 1
    return network


def tiny_transformer(**changes: object) -> Any:
    """Build a tiny Wan transformer with random weights, with these changes to its config."""
    channels = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16}
    sizes = {"attention_head_dim": 12, "ffn_dim": 37, "num_layers": 3}
    network = seeded.transformer(diffusers.WanTransformer3DModel, **channels | sizes | changes)
    return _amplified(network, r".*text_embedder.*|.*attn1\.to_(v|out\.0)", 3)


def tiny_autoencoder(**changes: object) -> Any:
    """Build a tiny Wan autoencoder with random weights, with these changes to its config."""
    sizes = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    return _amplified(
        diffusers.AutoencoderKLWan(**TINY_STATISTICS | sizes | changes), r".*(resample\.1|time_conv|conv_in)", 2
    )


def _tiny_pipeline() -> Pipeline:
    return diffusers.WanPipeline(
        transformer=tiny_transformer(),
        vae=tiny_autoencoder(),
        text_encoder=seeded.t5(transformers.UMT5EncoderModel),
        tokenizer=seeded.t5_tokenizer(),
        scheduler=diffusers.UniPCMultistepScheduler(
            flow_shift=3.0, use_flow_sigmas=True, prediction_type="flow_prediction"
        ),
    )


_expert = functools.partial(
    spec.transformer_denoiser,
    diffusers.WanTransformer3DModel,
    branches="calls",
    predict=_predict,
    blank_call=_blank_call,
    lora_targets=("to_q", "to_k", "to_v", "to_out.0", "blocks.*.ffn.net.0.proj", "blocks.*.ffn.net.2"),
    original_names=names.TRANSFORMER.original_names,
    places=names.TRANSFORMER.places,
    tune=lambda denoiser, index: replace_class(denoiser, WanTransformerBlock, transformer.LeanBlock),
    set_attention=transformer.set_attention,
    fused_blocks={transformer.LeanBlock: transformer.fused_block},
)
SPEC = spec.ModelSpec(
    title="Wan",
    components=(
        _expert(name="transformer", noise_levels=lambda index: (index.get("boundary_ratio") or 0, 1)),
        _expert(name="transformer_2", noise_levels=lambda index: (0, index["boundary_ratio"])),
        spec.t5_encoder(
            names.TEXT_PREFIXES,
            encode=_encode,
            file_keys=names.TEXT_KEYS,
            places=names.text_places,
            most_tokens=TEXT_TOKENS,
        ),
        spec.ImageEncoderSpec(
            name="image_encoder",
            processor="image_processor",
            encode=_encode_image,
            checkpoint_prefixes=("clip_vision.",),
            file_keys=r"vision_model\.",
            places=functools.partial(prefixed_places, (), {}),
        ),
        autoencoder.SPEC,
    ),
    pipelines=spec.PipelineSpec(
        classes={"": {"text": "WanPipeline", "animate": "WanImageToVideoPipeline"}},
        narrow_tasks=_narrow_tasks,
        call_names=spec.CALL_NAMES | {"frames": "num_frames", "guidance_2": "guidance_scale_2"},
        embeds=lambda condition: {"prompt_embeds": _padded(condition["states"])},
        defaults=_defaults,
        adjust=_adjust,
        unbatched_tasks=("animate",),
    ),
    adapters=spec.AdapterSpec(
        recognises=functools.partial(has_key, r"(?<!transformer_)blocks_\d+_((self|cross)_attn_[qkvo]_|ffn_(0|net))"),
        # The image-to-video models have these layers, and more channels in their patch embedding.
        extra_layers=r"_[kv]_img$|img_emb_|add_[kv]_proj|norm_added_k|image_embedder|patch_embedding$",
        kohya_header=lambda source: {"ss_network_module": "networks.lora_wan"},
        architecture=lambda source: (
            "wan2.2" if _has_experts(source) or source.index.get("expand_timesteps") else "wan2.1"
        ),
    ),
    latent_space=_latent_space,
    flow=spec.Flow(authors_shift=_authors_shift),
    base_of=names.base_of,
    why_no_onnx="it generates video",
    tuned_layers={torch.nn.GELU: InPlaceGELU, **autoencoder.TUNED_ON_A_CPU},
    tiny_pipeline=_tiny_pipeline,
)
