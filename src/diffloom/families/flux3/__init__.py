"""The FLUX.3 Klein family: the base model, and the distilled one, which also takes the time that each step ends at."""

import math
from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from diffloom.errors import InputError
from diffloom.families import klein
from diffloom.families.flux3 import files, pipeline, transformer
from diffloom.families.flux3.transformer import OPTIONS, POSITION_AXES, REFERENCES, TEXT_MASK
from diffloom.families.shared import seeded
from diffloom.families.shared.joint import (
    blank_token_call,
    pack_latents,
    positions,
    token_parallelism,
    transformer_interface,
    unpack_latents,
)
from diffloom.families.shared.language_models import count_in_chat, language_model
from diffloom.spec import (
    AdapterSpec,
    Condition,
    DenoiserSpec,
    Flow,
    Inputs,
    ModelSpec,
    Network,
    Pipeline,
    PipelineSpec,
    Sampling,
    Source,
)
from diffloom.spec.parts.attention import QKV
from diffloom.spec.parts.encoders import embeds_named
from diffloom.weights.processors import build_processor

_STATES = range(4, 33, 4)
"""The indices of the text encoder's hidden states that the denoiser gets, side by side."""
_MOST_TOKENS = 8192
_TEXT_TOKENS = 400
"""The number of text tokens that the planner assumes, since the real number depends on the prompt."""
_IMAGE_POSITION_SCALE = 0.5
_BASE = dict.fromkeys(("text", "edit"), "Flux3ModularPipeline")
_DISTILLED = dict.fromkeys(("text", "edit"), "Flux3DistilledModularPipeline")


def _is_distilled(source: Source) -> bool:
    return source.index["_class_name"] == _DISTILLED["text"]


def _adjust(source: Source, sampling: Sampling) -> Sampling:
    if _is_distilled(source) and sampling.negative:
        raise InputError.about(
            "the distilled FLUX.3 Klein cannot use a negative prompt, as it has no CFG; "
            "leave out $negative, or use the base model"
        )
    return sampling


def _image_positions(latents: Tensor, word: int) -> Tensor:
    """Return (frame, row, column, word) for each of an image's tokens. References are at the words -1, -2 and so on."""
    return F.pad(positions(0, latents) * _IMAGE_POSITION_SCALE, (0, 1), value=word)


def _predict(denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
    """Call the transformer for training. For a step that ends where it starts, the distilled one predicts the flow."""
    words = torch.arange(condition["states"].shape[1], device=time.device, dtype=torch.float32)
    further: Inputs = {}
    if (reference := condition.get("reference")) is not None:
        further |= {REFERENCES: pack_latents([reference]), "image_cond_ids": _image_positions(reference, -1)}
    if denoiser.config.flow_map:
        further["target_timestep"] = condition.get("next_time", time)
    if len(noisy) > 1:
        further[OPTIONS] = {TEXT_MASK: condition["mask"]}
    prediction = denoiser(
        hidden_states=pack_latents([noisy]),
        timestep=time,
        encoder_hidden_states=condition["states"],
        txt_ids=F.pad(words[:, None], (POSITION_AXES - 1, 0)),
        img_ids=_image_positions(noisy, 0),
        **further,
    ).sample
    return unpack_latents(prediction, *noisy.shape[2:])


def _blank_call(config: Any, batch_size: int, height: int, width: int) -> Inputs:
    time = torch.zeros(batch_size)
    times = {"timestep": time, "target_timestep": time if config.flow_map else None}
    return blank_token_call(config, batch_size, height, width, _TEXT_TOKENS, POSITION_AXES, **times)


def tiny_pipeline(*, is_distilled: bool = False) -> Pipeline:
    """Build the base or the distilled pipeline at a tiny size, without a prompt upsampler."""
    rope = {"rope_type": "default", "mrope_section": [1, 1, 0], "mrope_interleaved": True}
    text = seeded.qwen_sizes(max(_STATES) + 1, head_dim=4, rope_parameters=rope)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 24}
    vision |= {"num_position_embeddings": 4, "patch_size": 2}
    qwen = transformers.Qwen3VLConfig(
        text_config=text, vision_config={**vision, "deepstack_visual_indexes": []}, tie_word_embeddings=True
    )
    denoiser = diffusers.Flux3Transformer2DModel(
        in_channels=16,
        cond_in_channels=16,
        num_layers=2,
        num_single_layers=2,
        num_attention_heads=5,
        attention_head_dim=8,
        axes_dims_rope=(2, 2, 2, 2),
        joint_attention_dim=len(_STATES) * text["hidden_size"],
        flow_map=is_distilled,
    )
    for name, weight in denoiser.named_parameters():
        if "_modulations." in name:  # Without biases, the gates would start nearly shut.
            weight.data *= math.sqrt(10)
    tokenizer = seeded.qwen_tokenizer()
    image_processor = transformers.Qwen2VLImageProcessorPil()
    built = getattr(diffusers, (_DISTILLED if is_distilled else _BASE)["text"])()
    built.update_components(
        transformer=denoiser,
        vae=klein.SPEC.tiny_pipeline().vae,
        text_encoder=transformers.Qwen3VLForConditionalGeneration(qwen),
        tokenizer=build_processor(
            transformers.Qwen3VLProcessor, image_processor, tokenizer, chat_template=tokenizer.chat_template
        ),
    )
    pipeline.make_upsampler_optional(built)
    return built


_TEXT_ENCODER = language_model(
    lambda index: _STATES, encode=pipeline.encode_captions, reads_padding=True, count_tokens=count_in_chat
)
SPEC = ModelSpec(
    title="FLUX.3 Klein",
    components=(
        DenoiserSpec(
            name="transformer",
            interface=transformer_interface(embeddings=(REFERENCES, "target_timestep"), exact=(OPTIONS,)),
            predict=_predict,
            blank_call=_blank_call,
            blocks=transformer.blocks,
            text_in_blocks="after",  # It is the references that follow the image's tokens.
            lora_targets=(*QKV, "to_out.0"),
            original_names=files.NAMES.original_names,
            places=files.CHECKPOINT_NAMES.places,
            tune=transformer.tune,
            divide=transformer.divide,
            parallelism=token_parallelism(_TEXT_TOKENS, transformer.blocks),
            tuning=transformer.TUNING,
        ),
        replace(_TEXT_ENCODER, most_tokens=_MOST_TOKENS, hand_over=pipeline.hand_over),
        klein.SPEC.autoencoder,
    ),
    pipelines=PipelineSpec(
        classes={"": _BASE, "distilled": _DISTILLED},
        narrow_tasks=lambda source, tasks: _DISTILLED if _is_distilled(source) else tasks,
        tune=pipeline.tune,
        mend_stock=pipeline.make_upsampler_optional,
        embeds=embeds_named(prompt_embeds="states"),
        as_latents=unpack_latents,
        defaults=lambda source: {"guidance": 1.0} if _is_distilled(source) else {},
        adjust=_adjust,
        ignores_guidance=_is_distilled,
        most_references=10,
        reference_size=pipeline.single_reference_size,
    ),
    adapters=AdapterSpec(
        recognises=files.recognises_lora,
        kohya_header=lambda source: {"ss_base_model_version": "flux3"},
    ),
    latent_space=klein.SPEC.latent_space,
    flow=Flow(),
    base_of=files.base_of,
    why_no_onnx="its text's length depends on the prompt, while a graph needs a fixed length",
    licence="FLUX Kommunity License: commercial use only below US$5 million of yearly revenue",
    tiny_pipeline=tiny_pipeline,
)
