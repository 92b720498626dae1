"""Wan 2.1 and 2.2, which draw video from text, from a first frame, or between two frames."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from PIL.Image import Image
from torch import Tensor

from diffloom.errors import InputError
from diffloom.families.shared import seeded
from diffloom.families.shared.joint import TOKEN_INTERFACE, unchanged
from diffloom.families.wan import autoencoder, names, transformer
from diffloom.families.wan.transformer import TEXT_TOKENS
from diffloom.optimize.activations import InPlaceGELU
from diffloom.runtime.interface import Inputs, LatentSpace
from diffloom.runtime.stock import Config, Network, Pipeline, Shapes, Tokenizer
from diffloom.spec import (
    AdapterSpec,
    Condition,
    DenoiserSpec,
    Flow,
    ImageEncoderSpec,
    ModelSpec,
    Parallelism,
    PipelineSpec,
    Sampling,
)
from diffloom.spec.parts.attention import cross_attention_tuning
from diffloom.spec.parts.encoders import t5_encoder, tokenize
from diffloom.spec.pipelines import CALL_NAMES, Tasks
from diffloom.split.stages import Block
from diffloom.weights.original_layout import prefixed_places
from diffloom.weights.source import Source

NATIVE_CLIP = "_native_clip"
"""No config of Wan's has a size, so a model that was trained at another one can give it under this key of its index."""
_IMAGE_TOKENS = 257
_CONVERTED_SHIFT = 3
"""diffusers' folders of the A14B models have kept Wan 2.1's."""


def _encode(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    """Encode without the padding, whose states the pipeline replaces with zeros."""
    from diffusers.pipelines.wan.pipeline_wan import prompt_clean

    tokens = tokenize(tokenizer, list(map(prompt_clean, captions)), TEXT_TOKENS, network.device)
    ids, mask = (
        each[:, : int(tokens.attention_mask.sum(1).max())] for each in (tokens.input_ids, tokens.attention_mask)
    )
    return {"states": network(ids, mask).last_hidden_state * mask[..., None]}


def _padded(states: Tensor) -> Tensor:
    return F.pad(states, (0, 0, 0, TEXT_TOKENS - states.shape[1]))


def _encode_image(network: Network, processor: Any, image: Image) -> Condition:
    pixels = processor(images=image, return_tensors="pt").pixel_values.to(network.device)
    return {"picture": network(pixels, output_hidden_states=True).hidden_states[-2]}


def _predict(denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
    return denoiser(
        hidden_states=torch.cat([noisy, condition["first_frame"]], 1) if "first_frame" in condition else noisy,
        timestep=time * 1000,
        encoder_hidden_states=_padded(condition["states"]),
        encoder_hidden_states_image=condition.get("picture"),
    ).sample


def _blank_call(config: Any, rows: int, frames: int, height: int, width: int) -> Inputs:
    is_timed_by_token = config.in_channels == 48  # Only the 5B is, and only its index says so.
    images = rows * (2 if config.pos_embed_seq_len else 1)
    tokens = config.pos_embed_seq_len // 2 if config.pos_embed_seq_len else _IMAGE_TOKENS
    return {
        "hidden_states": torch.zeros(rows, config.in_channels, frames, height, width),
        "timestep": torch.zeros(rows, *[frames * height * width // 4] * is_timed_by_token),
        "encoder_hidden_states": torch.zeros(rows, TEXT_TOKENS, config.text_dim),
        "encoder_hidden_states_image": torch.zeros(images, tokens, config.image_dim) if config.image_dim else None,
    }


def _latent_space(source: Source) -> LatentSpace:
    vae, config = source.config_of("vae"), source.config_of("transformer")
    factor = vae["scale_factor_spatial"]
    stride, is_5b = factor * config["patch_size"][-1], bool(source.index.get("expand_timesteps"))
    side, size, frames, fps = (960, (1280, 704), 121, 24) if is_5b else (640, (832, 480), 81, 16)
    if own := source.index.get(NATIVE_CLIP):
        side, size, frames, fps = own["side"], (own["side"], own["side"]), own["frames"], own["fps"]
    channels = config["out_channels"] or config["in_channels"]
    return LatentSpace(channels, factor, stride, stride, side, vae["scale_factor_temporal"], frames, fps, size)


def _needs_first_frame(source: Source) -> bool:
    config = source.known_config_of("transformer")
    return bool(config and config["in_channels"] > (config["out_channels"] or config["in_channels"]))


def _narrow_tasks(source: Source, tasks: Tasks) -> Tasks:
    if source.index.get("expand_timesteps"):
        return tasks
    task = "animate" if _needs_first_frame(source) else "text"
    return {task: tasks[task]}


def _has_experts(source: Source) -> bool:
    return source.index.get("boundary_ratio") is not None


def _authors_shift(source: Source) -> float | None:
    if not _has_experts(source) or source.config_of("scheduler").get("flow_shift") != _CONVERTED_SHIFT:
        return None
    return 5.0 if _needs_first_frame(source) else 12.0


def _defaults(source: Source) -> Mapping[str, Any]:
    experts = {"steps": 40, "guidance": 3.5 if _needs_first_frame(source) else 4.0} if _has_experts(source) else {}
    return {"frames": _latent_space(source).native_frames, **experts}


def _adjust(source: Source, sampling: Sampling) -> Sampling:
    config = source.config_of("transformer")
    takes_two = bool(config["pos_embed_seq_len"])
    if sampling.has_last_frame and (source.index.get("expand_timesteps") or (config["image_dim"] and not takes_two)):
        raise InputError(f"{source.choice.name} cannot draw towards a last frame; leave out --last-image")
    if takes_two and sampling.has_last_frame is False:
        raise InputError(f"{source.choice.name} draws between two frames; add --last-image")
    if sampling.guidance_2 is not None and not _has_experts(source):
        raise InputError(f"{source.choice.name} has only one denoiser; leave out --guidance-2")
    if (sampling.guidance_2 or 1) > 1 >= sampling.guidance:
        raise InputError("--guidance-2 has an effect only if --guidance is above 1; raise that, or leave this out")
    is_authors = _has_experts(source) and sampling.task == "text" and sampling.guidance == 4
    return replace(sampling, guidance_2=3.0) if is_authors and sampling.guidance_2 is None else sampling


def _recognises_adapter(shapes: Shapes) -> bool:
    return any(re.search(r"(?<!transformer_)blocks_\d+_((self|cross)_attn_[qkvo]_|ffn_(0|net))", key) for key in shapes)


def _amplified(network: Any, pattern: str, factor: float) -> Any:
    """As they are initialised, these networks would hardly pass on their input, and so hide errors."""
    for name, parameter in network.named_parameters():
        parameter.data *= factor if re.fullmatch(rf"({pattern})\.weight", name) else 1
    return network


def tiny_transformer(**changes: object) -> Any:
    sizes = {"num_attention_heads": 5, "attention_head_dim": 12, "text_dim": 16, "freq_dim": 16, "ffn_dim": 37}
    network = diffusers.WanTransformer3DModel(
        **{"in_channels": 4, "out_channels": 4, "num_layers": 3} | sizes | changes
    )
    return _amplified(network, r".*text_embedder.*|.*attn1\.to_(v|out\.0)", 3)


def tiny_autoencoder(**changes: object) -> Any:
    statistics = {"latents_mean": [0.3, -0.2, 0.1, 0.0], "latents_std": [1.5, 0.8, 2.0, 1.0]}
    sizes = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    return _amplified(
        diffusers.AutoencoderKLWan(**statistics | sizes | changes), r".*(resample\.1|time_conv|conv_in)", 2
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
    DenoiserSpec,
    interface=TOKEN_INTERFACE(embeddings=("encoder_hidden_states_image",)),
    predict=_predict,
    blank_call=_blank_call,
    blocks=lambda denoiser: [Block(f"blocks.{index}", 1, unchanged) for index in range(len(denoiser.blocks))],
    lora_targets=("to_q", "to_k", "to_v", "to_out.0", "blocks.*.ffn.net.0.proj", "blocks.*.ffn.net.2"),
    original_names=names.of_transformer,
    places=names.transformer_places,
    tune=transformer.use_lean_blocks,
    divide=transformer.divide,
    parallelism=Parallelism(
        most_heads=lambda denoiser: denoiser.config.num_attention_heads,
        prediction_width=lambda denoiser: denoiser.config.out_channels or denoiser.config.in_channels,
        sequence_by="tokens",
        sequence_traffic=transformer.sequence_traffic,
    ),
    tuning=cross_attention_tuning(
        set_attention=transformer.set_attention,
        fused_blocks={transformer.LeanBlock: transformer.fused_block},
        dynamic_dims={},
    ),
)
SPEC = ModelSpec(
    title="Wan",
    components=(
        _expert(name="transformer", noise_levels=lambda index: (index.get("boundary_ratio") or 0, 1)),
        _expert(name="transformer_2", noise_levels=lambda index: (0, index["boundary_ratio"])),
        t5_encoder(
            names.TEXT_PREFIXES,
            encode=_encode,
            file_keys=names.TEXT_KEYS,
            places=names.text_places,
            most_tokens=TEXT_TOKENS,
        ),
        ImageEncoderSpec(
            name="image_encoder",
            processor="image_processor",
            encode=_encode_image,
            checkpoint_prefixes=("clip_vision.",),
            file_keys=r"vision_model\.",
            places=functools.partial(prefixed_places, (), {}),
        ),
        autoencoder.SPEC,
    ),
    pipelines=PipelineSpec(
        classes={"": {"text": "WanPipeline", "animate": "WanImageToVideoPipeline"}},
        narrow_tasks=_narrow_tasks,
        call_names=CALL_NAMES | {"frames": "num_frames", "guidance_2": "guidance_scale_2"},
        embeds=lambda condition: {"prompt_embeds": _padded(condition["states"])},
        defaults=_defaults,
        adjust=_adjust,
        unbatched_tasks=("animate",),
    ),
    adapters=AdapterSpec(
        recognises=_recognises_adapter,
        # The models that take a first frame have these, and more channels in their patch embedding.
        extra_layers=r"_[kv]_img$|img_emb_|add_[kv]_proj|norm_added_k|image_embedder|patch_embedding$",
        kohya_header=lambda source: {"ss_network_module": "networks.lora_wan"},
        architecture=lambda source: (
            "wan2.2" if _has_experts(source) or source.index.get("expand_timesteps") else "wan2.1"
        ),
    ),
    latent_space=_latent_space,
    flow=Flow(authors_shift=_authors_shift),
    base_of=names.base_of,
    why_no_onnx="it draws video",
    tuned_layers={torch.nn.GELU: InPlaceGELU, **autoencoder.TUNED_ON_A_CPU},
    tiny_pipeline=_tiny_pipeline,
)
