"""The Chroma family: FLUX.1 schnell without CLIP, with real guidance, and with one network for all modulations."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_chroma import ChromaSingleTransformerBlock, ChromaTransformerBlock
from torch import Tensor

from diffloom import spec
from diffloom.families import flux
from diffloom.families.flux.blocks import chroma_double, chroma_single
from diffloom.families.flux.splitting import divide_tokens, overflowing_layers
from diffloom.families.shared import joint, seeded
from diffloom.families.shared.files import has_key
from diffloom.families.shared.joint_attention import JointAttention, additive_mask
from diffloom.optimize.activations import InPlaceGELU
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Condition, Config, Group, Kernel, Network, Pipeline, Tokenizer
from diffloom.spec.parts.encoders import embeds_named, tokenize

_MASK = "attention_mask"
_MAX_TOKENS = 512
_APPROXIMATOR = "distilled_guidance_layer.layers"
_NAMES = replace(
    flux.NAMES,
    blocks={**flux.NAMES.blocks, _APPROXIMATOR: (_APPROXIMATOR, {"in_layer": "linear_1", "out_layer": "linear_2"})},
)


def _encode(network: Network, tokenizer: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    """Encode captions with T5. The denoiser also sees each caption's first padding token, which T5 does not."""
    tokens = tokenize(tokenizer, captions, _MAX_TOKENS, network.device)
    is_seen = F.pad(tokens.attention_mask, (1, -1), value=1).bool()
    used = slice(int(is_seen.sum(1).max()))
    states = network(tokens.input_ids[:, used], attention_mask=tokens.attention_mask[:, used])[0]
    return {"states": states, "mask": is_seen[:, used]}


def _with_boolean_mask(forward: Callable[..., object], /, **inputs: Any) -> object:
    """Pass the denoiser a boolean mask. The stock pipelines pass numbers, which attention adds and so hides nothing."""
    mask = inputs.get(_MASK)
    return forward(**inputs | {_MASK: None if mask is None else mask.bool()})


def _attend_with_key_mask(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, pairs: Tensor | None) -> Tensor:
    """Run attention, after reducing the block's [queries, keys] mask to a mask over the keys alone.

    The block's mask may cover only the text. The keys after it stay visible.
    """
    if pairs is None:
        return kernel(query, key, value, None)
    is_seen = F.pad(pairs.any(-2), (0, key.shape[1] - pairs.shape[-1]), value=True)
    return kernel(query, key, value, additive_mask(is_seen, value))


def _embed_zeros_on_device(embedder: Network, project: Callable[[Tensor], Tensor], zeros: Tensor) -> Tensor:
    """Embed the zero guidance on the model's device. The stock model does it on the CPU, and copies it at each step."""
    return project(embedder.mod_proj.new_zeros(len(zeros)))


def _set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    kernel = divide_tokens(denoiser, sequence, kernel, {_MASK: -1})
    denoiser.set_attn_processor(JointAttention(functools.partial(_attend_with_key_mask, kernel)))
    embedder = denoiser.time_text_embed
    wrap(embedder.guidance_proj, "forward", functools.partial(_embed_zeros_on_device, embedder))


def _tune_pipeline(pipeline: Pipeline) -> None:
    """Add FLUX.1's `guidance_embeds` to the config, since the inpainting pipeline reads it and some models lack it."""
    pipeline.transformer.register_to_config(guidance_embeds=False)


def _tiny_pipeline() -> Pipeline:
    approximator = {"approximator_num_channels": 16, "approximator_hidden_dim": 24, "approximator_layers": 1}
    pipeline = diffusers.ChromaPipeline(
        transformer=seeded.transformer(diffusers.ChromaTransformer2DModel, **approximator),
        vae=seeded.flux_vae(),
        text_encoder=seeded.t5(),
        tokenizer=seeded.t5_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )
    _tune_pipeline(pipeline)
    return pipeline


SPEC = spec.ModelSpec(
    title="Chroma",
    components=(
        joint.packed_denoiser(
            diffusers.ChromaTransformer2DModel,
            names=_NAMES,
            text_in_blocks="before",
            overflowing_layers=overflowing_layers,
            set_attention=_set_attention,
            fused_blocks={ChromaTransformerBlock: chroma_double, ChromaSingleTransformerBlock: chroma_single},
            dynamic_dims={"hidden_states": 1, "encoder_hidden_states": 1, "image_rotary_emb": 0, _MASK: -1},
        ),
        spec.t5_encoder(
            ("lora_te3_", "lora_te_", "lora_te1_", "text_encoders.t5xxl.transformer."),
            encode=_encode,
            most_tokens=_MAX_TOKENS,
        ),
        spec.SHIFTED_VAE,
    ),
    pipelines=spec.PipelineSpec(
        classes={"": spec.usual_tasks("Chroma")},
        tune=_tune_pipeline,
        mend_stock=lambda pipeline: wrap(pipeline.transformer, "forward", _with_boolean_mask),
        fixed_arguments={"max_sequence_length": _MAX_TOKENS},  # Inpainting's default is 256.
        embeds=embeds_named(prompt_embeds="states", prompt_attention_mask="mask"),
        as_latents=joint.unpack_latents,
    ),
    adapters=spec.AdapterSpec(
        recognises=functools.partial(has_key, "distilled_guidance_layer"),
        # People use FLUX.1's LoRAs with Chroma, which lacks the modulation layers and the CLIP that those may change.
        extra_layers=r"_mod_lin$|modulation|norm(1|1_context|_out)?_linear$|(time|vector|guidance)_in_|time_text_embed_"
        r"|encoder_layers_",
        architecture=lambda source: "chroma",
        kohya_header=lambda source: {"ss_base_model_version": "chroma", "ss_network_module": "networks.lora_flux"},
    ),
    latent_space=joint.packed_latents,
    flow=joint.FLOW,
    why_no_onnx="its text is cut to the prompt's length, while a graph needs a fixed length",
    tuned_layers={torch.nn.GELU: InPlaceGELU},
    tiny_pipeline=_tiny_pipeline,
)
