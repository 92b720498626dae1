"""The FLUX.3 Klein family: the base model, and the distilled one, which also takes the time that each step ends at."""

from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from diffloom import spec
from diffloom.errors import InputError
from diffloom.families import klein
from diffloom.families.flux3 import files, pipeline, transformer
from diffloom.families.flux3.transformer import MODULATIONS, OPTIONS, POSITION_AXES, REFERENCES, TEXT, TEXT_MASK
from diffloom.families.shared import joint, seeded
from diffloom.families.shared.language_models import count_in_chat, language_model
from diffloom.spec import Condition, Inputs, Network, Pipeline, Sampling, Source
from diffloom.spec.parts.autoencoders import pixels_per_latent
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


def _latent_space(source: Source) -> spec.LatentSpace:
    channels = source.config_of("transformer")["in_channels"] // joint.PATCH**2
    return joint.patched_latents(channels, pixels_per_latent(source))


def _image_positions(latents: Tensor, word: int) -> Tensor:
    """Return (frame, row, column, word) for each of an image's tokens. References are at the words -1, -2 and so on."""
    return F.pad(joint.positions(0, latents) * _IMAGE_POSITION_SCALE, (0, 1), value=word)


def _arguments(config: Any, noisy: Tensor, time: Tensor, condition: Condition) -> Inputs:
    """Return the transformer's arguments. The distilled one predicts the flow for a step that ends where it starts."""
    words = torch.arange(condition["states"].shape[1], device=time.device, dtype=torch.float32)
    inputs: Inputs = {
        "hidden_states": joint.pack_latents([noisy]),
        "timestep": time,
        TEXT: condition["states"],
        "txt_ids": F.pad(words[:, None], (POSITION_AXES - 1, 0)),
        "img_ids": _image_positions(noisy, 0),
    }
    if (reference := condition.get("reference")) is not None:
        inputs |= {REFERENCES: joint.pack_latents([reference]), "image_cond_ids": _image_positions(reference, -1)}
    if config.flow_map:
        inputs[transformer.TARGET_TIME] = condition.get("next_time", time)
    if "mask" in condition and len(noisy) > 1:
        inputs[OPTIONS] = {TEXT_MASK: condition["mask"]}
    return inputs


def _predict(denoiser: Network, noisy: Tensor, time: Tensor, condition: Condition) -> Tensor:
    prediction = denoiser(**_arguments(denoiser.config, noisy, time, condition)).sample
    return joint.unpack_latents(prediction, *noisy.shape[2:])


def _blank_call(config: Any, batch_size: int, height: int, width: int) -> Inputs:
    latents = torch.zeros(batch_size, config.in_channels // joint.PATCH**2, height, width)
    condition = {"states": torch.zeros(batch_size, _TEXT_TOKENS, config.joint_attention_dim)}
    return _arguments(config, latents, torch.zeros(batch_size), condition)


def tiny_pipeline(*, is_distilled: bool = False) -> Pipeline:
    """Build the base or the distilled pipeline at a tiny size, without a prompt upsampler."""
    rope = {"rope_type": "default", "mrope_section": [1, 1, 0], "mrope_interleaved": True}
    text = seeded.qwen_sizes(max(_STATES) + 1, head_dim=4, rope_parameters=rope)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 24}
    vision |= {"num_position_embeddings": 4, "patch_size": 2}
    qwen = transformers.Qwen3VLConfig(
        text_config=text, vision_config={**vision, "deepstack_visual_indexes": []}, tie_word_embeddings=True
    )
    denoiser = seeded.transformer(
        diffusers.Flux3Transformer2DModel,
        cond_in_channels=16,
        axes_dims_rope=(2, 2, 2, 2),
        joint_attention_dim=len(_STATES) * text["hidden_size"],
        flow_map=is_distilled,
    )
    for name in MODULATIONS:  # Without biases, the gates would start nearly shut.
        denoiser.get_submodule(name).linear.weight.data *= 3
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
    return built


_TEXT_ENCODER = language_model(
    lambda index: _STATES, encode=pipeline.encode_captions, reads_padding=True, count_tokens=count_in_chat
)
SPEC = spec.ModelSpec(
    title="FLUX.3 Klein",
    components=(
        spec.transformer_denoiser(
            diffusers.Flux3Transformer2DModel,
            branches="calls",
            embeddings=(REFERENCES, transformer.TARGET_TIME),
            exact=(OPTIONS,),
            predict=_predict,
            blank_call=_blank_call,
            blocks=transformer.blocks,
            text_tokens=_TEXT_TOKENS,
            text_in_blocks="after",  # It is the references that follow the image's tokens.
            original_names=files.NAMES.original_names,
            places=files.CHECKPOINT_NAMES.places,
            gathered=["context_embedder", *(f"{name}.linear" for name in (*MODULATIONS, "norm_out"))],
            prediction_width=lambda denoiser: denoiser.config.in_channels,
            tune=transformer.tune,
            set_attention=transformer.set_attention,
            wrappers=(transformer.upload_target_time, transformer.mask_shorter_texts),
            text_projections=lambda denoiser: [denoiser.context_embedder],
            fused_blocks=transformer.FUSED_BLOCKS,
            dynamic_dims={TEXT: 1, "image_rotary_emb": 0},
        ),
        replace(_TEXT_ENCODER, most_tokens=_MOST_TOKENS, hand_over=pipeline.hand_over),
        klein.SPEC.autoencoder,
        spec.PromptUpsamplerSpec(
            name=pipeline.UPSAMPLER, processor="prompt_upsampler_processor", checkpoint_prefixes=("prompt_upsampler.",)
        ),
    ),
    pipelines=spec.PipelineSpec(
        classes={"": _BASE, "distilled": _DISTILLED},
        narrow_tasks=lambda source, tasks: _DISTILLED if _is_distilled(source) else tasks,
        tune=pipeline.tune,
        mend_stock=pipeline.make_upsampler_optional,
        embeds=spec.embeds_named(prompt_embeds="states"),
        as_latents=joint.unpack_latents,
        defaults=lambda source: {"guidance": 1.0} if _is_distilled(source) else {},
        adjust=_adjust,
        ignores_guidance=_is_distilled,
        most_references=10,
        reference_size=pipeline.single_reference_size,
        shared_reference_size=pipeline.shared_reference_size,
    ),
    adapters=spec.AdapterSpec(
        recognises=files.recognises_lora,
        kohya_header=lambda source: {"ss_base_model_version": "flux3"},
    ),
    latent_space=_latent_space,
    flow=spec.Flow(),
    base_of=files.base_of,
    why_no_onnx="its text's length depends on the prompt, while a graph needs a fixed length",
    licence="FLUX Kommunity License: commercial use only below US$5 million of yearly revenue",
    tiny_pipeline=tiny_pipeline,
)
